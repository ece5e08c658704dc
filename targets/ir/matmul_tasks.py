"""The tasks that multiply two computed matrices. A matmul with constant weights is a `ConvTask`."""

from dataclasses import dataclass

from targets.ir.dtypes import DType, TaskTypes
from targets.ir.formula_task import Parameter
from targets.ir.indexing import static, volume
from targets.ir.terms import Axis, Placeholder, Size, Value, terms_in


@dataclass(frozen=True)
class Matrix:
    """A matrix in a kernel's buffer. `start` depends on the position on the batch's axes."""

    parameter: int
    start: Value
    row_stride: Size
    column_stride: Size

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.parameter, self.start, self.column_stride, self.row_stride)


def _static(flops: Size) -> int | None:
    return flops if isinstance(flops, int) else None


@dataclass(frozen=True)
class MatmulTask:
    """result[rows, columns] = left[rows, depth] @ right[depth, columns] * scale"""

    parameters: tuple[Parameter, ...]
    batch: tuple[Axis, ...]
    rows: Size
    depth: Size
    columns: Size
    left: Matrix
    right: Matrix
    result: Matrix
    types: TaskTypes
    scale: float = 1.0

    @property
    def flops(self) -> int | None:
        return _static(2 * volume(self.batch) * self.rows * self.depth * self.columns)


def attention_leaves(dtype: DType, query: Axis, key: Axis) -> tuple[Placeholder, Placeholder]:
    """What the kernel computes for a query and a key: their dot product, and its softmax."""
    return Placeholder(dtype, "product", (query, key)), Placeholder(dtype, "share", (query, key))


@dataclass(frozen=True)
class KeyRange:
    """The keys that a query sees: from `first` up to `end`, which is no less.

    Both lie on the keys' axis, and neither falls from one query to the next.
    """

    first: Value
    end: Value


@dataclass(frozen=True)
class AttentionTask:
    """result = weight(softmax(score(queries @ keys))) @ values

    `score` is a term of the `logit`, such as a scale and a mask, and `weight` is a term of the
    `probability`. The keys are [depth, key], and the values [key, width]. A query's result is 0
    wherever `is_blank` holds.

    An attention over a cache has a `visible` range. Its kernel reads no key or value beyond the
    last query's range, and gives 0 for a query with no key to see. A `sink` is one more score in
    each softmax, whose share goes nowhere.
    """

    parameters: tuple[Parameter, ...]
    batch: tuple[Axis, ...]
    query: Axis
    key: Axis
    depth: Size
    width: Size
    queries: Matrix
    keys: Matrix
    values: Matrix
    result: Matrix
    score: Value
    weight: Value
    types: TaskTypes
    is_blank: Value | None = None
    visible: KeyRange | None = None
    sink: Value | None = None

    @property
    def group(self) -> Axis | None:
        """The last axis of the batch, if its heads all read the same keys and values."""
        if not self.batch or not isinstance((last := self.batch[-1]).extent, int):
            return None
        shared = terms_in((self.keys, self.values, self.visible))
        return None if any(last in term.axes for term in shared) else last

    @property
    def group_size(self) -> int:
        return static(self.group.extent) if self.group else 1

    @property
    def outside_group(self) -> tuple[Axis, ...]:
        """The other axes of the batch."""
        return self.batch[:-1] if self.group else self.batch

    @property
    def logit(self) -> Placeholder:
        return attention_leaves(self.types.accumulator, self.query, self.key)[0]

    @property
    def probability(self) -> Placeholder:
        return attention_leaves(self.types.accumulator, self.query, self.key)[1]

    @property
    def flops(self) -> int | None:
        if self.visible:  # It depends on how full the cache is.
            return None
        return _static(2 * volume((*self.batch, self.query, self.key)) * (self.depth + self.width))
