"""Random small graphs of ordinary operators: odd shapes, strides, pads, broadcasts and NaN.

Each node is tried on onnxruntime as it is added, and kept only if that accepts it. Some axes are
dynamic, and some shapes, axes and pads are inputs.
"""

from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

from tests.models import run_onnxruntime

OPSET = 21


@dataclass
class Value:
    name: str
    array: np.ndarray
    # No rounding has touched it, so operators with steps give the same on every engine.
    is_exact: bool = True


def _declared(name, array, shape=None):
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, kind, array.shape if shape is None else shape)


def _model(nodes, inputs, outputs, weights=()):
    outputs = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph(nodes, "random", inputs, outputs, list(weights))
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", OPSET)])


class _Graph:
    def __init__(self, rng):
        self.rng, self.count = rng, 0
        self.nodes, self.weights, self.declared, self.feeds = [], [], [], {}
        self.dynamic_share, self.input_share = self.pick(0, 0, 0.5, 1), self.pick(0, 0, 0.5)
        self.nan_share = self.pick(0, 0, 0, 0.1)
        self.values = [
            self.input([self.pick(1, 2, 3, 5, 7, 12) for _ in range(self.pick(1, 2, 3, 4, 4))])
        ]

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def between(self, low, high, count=None):
        return self.rng.integers(low, high + 1, count).tolist()

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def numbers(self, shape):
        return np.asarray(self.rng.integers(-24, 25, shape) / 8, np.float32)

    def input(self, shape):
        array = self.numbers(shape)
        array[self.rng.random(shape) < self.nan_share] = self.pick(np.nan, np.nan, np.inf)
        axes = [self.pick(f"n{n}", None) if self.chance(self.dynamic_share) else n for n in shape]
        return self.fed(array, axes)

    def fed(self, array, axes=None):
        value = Value(self.name(), array)
        self.declared.append(_declared(value.name, array, axes))
        self.feeds[value.name] = array
        return value

    def constant(self, array):
        value = Value(self.name(), np.asarray(array))
        self.weights.append(numpy_helper.from_array(value.array, value.name))
        return value

    def parameter(self, values, dtype=np.int64):
        return (self.fed if self.chance(self.input_share) else self.constant)(
            np.asarray(values, dtype)
        )

    def add(self, op, *inputs, exact=False, outputs=1, **attributes):
        given = {x.name: x.array for x in inputs if x}
        names = [self.name() for _ in range(outputs)]
        node = helper.make_node(op, [x.name if x else "" for x in inputs], names, **attributes)
        declared = [_declared(name, array) for name, array in given.items()]
        results = run_onnxruntime(_model([node], declared, names), given)
        self.nodes.append(node)
        is_exact = exact and all(x.is_exact for x in inputs if x)
        return self.pick(*(Value(name, array, is_exact) for name, array in results.items()))

    def partner(self, x):
        """Something that broadcasts with `x`."""
        alike = [v for v in self.values if v.array.shape == x.array.shape]
        shape = [self.pick(n, n, 1) for n in x.array.shape][self.between(0, x.array.ndim) :]
        shape = [self.pick(1, 3) if n == 1 and self.chance(0.2) else n for n in shape]
        return self.pick(
            lambda: self.pick(*alike),
            lambda: self.input(shape),
            lambda: self.constant(self.numbers(shape)),
        )()

    def axis(self, x):
        return self.between(-x.array.ndim, x.array.ndim - 1)

    def axes(self, x):
        chosen = self.rng.permutation(x.array.ndim)[: self.between(1, x.array.ndim)]
        return [int(axis) - self.pick(0, x.array.ndim) for axis in chosen]

    def window(self, x):
        rank = x.array.ndim - 2
        taps = self.between(1, 3, rank)
        pads = {"pads": [self.between(0, t - 1) for t in taps * 2]}
        padding = self.pick(pads, pads, {}, {"auto_pad": self.pick("SAME_UPPER", "SAME_LOWER")})
        strides = [self.between(1, t if "auto_pad" in padding else 3) for t in taps]
        assert "auto_pad" in padding or all(
            n >= t for n, t in zip(x.array.shape[2:], taps, strict=True)
        )
        return {"kernel_shape": taps, "strides": strides, **padding}


def _unary(g, x):
    if g.chance(0.5):
        return g.add(g.pick("Abs", "Neg", "Relu", "Identity"), x, exact=True)
    return g.add(
        g.pick("Tanh", "Sigmoid", "Erf", "Softsign", "Elu", "LeakyRelu", "HardSwish", "Atan"), x
    )


