"""Translate one PTX instruction to C++. Control flow and warp instructions are here."""

from collections import Counter
from collections.abc import Callable

from targets.cuda.emulator.float_instructions import (
    FLOAT_TRANSLATORS,
    convert,
    set_predicate,
    set_value,
)
from targets.cuda.emulator.integer_instructions import INTEGER_TRANSLATORS, move
from targets.cuda.emulator.matrix_instructions import MATRIX_TRANSLATORS
from targets.cuda.emulator.memory_instructions import MEMORY_TRANSLATORS
from targets.cuda.emulator.operands import Decoded, elements, identifier, is_float, read, write
from targets.cuda.emulator.ptx import Instruction

# After one of these, the next instruction may not run.
LEAVES_BLOCK = frozenset({"bra", "brx", "call", "exit", "ret", "trap"})


def _branch(op: Decoded) -> str:
    op.take("uni")
    return f"goto {identifier(op.operands[0])};"


def _indexed_branch(op: Decoded) -> str:
    op.require("idx")
    op.take("uni")
    return f"goto *{identifier(op.operands[1])}[{read(op.operands[0], 'u32')}];"


def _return(op: Decoded) -> str:
    op.take("uni")
    return "return;"


def _call(op: Decoded) -> str:
    """Arguments and results are `.param` variables, so each is passed as its address."""
    op.take("uni")
    (callee,) = (operand for operand in op.operands if not operand.startswith("("))
    names = [name for operand in op.operands if operand != callee for name in elements(operand)]
    return f"{identifier(callee)}({','.join(['thread', *map(identifier, names)])});"


def _barrier(op: Decoded) -> str:
    op.take("cta")
    op.take("aligned")
    if op.take("red"):
        return _reducing_barrier(op)
    op.require("sync")
    if op.take("warp"):
        return f"emulator_sync_warp({read(op.operands[0], 'u32')});"
    if op.operands != ("0",):
        raise op.unknown()
    return "emulator_sync_block();"


def _reducing_barrier(op: Decoded) -> str:
    if len(op.operands) != 3 or op.operands[1] != "0":
        raise op.unknown()
    outcomes = {"popc": "votes.yes", "or": "votes.yes!=0", "and": "votes.no==0"}
    outcome = op.result(outcomes[op.require(*outcomes)])
    return f"Votes votes=emulator_poll_block({read(op.operands[2], 'pred')});{outcome}"


def _shuffle(op: Decoded) -> str:
    op.require("sync")
    mode = op.require("up", "down", "bfly", "idx").title()
    value, _, in_range = op.operands[0].partition("|")
    call = f"shuffle(thread,Shuffle::k{mode},{','.join(op.sources(4))},valid)"
    return f"pred valid;{write(value, 'u32', call)}{write(in_range or '_', 'pred', 'valid')}"


def _vote(op: Decoded) -> str:
    op.require("sync")
    outcomes = {"ballot": "yes", "any": "yes!=0", "all": "no==0", "uni": "yes==0||no==0"}
    outcome = outcomes[op.require(*outcomes)]
    condition, mask = read(op.operands[1], "pred"), read(op.operands[2], "u32")
    return f"u32 yes,no;vote({condition},{mask},yes,no);{op.result(outcome)}"


def _select(op: Decoded) -> str:
    a, b, _ = op.sources(3)
    return op.result(f"{read(op.operands[3], 'pred')}?{a}:{b}")


_FOR_ANY_TYPE: dict[str, Callable[[Decoded], str]] = {
    **MATRIX_TRANSLATORS,
    **MEMORY_TRANSLATORS,
    "activemask": lambda op: op.result("emulator_active_lanes(__COUNTER__)"),
    "bar": _barrier,
    "barrier": _barrier,
    "bra": _branch,
    "brx": _indexed_branch,
    "call": _call,
    "cvt": convert,
    "exit": lambda op: "emulator_exit();",
    "mov": move,
    "ret": _return,
    "selp": _select,
    "set": set_value,
    "setp": set_predicate,
    "shfl": _shuffle,
    "trap": lambda op: 'emulator_fault("the kernel trapped");',
    "vote": _vote,
}


def translate_instruction(instruction: Instruction) -> tuple[str, Counter[str]]:
    """The C++ statements, without the guard, and what they add to the counters."""
    op = Decoded(instruction)
    by_type = FLOAT_TRANSLATORS if op.kinds and is_float(op.kind) else INTEGER_TRANSLATORS
    translator = _FOR_ANY_TYPE.get(op.name) or by_type.get(op.name)
    if translator is None:
        raise op.unknown()
    code = translator(op)
    if op.modifiers:
        raise op.unknown()
    return code, op.counts
