"""Single layers in int8 or with weights in blocks, whose results are exact."""

import numpy as np

from targets.ir.blocks.weights import packed_codes
from tests.support.cuda.choosing import eighths
from tests.support.models import parse_model


def steps(rng, dtype, *shape):
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def random_int8_layer(rng):
    """A convolution in one to three dimensions and either layout, with some epilogue, and inputs."""
    dtype, rank = rng.choice(["uint8", "int8"]), rng.choice([1, 2, 2, 2, 3]).item()
    groups = rng.choice([1, 1, 1, 2, 16])
    channels = groups * rng.choice([1, 3, 8, 16, 24] if groups > 1 else [1, 3, 6, 16, 40, 64, 272])
    filters = groups * rng.choice([1, 2, 8] if groups > 1 else [1, 7, 32, 72, 128])
    taps = rng.integers(1, 4, rank) if rng.integers(3) else np.ones(rank, int)
    strides, dilations = rng.choice([1, 1, 2], (2, rank))
    sizes = (taps - 1) * dilations + rng.integers(1, 24 // rank, rank)
    pads = rng.integers(np.tile(taps, 2))
    axes, is_last = [*range(2, rank + 2)], rng.integers(4) > 0
    shape = [*sizes.tolist(), int(channels)] if is_last else [int(channels), *sizes.tolist()]
    before, after = [0, rank + 1, *range(1, rank + 1)], [0, *axes, 1]
    if not is_last:
        before = after = [0, 1, *axes]
    ending = rng.choice([
        "r = Identity(sums)",
        "f = Cast <to = 1> (sums)  r = Mul(f, scales)",
        "f = Cast <to = 1> (sums)  m = Mul(f, scales)  r = QuantizeLinear(m, step, zero)",
        "f = Cast <to = 1> (sums)  m = Mul(f, scales)  p = Relu(m)  q = QuantizeLinear(p, step)"
        "  d = DequantizeLinear(q, step)  a = Add(d, m)  r = QuantizeLinear(a, step, zero)",
    ])  # fmt: skip
    depth, batch = channels // groups * taps.prod(), rng.integers(1, 4)
    model = parse_model(
        f"""g ({dtype}[{rng.choice([batch, "n"])},{",".join(map(str, shape))}] x) => (y) {{
            first = Transpose <perm = {before}> (x)
            sums = ConvInteger <pads = {pads.tolist()}, strides = {strides.tolist()},
                dilations = {dilations.tolist()}, group = {groups}> (first, w, zero)
            {ending}
            y = Transpose <perm = {after}> (r) }}""",
        w=steps(rng, "int8", filters, channels // groups, *taps),
        zero=steps(rng, dtype) * np.array(rng.integers(4) > 0, dtype),
        scales=(2.0 ** -rng.integers(3, size=(filters, *[1] * rank))).astype("f"),
        step=np.float32(2 ** (6 + int(np.log2(depth)) // 2)),
    )
    return model, {"x": steps(rng, dtype, batch, *shape)}


def packed_layer(rng, rows, depth, filters, bits, block, zeros=None, scales="float16"):
    """A MatMulNBits with a bias, and the function that it computes, in float64.

    With `scales` of float16 they are powers of two, so that every weight is exact in any precision.
    """
    blocks = -(-depth // block)
    codes = rng.integers(2**bits, size=(filters, blocks, block))
    factors = 2.0 ** -rng.integers(4, 7, (filters, blocks))
    factors = (factors if scales == "float16" else factors * rng.uniform(1, 2)).astype("f")
    zero = rng.integers(2**bits, size=factors.shape) if zeros else np.full(1, 2 ** (bits - 1))
    zero = zero / 2 if zeros == "float" else zero
    given = {"z": zero.astype("f") if zeros == "float" else packed_codes(zero, bits)}
    model = parse_model(
        f"""g (float[{rows},{depth}] x) => (y) {{
            p = com.microsoft.MatMulNBits
                <K = {depth}, N = {filters}, bits = {bits}, block_size = {block}>
                (x, codes, scales{", z" if zeros else ""})
            y = Add(p, bias) }}""",
        codes=packed_codes(codes, bits), scales=factors, bias=(bias := eighths(rng, filters)),
        **(given if zeros else {}),
    )  # fmt: skip
    weights = ((codes - zero[..., None]) * factors[..., None]).reshape(filters, -1)[:, :depth]
    return model, lambda x: {"y": (x.astype("d") @ weights.T + bias).astype("f")}


def random_packed_layer(rng):
    """A `packed_layer`, and inputs for it."""
    counts = rng.choice([1, 2, 4, 5, 8, 9, 16, 17, 70, 200], rng.choice([1, 3]), replace=False)
    depth, filters = rng.choice([5, 32, 100, 192, 576, 1030]), rng.choice([1, 16, 37, 96, 200])
    bits, block = rng.choice([2, 4, 4, 8]).item(), rng.choice([16, 32, 32, 64, 256]).item()
    rows, zeros = counts[0] if len(counts) == 1 else "n", rng.choice([None, "uint8", "float"])
    model, expected = packed_layer(rng, rows, depth, filters, bits, block, zeros)
    return model, expected, [eighths(rng, count, depth) for count in counts]