def _binary(g, x):
    operands = [x, g.partner(x)][:: g.pick(1, -1)]
    return g.add(g.pick("Add", "Sub", "Mul", "Max", "Min", "Sum"), *operands, exact=True)


def _divide(g, x):
    y = g.partner(x)
    assert x.is_exact and y.is_exact
    return g.add("Div", x, y)


def _choose(g, x):
    y = g.partner(x)
    assert x.is_exact and y.is_exact
    condition = g.add(g.pick("Less", "Equal", "GreaterOrEqual"), x, y, exact=True)
    condition = g.add("Not", condition, exact=True) if g.chance(0.5) else condition
    return g.add("Where", condition, g.partner(x), x, exact=True)


def _reshape(g, x):
    axis, sizes = g.between(0, x.array.ndim - 1), list(x.array.shape)
    if g.chance(0.3):
        return g.add("Flatten", x, axis=axis, exact=True)
    if g.chance(0.5):
        return g.add(
            "Reshape",
            x,
            g.parameter(g.pick([0] * axis + [-1], [-1, sizes[-1]], [*sizes[::-1], 1])),
            exact=True,
        )
    kept = g.add("Shape", x, end=axis, exact=True)
    return g.add(
        "Reshape", x, g.add("Concat", g.constant([-1]), kept, axis=0, exact=True), exact=True
    )


def _rearrange(g, x):
    return g.pick(
        lambda: g.add("Transpose", x, perm=g.rng.permutation(x.array.ndim).tolist(), exact=True),
        lambda: g.add("Unsqueeze", x, g.parameter([g.axis(x)]), exact=True),
        lambda: g.add("Squeeze", x, g.parameter([x.array.shape.index(1)]), exact=True),
        lambda: g.add("Tile", x, g.parameter(g.between(1, 2, x.array.ndim)), exact=True),
        lambda: g.add("Expand", x, g.add("Shape", g.partner(x), exact=True), exact=True),
        lambda: g.add("Concat", x, g.pick(*g.values), x, axis=g.axis(x), exact=True),
        lambda: g.add("Split", x, axis=g.axis(x), num_outputs=2, outputs=2, exact=True),
        lambda: g.add("Trilu", x, g.parameter(g.between(-2, 2)), upper=g.pick(0, 1), exact=True),
    )()


def _slice(g, x):
    axes = g.axes(x)[:2]
    steps = [g.pick(1, 1, 2, 3, -1, -2) for _ in axes]
    starts = [g.pick(0, 1, -2, -9) if step > 0 else g.pick(-1, 3, 20) for step in steps]
    ends = [g.pick(2**63 - 1, -1, 4) if step > 0 else g.pick(-(2**63), 0, -4) for step in steps]
    return g.add("Slice", x, *map(g.parameter, (starts, ends, axes, steps)), exact=True)


def _pad(g, x):
    assert x.array.size
    mode, sizes = g.pick("constant", "constant", "edge", "reflect", "wrap"), x.array.shape * 2
    pads = [
        g.pick(0, g.between(-(n > 2), 3) if mode == "constant" else g.between(0, min(n - 1, 3)))
        for n in sizes
    ]
    return g.add("Pad", x, g.parameter(pads), g.parameter(1.5, np.float32), mode=mode, exact=True)


def _gather(g, x):
    size = x.array.shape[axis := g.axis(x)]
    if g.chance(0.6):
        return g.add(
            "Gather",
            x,
            g.parameter(g.between(-size, size - 1, g.pick(None, 3, (2, 2)))),
            axis=axis,
            exact=True,
        )
    indices = g.parameter(g.between(-size, size - 1, x.array.shape))
    if g.chance(0.5):
        return g.add("GatherElements", x, indices, axis=axis, exact=True)
    return g.add("ScatterElements", x, indices, x, axis=axis, reduction="add")


def _sum(g, x):
    assert x.array.size
    if g.chance(0.25):
        return g.add(
            "CumSum", x, g.parameter(g.axis(x)), reverse=g.pick(0, 1), exclusive=g.pick(0, 1)
        )
    op = g.pick("ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare")
    return g.add(op, x, g.parameter(g.axes(x)), keepdims=g.pick(0, 1))


def _multiply(g, x):
    shape = [*g.pick((), (), x.array.shape[:-2]), x.array.shape[-1], g.between(1, 9)]
    return g.add("MatMul", x, g.pick(g.input, lambda s: g.constant(g.numbers(s)))(shape))


def _branch(g, x):
    def graph(op):
        name = g.name()
        return helper.make_graph(
            [helper.make_node(op, [x.name], [name])],
            op,
            [],
            [helper.make_empty_tensor_value_info(name)],
        )

    condition, name = g.fed(np.array(g.chance(0.5))), g.name()
    g.nodes.append(
        helper.make_node(
            "If", [condition.name], [name], then_branch=graph("Neg"), else_branch=graph("Abs")
        )
    )
    return Value(name, -x.array if condition.array else np.abs(x.array), x.is_exact)


