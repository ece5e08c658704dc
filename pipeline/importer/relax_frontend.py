"""Relax's ONNX frontend, with our converters. The one module that touches TVM's private names."""

import contextlib
import io
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnx
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from pipeline.errors import UnsupportedModelError
from pipeline.importer.converters import CONVERTERS, with_explicit_padding
from pipeline.importer.support import opset_of, refuse_unsupported
from targets.provenance import Origins, spread_origins

# By (domain, operator). Each takes the node's inputs as `te.Tensor`s, and its attributes as ONNX
# gives them. It returns one `te.Tensor` for each output.
TensorExpressions = Mapping[tuple[str, str], Callable[[list[Any], dict[str, Any]], list[Any]]]


class _Importer(onnx_frontend.ONNXGraphImporter):
    """What `from_onnx` runs, extended to note the node that each Relax value came from."""

    def __init__(self) -> None:
        super().__init__(shape_dict={}, dtype_dict="float32")
        self.origins: Origins = {}
        self.custom: dict[str, Callable[..., list[Any]]] = {}

    def _sanitize_name(self, name: str) -> str:
        # Inputs go by position. Their own names are any text, and stay out of generated code.
        return f"input{self._num_input - 1}"

    def _convert_operator(
        self, op_name: str, inputs: list[Any], attrs: dict[str, Any], opset: int
    ) -> relax.Expr:
        node = attrs["tvm_custom"]["name"]
        if node in self.custom:
            return self._recorded(self.bb.emit_te(self.custom[node], *inputs), node)
        try:
            if op_name == "Conv":
                attrs = with_explicit_padding(inputs, attrs)
            converter = CONVERTERS.get(op_name)
            result = converter(list(inputs), attrs) if converter else None
            if result is None:
                result = super()._convert_operator(op_name, inputs, attrs, opset)
            return self._recorded(result, node)
        except Exception as error:
            reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
            raise UnsupportedModelError(
                f'cannot import node "{node}" ({op_name}, opset {opset}): {reason}\n'
                "If a shape or an axis is computed at run time, pin the inputs with --input-shapes."
            ) from error

    def _recorded(self, result: Any, node: str) -> Any:
        if isinstance(result, relax.Tuple):
            return self.bb.normalize(relax.Tuple([self._recorded(f, node) for f in result.fields]))
        if isinstance(result, relax.Call) and not tvm.ir.is_prim_expr(result):
            result = self.bb.emit(result)
        if isinstance(result, relax.Var):
            self.origins.setdefault(result, (node,))
        return result


def import_model(
    model: onnx.ModelProto, folder: Path | None = None, custom: TensorExpressions | None = None
) -> tuple[tvm.IRModule, Origins]:
    """`main` takes the graph's inputs in order, and returns its output or a tuple of them.

    `folder` holds the model's external data.
    """
    if folder is not None:
        onnx.load_external_data_for_model(model, str(folder))
    importer = _Importer()
    for node in model.graph.node:
        if define := (custom or {}).get((node.domain, node.op_type)):
            attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
            importer.custom[node.name] = lambda *x, f=define, a=attributes: f(list(x), a)
            node.domain, node.op_type = "", "Identity"
    refuse_unsupported(model, {*onnx_frontend._get_convert_map(), "If"})
    # The frontend prints and warns about things that our errors say better.
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        try:
            module = importer.from_onnx(model.graph, opset_of(model, ""))
        except (ValueError, AssertionError, NotImplementedError) as error:
            raise UnsupportedModelError(
                f"cannot import the model: {error}\n"
                "If it computes with its inputs' shapes, pin them with --input-shapes."
            ) from error
    return module, spread_origins(module["main"], importer.origins)
