from pipeline.data.quantized_operators import QUANTIZED
from pipeline.importer.operators.microsoft import blocks, quantized
from pipeline.importer.operators.quantized import standard


def test_it_lists_the_quantized_operators_that_the_importer_takes():
    assert {*standard.OPERATORS, *quantized.OPERATORS, *blocks.OPERATORS} == QUANTIZED
