"""If, Loop and Scan."""

from collections.abc import Sequence

import onnx
import tvm
from tvm import tirx

from frontends.graph.traversal import all_nodes
from pipeline.importer.node import Node, Value
from pipeline.importer.refusals import Refused
from pipeline.importer.tensors.control import ENDLESS, Routine, branch, define, repeat
from pipeline.importer.tensors.failures import Contradiction, Unsupported
from pipeline.importer.tensors.kernels import integer, truth
from pipeline.importer.tensors.layout import (
    checked_reshape,
    move_axis,
    narrow,
    pick,
    stack,
)
from pipeline.importer.tensors.sizes import Size
from pipeline.importer.tensors.tensor import Tensor
from targets.tir.scalars import (
    Scalar,
    all_of,
    clamp,
    equal,
    is_symbolic,
    negated,
    select,
)

# A loop that carries a sequence has a different number of tensors at each step, so it is unrolled.
MAX_UNROLLED = 256
_SHORT_BODY = 12
_USE_TENSORS = "Use tensors in its place, or make the condition and the count constant."


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    if not all(isinstance(value, Tensor) for value in values):
        raise Unsupported("it passes on a sequence whose length only the run decides", _USE_TENSORS)
    return list(values)


def _if(
    node: Node, condition: Tensor, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto
) -> tuple[Value, ...]:
    builder, holds = node.builder, truth(condition, "the condition")
    if not is_symbolic(holds):
        return tuple(node.run(then_branch if holds else else_branch, []))

    def attempt(graph: onnx.GraphProto) -> Routine | Exception:
        """A branch that cannot run on these shapes is an error only if it is taken."""
        try:
            return define(builder, [], lambda *_: _tensors(node.run(graph, [])))
        except (Refused, Contradiction) as error:
            if isinstance(error, Refused) and not all(r.is_invalid for r in error.refusals):
                unsupported.extend(error.refusals)
            return error

    unsupported: list[Value] = []
    yes, no = attempt(then_branch), attempt(else_branch)
    if unsupported:
        raise Refused(unsupported)
    if isinstance(yes, Routine) and isinstance(no, Routine):
        builder.require(
            [r.dtype for r in yes.results] == [r.dtype for r in no.results],
            "its branches differ in type",
        )
        ranks = [[len(result.shape) for result in routine.results] for routine in (yes, no)]
        if ranks[0] == ranks[1]:
            return tuple(branch(builder, holds, yes, no))
        # Exporters write this for squeeze, so the lower rank is the likelier.
        takes_then, builder.has_chosen = (ranks[0] < ranks[1]) == node.choose(), True
        complaint = "these inputs take a branch of another rank; compile for their shapes"
    else:
        takes_then, complaint = (
            isinstance(yes, Routine),
            "these inputs take a branch that cannot run on them",
        )
    assumed = builder.sizes.simplified(holds if takes_then else negated(holds))
    builder.require(assumed, complaint)
    is_one_size = (
        isinstance(assumed, tirx.EQ)
        and isinstance(assumed.a, tvm.ir.Var)
        and isinstance(assumed.b, tirx.IntImm)
    )
    if is_one_size and builder.scope.parent is None:
        builder.pinned[assumed.a] = int(assumed.b)
    return tuple(node.run(then_branch if takes_then else else_branch, []))


def _passes_through(body: onnx.GraphProto, position: int, output: int) -> bool:
    copies = {
        n.output[0]: n.input[0] for n in body.node if n.op_type == "Identity" and not n.domain
    }
    name = body.output[output].name
    while name in copies:
        name = copies[name]
    return bool(name == body.input[position].name)


def _iteration(
    node: Node, body: onnx.GraphProto, number: Size, inputs: Sequence[Value]
) -> list[Value]:
    node.builder.iterations.append(number)
    try:
        return node.run(body, inputs)
    finally:
        node.builder.iterations.pop()


