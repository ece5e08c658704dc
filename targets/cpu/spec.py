"""What the kernel rules need to know about a processor."""

import dataclasses
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import MachineError

KIB = 1024
BF16_FEATURE = "avx512_bf16"


@dataclass(frozen=True)
class CpuSpec:
    """An instruction set level and the caches to plan for. `features` are /proc/cpuinfo flags.

    `processor` is empty unless the build is for one model of processor.
    """

    name: str
    machine: str
    features: tuple[str, ...]
    lanes: int
    vector_registers: int
    l1_bytes: int = 32 * KIB
    l2_bytes: int = 512 * KIB
    processor: str = ""

    @property
    def label(self) -> str:
        return f"cpu:{self.name}"

    def has_precision(self, precision: str) -> bool:
        """Whether its float layers can multiply in that format."""
        return precision == "fp32" or (precision == "bf16" and BF16_FEATURE in self.features)

    @property
    def base_level(self) -> str:
        """The level's name without its extension."""
        return self.name.partition("+")[0]


_V2 = ("cx16", "popcnt", "sse4_1", "sse4_2", "ssse3")
_V3 = (*_V2, "abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")

_AVX512 = CpuSpec("x86-64-v4", "x86_64", _V4, lanes=16, vector_registers=32, l2_bytes=1024 * KIB)
_AVX2 = CpuSpec("x86-64-v3", "x86_64", _V3, lanes=8, vector_registers=16)
_SSE = CpuSpec("x86-64-v2", "x86_64", _V2, lanes=4, vector_registers=16, l2_bytes=256 * KIB)
_NEON = CpuSpec("armv8-a", "aarch64", (), lanes=4, vector_registers=32, l1_bytes=64 * KIB)


def _extended(base: CpuSpec, extension: str, feature: str) -> CpuSpec:
    name, features = f"{base.name}+{extension}", (*base.features, feature)
    return dataclasses.replace(base, name=name, features=features)


# Levels, not processor models: a virtual machine may hide instructions that its model has.
# The best of each family comes first. An extension adds dot products of bytes.
CPU_LEVELS = {
    spec.name: spec
    for spec in (
        _extended(_AVX512, "vnni", "avx512_vnni"),
        _AVX512,
        _extended(_AVX2, "vnni", "avx_vnni"),
        _AVX2,
        _SSE,
        _extended(_NEON, "dotprod", "asimddp"),
        _NEON,
    )
}


# Only a build that may use bf16 gets this level, so that others run on more processors.
BF16_LEVEL = dataclasses.replace(
    _AVX512, name=f"{_AVX512.name}+bf16", features=(*_V4, "avx512_vnni", BF16_FEATURE)
)
# Only AMD's processors have this flag. Intel's multiply bfloat16 in vectors no faster than float32.
_OF_AMD = "sse4a"


def with_fast_bf16(cpu: CpuSpec, features: frozenset[str]) -> CpuSpec:
    """This machine's own `cpu`, at the level with bfloat16 if its `features` make that faster."""
    if not features.issuperset({*BF16_LEVEL.features, _OF_AMD}):
        return cpu
    return dataclasses.replace(cpu, name=BF16_LEVEL.name, features=BF16_LEVEL.features)


def without_unused_extension(cpu: CpuSpec, is_quantized: bool, precision: str) -> CpuSpec:
    """This machine's own `cpu`, at the lowest level that builds such a model as well."""
    if not cpu.processor or cpu.name == cpu.base_level or precision == "bf16":
        return cpu
    level = (
        best_level(cpu.machine, frozenset(cpu.features))
        if is_quantized
        else CPU_LEVELS[cpu.base_level]
    )
    return dataclasses.replace(cpu, name=level.name, features=level.features)


def base_of(label: str) -> CpuSpec:
    """The level that a target's label names, without its extension."""
    return CPU_LEVELS[label.removeprefix("cpu:").partition("+")[0]]


def best_level(machine: str, features: frozenset[str]) -> CpuSpec:
    for spec in CPU_LEVELS.values():
        if spec.machine == machine and features.issuperset(spec.features):
            return spec
    raise MachineError(
        f"this {machine} processor is not supported.\n"
        "Build on an aarch64 machine, or on an x86-64 one that has SSE4.2."
    )


def local_cpu(features: frozenset[str]) -> CpuSpec:
    """This machine's level, with its own cache sizes where the kernel reports them."""
    spec = best_level(platform.machine(), features)
    sizes = _data_cache_sizes()
    return dataclasses.replace(
        spec,
        l1_bytes=sizes.get(1, spec.l1_bytes),
        l2_bytes=sizes.get(2, spec.l2_bytes),
        processor=processor_name(),
    )


def processor_name() -> str:
    """With its model's numbers, since a virtual machine may give only the maker's name."""
    text = Path("/proc/cpuinfo").read_text()

    def fields(*names: str) -> list[str]:
        found = (re.search(rf"^{name}\s*: *(\S.*)", text, re.MULTILINE) for name in names)
        return [" ".join(each[1].split()) for each in found if each]

    name, *_ = *fields("model name"), platform.machine()
    return f"{name} ({'/'.join(fields('cpu family', 'model', 'CPU implementer', 'CPU part'))})"


def _data_cache_sizes() -> dict[int, int]:
    sizes = {}
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            level, kind, size = ((cache / f).read_text().strip() for f in ("level", "type", "size"))
            if kind != "Instruction" and (kibibytes := int(size.removesuffix("K"))):
                sizes[int(level)] = kibibytes * KIB
        except (OSError, ValueError):
            continue
    return sizes
