"""Find the kernel for a matmul of two computed matrices: a whole attention, or the matmul alone.

An attention is matmul, softmax and matmul. What stands between the three may be any element-wise
formulas, so every exporter's scaling and masking fits.
"""

import dataclasses
from collections.abc import Sequence

from tvm import relax

from targets.ir.dtypes import ACCUMULATORS, FIXED_MATMUL_TYPES, INT16, TaskTypes
from targets.ir.formula_task import Parameter
from targets.ir.indexing import moving, own_axes, size_hint
from targets.ir.matmul_tasks import AttentionTask, MatmulTask, Matrix, attention_leaves
from targets.ir.strided import Order, Strided, plain_order
from targets.ir.tasks import Declined
from targets.ir.terms import (
    Axis,
    Branch,
    Constant,
    Op,
    Reduce,
    Select,
    Value,
    axes_of,
    binary,
    constant,
)
from targets.ir.traversal import substituted, walk
from targets.plan.buffers import BufferPlanner
from targets.plan.formulas import Formula, Kind
from targets.plan.inlining import Deferred, Inliner, Misread, NeedsMemory
from targets.plan.products.repeats import repeated_matrix

# A matmul with fewer rows or columns is faster as a formula, which packs nothing.
MIN_SIDE = 4


def lower_matmul(buffers: BufferPlanner, var: relax.Var, order: Order) -> Strided:
    """Raises `Declined` if the matmul is better left a formula.

    `var` may also be a formula that clears some rows of a matmul, if that ends an attention, or
    one that scales a matmul, if that does not.
    """
    matmul = _Matmul(buffers, var, order)
    softmax = matmul.nearest("softmax", matmul.factors[0])
    if (
        softmax
        and not matmul.fixed_types
        and (logits := matmul.nearest("matmul", softmax[1].inputs[0]))
    ):
        if matmul.scale:
            raise Declined("an attention does not scale its result")
        with buffers.calls.declines.catching(softmax[0], "not fused into an attention"):
            return matmul.as_attention(softmax, logits)
    return matmul.alone()


