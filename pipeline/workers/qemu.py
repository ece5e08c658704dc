"""Run a CPU build for Arm under qemu-user, on the libraries of TVM that its bundle would have."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import CHECK_END, CHECK_START, InputError, InternalError, MachineError
from pipeline.runtime.format.artifact import Artifact
from pipeline.runtime.format.manifest import TargetInfo, WeightInfo, check_tvm_version
from targets.link.toolchain import THIS_MACHINE, compile_object, link_cached
from targets.link.tvm_runtime import installed, runtime_libraries

_MACHINE = "aarch64"
# The first has nothing beyond armv8-a, so an instruction that a Raspberry Pi 4 lacks fails on it.
_PLAIN_PROCESSOR, _FULL_PROCESSOR = "cortex-a53", "max"
# Where Debian and Ubuntu, Fedora, and Debian's multiarch keep Arm's C and C++ libraries.
_SYSTEM_ROOTS = ("/usr/aarch64-linux-gnu", "/usr/aarch64-linux-gnu/sys-root", "/")
_INSTALL = "`apt install qemu-user libstdc++6-arm64-cross`"
_FAILED = -1


def needs_qemu(target: TargetInfo) -> bool:
    return target.kind == "cpu" and target.machine == _MACHINE != THIS_MACHINE


def qemu_command(features: Sequence[str] = ()) -> list[str]:
    """What to put before a program for Arm. Raises `MachineError` if something is missing."""
    program = shutil.which(f"qemu-{_MACHINE}") or shutil.which(f"qemu-{_MACHINE}-static")
    if not program:
        raise MachineError(f"qemu-user is not installed.\nRun {_INSTALL}.")
    processor = _FULL_PROCESSOR if features else _PLAIN_PROCESSOR
    for root in [chosen] if (chosen := os.environ.get("QEMU_LD_PREFIX")) else _SYSTEM_ROOTS:
        if Path(root, "lib/ld-linux-aarch64.so.1").exists():
            return [program, "-cpu", processor, "-L", str(Path(root).absolute())]
    raise MachineError(
        "qemu-user lacks the C and C++ libraries of Arm.\n"
        f"Run {_INSTALL}, or set QEMU_LD_PREFIX to the root of an Arm system."
    )


def _runner(libraries: Sequence[Path]) -> Path:
    ffi = installed("apache-tvm-ffi")
    flags = ["-fno-exceptions", f"-I{ffi.locate_file('tvm_ffi/include')}"]
    source = Path(__file__).with_name("qemu_runner.cc").read_text()
    code = compile_object("qemu_runner.o", source, flags, [ffi.version], _MACHINE)
    return link_cached("qemu_runner", [code, *libraries, "-Wl,--allow-shlib-undefined"], _MACHINE)


class QemuExecutor:
    """Raises `MachineError` if qemu cannot run TVM here. Its process ends with it."""

    device = "qemu"

    def __init__(self, artifact: Artifact, threads: int) -> None:
        check_tvm_version(artifact.manifest)
        qemu = qemu_command(artifact.manifest.target.cpu_features)
        libraries = runtime_libraries(_MACHINE)
        self._artifact, self._has_weights = artifact, False
        folder = tempfile.TemporaryDirectory(prefix="tvm-pipeline-")
        weakref.finalize(self, folder.cleanup)
        (library := Path(folder.name, "library.so")).write_bytes(artifact.library)
        self._log = Path(folder.name, "log")
        self._socket, theirs = socket.socketpair()
        self._answers = self._socket.makefile("rb")
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [*qemu, _runner(libraries), library, str(threads)],
                stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=log,
                # Not by its path, in which a colon would be taken for a separator.
                cwd=libraries[0].parent, env={"LD_LIBRARY_PATH": "."},
            )  # fmt: skip
        self._stop = weakref.finalize(self, _stop, self._process, self._answers, self._socket)
        try:
            self._number()
        except EOFError:
            raise MachineError(
                f"qemu-user cannot load TVM's runtime ({self._last_words()}).\nRun {_INSTALL}."
            ) from None

    def run(
        self,
        inputs: Sequence[np.ndarray],
        out: Sequence[np.ndarray | None] = (),
        timeout: float | None = None,
    ) -> list[np.ndarray]:
        """Raises `TimeoutError` after `timeout` seconds, and from then on."""
        if not self._stop.alive:
            raise TimeoutError
        manifest = self._artifact.manifest
        self._socket.settimeout(timeout)
        try:
            if not self._has_weights:
                self._send([len(inputs), len(manifest.weights)], ())
                for weight in manifest.weights:
                    self._send_weight(weight)
                self._has_weights = True
            self._send([0], inputs)
            if self._number() == _FAILED:
                raise _explained(self._bytes().decode(errors="replace"))
            return [self._array(spec.dtype) for spec in manifest.outputs]
        except (EOFError, ConnectionError):
            raise InternalError(f"the model crashed under qemu ({self._last_words()}).") from None
        except TimeoutError:
            self._stop()
            raise

    def _send_weight(self, weight: WeightInfo) -> None:
        """A derived one is sent as zeros, after the name of the function that is to fill it."""
        name, source = weight.derived or ("", 0)
        self._socket.sendall(_packed(len(name)) + name.encode())
        stored = None if weight.derived else weight.array_in(self._artifact.weights)
        self._send([source], [np.zeros(weight.shape, weight.dtype) if stored is None else stored])

    def _send(self, numbers: Sequence[int], arrays: Iterable[np.ndarray]) -> None:
        self._socket.sendall(_packed(*numbers))
        for array in arrays:
            name = array.dtype.name.encode()
            self._socket.sendall(_packed(len(name)) + name + _packed(array.ndim, *array.shape))
            self._socket.sendall(np.ravel(array).view(np.uint8).data)

    def _read(self, size: int) -> bytes:
        if len(content := self._answers.read(size)) < size:
            raise EOFError
        return content

    def _number(self) -> int:
        return int.from_bytes(self._read(8), "little", signed=True)

    def _bytes(self) -> bytes:
        return self._read(self._number())

    def _array(self, dtype: str) -> np.ndarray:
        shape = np.frombuffer(self._bytes(), np.int64)
        return np.frombuffer(self._bytes(), dtype).reshape(shape).copy()

    def _last_words(self) -> str:
        status, lines = self._process.wait(), self._log.read_text(errors="replace").splitlines()
        return str(signal.strsignal(-status)) if status < 0 else (lines or [f"exit {status}"])[-1]


def _packed(*numbers: int) -> bytes:
    return np.array(numbers, np.int64).tobytes()


def _stop(process: subprocess.Popen[bytes], *connections: Any) -> None:
    process.kill()
    process.wait()
    for connection in connections:
        connection.close()


def _explained(message: str) -> Exception:
    _, is_check, complaint = message.partition(CHECK_START)
    if is_check or "ErrorContext" in message:  # The second is the machine's check of a shape.
        cause = complaint.rpartition(CHECK_END)[0] if is_check else f"the model: {message}"
        return InputError(f"the inputs do not suit {cause}.\nCheck their sizes and values.")
    if "bad_alloc" in message:
        return MachineError("this machine is out of memory.\nUse a smaller batch.")
    return InternalError(f"the model failed while running under qemu: {message}")
