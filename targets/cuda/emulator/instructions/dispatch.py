"""Translate one PTX instruction to C++. Control flow and warp instructions are here."""

from collections.abc import Callable

from pipeline.errors import EmulatorError
from targets.cuda.emulator.instructions.floats import (
    FLOAT_TRANSLATORS,
    convert,
    set_predicate,
    set_value,
)
from targets.cuda.emulator.instructions.integers import INTEGER_TRANSLATORS, move, pack_saturated
from targets.cuda.emulator.instructions.memory import MEMORY_TRANSLATORS
from targets.cuda.emulator.instructions.operands import (
    Control,
    Decoded,
    Phases,
    is_float,
    read,
    write,
)
from targets.cuda.emulator.instructions.tensor_cores import MATRIX_TRANSLATORS
from targets.cuda.emulator.ptx import Instruction


def _offer(**values: str) -> str:
    """What a lane brings to a meeting. The names are those of native/warp.h."""
    return "".join(f"staged.rows[{row}][lane]={value};" for row, value in values.items())


def _barrier(op: Decoded) -> Phases:
    op.take("cta")
    op.take("aligned")
    if op.take("red"):
        return _reducing_barrier(op)
    op.require("sync")
    if op.take("warp"):
        return Phases(
            _offer(kOfferedMask=read(op.operands[0], "u32")), control=Control.WARP_BARRIER
        )
    if op.operands != ("0",):
        raise op.unknown()
    return Phases(control=Control.BLOCK_BARRIER)


def _reducing_barrier(op: Decoded) -> Phases:
    if len(op.operands) != 3 or op.operands[1] != "0":
        raise op.unknown()
    outcomes = {"popc": "warp.yes[lane]", "or": "warp.yes[lane]!=0", "and": "warp.no[lane]==0"}
    offer = _offer(kOfferedValue=read(op.operands[2], "pred"))
    outcome = op.result(outcomes[op.require(*outcomes)])
    return Phases(offer, after=outcome, control=Control.BLOCK_BARRIER)


def _shuffle(op: Decoded) -> Phases:
    op.require("sync")
    mode = op.require("up", "down", "bfly", "idx").title()
    target, _, in_range = op.operands[0].partition("|")
    value, selector, control, mask = op.sources(4)
    source = f"shuffled_lane(Shuffle::k{mode},lane,{selector},{control})"
    result = write(target, "u32", f"valid?warp.received[lane]:{value}")
    return Phases(
        _offer(kOfferedValue=value, kOfferedMask=mask, kWantedLane=source),
        after=f"pred valid={source}>=0;{result}{write(in_range or '_', 'pred', 'valid')}",
        control=Control.EXCHANGE,
    )


def _vote(op: Decoded) -> Phases:
    op.require("sync")
    outcomes = {"ballot": "yes", "any": "yes!=0", "all": "no==0", "uni": "yes==0||no==0"}
    outcome = op.result(outcomes[op.require(*outcomes)])
    condition, mask = read(op.operands[1], "pred"), read(op.operands[2], "u32")
    return Phases(
        _offer(kOfferedValue=condition, kOfferedMask=mask),
        after=f"u32 yes=warp.yes[lane],no=warp.no[lane];{outcome}",
        control=Control.EXCHANGE,
    )


def _elect(op: Decoded) -> Phases:
    """Any lane may be chosen. Here it is the first."""
    op.require("sync")
    leader, _, is_leader = op.operands[0].partition("|")
    results = write(leader, "u32", "first") + write(is_leader, "pred", "lane==first")
    return Phases(
        _offer(kOfferedValue="1", kOfferedMask=read(op.operands[1], "u32")),
        after=f"u32 first=__builtin_ctz(warp.yes[lane]|1u<<31);{results}",
        control=Control.EXCHANGE,
    )


def _select(op: Decoded) -> str:
    a, b, _ = op.sources(3)
    # Both are read first, or else the vector code would need masked loads.
    return f"auto a={a},b={b};" + op.result(f"{read(op.operands[3], 'pred')}?a:b")


_FOR_ANY_TYPE: dict[str, Callable[[Decoded], str | Phases]] = {
    **MATRIX_TRANSLATORS,
    **MEMORY_TRANSLATORS,
    "activemask": lambda op: op.result("lanes"),
    "bar": _barrier,
    "barrier": _barrier,
    "bra": lambda op: Phases(control=Control.BRANCH),
    "cvt": lambda op: pack_saturated(op) if op.take("pack") else convert(op),
    "elect": _elect,
    "exit": lambda op: Phases(control=Control.EXIT),
    "mov": move,
    "selp": _select,
    "set": set_value,
    "setp": set_predicate,
    "shfl": _shuffle,
    "trap": lambda op: Phases(once='emulator_fault("the kernel trapped",lanes);'),
    "vote": _vote,
}


def translate_instruction(form: Instruction) -> tuple[Phases, int]:
    """The C++, and the arithmetic operations that it does in each lane."""
    op = Decoded(form)
    by_type = FLOAT_TRANSLATORS if op.kinds and is_float(op.kind) else INTEGER_TRANSLATORS
    translator = _FOR_ANY_TYPE.get(op.name) or by_type.get(op.name)
    if translator is None:
        raise op.unknown()
    try:
        code = translator(op)
    except EmulatorError:  # Name the instruction, even if an operand is at fault.
        raise op.unknown() from None
    if op.modifiers:
        raise op.unknown()
    return Phases(after=code) if isinstance(code, str) else code, op.operations
