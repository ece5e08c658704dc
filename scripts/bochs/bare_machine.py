"""Call compiled kernels in Bochs, with no operating system."""

import os
import re
import struct
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tvm
from tvm import tirx

from targets.cpu.backend import CpuBackend
from targets.cpu.spec import CpuSpec
from targets.ir.rounding import ceil_div
from targets.options import BuildOptions

HERE = Path(__file__).parent
PLACES = {"PROGRAM": 2**22, "CALLS": 2**23, "SCRATCH": 2**28}
SETTINGS = """\
cpu: model={processor}, reset_on_triple_fault=0
memory: guest=512, host=512
display_library: term
vgaromimage: file=/usr/share/vgabios/vgabios.bin
floppya: 1_44=boot.bin, status=inserted
boot: floppy
ata0-master: type=disk, path=disk.bin, mode=flat
port_e9_hack: enabled=1
log: log.txt
panic: action=fatal
sound: driver=dummy
speaker: enabled=0
"""
# As in TVM's c_api.h and in dlpack.h.
_INTEGER, _TENSOR, _CPU, _KINDS = 1, 7, 1, "iuf"
_SECTOR_BYTES, _CYLINDER_BYTES = 512, 512 * 63 * 16
_CALL = struct.Struct("<6q")


@dataclass(frozen=True)
class Call:
    """Its last argument must end up as `expected`, if that is given. Calls may share an array."""

    function: str
    arguments: Sequence[np.ndarray | int]
    expected: np.ndarray | None = None


def verdicts(
    functions: Mapping[str, tirx.PrimFunc],
    calls: Sequence[Call],
    cpu: CpuSpec,
    processor: str,
    folder: Path,
) -> list[bool]:
    """Whether each call was right. The list ends early at one that faults."""

    def run(*command: str | Path) -> str:
        return subprocess.run(
            command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    defined = [f"-D{name}={place}" for name, place in PLACES.items()]
    flags = [*defined, "-nostdlib", "-static", "-no-pie", "-Wl,--build-id=none"]

    def link(_library: str, objects: list[str], **_options: object) -> None:
        plain = (
            "-O1",
            "-fno-exceptions",
            "-fno-stack-protector",
            f"-Wl,-Ttext={PLACES['PROGRAM']:x}",
        )
        run(
            "g++",
            *flags,
            *plain,
            "-Wl,-N,--no-warn-rwx-segments",
            HERE / "program.cc",
            *objects,
            "-o",
            "program",
        )

    options = BuildOptions(cpu, precision="bf16" if cpu.has_precision("bf16") else "fp32")
    code = CpuBackend(cpu, options).machine_code(tvm.IRModule(functions))
    code.export_library(str(folder / "unused.so"), fcompile=link)
    run("objcopy", "-Obinary", "program", "program.bin")
    symbols = re.findall(r"(\w+) T __tvm_ffi_(\w+)", run("nm", "program"))
    program, room = (folder / "program.bin").read_bytes(), PLACES["CALLS"] - PLACES["PROGRAM"]
    disk = (
        program
        + bytes(room - len(program))
        + _image(calls, {name: int(at, 16) for at, name in symbols})
    )
    (folder / "disk.bin").write_bytes(disk + bytes(-len(disk) % _CYLINDER_BYTES))
    sectors = f"-DSECTORS={ceil_div(len(disk), _SECTOR_BYTES)}"
    run("g++", *flags, sectors, "-Wl,-Ttext=7c00,-e0", HERE / "boot.S", "-o", "boot")
    run("objcopy", "-Obinary", "-j.text", "boot", "boot.bin")
    (folder / "settings").write_text(SETTINGS.format(processor=processor))
    # Debian's Bochs starts in its debugger, and ends with an error even when it is asked to.
    printed = subprocess.run(
        ["bochs", "-q", "-f", "settings"], cwd=folder, input=b"continue\nquit\n",
        capture_output=True, env={"PATH": os.environ["PATH"], "TERM": "vt100"},
    ).stdout  # fmt: skip
    return [word == b"right" for word in re.findall(rb"verdict: (\w+)", printed)]


def _image(calls: Sequence[Call], addresses: Mapping[str, int]) -> bytes:
    """The list of calls, and after it all that they point to."""
    image, placed = bytearray(_CALL.size * (len(calls) + 1)), dict[int, int]()

    def add(data: bytes) -> int:
        image.extend(bytes(-len(image) % 64) + data)
        return PLACES["CALLS"] + len(image) - len(data)

    def argument(value: np.ndarray | int) -> bytes:
        if isinstance(value, int):
            return struct.pack("<2q", _INTEGER, value)
        if id(value) not in placed:
            placed[id(value)] = add(value.tobytes())
        kind = _KINDS.index(value.dtype.kind), 8 * value.itemsize, 1
        shape = add(np.array(value.shape, np.int64).tobytes())
        tensor = struct.pack(
            "<q3i2BH3q", placed[id(value)], _CPU, 0, value.ndim, *kind, shape, 0, 0
        )
        return struct.pack("<2q", _TENSOR, add(tensor))

    for position, call in enumerate(calls):
        arguments = add(b"".join(map(argument, call.arguments))), len(call.arguments)
        expected = b"" if call.expected is None else call.expected.tobytes()
        compared = placed[id(call.arguments[-1])], add(expected), len(expected)
        _CALL.pack_into(
            image, position * _CALL.size, addresses[call.function], *arguments, *compared
        )
    assert PLACES["CALLS"] + len(image) <= PLACES["SCRATCH"]
    return bytes(image)
