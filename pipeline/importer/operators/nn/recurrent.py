"""RNN, GRU and LSTM. The inputs' products are taken for all steps at once; one kernel then loops.

In the loop, each step is one parallel pass, with a hidden unit of a batch item in each lane.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from tvm import tirx

from pipeline.importer.node import Converter, Node, all_in_float32
from pipeline.importer.operators.tensor.indexing import checked_lengths
from pipeline.importer.operators.tensor.slicing import padded
from pipeline.importer.tensors.elementwise import cast
from pipeline.importer.tensors.failures import Unsupported
from pipeline.importer.tensors.kernels import procedure
from pipeline.importer.tensors.layout import (
    chunks,
    expand,
    flatten,
    full,
    narrow,
    pick,
    replaced,
    reshape,
    stack,
    transpose,
    with_shape,
)
from pipeline.importer.tensors.quantized import centered
from pipeline.importer.tensors.reductions import matmul
from pipeline.importer.tensors.sizes import Size
from pipeline.importer.tensors.tensor import Builder, Tensor
from targets.ir.dtypes import BYTE_TYPES
from targets.ir.rounding import ceil_div
from targets.tir.arithmetic import Cell, c_math
from targets.tir.intrinsics import extreme
from targets.tir.loops import loop
from targets.tir.procedures import Array, parallel, parallel_lanes, snapshot, variable
from targets.tir.scalars import (
    Scalar,
    as_expression,
    dtype_of,
    is_symbolic,
    select,
    smaller,
)

Direction = Literal["forward", "reverse", "bidirectional"]
Activation = Callable[[Scalar], Scalar]

# The hidden units are padded to a multiple of this, which is the widest vector.
_MAX_LANES = 16
# At most this many batch items share each weight that is loaded.
_MAX_ITEMS = 4


def _bounded(x: Scalar, low: float, high: float) -> Scalar:
    above = extreme("maximum", x, as_expression(low, dtype_of(x)))
    return extreme("minimum", above, as_expression(high, dtype_of(x)))


# Each with the defaults of the parameters that it takes: alpha, then beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Scalar], tuple[float, ...]]] = {
    "relu": (lambda x: _bounded(x, 0, math.inf), ()),
    "tanh": (lambda x: c_math("tanh", x), ()),
    "sigmoid": (tirx.sigmoid, ()),
    "affine": (lambda x, a, b: x * a + b, (1.0, 0.0)),
    "leakyrelu": (lambda x, a: select(x < 0, x * a, x), (0.01,)),
    "thresholdedrelu": (lambda x, a: select(x > a, x, 0), (1.0,)),
    "scaledtanh": (lambda x, a, b: c_math("tanh", x * b) * a, (1.0, 1.0)),
    "hardsigmoid": (lambda x, a, b: _bounded(x * a + b, 0, 1), (0.2, 0.5)),
    "elu": (lambda x, a: select(x < 0, c_math("expm1", x) * a, x), (1.0,)),
    "softsign": (lambda x: x / (1 + tirx.abs(x)), ()),
    "softplus": (lambda x: _bounded(x, 0, math.inf) + c_math("log1p", tirx.exp(-tirx.abs(x))), ()),
}


def _activations(
    names: tuple[str, ...], alphas: tuple[float, ...], betas: tuple[float, ...]
) -> Iterator[Activation]:
    """Those that take parameters use up the lists in turn."""
    supplies = iter(alphas), iter(betas)
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise Unsupported(
                f'its activation "{name}" is unknown', "Use one that ONNX lists for it."
            )
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = [
            next(supply, default) for supply, default in zip(supplies, defaults, strict=False)
        ]
        yield functools.partial(lambda f, p, x: f(x, *p), function, parameters)


@dataclass(frozen=True)
class _Layer:
    """One direction. Its hidden units are padded to whole vectors.

    `inputs` is [step, batch, gate, unit], with its bias; `weights` is [vector, source, gate, lane].
    With `scales`, which are [gate, unit] like `bias`, the weights are integers.
    """

    inputs: Tensor
    weights: Tensor
    scales: Tensor | None
    bias: Tensor
    peepholes: Tensor | None
    functions: list[Activation]
    clip: float | None
    # GRU's linear_before_reset, or LSTM's input_forget.
    variant: bool


@dataclass(frozen=True)
class _Block:
    """A hidden unit of a few batch items, at one step. They share each weight that is loaded.

    `state(which, item, unit)` reads the last step's.
    """

    layer: _Layer
    time: Scalar
    items: list[Scalar]
    vector: Scalar
    lane: Scalar
    state: Callable[[int, Scalar, Scalar], Scalar]
    sums: dict[tuple[int, ...], list[list[Cell]]] = field(default_factory=dict)

    @property
    def index(self) -> Scalar:
        return self.vector * self.layer.weights.shape[3] + self.lane

    def recurred(self, source: int, gates: tuple[int, ...]) -> list[list[Cell]]:
        """By item and gate. Several sums in one loop keep the processor's adders busy."""
        if (key := (source, *gates)) not in self.sums:
            weights, scales, bias = self.layer.weights, self.layer.scales, self.layer.bias
            starts = [
                as_expression(0, bias.dtype) if scales else bias[g, self.index] for g in gates
            ]
            self.sums[key] = [[*map(variable, starts)] for _ in self.items]
            with loop(weights.shape[1]) as k:
                for position, gate in enumerate(gates):
                    weight = as_expression(weights[self.vector, k, gate, self.lane], bias.dtype)
                    for item, sums in zip(self.items, self.sums[key], strict=True):
                        sum_ = sums[position]
                        sum_.set(sum_.get() + self.state(source, item, k) * weight)
            if scales:
                for sums in self.sums[key]:
                    for gate, sum_ in zip(gates, sums, strict=True):
                        sum_.set(sum_.get() * scales[gate, self.index] + bias[gate, self.index])
        return self.sums[key]


