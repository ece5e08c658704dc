"""Move a module's constants out of the library, into one file that the runtime maps."""

from pathlib import Path

import numpy as np
import tvm
from tvm import relax

from targets.convolution import round_up
from targets.products import PackedWeight

# Vector kernels assume that every tensor starts on this boundary.
ALIGNMENT = 64


@relax.expr_functor.mutator
class _ConstantsToParameters(relax.PyExprMutator):
    def __init__(self) -> None:
        super().__init__()
        self.parameters: dict[relax.Expr, relax.Var] = {}

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        # Constants that the virtual machine reads itself, such as shapes, stay with it.
        if not call.op.same_as(tvm.ir.Op.get("relax.call_tir")):
            return call
        callee, arguments, *rest = call.args
        lifted = relax.Tuple([self._lifted(argument) for argument in arguments.fields])
        return relax.Call(call.op, [callee, lifted, *rest], call.attrs, call.ty_args)

    def _lifted(self, value: relax.Expr) -> relax.Expr:
        if not isinstance(value, tvm.ir.GenericConst) or 0 in value.value.shape:
            return value
        if value not in self.parameters:
            self.parameters[value] = relax.Var(f"weight{len(self.parameters)}", value.ty)
        return self.parameters[value]


def extract_weights(module: tvm.IRModule, path: Path) -> tuple[tvm.IRModule, list[PackedWeight]]:
    """Write the kernels' constants to `path`. `main` then takes them after its inputs."""
    lifter = _ConstantsToParameters()
    main = lifter.visit_expr(module["main"])
    table = []
    with path.open("wb") as file:
        for constant in lifter.parameters:
            array = np.asarray(constant.value.numpy())
            file.seek(offset := round_up(file.tell(), ALIGNMENT))
            file.write(array.tobytes())
            table.append(PackedWeight(array.dtype.name, array.shape, offset))
    parameters = [*main.params, *lifter.parameters.values()]
    module = module.clone()
    module["main"] = relax.Function(parameters, main.body, main.ret_ty, main.is_pure, main.attrs)
    return module, table
