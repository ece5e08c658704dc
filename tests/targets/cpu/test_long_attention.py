import numpy as np
import pytest

from tests.support import oracle
from tests.support.kernels import kinds


def test_many_keys_are_taken_in_blocks():
    """One row has all its keys hidden, and so gets NaN. Another's result is cleared."""
    mask = np.zeros((2, 1, 1, 301))
    mask[0, ..., :70], mask[1] = -np.inf, -np.inf
    model = oracle.check(
        "cpu",
        """g (float[2,29,2,20] q, float[2,301,2,20] k, float[2,1,1,301] mask, bool[2,1,29,1] blank)
             => (y) <float zero = {0}> {
            a = Transpose <perm = [0,2,1,3]> (q)
            b = Transpose <perm = [0,2,3,1]> (k)
            c = Transpose <perm = [0,2,1,3]> (k)
            logits = MatMul(a, b)  scores = Add(logits, mask)  shares = Softmax(scores)
            weighed = MatMul(shares, c)
            y = Where(blank, zero, weighed) }""",
        {"mask": mask, "blank": np.arange(58).reshape(2, 1, 29, 1) % 5 == 0},
    )
    assert kinds(model) == ["attention"]


def test_a_root_of_the_probabilities_sees_the_tiny_ones():
    keys = np.linspace(0, -80, 9).reshape(1, 1, 9)
    model = oracle.check(
        "cpu",
        """g (float[1,5,1] q, float[1,1,9] k, float[1,9,4] v) => (y) <float root = {0.05}> {
            logits = MatMul(q, k)  shares = Softmax(logits)  flat = Pow(shares, root)
            y = MatMul(flat, v) }""",
        {"q": np.ones((1, 5, 1)), "k": keys},
    )
    assert kinds(model) == ["attention"]


@pytest.mark.parametrize("keys", [21, 301])
def test_weights_that_are_cleared_by_rows_give_zeros(keys):
    mask = np.zeros((29, keys))
    mask[::5] = -np.inf
    model = oracle.check(
        "cpu",
        f"""g (float[29,20] q, float[20,{keys}] k, float[{keys},20] v, float[29,{keys}] mask,
              bool[29,1] blank) => (y) <float zero = {{0}}> {{
            logits = MatMul(q, k)  scores = Add(logits, mask)  shares = Softmax(scores)
            safe = Where(blank, zero, shares)  y = MatMul(safe, v) }}""",
        {"mask": mask, "blank": np.isinf(mask[:, :1])},
    )
    assert kinds(model) == ["attention"]