class _Unit:
    """One item of a block."""

    def __init__(self, block: _Block, position: int) -> None:
        self._block, self._position = block, position
        self.layer = block.layer
        self.item, self.index = block.items[position], block.index

    def state(self, which: int) -> Scalar:
        return self._block.state(which, self.item, self.index)

    def given(self, gate: int) -> Scalar:
        return self.layer.inputs[self._block.time, self.item, gate, self.index]

    def recurred(self, *gates: int, source: int = 0) -> list[Scalar]:
        return [sum_.get() for sum_ in self._block.recurred(source, gates)[self._position]]

    def gate(self, function: int, x: Scalar) -> Scalar:
        clipped = x if self.layer.clip is None else _bounded(x, -self.layer.clip, self.layer.clip)
        return snapshot(self.layer.functions[function](snapshot(clipped)))


def _rnn_step(unit: _Unit) -> list[Scalar]:
    return [unit.gate(0, unit.given(0) + unit.recurred(0)[0])]


def _gru_reset(unit: _Unit) -> Scalar:
    return unit.gate(0, unit.given(1) + unit.recurred(1)[0]) * unit.state(0)


def _gru_step(unit: _Unit) -> list[Scalar]:
    if unit.layer.variant:
        update, reset, candidate = unit.recurred(0, 1, 2)
        candidate = unit.gate(0, unit.given(1) + reset) * candidate
    else:
        (update,), (candidate,) = unit.recurred(0), unit.recurred(2, source=1)
    update = unit.gate(0, unit.given(0) + update)
    return [(1 - update) * unit.gate(1, unit.given(2) + candidate) + update * unit.state(0)]


def _lstm_step(unit: _Unit) -> list[Scalar]:
    sums = [unit.given(gate) + sum_ for gate, sum_ in enumerate(unit.recurred(0, 1, 2, 3))]
    peepholes, old = unit.layer.peepholes, unit.state(1)

    def gate(number: int, cell: Scalar) -> Scalar:
        return unit.gate(
            0, sums[number] + peepholes[number, unit.index] * cell if peepholes else sums[number]
        )

    admits = gate(0, old)
    keeps = 1 - admits if unit.layer.variant else gate(2, old)
    cell = snapshot(keeps * old + admits * unit.gate(1, sums[3]))
    return [gate(1, cell) * unit.layer.functions[2](cell), cell]


@dataclass(frozen=True)
class _Cell:
    gates: int
    states: int
    activations: tuple[str, ...]
    step: Callable[[_Unit], list[Scalar]]


