"""A block's arithmetic on the tiles of one step, by single warps or by warpgroups."""

from dataclasses import dataclass

from targets.cuda.device import call, named, pointer, registers
from targets.cuda.gemm.bulk_loading import BulkLoader
from targets.cuda.gemm.finishing import warp_corner
from targets.cuda.gemm.loading import Loader, SharedTiles
from targets.cuda.gemm.pipelining import Pipeline
from targets.cuda.tiling.gemm import Tiling
from targets.ir.expressions import Buffer, Expr


@dataclass(frozen=True)
class Resident:
    """A left matrix that is in shared memory as a whole. `layout` names its type in C++."""

    layout: str
    start: Expr


@dataclass(frozen=True)
class Factors:
    left: SharedTiles | Resident
    right: SharedTiles
    right_loader: Loader | BulkLoader
    right_is_rounded: bool


class WarpProducts:
    def __init__(self, tiling: Tiling, factors: Factors, thread: Expr) -> None:
        self._tiling, self._factors = tiling, factors
        self._layouts = factors.left.layout, factors.right.layout
        self._sums = registers(tiling.shape.sums, tiling.instruction.accumulator, fill=0)
        self._top, self._first = warp_corner(tiling.shape, thread)

    def summed(self, pipeline: Pipeline) -> Buffer:
        """The thread's sums over all the steps."""
        pipeline.run(self._multiply)
        return self._sums

    def _multiply(self, step: Expr, slot: Expr) -> None:
        shape, factors = self._tiling.shape, self._factors
        multiply = named(
            "multiply", named(self._tiling.arithmetic), shape.down, shape.across, *self._layouts,
            factors.right_is_rounded,
        )  # fmt: skip
        right = factors.right.at(slot)
        call(multiply, pointer(self._sums), *self._left(step, slot), right, self._first)

    def _left(self, step: Expr, slot: Expr) -> tuple[Expr, Expr, Expr]:
        """The matrix, the warp's first row, and the chunks that come before this step's."""
        left = self._factors.left
        if isinstance(left, Resident):
            return left.start, self._top, step * self._tiling.chunks
        return left.at(slot), self._top, 0


class WarpgroupProducts(WarpProducts):
    def summed(self, pipeline: Pipeline) -> Buffer:
        tiling = self._tiling
        self._running = (
            registers(tiling.shape.sums, fill=0) if tiling.is_compensated else self._sums
        )
        pipeline.run_in_background(self._prepare, self._start, self._finish_step)
        if tiling.lag:
            self._finish_all()
        return self._sums

    def _corrections(self, step: Expr) -> Expr:
        """Their tiles come after the right ones, and are used in turn."""
        tiling = self._tiling
        return self._factors.right.at(tiling.slots + step % tiling.correction_slots)

    def _prepare(self, step: Expr, slot: Expr) -> None:
        if self._tiling.is_compensated:
            assert isinstance(self._factors.right_loader, Loader)
            self._factors.right_loader.correct(slot, self._corrections(step))

    def _start(self, step: Expr, slot: Expr) -> None:
        tiling, across, sums = self._tiling, self._tiling.shape.across, pointer(self._running)
        (left, top, skipped), right = self._left(step, slot), self._factors.right.at(slot)
        if tiling.reads_left_in_place:
            start = named("start_from_tiles", named(tiling.arithmetic), across, *self._layouts)
            call(start, sums, left, top, right, self._first)
        else:
            start = named("start_from_registers", named(tiling.arithmetic), across, *self._layouts)
            fine = self._corrections(step) if tiling.is_compensated else right
            call(start, sums, left, top, skipped, right, fine, self._first)

    def _finish_step(self) -> None:
        tiling = self._tiling
        if tiling.lag:
            return call(named("wait_for_products", tiling.lag))
        self._finish_all()
        if tiling.is_compensated:
            call(named("add_step", tiling.shape.sums), pointer(self._sums), pointer(self._running))

    def _finish_all(self) -> None:
        call(named("finish_products", self._tiling.shape.sums), pointer(self._running))
