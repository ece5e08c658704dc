"""Apply a convolution's fused epilogue to its sums, before they are stored."""

from collections.abc import Sequence

from targets.ir.conv_task import EPILOGUE_LANE, epilogue_operand, epilogue_sum
from targets.ir.expressions import Expr
from targets.ir.terms import Value
from targets.tir.arithmetic import Arithmetic, element_type
from targets.tir.evaluation import Evaluator


def apply_epilogue(
    epilogue: Value, result: Expr, operands: Sequence[Expr], arithmetic: Arithmetic
) -> Expr:
    dtype = element_type(result)
    if epilogue is epilogue_sum(dtype):
        return result
    leaves = {epilogue_operand(element_type(x), i): x for i, x in enumerate(operands)}
    leaves[epilogue_sum(dtype)] = arithmetic.materialize(result)
    evaluator = Evaluator(arithmetic.scalars, ()).across(EPILOGUE_LANE, 0, arithmetic)
    return evaluator.with_bindings(leaves).widened(epilogue)
