"""The number formats that kernels multiply in, and the instructions that multiply them."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import ml_dtypes
import numpy as np

# The name of an element type, as TVM and numpy spell it.
DType: TypeAlias = str
INDEX = "int64"
# The user's choice of the format that matmuls and convolutions multiply in.
Precision = Literal["fp32", "tf32", "fp16", "bf16"]


@dataclass(frozen=True)
class NumberFormat:
    """A format of a matmul's operands. `dtype` is the type that holds it in memory."""

    name: str
    dtype: DType

    @property
    def bytes(self) -> int:
        return np.dtype(self.dtype).itemsize


FP32 = NumberFormat("fp32", "float32")
TF32 = NumberFormat("tf32", "float32")
FP16 = NumberFormat("fp16", "float16")
# numpy has no such type, so it is held as its bits.
BF16 = NumberFormat("bf16", "uint16")
FP64 = NumberFormat("fp64", "float64")
INT16 = NumberFormat("int16", "int16")
# Signed weights, against signed or unsigned bytes.
INT8 = NumberFormat("int8", "int8")
BYTE_TYPES = ("int8", "uint8")
OPERAND_FORMATS: dict[Precision, NumberFormat] = {
    "fp32": FP32,
    "tf32": TF32,
    "fp16": FP16,
    "bf16": BF16,
}
# Values are also stored in these two, where a kernel multiplies in them.
HALF_FORMATS = (FP16, BF16)

# For each type of the graph that our matmul kernels take, the type that they sum its products in.
ACCUMULATORS: dict[DType, DType] = {"float32": "float32"}
# The same for the weights of a layer.
LAYER_ACCUMULATORS: dict[DType, DType] = {**ACCUMULATORS, INT8.dtype: "int32"}


def stored_as(floats: np.ndarray, dtype: DType) -> np.ndarray:
    """The floats, rounded to the nearest that a buffer of this type holds."""
    if dtype == BF16.dtype:
        return floats.astype(ml_dtypes.bfloat16).view(dtype)
    return floats.astype(dtype)


def as_floats(stored: np.ndarray) -> np.ndarray:
    """A view of a buffer of floats, with a type that numpy can compute in."""
    return stored.view(ml_dtypes.bfloat16) if stored.dtype == BF16.dtype else stored


@dataclass(frozen=True)
class TaskTypes:
    """The types of a convolution, a matmul or an attention.

    Both factors are rounded to `operand`. Their products are summed in `accumulator`, which is
    also the type of the epilogue's arithmetic. The outcome is stored as `result`.
    """

    operand: NumberFormat
    accumulator: DType
    result: DType


# By the type of the factors, the matmuls that no choice of precision touches.
FIXED_MATMUL_TYPES = {
    "float64": TaskTypes(FP64, "float64", "float64"),
    "int16": TaskTypes(INT16, "int32", "int32"),
}


@dataclass(frozen=True)
class MatrixInstruction:
    """sums[rows, columns] += left[rows, depth] @ right[depth, columns], in one instruction.

    Each target lists the ones that it has, in its `instructions.py`.
    """

    name: str
    operand: NumberFormat
    accumulator: DType
    rows: int
    columns: int
    depth: int

    def suits(self, types: TaskTypes) -> bool:
        return (self.operand, self.accumulator) == (types.operand, types.accumulator)
