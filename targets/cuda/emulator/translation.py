"""Translate a PTX kernel, with all that it calls, to one C++ file. See native/kernel.h."""

import re
from collections import Counter
from collections.abc import Iterator

from pipeline.errors import EmulatorError
from targets.cuda.emulator.instructions import LEAVES_BLOCK, translate_instruction
from targets.cuda.emulator.operands import bits_of, cpp_type, identifier, read
from targets.cuda.emulator.ptx import (
    Brace,
    BranchTargets,
    Function,
    Instruction,
    Label,
    Module,
    Registers,
    Variable,
)

_SYMBOL = re.compile(r"(?<![\w.$%])[%A-Za-z_$][\w$]*")
_BUILT_IN = frozenset({"%tid", "%ntid", "%ctaid", "%nctaid", "%laneid", "%warpid", "WARP_SZ", "_"})


def translate_kernel(module: Module, kernel: Function) -> str:
    try:
        return "\n".join(_Translation(module, kernel).lines()) + "\n"
    except EmulatorError as error:
        raise EmulatorError(f"{error} in kernel {kernel.name}") from None


def _instructions(function: Function) -> Iterator[Instruction]:
    return (statement for statement in function.body if isinstance(statement, Instruction))


def _symbols(instruction: Instruction) -> list[str]:
    return _SYMBOL.findall(" ".join((*instruction.operands, instruction.guard or "")))


def _declared(function: Function) -> set[str]:
    names = {variable.name for variable in (*function.results, *function.parameters)}
    for statement in function.body:
        if isinstance(statement, Registers):
            names.update(statement.names)
        elif isinstance(statement, Variable | Label | BranchTargets):
            names.add(statement.name)
    return names


