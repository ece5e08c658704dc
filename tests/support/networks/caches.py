"""Attention over a cache: a model of one node, inputs with a poisoned cache, and the right result."""

import numpy as np
from onnx import TensorProto
from onnx.helper import tensor_dtype_to_np_dtype
from onnx.reference import ReferenceEvaluator

from tests.support.models import parse_model


def cached_attention(heads, key_heads, depth, width, attributes="", mask="", dtype="float"):
    """`mask` declares one, as in "bool[b,1,t,m]"."""
    return parse_model(
        f"""g ({dtype}[b,{heads},t,{depth}] q, {dtype}[b,{key_heads},n,{depth}] k,
               {dtype}[b,{key_heads},n,{width}] v, int64[b] lengths {mask and f", {mask} mask"})
            => (y) {{
            y = Attention {attributes and f"<{attributes}>"}
                (q, k, v, {mask and "mask"}, , , lengths) }}""",
        opset=25,
    )


def poisoned_case(model, lengths, tokens, capacity, seed=0):
    """Inputs whose cache is NaN past each length, and ONNX's result with zeros in their place."""
    rng = np.random.default_rng(seed)
    sizes = {"b": len(lengths), "t": tokens, "n": capacity, "m": max(max(lengths), 1)}
    inputs = {"lengths": np.array(lengths)}
    for declared in model.graph.input:
        kind = declared.type.tensor_type
        shape = [sizes.get(each.dim_param, each.dim_value) for each in kind.shape.dim]
        values = rng.standard_normal(shape)
        values = values > 0 if kind.elem_type == TensorProto.BOOL else values
        inputs.setdefault(declared.name, values.astype(tensor_dtype_to_np_dtype(kind.elem_type)))
    is_stale = (np.arange(capacity) >= inputs["lengths"][:, None])[:, None, :, None]

    def filled(value, dtype=None):
        caches = {name: np.where(is_stale, value, inputs[name]) for name in "kv"}
        both = inputs | caches
        return {
            n: x.astype(dtype or x.dtype) if x.dtype.kind == "f" else x for n, x in both.items()
        }

    (expected,) = ReferenceEvaluator(model).run(None, filled(0, np.float64))
    return filled(np.nan), {"y": expected.astype(inputs["q"].dtype)}
