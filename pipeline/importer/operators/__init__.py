"""The converters, by domain and operator. `pipeline.importer.node` says how one is written.

A standard operator that is not here is compiled from the body that ONNX defines for it, if any.
"""

from pipeline.importer.node import Converter
from pipeline.importer.operators import control_flow, experimental, sequences
from pipeline.importer.operators.attention import onnx_attention
from pipeline.importer.operators.math import (
    arithmetic,
    linear_algebra,
    random_numbers,
    reducing,
    selection,
    signals,
)
from pipeline.importer.operators.microsoft import attention, blocks, fused, quantized
from pipeline.importer.operators.nn import (
    activations,
    convolution,
    detection,
    normalization,
    pooling,
    recurrent,
    resizing,
    sampling,
    transposed_convolution,
)
from pipeline.importer.operators.quantized import standard
from pipeline.importer.operators.quantized.qdq import with_integer_forms
from pipeline.importer.operators.tensor import indexing, scattering, shapes, slicing

# The converters follow ONNX up to here. A later version of an operator may mean something else.
NEWEST_OPSET = 29

_STANDARD = (
    activations, arithmetic, control_flow, convolution, detection, indexing, linear_algebra,
    normalization, onnx_attention, pooling, random_numbers, recurrent, reducing, resizing, sampling,
    scattering, selection, sequences, shapes, signals, slicing, standard, transposed_convolution,
)  # fmt: skip
_MICROSOFT = (attention, blocks, fused, quantized)
OPERATORS: dict[tuple[str, str], Converter] = with_integer_forms(
    {
        (domain, name): convert
        for domain, families in (("", _STANDARD), ("com.microsoft", _MICROSOFT))
        for family in families
        for name, convert in family.OPERATORS.items()
    }
)

# These converters take the nodes that pass a test. The others are compiled from ONNX's body.
ONLY_SOME_FORMS = {("", "Attention"): onnx_attention.reads_a_cache}

# For opsets in which ONNX has no operator of the same name.
EXPERIMENTAL = experimental.OPERATORS

# These compute on constants themselves. For the others, onnxruntime does at compile time.
FOLDING = frozenset(
    {
        *arithmetic.OPERATORS, *sequences.OPERATORS, *shapes.OPERATORS, *slicing.OPERATORS,
        "DequantizeLinear", "Gather", "ReduceProd",
    }
)  # fmt: skip
RANDOM = frozenset(random_numbers.OPERATORS)
