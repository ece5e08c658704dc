"""One PTX instruction as its translator sees it: modifiers to account for, and operands in C++."""

import re
from dataclasses import dataclass
from enum import IntEnum

from pipeline.errors import EmulatorError
from targets.cuda.emulator.ptx import Instruction

_TYPE = re.compile(r"[usb](8|16|32|64)|f(32|64)|tf32|b?f16(x2)?|pred")
# The C++ type that holds the bits of the PTX types that C++ lacks.
_CARRIERS = {"f16": "u16", "bf16": "u16", "f16x2": "u32", "bf16x2": "u32", "tf32": "u32"}


class Control(IntEnum):
    """As in native/kernel.h."""

    NEXT = 0
    BRANCH = 1
    EXIT = 2
    BLOCK_BARRIER = 3
    WARP_BARRIER = 4
    EXCHANGE = 5
    MBARRIER = 6


@dataclass(frozen=True)
class Phases:
    """C++ for an instruction that spans a warp. Any other is a plain string, which is `after`.

    `before` and `after` run in each lane, active or not, and `before` sets no registers. Between
    them the warp runs `once`, or else waits as `control` says.
    """

    before: str = ""
    once: str = ""
    after: str = ""
    control: Control = Control.NEXT


def cpp_type(kind: str) -> str:
    return _CARRIERS.get(kind, kind)


def bits_of(kind: str) -> int:
    return 1 if kind == "pred" else int(cpp_type(kind)[1:])


def is_float(kind: str) -> bool:
    return "f" in kind


def elements(operand: str) -> list[str]:
    """The parts of a vector or of an argument list; a scalar is its own only part."""
    return [part for part in operand.strip("{}()").split(",") if part]


def integer(text: str) -> int | None:
    if not re.fullmatch(r"-?(0[xX][\da-fA-F]+|0[bB][01]+|\d+)U?", text):
        return None
    digits = text.removesuffix("U")
    return int(digits, 8) if re.fullmatch(r"-?0\d+", digits) else int(digits, 0)


def read(operand: str, kind: str) -> str:
    """A C++ expression for the operand's value as this PTX type."""
    carrier = cpp_type(kind)
    if (number := integer(operand)) is not None:
        return f"{carrier}({number % 2**64}ull)" if not is_float(kind) else f"{carrier}({number})"
    if literal := re.fullmatch(r"0([fFdD])([\da-fA-F]{8}|[\da-fA-F]{16})", operand):
        width = 4 * len(literal[2])
        value = f"as<f{width}>(u{width}(0x{literal[2]}ull))"
        return f"{carrier}({value})" if kind in ("f32", "f64") else f"as<{carrier}>({value})"
    if re.fullmatch(r"-?\d+\.\d*([eE][-+]?\d+)?", operand) and kind in ("f32", "f64"):
        return f"{carrier}({operand})"
    if operand.startswith("!"):
        return f"!{read(operand[1:], kind)}"
    base, plus, offset = operand.partition("+")
    if plus:
        return f"{carrier}({read(base, 'u64')}+{read(offset, 'u64')})"
    if operand.startswith("#") and operand[1:].isdigit():
        return f"as<{carrier}>(in_k{operand[1:]})"
    return f"as<{carrier}>(in_{_register(operand)}[lane])"


def write(operand: str, kind: str, value: str) -> str:
    """A C++ statement that sets a register, extending the value if the register is wider."""
    return (
        "" if operand == "_" else f"put<{cpp_type(kind)}>(out_{_register(operand)}[lane],{value});"
    )


def _register(operand: str) -> str:
    if not re.fullmatch(r"%[rdp]\d+", operand):
        raise EmulatorError("unknown PTX operand")
    return operand[1:]


class Decoded:
    """A translator must take every modifier. One that is left over could change the meaning."""

    def __init__(self, instruction: Instruction) -> None:
        self.opcode = instruction.opcode
        self.operands = instruction.operands
        self.name, *parts = instruction.opcode.split(".")
        self.kinds = [part for part in parts if _TYPE.fullmatch(part)]
        self.modifiers = [part for part in parts if not _TYPE.fullmatch(part)]
        # The operations in each lane, on floats or in dot products of integers.
        self.operations = 0

    @property
    def kind(self) -> str:
        if not self.kinds:
            raise self.unknown()
        return self.kinds[-1]

    def take(self, *choices: str) -> str | None:
        for choice in choices:
            if choice in self.modifiers:
                self.modifiers.remove(choice)
                return choice
        return None

    def require(self, *choices: str) -> str:
        if (choice := self.take(*choices)) is None:
            raise self.unknown()
        return choice

    def sources(self, count: int, kind: str | None = None) -> list[str]:
        if len(self.operands) != count + 1:
            raise self.unknown()
        return [read(operand, kind or self.kind) for operand in self.operands[1:]]

    def result(self, value: str, kind: str | None = None) -> str:
        return write(self.operands[0], kind or self.kind, value)

    def unknown(self) -> EmulatorError:
        return EmulatorError(f"unknown PTX instruction `{self.opcode}`")
