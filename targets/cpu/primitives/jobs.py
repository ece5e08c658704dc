"""Loops whose iterations go to the threads of the pool."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.ir.expressions import Expr
from targets.tir.evaluation import as_index
from targets.tir.scalars import select

# Below this many operations on vectors, handing work to another thread costs more than it saves.
MIN_PARALLEL_WORK = 2048


def expecting_jobs(count: Expr) -> Expr:
    """TVM does not tell the pool how many iterations a parallel loop has. This call does."""
    return tirx.call_extern("int32", "tvmp_expect_jobs", as_index(count))


@contextmanager
def jobs(count: Expr, is_worth_threads: bool | Expr = True) -> Iterator[Expr]:
    """`is_worth_threads` may be known only in the run."""
    if is_worth_threads is False or (isinstance(count, int) and count == 1):
        with T.serial(count) as job:
            yield job
        return
    T.evaluate(expecting_jobs(select(is_worth_threads, count, 1)))  # One job stays on its thread.
    with T.parallel(count) as job:
        yield job
