"""A graph that rounds where a build in fp16, bf16 or tf32 does, for onnxruntime to run."""

from collections.abc import Collection, Mapping

import onnx

from frontends.graph.traversal import all_nodes
from pipeline.runtime.format.manifest import Rounding
from pipeline.verification.judging.comparison import SIGNIFICANT_BITS
from pipeline.verification.judging.halves import factors_of
from pipeline.verification.judging.perturbation import Editor, edited

_FLOAT, _HALF = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16


def rounding_nodes(model: onnx.ModelProto, rounding: Rounding) -> list[onnx.NodeProto]:
    """Those that round their factors, their result or their table, in order."""
    products, others = set(rounding.matmuls), {*rounding.results, *rounding.tables}
    return [
        node
        for node in all_nodes(model.graph)
        if node.name in others or (node.name in products and factors_of(node))
    ]


def with_short_floats(
    model: onnx.ModelProto,
    types: Mapping[str, int],
    precision: str,
    rounding: Rounding,
    names: Collection[str],
) -> onnx.ModelProto:
    """Only the nodes with these `names` round. `types` are the tensors' element types."""
    products, results, tables = (
        set(each).intersection(names)
        for each in (rounding.matmuls, rounding.results, rounding.tables)
    )
    makers = {name: node for node in all_nodes(model.graph) for name in node.output}
    stored = {name for name, node in makers.items() if node.name in results}
    # An integer layer multiplies these exactly.
    exact = {name for name, node in makers.items() if node.op_type == "DequantizeLinear"}

    def edit(node: onnx.NodeProto, write: Editor) -> None:
        factors = factors_of(node) if node.name in products else []
        factors = [] if exact.issuperset(factors) else factors
        table = node.input[:1] if node.name in tables else []
        for position, name in enumerate(node.input):
            if types.get(name, _FLOAT if name in factors[:2] else None) != _FLOAT:
                continue
            if name in stored or name in factors or name in table:
                node.input[position] = _shortened(write, name, precision)

    return edited(model, edit)[0]


def _shortened(write: Editor, name: str, precision: str) -> str:
    if precision == "fp16":
        return write.add("Cast", write.add("Cast", name, to=_HALF), to=_FLOAT)
    # Veltkamp's splitting gives the leading bits. Where its product overflows, nothing is rounded.
    large = write.add("Mul", name, write.number(2.0 ** (24 - SIGNIFICANT_BITS[precision]) + 1))
    short = write.add("Sub", large, write.add("Sub", large, name))
    return write.add("Where", write.add("IsNaN", short), name, short)
