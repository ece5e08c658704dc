"""The rotary embedding of onnxruntime's operators."""

from pipeline.importer.operators.tensor.indexing import take
from pipeline.importer.tensors.kernels import compute, require_entries, require_none
from pipeline.importer.tensors.layout import concat, expand, flatten, narrow, reshape
from pipeline.importer.tensors.sizes import key_of
from pipeline.importer.tensors.tensor import Tensor
from targets.tir.scalars import Scalar, all_of, any_of, as_expression, clamp, equal, smaller


def rotated(
    x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: int, width: int = 0
) -> Tensor:
    """Turn the first `width` features of each head, in pairs. `positions` is [batch, position]."""
    builder, (batch, heads, count, features) = x.builder, x.shape
    half = width // 2 or cos.static(1, "the rotary size")
    builder.require(
        all_of(2 * half <= features, half <= cos.shape[1], half <= sin.shape[1]),
        "its tables do not match its heads",
    )
    cos, sin = _rows_at(positions, (batch, count), cos, sin, half)
    pair = (half, 2) if interleaved else (2, half)
    pairs = reshape(narrow(x, 3, 0, 2 * half), (batch, heads, count, *pair))

    def element(row: Scalar, head: Scalar, position: Scalar, *index: Scalar) -> Scalar:
        side, turn = index[::-1] if interleaved else index
        partner = (turn, 1 - side) if interleaved else (1 - side, turn)
        other = pairs[(row, head, position, *partner)]
        sign = as_expression(2 * side - 1, x.dtype)
        own = pairs[(row, head, position, *index)]
        return own * cos[row, position, turn] + other * (sin[row, position, turn] * sign)

    turned = flatten(compute(builder, "rotate", pairs.shape, element), 1, 2, 3)
    return concat([turned, narrow(x, 3, 2 * half, features - 2 * half)], 3)


def _rows_at(
    positions: Tensor, shape: tuple[Scalar, Scalar], cos: Tensor, sin: Tensor, half: int
) -> list[Tensor]:
    """Every layer turns by the same angles, so they are checked and looked up once."""
    builder, rows = positions.builder, smaller(cos.shape[0], sin.shape[0])

    def look_up() -> list[Tensor]:
        complaint = "a position is negative, or beyond the rotary tables"
        builder.require(positions.rank == 2, "its positions are not [batch, position]")
        pairs = zip(positions.shape, shape, strict=True)
        fits = (any_of(equal(own, 1), equal(own, size)) for own, size in pairs)
        builder.require(all_of(*fits), "its positions do not match its input")
        each = expand(positions, shape)

        def position(index: tuple[Scalar, ...]) -> Scalar:
            return as_expression(each[index], "int64")

        require_entries(builder, rows, shape, complaint)
        require_none(
            builder, shape, lambda *i: any_of(position(i) < 0, position(i) >= rows), complaint
        )
        return [
            take(narrow(table, 1, 0, half), 0, shape, lambda i: clamp(position(i), 0, rows - 1))
            for table in (cos, sin)
        ]

    return list(builder.once(("angles", positions, cos, sin, half, *map(key_of, shape)), look_up))