class _Matmul:
    def __init__(self, buffers: BufferPlanner, var: relax.Var, order: Order) -> None:
        waiting = buffers.waiting_for(var)
        formula = self._outer = waiting[var].formula
        self._product, self.scale = var, formula.exact_scale
        if formula.blanked_rows or self.scale:
            _, self._product = formula.blanked_rows or (None, formula.inputs[0])
            if self._product not in buffers.private_to(var):
                raise Declined("the values that it changes are needed elsewhere")
            formula = waiting[self._product].formula
            if formula.kind != "matmul" or formula.shape != self._outer.shape:
                raise Declined("the values that it changes are not a matmul's")
        operand = str(formula.inputs[0].ty.dtype)
        if formula.inputs[1].ty.dtype != formula.inputs[0].ty.dtype:
            raise Declined("its factors have different types")
        self.fixed_types = FIXED_MATMUL_TYPES.get(operand)
        is_fixed = self.fixed_types and self.fixed_types.result == formula.dtype
        if formula.dtype not in ACCUMULATORS and not (
            is_fixed and buffers.calls.library.has_fixed_matmuls
        ):
            raise Declined(f"the matmul kernels do not take {operand}")
        self._buffers, self._var, self._dtype = buffers, var, formula.dtype
        self.factors, shape = formula.inputs, formula.shape
        self._result = Strided.dense(var, shape, order)
        self._batch = own_axes(shape)[:-2]
        self._parameter = Parameter(
            buffers.precisions.stored_type(var), tuple(shape[each] for each in order)
        )

    def nearest(self, kind: Kind, start: relax.Expr) -> tuple[relax.Var, Formula] | None:
        """The last formula of this kind on the way to `start`, if only this matmul needs it."""
        private = self._buffers.private_to(self._var)
        for var, waiting in self._buffers.waiting_for(start).items():
            if waiting.formula.kind == kind and var in private:
                return var, waiting.formula
        return None

    def alone(self) -> Strided:
        *_, rows, columns = self._result.shape
        if self._outer.blanked_rows:
            raise Declined("only an attention clears rows of its result")
        if min(size_hint(size, least=MIN_SIDE) for size in (rows, columns)) < MIN_SIDE:
            raise Declined(f"it has fewer than {MIN_SIDE} rows or columns")
        inliner = self._buffers.inliner(self._var)
        shape = self._buffers.shape(self.factors[0])
        if self.fixed_types and self.fixed_types.operand == INT16:
            if not isinstance(shape[-1], int) or shape[-1] % 2:
                raise Declined("its 16-bit integers do not come in pairs")
            a = self._matrix(inliner, self._buffers.stored(self.factors[0], plain_order(shape)))
        else:
            a = self._factor(self.factors[0], inliner)
        b, c = self._factor(self.factors[1], inliner), self._matrix(inliner, self._result)
        if self.scale:
            inliner.inlined[self._product] += 1
        parameters, types = self._signature(inliner)
        batch, depth = moving(self._batch), shape[-1]
        task = MatmulTask(parameters, batch, rows, depth, columns, a, b, c, types, self.scale or 1)
        return self._call(task, inliner)

    def as_attention(
        self, softmax: tuple[relax.Var, Formula], logits: tuple[relax.Var, Formula]
    ) -> Strided:
        buffers, (weights, values) = self._buffers, self.factors
        pairs = (*self._result.shape[:-1], buffers.shape(weights)[-1])
        if logits[1].dtype != self._dtype:
            raise Declined("its two matmuls have different types")
        if any(buffers.shape(each) != pairs for each in (weights, softmax[0], logits[0])):
            raise Declined("the scores are reshaped or broadcast between the matmuls")
        inliner = buffers.inliner(self._var)
        query, key = Axis("query", pairs[-2]), Axis("key", pairs[-1])
        logit, probability = attention_leaves(ACCUMULATORS[self._dtype], query, key)
        index = (*self._batch, *(0 if each.extent == 1 else each for each in (query, key)))
        inliner.supplied = {logits[0]: (index, logit), softmax[0]: (index, probability)}
        try:
            score = inliner.element(softmax[1].inputs[0], index, moving(index))
            weight = inliner.element(weights, index, moving(index))
        except Misread:
            raise Declined("the scores are moved between the matmuls") from None
        except NeedsMemory as need:
            if logits[0] in buffers.waiting_for(need.var):
                raise Declined("the scores are needed in memory") from None
            raise
        if any(isinstance(term, Reduce | Branch) for term in walk(score, weight)):
            raise Declined("a reduction or a branch stands between the matmuls")
        if logit in walk(weight) or logits[0] in buffers.waiting_for(values):
            raise Declined("the scores are read again after the softmax")
        is_blank = self._blank_rows(inliner, index)
        match weight:  # ONNX's Attention clears the weights instead, which would need two passes.
            case Select(condition=test, if_true=Constant(text="0.0"), if_false=kept) if (
                is_blank is None and kept is probability and key not in axes_of(test)
            ):
                is_blank, weight = test, probability
        (q, first), (k, second) = (self._unscaled(x, inliner) for x in logits[1].inputs)
        if (scale := first * second) != 1:
            scaled = binary(Op.MULTIPLY, logit, constant(scale, logit.dtype))
            score = substituted(score, {logit: scaled})
        v, out = self._factor(values, inliner), self._matrix(inliner, self._result)
        parameters, types = self._signature(inliner)
        batch, width = moving(self._batch), self._result.shape[-1]
        depth = buffers.shape(logits[1].inputs[0])[-1]
        task = AttentionTask(
            parameters,
            batch,
            query,
            key,
            depth,
            width,
            q,
            k,
            v,
            out,
            score,
            weight,
            types,
            is_blank,
        )
        if not buffers.calls.library.can_build(task):
            raise Declined("the target's kernel does not suit its heads' width, or a single query")
        return self._call(task, inliner)

    def _blank_rows(self, inliner: Inliner, index: tuple[Axis | int, ...]) -> Value | None:
        """The condition under which a query's result is cleared, if there is one."""
        if not (blanked := self._outer.blanked_rows):
            return None
        test = dataclasses.replace(self._outer, body=blanked[0])
        for source in (test.inputs[read.source] for read in test.reads):
            if source.same_as(self._product):
                raise Declined("the rows that it clears depend on the result")
            self._buffers.stored(source)
        inliner.inlined[self._product] += 1
        return inliner.formula(test, (*index[:-1], 0), moving(index))

    def _factor(self, var: relax.Expr, inliner: Inliner) -> Matrix:
        is_scaled = any(formula.scale for _, formula in self._buffers.moves_before(var)[0])
        if not is_scaled and (found := repeated_matrix(self._buffers, var, self._batch, inliner)):
            return found[0]
        return self._matrix(inliner, self._buffers.stored(var))

    def _unscaled(self, var: relax.Expr, inliner: Inliner) -> tuple[Matrix, float]:
        """Queries or keys, and a factor that is left for the scores, so that it needs no kernel."""
        if repeated := repeated_matrix(self._buffers, var, self._batch, inliner):
            return repeated
        chain, source = [], var
        while isinstance(found := self._buffers.of(source), Deferred):
            if not found.formula.is_view and found.formula.scale is None:
                break
            chain.append((source, found.formula))
            source = found.formula.inputs[0]
        if all(formula.is_view for _, formula in chain):
            return self._matrix(inliner, self._buffers.stored(var)), 1.0
        tensor, scale = self._buffers.stored(source), 1.0
        for each, formula in reversed(chain):
            inliner.inlined[each] += 1
            if formula.is_view:
                tensor = tensor.viewed(formula.shape, formula.view_index)
            scale *= formula.scale or 1.0
        return self._matrix(inliner, tensor), scale

    def _matrix(self, inliner: Inliner, tensor: Strided) -> Matrix:
        index: Sequence[Value] = [*self._batch[len(self._batch) + 2 - len(tensor.shape) :], 0, 0]
        return Matrix(inliner.parameter(tensor.buffer), tensor.address(index), *tensor.strides[-2:])

    def _computed(self, inliner: Inliner) -> list[relax.Var]:
        return self._buffers.computed_by(inliner, self._var, *inliner.supplied)

    def _signature(self, inliner: Inliner) -> tuple[tuple[Parameter, ...], TaskTypes]:
        """The inliner's last buffer is the result."""
        inputs = map(self._buffers.calls.parameter, list(inliner.buffers)[:-1])
        operand = self._buffers.precisions.of_matmuls(self._computed(inliner))
        types = self.fixed_types or TaskTypes(
            operand, ACCUMULATORS[self._dtype], self._parameter.dtype
        )
        return (*inputs, self._parameter), types

    def _call(self, task: MatmulTask | AttentionTask, inliner: Inliner) -> Strided:
        inputs = list(inliner.buffers)[:-1]
        buffer = self._buffers.calls.call(task, inputs, self._computed(inliner))
        return dataclasses.replace(self._result, buffer=buffer)