class _Translation:
    def __init__(self, module: Module, kernel: Function) -> None:
        self._module, self._kernel = module, kernel
        self._functions: dict[str, Function] = {}
        self._variables: dict[str, Variable] = {}
        self._collect(kernel)

    def _collect(self, function: Function) -> None:
        """Find the functions and the module's variables that this one needs."""
        self._functions[function.name] = function
        for statement in function.body:
            if isinstance(statement, Variable) and statement.space == "shared":
                self._variables[statement.name] = statement
        known = _declared(function) | _BUILT_IN
        for instruction in _instructions(function):
            for name in _symbols(instruction):
                if name in known or name in self._functions:
                    continue
                if name in self._module.variables:
                    self._variables[name] = self._module.variables[name]
                elif name in self._module.functions:
                    self._collect(self._module.functions[name])
                else:
                    translate_instruction(instruction)  # If it is unknown too, that is the news.
                    raise EmulatorError(f"unknown PTX name `{name}` in `{instruction.opcode}`")

    def lines(self) -> Iterator[str]:
        yield '#include "instructions.h"'
        shared = [v for v in self._variables.values() if v.space == "shared"]
        static = [variable for variable in shared if variable.size]
        for variable in shared:
            slot = f"kFirstStaticSlot+{static.index(variable)}" if variable.size else "kDynamicSlot"
            yield f"constexpr u64 {identifier(variable.name)}=u64({slot})<<kSlotBits;"
        tables = [v for v in self._variables.values() if v.space != "shared"]
        yield from map(_table, tables)
        yield from (f"{_signature(function)};" for function in self._functions.values())
        for function in self._functions.values():
            yield from _definition(function)
        yield from self._description(static, tables)

    def _description(self, static: list[Variable], tables: list[Variable]) -> Iterator[str]:
        kernel, functions = self._kernel, self._functions.values()
        arguments = "".join(f",u64(arguments[{i}])" for i in range(len(kernel.parameters)))
        call = f"{identifier(kernel.name)}(thread{arguments});"
        yield f"static void run(Thread& thread,void** arguments){{{call}}}"
        # Each list ends in a spare entry, since C++ has no empty arrays.
        yield f"static const u32 shared_sizes[]={{{''.join(f'{v.size},' for v in static)}0}};"
        ranges = "".join(f"{{{identifier(v.name)},{v.size}}}," for v in tables)
        yield f"static const Range tables[]={{{ranges}{{}}}};"
        local_bytes = sum(
            s.size
            for f in functions
            for s in f.body
            if isinstance(s, Variable) and s.space == "local"
        )
        fields = (
            kernel.max_threads,
            local_bytes,
            self._narrowest_shared_access(),
            len(static),
            "shared_sizes",
            len(tables),
            "tables",
        )
        yield f'extern "C" const Kernel emulated_kernel={{run,{",".join(map(str, fields))}}};'

    def _narrowest_shared_access(self) -> int:
        """Races are tracked in cells of this many bytes."""
        narrowest = 4
        for function in self._functions.values():
            for instruction in _instructions(function):
                narrow = re.fullmatch(
                    r"(?:ld|st|atom|red)\b(.*)\.(\w+(?:8|16))", instruction.opcode
                )
                if narrow and not re.search(r"global|local|param|const", narrow[1]):
                    narrowest = min(narrowest, bits_of(narrow[2]) // 8)
        return narrowest


def _table(variable: Variable) -> str:
    """Each kernel has its own copy of a module's variable, so only read-only tables make sense."""
    if not variable.initializer or any(_SYMBOL.search(v) for v in variable.initializer):
        raise EmulatorError(f"unknown use of the PTX variable `{variable.name}`")
    name, kind = identifier(variable.name), variable.kind
    values = ",".join(read(value, kind) for value in variable.initializer)
    return (
        f"alignas(64) static {cpp_type(kind)} {name}_data[{variable.count}]={{{values}}};"
        f"static const u64 {name}=u64({name}_data);"
    )


def _signature(function: Function) -> str:
    parameters = [f"u64 {identifier(v.name)}" for v in (*function.results, *function.parameters)]
    return f"static void {identifier(function.name)}({','.join(['Thread& thread', *parameters])})"


def _definition(function: Function) -> Iterator[str]:
    yield f"{_signature(function)}{{bool carry=false;"
    used = {name for instruction in _instructions(function) for name in _symbols(instruction)}
    # NVRTC declares floats as plain bits. Typing them keeps them in the host's float registers.
    floats = {
        n
        for i in _instructions(function)
        if i.opcode.endswith(".f32") and not i.opcode.startswith(("ld", "st"))
        for n in _symbols(i)
    }
    pending: Counter[str] = Counter()
    for statement in function.body:
        ends_run = (
            isinstance(statement, Instruction) and statement.opcode.split(".")[0] in LEAVES_BLOCK
        )
        if ends_run or isinstance(statement, Label):
            # Straight-line code is counted once, at its end.
            yield _counting(pending)
            pending.clear()
        if isinstance(statement, Instruction):
            code, counts = translate_instruction(statement)
            if statement.guard:
                yield f"if({read(statement.guard, 'pred')}){{{_counting(counts)}{code}}}"
            else:
                pending += counts
                yield f"{{{code}}}"
        elif isinstance(statement, Registers):
            for name in filter(used.__contains__, statement.names):
                kind = (
                    "f32"
                    if statement.kind == "b32" and name in floats
                    else cpp_type(statement.kind)
                )
                yield f"{kind} {identifier(name)};"
        else:
            yield _declaration(statement)
    yield _counting(pending) + "}"


def _declaration(statement: Variable | Label | BranchTargets | Brace) -> str:
    if isinstance(statement, Brace):
        return statement.text
    name = identifier(statement.name)
    if isinstance(statement, Label):
        return f"{name}:;"
    if isinstance(statement, BranchTargets):
        addresses = ",".join(f"&&{identifier(label)}" for label in statement.labels)
        return f"static void* const {name}[]={{{addresses}}};"
    if statement.space == "shared":
        return ""
    # Assigned rather than initialised, so that a jump may pass it.
    return f"alignas(64) char {name}_data[{statement.size}];u64 {name};{name}=u64({name}_data);"


def _counting(counts: Counter[str]) -> str:
    return "".join(f"thread.counts->{field}+={n};" for field, n in counts.items() if n)
