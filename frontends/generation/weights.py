"""Write a framework's weights to the file beside its graphs, each once."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from frontends.graph.storage import ALIGNMENT, DATA_FILE, INLINE_BYTES, point_at


class WeightFile:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._offsets: dict[tuple[object, ...], tuple[int, np.ndarray]] = {}

    def attach(self, model: onnx.ModelProto, arrays: Mapping[str, np.ndarray]) -> None:
        """Turn these inputs into initializers. One that is only read transposed is stored so."""
        graph, readers = model.graph, defaultdict(list)
        for node in graph.node:
            for name in node.input:
                readers[name].append(node)
        for name, array in arrays.items():
            if array.ndim == 2 and all(map(_is_transpose, readers[name])):
                for node in readers[name]:
                    node.op_type = "Identity"
                    del node.attribute[:]
                array = array.T
            graph.initializer.append(self.tensor(name, array))
        inputs = [value for value in graph.input if value.name not in arrays]
        del graph.input[:], graph.value_info[:]
        graph.input.extend(inputs)

    def tensor(self, name: str, array: np.ndarray) -> onnx.TensorProto:
        if array.nbytes <= INLINE_BYTES:
            return numpy_helper.from_array(array, name)
        key = (array.ctypes.data, array.shape, array.strides, array.dtype)
        if key not in self._offsets:
            with (self.folder / DATA_FILE).open("ab") as file:
                file.write(bytes(-file.tell() % ALIGNMENT))
                self._offsets[key] = file.tell(), array  # Kept, so that its address stays its own.
                file.write(np.ascontiguousarray(array).data)
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = onnx.TensorProto(name=name, data_type=kind, dims=array.shape)
        point_at(tensor, DATA_FILE, self._offsets[key][0], array.nbytes)
        return tensor


def _is_transpose(node: onnx.NodeProto) -> bool:
    return node.op_type == "Transpose" and all([*a.ints] == [1, 0] for a in node.attribute)
