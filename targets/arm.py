"""Arm computers by the names that people call them. A name has no hyphens, spaces or capitals."""

import dataclasses

from targets.cpu.spec import CPU_LEVELS, KIB, CpuSpec
from targets.cuda.spec import NAMED_GPUS, CudaSpec, typical_gpu


def _with_caches(l1_kib: int, l2_kib: int, level: str = "armv8-a+dotprod") -> CpuSpec:
    """A cache that cores share counts by each one's part."""
    return dataclasses.replace(CPU_LEVELS[level], l1_bytes=l1_kib * KIB, l2_bytes=l2_kib * KIB)


def _raspberry_pi(model: str) -> tuple[str, ...]:
    return tuple(name + model for name in ("raspberrypi", "raspi", "rpi", "pi"))


def _jetson(*models: str) -> tuple[str, ...]:
    return (*models, *(f"jetson{model}" for model in models))


def _beside_arm(gpu: CudaSpec, name: str, multiprocessors: int) -> CudaSpec:
    return dataclasses.replace(gpu, name=name, multiprocessors=multiprocessors)


ARM_PROCESSORS = {
    name: spec
    for spec, names in (
        (CPU_LEVELS["armv8-a"], ("arm", "arm64", "aarch64", "armv8", "armv8a")),
        (
            _with_caches(32, 128, "armv8-a"),
            (*_raspberry_pi("3"), *_raspberry_pi("zero2"), "cortexa53"),
        ),
        (_with_caches(32, 256, "armv8-a"), (*_raspberry_pi("4"), *_raspberry_pi(""), "cortexa72")),
        (_with_caches(64, 512), (*_raspberry_pi("5"), "cortexa76")),
        (_with_caches(64, 256), (*_jetson("orin"), "cortexa78")),
        # These two names also cover first models, which have no dot product.
        (_with_caches(64, 256, "armv8-a"), ("jetson",)),
        (_with_caches(64, 1024, "armv8-a"), ("graviton",)),
        (_with_caches(64, 1024), ("graviton2", "graviton3", "altra", "ampere")),
        (_with_caches(64, 1024), ("grace", "neoverse", "neoversen1", "neoversen2", "neoversev1")),
        (_with_caches(64, 2048), ("graviton4", "axion", "ampereone", "neoversev2")),
    )
    for name in names
}

_ORIN = NAMED_GPUS["orin"]
_THOR = dataclasses.replace(
    _beside_arm(typical_gpu(110), "thor", 20), threads_per_multiprocessor=1536
)
GPUS_BESIDE_ARM = {
    name: spec
    for spec, names in (
        (_ORIN, (*_jetson("orin", "agxorin", "orinagx"), "jetson")),
        (_beside_arm(_ORIN, "orin-nx", 8), _jetson("orinnx", "orinnano")),
        (_THOR, _jetson("thor", "agxthor")),
        (_beside_arm(NAMED_GPUS["h100"], "gh200", 132), ("gh200",)),
        (_beside_arm(NAMED_GPUS["b200"], "gb200", 148), ("gb200",)),
        (_beside_arm(typical_gpu(121), "gb10", 48), ("gb10", "dgxspark")),
    )
    for name in names
}

# Their GPUs are older than sm_75.
OLD_JETSONS = frozenset(_jetson("nano", "tx1", "tx2", "xavier", "xaviernx", "agxxavier"))
THIRTY_TWO_BITS = frozenset(
    ("arm32", "armhf", "armv6", "armv7", "armv7a", "armv7l", *_raspberry_pi("2"))
)
