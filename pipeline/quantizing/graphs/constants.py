"""Read a graph's constants one at a time, whether they are stored or computed from stored ones."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from frontends.graph.evaluating import evaluated
from frontends.graph.storage import StoredModel, load_tensor

# What exporters leave between a weight and its layer. A dequantized weight is no float one.
_FOLDED = frozenset({
    "Add", "Cast", "CastLike", "Concat", "Constant", "Div", "Flatten", "Identity", "Mul", "Neg",
    "Pow", "ReduceL2", "ReduceSum", "Reshape", "Slice", "Split", "Sqrt", "Squeeze", "Sub",
    "Transpose", "Unsqueeze",
})  # fmt: skip
_MAPPED_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)


class Constants:
    """It keeps no array, so memory holds only those that the caller does."""

    def __init__(self, graph: StoredModel) -> None:
        self._folder, model = graph.folder, graph.model
        self._opsets = {entry.domain: entry.version for entry in model.opset_import}
        self._stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self._makers: dict[str, onnx.NodeProto] = {}
        for node in model.graph.node:
            if node.domain or node.op_type not in _FOLDED:
                continue
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                self._stored[node.output[0]] = node.attribute[0].t
            elif all(name in self for name in node.input if name):
                self._makers |= dict.fromkeys(node.output, node)

    def __contains__(self, name: str) -> bool:
        return name in self._stored or name in self._makers

    def origin(self, name: str) -> tuple[str, bool]:
        """The constant that this is a copy of, and whether its two axes were swapped."""
        node = self._makers.get(name)
        if node is None or node.op_type not in ("Identity", "Transpose"):
            return name, False
        order = [list(attribute.ints) for attribute in node.attribute]
        origin, is_swapped = self.origin(node.input[0])
        return origin, is_swapped != (node.op_type == "Transpose" and order != [[0, 1]])

    def array(self, name: str) -> np.ndarray | None:
        """None if it is no constant, or cannot be computed. The array is not to be changed."""
        if name in self._stored:
            return self._read(self._stored[name])
        if (node := self._makers.get(name)) is None:
            return None
        feeds = {each: self.array(each) for each in node.input if each}
        if any(array is None for array in feeds.values()):
            return None
        first = next(iter(feeds.values()), None)
        if first is not None and node.op_type == "Identity":
            return first
        if first is not None and node.op_type == "Transpose":
            return first.transpose(*(list(attribute.ints) for attribute in node.attribute))
        results = evaluated(node, feeds, self._opsets)
        return None if results is None else results[list(node.output).index(name)]

    def _read(self, tensor: onnx.TensorProto) -> np.ndarray:
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        if tensor.data_type in _MAPPED_TYPES:
            place = {entry.key: entry.value for entry in tensor.external_data}
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            path, offset = self._folder / place["location"], int(place["offset"])
            return np.asarray(np.memmap(path, dtype, "r", offset, tuple(tensor.dims)))
        loaded = onnx.TensorProto()
        loaded.CopyFrom(tensor)
        load_tensor(loaded, self._folder)
        return numpy_helper.to_array(loaded)