def _step(g, x):
    assert x.is_exact
    return g.pick(
        lambda: g.add(g.pick("Floor", "Ceil", "Round", "Sign"), x, exact=True),
        lambda: g.add(
            "Cast", g.add("Cast", x, to=g.pick(6, 7, 9, 10, 11), exact=True), to=1, exact=True
        ),
        lambda: g.add(
            "Cast",
            g.add(g.pick("ArgMax", "ArgMin"), x, axis=g.axis(x), keepdims=g.pick(0, 1)),
            to=1,
        ),
        lambda: g.add(
            "Cast",
            g.add("TopK", x, g.parameter([g.between(1, 3)]), axis=g.axis(x), outputs=2),
            to=1,
        ),
        lambda: g.add("Cast", g.add("NonZero", x), to=1),
    )()


def _normalize(g, x):
    if g.chance(0.3):
        assert x.is_exact
        return g.add(
            "LayerNormalization", x, g.constant(g.numbers(x.array.shape[-1:])), epsilon=0.01
        )
    if g.chance(0.5):
        return g.add(
            g.pick("ReduceMax", "ReduceMin"),
            x,
            g.parameter(g.axes(x)),
            keepdims=g.pick(0, 1),
            exact=True,
        )
    assert np.abs(x.array).max() < 20
    return g.add(g.pick("Softmax", "LogSoftmax"), x, axis=g.axis(x))


def _pool(g, x):
    window = g.window(x)
    window |= {} if "auto_pad" in window else {"ceil_mode": g.pick(0, 1)}
    if g.chance(0.5):
        return g.add("MaxPool", x, exact=True, **window)
    return g.add("AveragePool", x, count_include_pad=g.pick(0, 1), **window)


def _convolve(g, x):
    window, channels = g.window(x), x.array.shape[1]
    group, filters = g.pick(1, channels), g.between(1, 5)
    if g.chance(0.6):
        weights = g.numbers([filters * group, channels // group, *window["kernel_shape"]])
        return g.add("Conv", x, g.constant(weights), group=group, **window)
    return g.add(
        "ConvTranspose",
        x,
        g.constant(g.numbers([channels, filters, *window["kernel_shape"]])),
        group=group,
        **window,
    )


def _resize(g, x):
    assert x.array.ndim == 4
    settings = {
        "mode": g.pick("nearest", "linear", "cubic"),
        "coordinate_transformation_mode": g.pick(
            "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"
        ),
    }
    if g.chance(0.5):
        scales = [1, 1, g.pick(0.5, 1.5, 2, 3), g.pick(0.75, 1, 2)]
        return g.add("Resize", x, None, g.parameter(scales, np.float32), **settings)
    return g.add(
        "Resize", x, None, None, g.parameter([*x.array.shape[:2], *g.between(1, 11, 2)]), **settings
    )


_MOVES = (_unary, _binary, _binary, _divide, _choose, _reshape, _rearrange, _rearrange, _slice, _pad, _gather, _sum, _multiply, _branch)  # fmt: skip
# ONNX does not say what these make of NaN, and onnxruntime's answer depends on where it stands.
_FINITE_MOVES = (_step, _normalize, _pool, _pool, _convolve, _convolve, _resize)


def random_graph(seed):
    """A model, and inputs for it."""
    g = _Graph(np.random.default_rng(seed))
    length = g.between(3, 9)
    while len(g.values) < length:
        x = g.pick(g.values[-1], g.values[-1], g.pick(*g.values))
        move, kept = g.pick(*_MOVES, *_FINITE_MOVES), len(g.nodes)
        try:
            assert move in _MOVES or (x.array.size and np.isfinite(x.array).all())
            y = move(g, x)
            assert y.array.size <= 5000 and y.array.ndim <= 6
            assert not (np.abs(y.array[np.isfinite(y.array)]) > 2000).any()
        except Exception:  # The move does not suit this value.
            del g.nodes[kept:]
            continue
        g.values.append(y)
    read = {name for node in g.nodes for name in node.input}
    outputs = [v.name for v in g.values[1:] if v.name not in read or g.chance(0.2)]
    weights = [weight for weight in g.weights if weight.name in read]
    declared = [g.declared[0], *(value for value in g.declared[1:] if value.name in read)]
    outputs = outputs or [g.values[-1].name]
    return _model(g.nodes, declared, outputs, weights), {v.name: g.feeds[v.name] for v in declared}
