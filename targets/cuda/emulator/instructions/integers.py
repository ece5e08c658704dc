"""Integer, logical and bit instructions. The functions named here are in native/integers.h."""

from collections.abc import Callable

from targets.cuda.emulator.instructions.operands import Decoded, bits_of, elements, read, write

# Sums and products are taken in 64 unsigned bits and cut down, so that overflow wraps.
_PLAIN = {
    "abs": (1, "({0}<0?0-u64({0}):u64({0}))"),
    "and": (2, "{0}&{1}"),
    "brev": (1, "reverse_bits({0})"),
    "cnot": (1, "!{0}"),
    "div": (2, "quotient({0},{1})"),
    "max": (2, "({0}<{1}?{1}:{0})"),
    "min": (2, "({0}<{1}?{0}:{1})"),
    "neg": (1, "0-u64({0})"),
    "or": (2, "{0}|{1}"),
    "prmt": (3, "permute_bytes({0},{1},{2})"),
    "rem": (2, "remainder_of({0},{1})"),
    "xor": (2, "{0}^{1}"),
    "lop3": (4, "truth_table({0},{1},{2},{3})"),
}


def _plain(op: Decoded) -> str:
    count, template = _PLAIN[op.name]
    return op.result(template.format(*op.sources(count)))


def _sum(op: Decoded, a: str, b: str, subtract: bool = False) -> str:
    """`addc`, `subc` and `madc` take the carry flag in; `.cc` sets it."""
    takes_carry, sets_carry = op.name.endswith("c"), op.take("cc")
    if not takes_carry and not sets_carry:
        return op.result(f"u64({a}){'-' if subtract else '+'}u64({b})")
    unsigned, sign = f"u{bits_of(op.kind)}", "-" if subtract else "+"
    carried = "warp.carry[lane]" if takes_carry else "0"
    total = f"u128({unsigned}({a})){sign}{unsigned}({b}){sign}{carried}"
    carry = f"if(IS_ACTIVE)warp.carry[lane]=(sum>>{bits_of(op.kind)})&1;" if sets_carry else ""
    return f"u128 sum={total};{carry}{op.result('sum')}"


def _add(op: Decoded) -> str:
    a, b = op.sources(2)
    return _sum(op, a, b, subtract=op.name.startswith("sub"))


def _multiply(op: Decoded) -> str:
    part, bits = op.require("lo", "hi", "wide"), bits_of(op.kind)
    wide = f"{op.kind[0]}{2 * bits}"
    a, b = op.sources(2 if op.name == "mul" else 3)[:2]
    exact = f"{wide}({a})*{wide}({b})"
    product = {"lo": f"u64({a})*u64({b})", "hi": f"({exact})>>{bits}", "wide": exact}[part]
    kind = wide if part == "wide" else op.kind
    if op.name == "mul":
        return op.result(product, kind)
    addend = read(op.operands[3], kind)
    if part == "wide":
        return op.result(f"u64({product})+u64({addend})", kind)
    return _sum(op, product, addend)


def _not(op: Decoded) -> str:
    return op.result(("!" if op.kind == "pred" else "~") + op.sources(1)[0])


def _shift(op: Decoded) -> str:
    function = "shift_left" if op.name == "shl" else "shift_right"
    return op.result(f"{function}({op.sources(2)[0]},{read(op.operands[2], 'u32')})")


def _funnel_shift(op: Decoded) -> str:
    low, high, count = op.sources(3)
    count = f"({count}&31)" if op.require("wrap", "clamp") == "wrap" else f"({count}<32?{count}:32)"
    joined = f"(u64({high})<<32|{low})"
    return op.result(
        f"{joined}<<{count}>>32" if op.require("l", "r") == "l" else f"{joined}>>{count}"
    )


def _bit_field(op: Decoded) -> str:
    values = op.sources(3 if op.name == "bfe" else 4)[:-2]
    place = [read(operand, "u32") for operand in op.operands[-2:]]
    function = "extract_field" if op.name == "bfe" else "insert_field"
    return op.result(f"{function}({','.join(values + place)})")


def _count_bits(op: Decoded) -> str:
    (value,) = op.sources(1)
    if op.name == "popc":
        return op.result(f"__builtin_popcountll({value})", "u32")
    if op.name == "clz":
        return op.result(f"leading_zeros({value})", "u32")
    return op.result(f"find_top_bit({value},{int(op.take('shiftamt') is not None)})", "u32")


def _dot(op: Decoded) -> str:
    """Four bytes by four bytes, or two halves by the low or high two bytes."""
    a, b, c = op.sources(3, "u32")
    a_sign, b_sign = (kind[0] for kind in op.kinds)
    terms, first = (4, 0) if op.name == "dp4a" else (2, 2 * (op.require("lo", "hi") == "hi"))
    width, op.operations = 32 // terms, 2 * terms
    products = (
        f"s64({a_sign}{width}({a}>>{i * width}))*{b_sign}8({b}>>{8 * (first + i)})"
        for i in range(terms)
    )
    return op.result(f"{c}+{'+'.join(products)}", "u32")


def pack_saturated(op: Decoded) -> str:
    """`cvt.pack`: two clamped integers, the first of them higher, below a third one's low bits."""
    op.require("sat")
    kind = op.kinds[0]
    if op.kinds[1:] != (["s32", "b32"] if kind in ("s8", "u8") else ["s32"]) or bits_of(kind) > 16:
        raise op.unknown()
    bits, (a, b, *rest) = bits_of(kind), op.sources(len(op.kinds), "s32")
    high, low = (f"u32(u{bits}(clamp_to<{kind}>({x})))" for x in (a, b))
    return op.result("|".join([f"{high}<<{bits}", low, *(f"u32({c})<<16" for c in rest)]), "u32")


def move(op: Decoded) -> str:
    """A copy, or a packing or unpacking of a vector's parts."""
    target, source = (elements(operand) for operand in op.operands)
    width = bits_of(op.kind) // max(len(target), len(source))
    if len(target) > 1:
        parts = (write(part, f"u{width}", f"whole>>{i * width}") for i, part in enumerate(target))
        return f"u64 whole={op.sources(1)[0]};{''.join(parts)}"
    if len(source) > 1:
        parts = (f"u64({read(part, f'u{width}')})<<{i * width}" for i, part in enumerate(source))
        return op.result("|".join(parts))
    return op.result(read(source[0], op.kind))


INTEGER_TRANSLATORS: dict[str, Callable[[Decoded], str]] = {
    **dict.fromkeys(_PLAIN, _plain),
    **dict.fromkeys(("add", "addc", "sub", "subc"), _add),
    **dict.fromkeys(("mul", "mad", "madc"), _multiply),
    **dict.fromkeys(("shl", "shr"), _shift),
    **dict.fromkeys(("bfe", "bfi"), _bit_field),
    **dict.fromkeys(("popc", "clz", "bfind"), _count_bits),
    **dict.fromkeys(("dp2a", "dp4a"), _dot),
    "not": _not,
    "shf": _funnel_shift,
}
