"""Between [batch, position, feature] and [batch, head, position, feature]."""

from pipeline.importer.tensors.layout import checked_reshape, flatten, transpose
from pipeline.importer.tensors.tensor import Tensor


def split_heads(x: Tensor, heads: int) -> Tensor:
    x.builder.require(x.rank == 3 and heads > 0, "its inputs are not [batch, position, feature]")
    return transpose(checked_reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def merge_heads(x: Tensor) -> Tensor:
    return flatten(transpose(x, (0, 2, 1, 3)), 1, 2)
