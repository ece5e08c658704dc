"""Find the weights that the importer left in a few bits, behind a formula that unpacks them."""

import json

import tvm
from tvm import relax

from targets.graph.nodes import Graph, array_of
from targets.ir.blocks.format import UNPACKS, BlockFormat, BlockLayout
from targets.ir.blocks.weights import BlockWeights

# [filters, channels, 1] weights, by the value that stands for them in the graph.
UnpackedValues = dict[relax.Expr, BlockWeights]


def unpacked_values(graph: Graph, module: tvm.IRModule) -> UnpackedValues:
    found: UnpackedValues = {}
    for node in graph.nodes:
        if node.op == "call_tir" and UNPACKS in (attributes := module[node.args[0]].attrs):
            kind = BlockFormat(**json.loads(str(attributes[UNPACKS])))
            (words,), (depth, filters) = node.args[1].fields, map(int, node.var.ty.shape)
            found[node.var] = BlockWeights(BlockLayout(kind, filters, depth), array_of(words))
    return found