def _block_shape(builder: Builder, cell: _Cell, variant: bool, batch: Size) -> tuple[int, int]:
    """The batch items and the hidden units whose sums stay in registers together."""
    if is_symbolic(batch) or batch < 2:
        return 1, _MAX_LANES
    most, lanes = _MAX_ITEMS, _MAX_LANES
    # Such a GRU sums one gate at a time.
    gates = 1 if cell.step is _gru_step and not variant else cell.gates
    if builder.cpu and gates > 1:  # Each item needs a register for each gate and one for its input.
        most = min(most, (builder.cpu.vector_registers - 1) // (gates + 1))
        lanes = builder.cpu.lanes
    return ceil_div(batch, ceil_div(batch, most)), lanes


def _run(
    cell: _Cell, layer: _Layer, initial: list[Tensor], lengths: Tensor, backwards: bool
) -> list[Tensor]:
    """All the hidden states, then each last state. An item's steps beyond its length give zeros."""
    (steps, batch, _, width), dtype = layer.inputs.shape, layer.inputs.dtype
    vectors, hidden, _, lanes = layer.weights.shape
    together, _ = _block_shape(layer.inputs.builder, cell, layer.variant, batch)
    initial = [_in_vectors(start, 1) for start in initial]

    def write(sequence: Array, states: Array, *last: Array) -> None:
        with parallel(batch, width) as at:
            for which, start in enumerate(initial):
                states[(0, which, *at)] = start[at]
        with loop(steps) as step:
            time, now = steps - 1 - step if backwards else step, step % 2

            def each_unit() -> Iterator[_Unit]:
                # Items are inside, so that a thread keeps its share of the weights in its cache.
                with parallel_lanes(vectors, ceil_div(batch, together), lanes=lanes) as (
                    vector,
                    first,
                    lane,
                ):
                    items = [smaller(first * together + i, batch - 1) for i in range(together)]
                    block = _Block(layer, time, items, vector, lane, lambda *at: states[(now, *at)])
                    yield from (_Unit(block, position) for position in range(together))

            # Each unit needs all the reset states.
            if cell.step is _gru_step and not layer.variant:
                for unit in each_unit():
                    states[now, 1, unit.item, unit.index] = _gru_reset(unit)
            for unit in each_unit():
                at, is_live = (unit.item, unit.index), time < lengths[unit.item]
                for which, value in enumerate(map(snapshot, cell.step(unit))):
                    states[(1 - now, which, *at)] = select(is_live, value, unit.state(which))
                sequence[(time, *at)] = select(is_live, states[(1 - now, 0, *at)], 0)
        with parallel(batch, hidden) as at:
            for which, result in enumerate(last):
                result[at] = select(lengths[at[0]] > 0, states[(steps % 2, which, *at)], 0)

    shapes = [(steps, batch, width), (2, 2, batch, width), *[(batch, hidden)] * cell.states]
    sequence, _, *last = procedure(
        layer.inputs.builder, "recurrence", [(dtype, s) for s in shapes], write
    )
    return [narrow(sequence, 2, 0, hidden), *last]


def _in_vectors(x: Tensor, axis: int) -> Tensor:
    """With zeros after its hidden units, up to a whole vector."""
    return padded(x, [0] * x.rank, replaced([0] * x.rank, axis, -x.shape[axis] % _MAX_LANES))


def _as_integers(recurrence: Tensor) -> tuple[Tensor, Tensor] | None:
    """Constant bytes less their zero point, and each row's scale.

    Every step reads them all, and as floats they would leave the cache far sooner.
    """
    found = recurrence.quantization
    if not (found and recurrence.is_constant and found.integers.dtype in BYTE_TYPES):
        return None
    if found.block_size or found.scale.shape[2:] not in ((), (1,)):
        return None
    steps = centered(found.integers, found.zero, "int16")
    values, ends = np.asarray(steps.constant), np.iinfo(np.int8)
    are_bytes = ((ends.min <= values) & (values <= ends.max)).all()
    scales = pick(expand(found.scale, (*steps.shape[:2], 1)), 2, 0)
    return cast(steps, "int8") if are_bytes else steps, scales


def _recurrent(cell: _Cell) -> Converter:
    def convert(
        node: Node,
        x: Tensor,
        weights: Tensor,
        recurrence: Tensor,
        bias: Tensor | None = None,
        lengths: Tensor | None = None,
        initial_h: Tensor | None = None,
        initial_c: Tensor | None = None,
        peepholes: Tensor | None = None,
        *,
        activation_alpha: tuple[float, ...] = (),
        activation_beta: tuple[float, ...] = (),
        activations: tuple[str, ...] = (),
        clip: float | None = None,
        direction: Direction = "forward",
        hidden_size: int | None = None,
        input_forget: int = 0,
        layout: Literal[0, 1] = 0,
        linear_before_reset: int = 0,
    ) -> tuple[Tensor, ...]:
        builder, count = node.builder, 2 if direction == "bidirectional" else 1
        builder.require(x.rank == recurrence.rank == 3, "its input and weights need 3 dimensions")

        def swapped(tensor: Tensor) -> Tensor:
            return transpose(tensor, (1, 0, 2)) if layout else tensor

        x, hidden = swapped(x), hidden_size or recurrence.static(2, "the hidden size")
        (steps, batch, _), rows = x.shape, cell.gates * hidden

        def checked(given: Tensor | None, role: str, *shape: Scalar) -> Tensor:
            return (
                with_shape(given, (count, *shape), role)
                if given
                else full(builder, (count, *shape), 0, x.dtype)
            )

        recurrence, scales = _as_integers(recurrence) or (recurrence, None)
        weights, recurrence = (
            checked(weights, "W", rows, weights.shape[-1]),
            checked(recurrence, "R", rows, hidden),
        )
        bias, peepholes = (
            checked(bias, "B", 2 * rows),
            peepholes and checked(peepholes, "P", 3 * hidden),
        )
        starts = [
            checked(s and swapped(s), "the initial state", batch, hidden)
            for s in (initial_h, initial_c)[: cell.states]
        ]
        lengths = checked_lengths(lengths, batch, steps) if lengths else builder.known(steps)
        functions = list(
            _activations(activations or cell.activations * count, activation_alpha, activation_beta)
        )
        each = len(cell.activations)
        builder.require(len(functions) >= each * count, "it has too few activations")

        def by_gate(both: Tensor, d: int) -> Tensor:
            """One direction's [gate * hidden, ...] as [gate, unit, ...]."""
            one = pick(both, 0, d)
            return _in_vectors(reshape(one, (one.shape[0] // hidden, hidden, *one.shape[1:])), 1)

        results, variant = [], bool(input_forget or linear_before_reset)
        for d in range(count):
            input_bias, recurrent_bias = chunks(by_gate(bias, d), 0, [cell.gates] * 2)
            inputs = matmul(x, transpose(flatten(by_gate(weights, d), 2), (1, 0)))
            inputs = reshape(inputs, (steps, batch, *input_bias.shape)) + input_bias
            width = _block_shape(builder, cell, variant, batch)[1]
            vectors = input_bias.shape[1] // width
            lanes = reshape(by_gate(recurrence, d), (cell.gates, vectors, width, hidden))
            layer = _Layer(
                inputs, transpose(lanes, (1, 3, 0, 2)), scales and by_gate(scales, d),
                recurrent_bias, peepholes and by_gate(peepholes, d), functions[d * each :], clip,
                variant,
            )  # fmt: skip
            results.append(
                _run(
                    cell,
                    layer,
                    [pick(s, 0, d) for s in starts],
                    lengths,
                    d == 1 or direction == "reverse",
                )
            )
        sequences, *states = zip(*results, strict=True)
        sequence = stack(sequences, 1)
        return transpose(sequence, (2, 0, 1, 3)) if layout else sequence, *(
            stack(s, layout) for s in states
        )

    return convert


lstm = _recurrent(_Cell(4, 2, ("Sigmoid", "Tanh", "Tanh"), _lstm_step))
OPERATORS = all_in_float32(
    {
        "GRU": _recurrent(_Cell(3, 1, ("Sigmoid", "Tanh"), _gru_step)),
        "LSTM": lstm,
        "RNN": _recurrent(_Cell(1, 1, ("Tanh",), _rnn_step)),
    }
)
