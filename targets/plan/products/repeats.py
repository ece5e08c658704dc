"""Let a matmul read repeated matrices where they lie, as grouped heads repeat keys and values.

Exporters broadcast, tile or gather the heads, and then merge axes, which strides cannot express.
So such a reshape stays a formula, and a matrix's start is computed from the head's number.
"""

from collections.abc import Container, Mapping, Sequence

from tvm import relax

from targets.graph.nodes import Graph, Node
from targets.ir.dtypes import INDEX
from targets.ir.indexing import own_axes, product, size_hint, split, stride_along
from targets.ir.matmul_tasks import Matrix
from targets.ir.strided import Strided
from targets.ir.terms import Axis, Binary, Op, Shape, Value
from targets.plan.buffers import BufferPlanner
from targets.plan.formulas import Formula
from targets.plan.inlining import Inliner


def only_feeds_matmuls(
    node: Node, graph: Graph, formulas: Mapping[Node, Formula], fused: Container[Node]
) -> bool:
    """Whether it is only moved or scaled on its way to matmuls of two computed matrices."""

    def leads_there(user: Node) -> bool:
        formula = formulas.get(user)
        if user in fused or not (formula or user.op == "reshape"):
            return False
        if formula and formula.moved_read is None:
            return formula.kind == "matmul"
        return only_feeds_matmuls(user, graph, formulas, fused)

    return bool(graph.users[node.var]) and all(map(leads_there, graph.users[node.var]))


def is_repeated(buffers: BufferPlanner, var: relax.Expr) -> bool:
    """Whether it has more elements than the value that it is moved from."""
    source = buffers.moves_before(var)[1]
    shape = buffers.shape(source)
    if isinstance(found := buffers.of(source), Strided):
        shape = tuple(n for n, stride in zip(shape, found.strides, strict=True) if stride != 0)
    return size_hint(product(buffers.shape(var)), least=2) > size_hint(product(shape), least=2)


def index_before_reshape(shape: Shape, wanted: Shape) -> list[Value]:
    """The old index, in terms of the new axes. Those at either end that keep their size stay."""
    axes, front, back, most = own_axes(wanted), 0, 0, min(len(shape), len(wanted))
    while back < most and shape[-1 - back] == wanted[-1 - back]:
        back += 1
    while front + back < most and shape[front] == wanted[front]:
        front += 1
    flat: Value = 0
    for position in range(front, len(wanted) - back):
        flat = flat * wanted[position] + axes[position]
    sizes, middle = shape[front : len(shape) - back], list[Value]()
    for position, size in enumerate(sizes):
        index, step = flat, product(sizes[position + 1 :])
        if step != 1:
            index = Binary(Op.DIVIDE, INDEX, index, step)
        if product(sizes[:position]) != 1:
            index = Binary(Op.REMAINDER, INDEX, index, size)
        middle.append(0 if size == 1 else index)
    return [*axes[:front], *middle, *axes[len(wanted) - back :]]


def repeated_matrix(
    buffers: BufferPlanner, var: relax.Expr, batch: Sequence[Axis | int], inliner: Inliner
) -> tuple[Matrix, float] | None:
    """Where a repeated factor of a matmul lies, and the constant that it has been scaled by.

    None unless its rows and columns are at equal steps there.
    """
    (moves, source), shape = buffers.moves_before(var), buffers.shape(var)
    if not is_repeated(buffers, var) or all(f.is_view or f.scale for _, f in moves):
        return None
    row, column = Axis("row", shape[-2]), Axis("column", shape[-1])
    own = (*batch[len(batch) + 2 - len(shape) :], row, column)
    tensor = buffers.stored(source)

    def address(inliner: Inliner) -> Value:
        index = tuple[Value, ...](0 if n == 1 else i for i, n in zip(own, shape, strict=True))
        for _, formula in moves:
            index = inliner.index_of_read(formula, index)
        return tensor.address(index)

    # A spare inliner takes the first look, since any table that it reads becomes a parameter.
    if any(stride_along(address(buffers.inliner(var)), axis) is None for axis in (row, column)):
        return None
    whole, scale = address(inliner), 1.0
    down, across = (stride_along(whole, axis) or 0 for axis in (row, column))
    for each, formula in moves:
        inliner.inlined[each] += 1
        scale *= formula.scale or 1.0
    start = split(split(whole, row)[1], column)[1]
    return Matrix(inliner.parameter(tensor.buffer), start, down, across), scale
