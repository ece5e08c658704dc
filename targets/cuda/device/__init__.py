"""The C++ that kernels call for what TIR cannot say, and the calls to it."""

from functools import cache
from pathlib import Path

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cuda.device.tensor_cores import warp_functions, warpgroup_functions
from targets.ir.expressions import Buffer, Expr

# Each may use those before it.
_HEADERS = (
    "vectors.h", "overlap.h", "tiles.h", "halo.h", "compensation.h", "multiply.h", "splits.h",
    "softmax.h", "skipping.h", "bytes.h", "blocks.h",
)  # fmt: skip


def device_source(kernels: str) -> str:
    """What must stand before these kernels' source."""
    if "tvmp::" not in kernels:
        return ""
    products = warpgroup_functions(kernels)
    names = (*_HEADERS, "warpgroups.h", "bulk_copies.h") if products else _HEADERS
    return warp_functions() + "".join(map(_header, names)) + products


def reporting_kernel() -> str:
    """The source of the kernel that the device layer launches after a model's checks."""
    return _header("checks.h")


@cache
def _header(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


def named(name: str, *parameters: object) -> str:
    """A function, type or constant of the headers, with any template arguments."""
    words = (str(p).lower() if isinstance(p, bool) else str(p) for p in parameters)
    return f"tvmp::{name}<{', '.join(words)}>" if parameters else f"tvmp::{name}"


def call(function: str, *arguments: Expr) -> None:
    T.evaluate(tirx.call_extern("void", function, *arguments))


def pointer(buffer: Buffer, index: Expr = 0) -> Expr:
    return tirx.address_of(buffer[index])


def registers(count: int, dtype: str = "float32", fill: float | None = None) -> Buffer:
    """An array that stays in registers, as long as only unrolled loops index it."""
    array = T.alloc_buffer((count,), dtype, scope="local")
    if fill is not None:
        with T.serial(count, unroll=True) as i:
            T.buffer_store(array, tirx.const(fill, dtype), [i])
    return array


def synchronize() -> None:
    T.evaluate(T.tvm_storage_sync("shared"))
