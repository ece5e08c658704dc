"""Make the task for an attention over a cache, which reads the cache where it lies."""

import dataclasses
from collections.abc import Sequence

from tvm import relax

from targets.graph.caches import CachedAttention
from targets.ir.dtypes import ACCUMULATORS, FP16, TaskTypes
from targets.ir.formula_task import Parameter
from targets.ir.indexing import moving, own_axes
from targets.ir.matmul_tasks import AttentionTask, KeyRange, Matrix, attention_leaves
from targets.ir.strided import Strided, plain_order
from targets.ir.tasks import Declined
from targets.ir.terms import Axis, Op, Value, binary, clamped, constant, unary
from targets.plan.buffers import BufferPlanner
from targets.plan.caches.stores import stored_in_one_kernel
from targets.plan.inlining import Deferred, Inliner


class Attention:
    def __init__(
        self,
        buffers: BufferPlanner,
        var: relax.Var,
        rule: CachedAttention,
        inputs: Sequence[relax.Expr],
    ) -> None:
        self._buffers, self._var, self._rule, self._dtype = buffers, var, rule, str(var.ty.dtype)
        self._factors, (self._lengths, self._offsets) = inputs[:3], inputs[3:5]
        self._bias = inputs[5] if rule.has_bias else None
        self._sinks = inputs[5 + rule.has_bias] if rule.has_sinks else None
        (batch, heads, count, self._depth), (_, key_heads, capacity, _), (*_, self._width) = map(
            buffers.shape, self._factors
        )
        if self._dtype not in ACCUMULATORS:
            raise Declined(f"the attention kernels do not take {self._dtype}")
        sizes = heads, key_heads, self._depth, self._width
        if not all(isinstance(size, int) and size > 0 for size in sizes) or capacity == 0:
            raise Declined("its heads' number or size is dynamic, or its cache is empty")
        assert isinstance(heads, int) and isinstance(key_heads, int)
        self._batch = own_axes((batch, key_heads, heads // key_heads))
        self._row, self._key_head, member = self._batch
        self._head = self._key_head * (heads // key_heads) + member
        # A bias may be shorter than the cache.
        keys = capacity if self._bias is None else buffers.shape(self._bias)[-1]
        self._query, self._key = Axis("query", count), Axis("key", keys)

    def call(self) -> Strided:
        """Raises `NeedsMemory` for a value that is better stored than computed in the kernel."""
        buffers, row = self._buffers, self._row
        inliner = Inliner(buffers.of, self._inlinable())
        score, visible = self._score(inliner), self._visible(inliner)
        sink = None if self._sinks is None else self._element(inliner, self._sinks, [self._head])
        queries, keys, values = (
            Matrix(inliner.parameter(x.buffer), x.address([row, head, 0, 0]), *x.strides[2:])
            for x, head in zip(
                map(self._with_dense_rows, self._factors),
                (self._head, self._key_head, self._key_head),
                strict=True,
            )
        )
        shape = buffers.calls.parameter(self._var).shape
        whole = Strided.dense(self._var, shape, plain_order(shape))
        start = whole.address([row, 0, self._head, 0])
        result = Matrix(len(inliner.buffers), start, whole.strides[1], 1)
        computed = buffers.computed_by(inliner, self._var)
        stored = Parameter(buffers.precisions.stored_type(self._var), shape)
        accumulator = ACCUMULATORS[self._dtype]
        task = AttentionTask(
            (*map(buffers.calls.parameter, inliner.buffers), stored),
            moving(self._batch),
            self._query,
            self._key,
            self._depth,
            self._width,
            queries,
            keys.transposed,
            values,
            result,
            score,
            attention_leaves(accumulator, self._query, self._key)[1],
            TaskTypes(buffers.precisions.of_matmuls(computed), accumulator, stored.dtype),
            visible=visible,
            sink=sink,
        )
        if not buffers.calls.library.can_build(task):
            raise Declined("the target's kernel does not suit its heads' width")
        buffer = buffers.calls.call(task, inliner.buffers, computed)
        return dataclasses.replace(whole, buffer=buffer)

    def _inlinable(self) -> set[relax.Var]:
        """Even what other layers need too, since storing a bias would cost the whole capacity."""
        roots = (self._lengths, self._offsets, self._bias)
        return {
            var
            for root in roots
            if root is not None
            for var, waiting in self._buffers.waiting_for(root).items()
            if not waiting.formula.reduces
        }

    def _element(self, inliner: Inliner, value: relax.Expr, index: Sequence[Value]) -> Value:
        pairs = zip(index, self._buffers.shape(value), strict=True)
        loops = *moving(self._batch), self._query, self._key
        return inliner.element(value, tuple(0 if size == 1 else i for i, size in pairs), loops)

    def _score(self, inliner: Inliner) -> Value:
        rule, dtype = self._rule, ACCUMULATORS[self._dtype]
        score: Value = attention_leaves(dtype, self._query, self._key)[0]
        if (scale := rule.scale / (rule.softcap or 1)) != 1:
            score = binary(Op.MULTIPLY, score, constant(scale, dtype))
        if rule.softcap:
            score = binary(Op.MULTIPLY, unary(Op.TANH, score), constant(rule.softcap, dtype))
        if self._bias is not None:
            index = self._row, self._head, self._query, self._key
            score = binary(Op.ADD, score, self._element(inliner, self._bias, index))
        return score

    def _visible(self, inliner: Inliner) -> KeyRange:
        """It is clamped, since a GPU goes on to the end of a run whose lengths are wrong."""
        before, after = self._rule.before, self._rule.after
        end = clamped(self._element(inliner, self._lengths, [self._row]), self._key.extent)
        if before is None and after is None:
            return KeyRange(0, end)
        position = self._element(inliner, self._offsets, [self._row]) + self._query
        end = end if after is None else clamped(position + (after + 1), end)
        return KeyRange(0 if before is None else clamped(position - before, end), end)

    def _with_dense_rows(self, value: relax.Expr) -> Strided:
        """A cache of halves is widened as the kernel reads it."""
        found = self._buffers.of(value)
        if isinstance(found, Deferred) and found.formula.cast_from == FP16.dtype:
            value = found.formula.inputs[0]
        tensor = stored_in_one_kernel(self._buffers, value)
        if tensor.strides[-1] != 1 and tensor.shape[-1] != 1:
            tensor = self._buffers.stored(value, plain_order(tensor.shape))
        return dataclasses.replace(tensor, strides=(*tensor.strides[:-1], 1))