def _loop(
    node: Node,
    trips: Tensor | None = None,
    condition: Tensor | None = None,
    *initial: Value,
    body: onnx.GraphProto,
) -> tuple[Value, ...]:
    builder, carried = node.builder, len(initial)
    builder.require(
        len(body.input) == 2 + carried < 2 + len(body.output), "its body does not match its inputs"
    )
    count = (
        ENDLESS
        if trips is None
        else builder.sizes.simplified(clamp(integer(trips, "the count"), 0, ENDLESS))
    )
    starts, going = (
        condition is None or truth(condition, "the condition"),
        builder.known(True, "bool"),
    )
    if not all(isinstance(value, Tensor) for value in initial):
        return _unrolled(node, body, count, starts, list(initial))
    # What the body only hands on stays what it was, which may be a weight or a shape.
    varying = [i for i in range(carried) if not _passes_through(body, 2 + i, 1 + i)]

    def merged(state: Sequence[Tensor]) -> list[Value]:
        changed = dict(zip(varying, state, strict=False))
        return [changed.get(i, value) for i, value in enumerate(initial)]

    def step(number: Size, state: list[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        goes_on, *results = _tensors(
            _iteration(node, body, number, [builder.known(number), going, *merged(state)])
        )
        return goes_on, [results[i] for i in varying], results[carried:]

    results = repeat(builder, count, starts, [initial[i] for i in varying], step)
    return (*merged(results), *results[len(varying) :])


def _unrolled(
    node: Node, body: onnx.GraphProto, count: Size, goes_on: Scalar, state: list[Value]
) -> tuple[Value, ...]:
    builder = node.builder
    emitted: list[list[Value]] = []
    for number in range(MAX_UNROLLED + 1):
        if (goes_on := builder.sizes.decided(all_of(goes_on, number < count))) is False:
            return (*state, *(stack(parts, 0) for parts in zip(*emitted, strict=True)))
        if is_symbolic(goes_on):
            break
        flag, *results = _iteration(
            node, body, number, [builder.known(number), builder.known(True, "bool"), *state]
        )
        goes_on, state = truth(flag, "the condition"), results[: len(state)]
        emitted.append(results[len(state) :])
    raise Unsupported(f"it carries a sequence, and may run over {MAX_UNROLLED} times", _USE_TENSORS)


def _reversed(x: Tensor) -> Tensor:
    return narrow(x, 0, x.shape[0] - 1, x.shape[0], -1)


def _steps_per_iteration(body: onnx.GraphProto, length: Size) -> int:
    """A short body is written out several times, since an iteration and its join cost as much."""
    if is_symbolic(length) or sum(1 for _ in all_nodes(body)) > _SHORT_BODY:
        return 1
    return next(count for count in (4, 5, 3, 2, 1) if length % count == 0)


def _scan(
    node: Node,
    *inputs: Tensor,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    directions: tuple[int, ...] = (),
    scan_input_axes: tuple[int, ...] = (),
    scan_input_directions: tuple[int, ...] = (),
    scan_output_axes: tuple[int, ...] = (),
    scan_output_directions: tuple[int, ...] = (),
) -> tuple[Tensor, ...]:
    builder, going = node.builder, node.builder.known(True, "bool")

    def setting(values: tuple[int, ...], position: int) -> int:
        return values[position] if position < len(values) else 0

    def scan(tensors: Sequence[Tensor]) -> list[Tensor]:
        carried = len(tensors) - num_scan_inputs
        scanned = [
            move_axis(x, setting(scan_input_axes, i), 0) for i, x in enumerate(tensors[carried:])
        ]
        length, backwards = scanned[0].shape[0], scan_input_directions or directions
        builder.require(
            all_of(*(equal(x.shape[0], length) for x in scanned)), "its sequences differ in length"
        )

        def step(number: Size, state: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            items = [
                pick(x, 0, select(setting(backwards, i), length - 1 - number, number))
                for i, x in enumerate(scanned)
            ]
            results = _tensors(_iteration(node, body, number, [*state, *items]))
            return results[:carried], results[carried:]

        together = _steps_per_iteration(body, length)

        def steps(turn: Size, state: list[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
            emitted = []
            for i in range(together):
                state, items = step(turn * together + i, state)
                emitted.append(items)
            return going, state, [stack(parts, 0) for parts in zip(*emitted, strict=True)]

        results = repeat(builder, length // together, True, list(tensors[:carried]), steps)
        stacked = [checked_reshape(x, (length, *x.shape[2:])) for x in results[carried:]]
        ordered = [
            _reversed(x) if setting(scan_output_directions, i) else x for i, x in enumerate(stacked)
        ]
        return [
            *results[:carried],
            *(move_axis(x, 0, setting(scan_output_axes, i)) for i, x in enumerate(ordered)),
        ]

    if node.opset >= 9:
        return tuple(scan(inputs))
    # In opset 8, everything had a batch axis.
    if inputs[0] is not None:
        raise Unsupported(
            "sequence_lens is not supported", "Export the model with opset 9 or later."
        )
    batch = inputs[1].shape[0]
    builder.require(
        all_of(*(equal(x.shape[0], batch) for x in inputs[1:])), "its inputs differ in batch size"
    )
    return tuple(
        repeat(
            builder,
            batch,
            True,
            [],
            lambda item, _: (going, [], scan([pick(x, 0, item) for x in inputs[1:]])),
        )
    )


OPERATORS = {"If": _if, "Loop": _loop, "Scan": _scan}
