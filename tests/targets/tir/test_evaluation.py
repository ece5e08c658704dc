import numpy as np


def test_the_largest_product_less_the_maximum_is_zero(check):
    """The rows are so long that each pass over them multiplies again."""
    x = np.random.default_rng(0).standard_normal((4, 640))
    check(
        """g (float[4,640] x) => (p, logs, root) <float scale = {3e10}, int64[1] rows = {1}> {
            scores = Mul(x, scale)  p = Softmax(scores)  logs = LogSoftmax(scores)
            squares = Mul(x, x)  most = ReduceMax(squares, rows)
            gap = Sub(most, squares)  root = Sqrt(gap) }""",
        {"x": x},
    )
