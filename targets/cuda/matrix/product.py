"""Products of two computed matrices, with any strides."""

import functools
import math
from collections.abc import Iterator

from targets.arithmetic import Arithmetic, Expr
from targets.convolution import ceil_div
from targets.cuda.matrix.feeds import Feed
from targets.cuda.matrix.finishing import Destination, matrix_results, strides_in
from targets.cuda.matrix.gemm import blocks, scratch_for
from targets.cuda.matrix.loading import StridedSource, limit_unless_whole
from targets.cuda.matrix.tiling import Problem, Tiling, ranked_tilings
from targets.cuda.spec import CudaSpec
from targets.evaluation import Evaluator
from targets.loops import Candidate, Kernel, kernel_function, positions
from targets.matrix_tasks import AttentionTask, Matrix, ProductTask
from targets.symbols import in_kernel
from targets.terms import Size, iterations, nominal


def feed_of(task: ProductTask | AttentionTask, matrix: Matrix, columns: Size) -> Feed:
    return Feed.of_matrix(matrix, task.parameters[matrix.parameter].dtype, columns, task.precision)


def tiles_of(
    matrix: Matrix,
    evaluator: Evaluator,
    corner: tuple[Expr, Expr],
    advance: tuple[int, int],
    limits: tuple[Expr, Expr],
) -> StridedSource:
    buffer, start = evaluator.buffers[matrix.parameter], evaluator.value(matrix.start)
    down, across = strides_in(matrix, buffer)
    return StridedSource(buffer, start, down, across, corner, advance, limits)


def rows_from(
    matrix: Matrix, evaluator: Evaluator, corner: tuple[Expr, Expr], sizes: tuple[Size, Size]
) -> Destination:
    """The result is the last buffer."""
    results = matrix_results(matrix, evaluator.buffers[-1], evaluator.value(matrix.start), sizes[1])
    (top, first), (rows, columns) = corner, map(in_kernel, sizes)
    along_rows = matrix.column_stride != 1
    return Destination(results, lambda r: (top + r, top + r < rows), first, columns, along_rows)


def product_candidates(task: ProductTask, gpu: CudaSpec) -> Iterator[Candidate]:
    problem = Problem(
        iterations(task.batch),
        nominal(task.rows),
        nominal(task.columns),
        nominal(task.depth),
        feed_of(task, task.left, task.depth),
        feed_of(task, task.right.transposed, task.depth),
        has_fixed_depth=isinstance(task.depth, int),
    )
    for tiling in ranked_tilings((problem,), gpu):
        yield Candidate(tiling.name, functools.partial(_kernel, task, tiling, gpu))


def _kernel(task: ProductTask, tiling: Tiling, gpu: CudaSpec) -> Kernel:
    shape, scratch = tiling.shape, scratch_for(tiling)
    rows, columns, depth = map(in_kernel, (task.rows, task.columns, task.depth))
    count = in_kernel(math.prod(each.extent for each in task.batch))

    def emit(buffers: list[Expr]) -> None:
        grid = ceil_div(rows, shape.rows), ceil_div(columns, shape.columns)
        with blocks(tiling, gpu, count, *grid) as block:
            evaluator = Evaluator(Arithmetic("local"), buffers).at(
                positions(block.item, task.batch)
            )
            corner = block.row_tile * shape.rows, block.column_tile * shape.columns
            deepest = limit_unless_whole(depth, tiling.depth)
            left, right = (
                tiles_of(matrix, evaluator, (first, 0), (0, tiling.depth), (limit, deepest))
                for matrix, first, limit in (
                    (task.left, corner[0], limit_unless_whole(rows, shape.rows)),
                    (task.right.transposed, corner[1], limit_unless_whole(columns, shape.columns)),
                )
            )
            to = rows_from(task.result, evaluator, corner, (task.rows, task.columns))
            block.compute(left, right, depth, buffers[-2], to)

    function = kernel_function(task, emit, extra=scratch.parameters if scratch else ())
    return Kernel("product" + "_split" * bool(scratch), function, scratch=scratch)
