"""The running total of a reduction.

A float32 sum loses digits as it outgrows its terms, and stops growing at 2**24 times their size.
So a long one is taken in runs, whose sums are added in float64.
"""

from tvm import tirx

from targets.ir.expressions import Expr, type_of
from targets.ir.indexing import volume
from targets.ir.terms import Op, Reduce
from targets.tir.arithmetic import Arithmetic
from targets.tir.evaluation import accumulate
from targets.tir.loops import when

# A run of this many equal terms, which is the worst case, is off by about 1e-6. Silence in a sound
# gives such terms, and wav2vec2 magnifies the error of its first normalisation twenty times.
RUN = 64
# Up to this many terms, a sum of a fixed length is one run.
SHORT_SUM = 4096


class Total:
    """It has as many lanes as `arithmetic`, which share the reduction's steps `ways` ways."""

    def __init__(
        self, reduction: Reduce, start: Expr, arithmetic: Arithmetic, ways: int = 1
    ) -> None:
        self._reduction, self._arithmetic = reduction, arithmetic
        self._total = arithmetic.cell(reduction.dtype)
        self._total.set(arithmetic.splat(start))
        length = volume(reduction.over)
        is_short = isinstance(length, int) and length <= SHORT_SUM * ways
        self._is_in_runs = (reduction.op, reduction.dtype) == (Op.ADD, "float32") and not is_short
        if self._is_in_runs:
            self._runs, self._count = arithmetic.cell("float64"), arithmetic.scalars.cell("int32")
            self._runs.set(arithmetic.constant(0, "float64"))
            self._count.set(tirx.const(0, "int32"))

    def add(self, value: Expr) -> None:
        accumulate(self._total, self._reduction, value)
        if self._is_in_runs:
            self._count.set(self._count.get() + 1)
            with when(self._count.get() == RUN):
                self._runs.set(self._wide_total())
                self._total.set(self._arithmetic.constant(0))
                self._count.set(tirx.const(0, "int32"))

    def get(self) -> Expr:
        total = self._total.get()
        if not self._is_in_runs:
            return total
        return self._arithmetic.materialize(tirx.Cast(type_of(total), self._wide_total()))

    def _wide_total(self) -> Expr:
        runs = self._runs.get()
        return runs + tirx.Cast(type_of(runs), self._total.get())
