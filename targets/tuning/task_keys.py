"""A task outside its own process: a key that any equal task has too, and bytes that carry it.

Users' tuning records hold these keys. So the words that are hashed are a stored format: they are
written out here, and stay as they are when a class or a field is renamed. A field that is added
to a task must leave the key alone while it has its default value.
"""

import hashlib
import io
import pickle
from collections import Counter
from collections.abc import Mapping
from typing import Any

from targets.ir import terms
from targets.ir.blocks.format import BlockFormat
from targets.ir.conv_task import ConvShape, ConvTask, KernelOperand, Window
from targets.ir.dtypes import TaskTypes
from targets.ir.formula_task import FormulaTask, Parameter, Stage
from targets.ir.matmul_tasks import AttentionTask, MatmulTask, Matrix
from targets.ir.tasks import Task
from targets.ir.terms import Axis, Symbol, Term, Value
from targets.ir.traversal import fields_of, rebuilt, walk
from targets.ir.views import Digit, Placement


def task_key(task: Task, key_hints: Mapping[Symbol, int]) -> str:
    """The same however the axes and symbols are numbered, and in whatever order terms were made.

    `key_hints` replace the symbols' own hints, so the key is also the same at any planned sizes.
    """
    return _digest(task, _canonical_names(task, key_hints), key_hints)


def symbols_in_order(task: Task, key_hints: Mapping[Symbol, int]) -> list[Symbol]:
    """The task's symbols, in an order that is the same for every task with its key."""
    names = _canonical_names(task, key_hints)
    return sorted((term for term in names if isinstance(term, Symbol)), key=names.__getitem__)


def _canonical_names(task: Task, key_hints: Mapping[Symbol, int]) -> dict[Term, str]:
    names: dict[Term, str] = {}
    unnamed: list[Term] = [term for term in walk(task) if isinstance(term, Axis | Symbol)]
    while unnamed:
        # Each is named after its role: what the task looks like with only that one marked.
        roles = {term: _digest(task, {**names, term: "marked"}, key_hints) for term in unnamed}
        counts = Counter(roles.values())
        # Those that share a role are interchangeable, so any of them may be named first.
        ready = [t for t in unnamed if counts[roles[t]] == 1] or [
            min(unnamed, key=roles.__getitem__)
        ]
        names |= {term: roles[term] for term in ready}
        unnamed = [term for term in unnamed if term not in names]
    return names


def _digest(task: Task, names: Mapping[Term, str], key_hints: Mapping[Symbol, int]) -> str:
    digests: dict[Term, str] = {}

    def plain(part: object) -> Any:
        if isinstance(part, Term):
            return digests[part]
        if isinstance(part, tuple):
            return [*map(plain, part)]
        if isinstance(part, int | str):
            return str(part)
        kind, fields = _spelt_record(part)
        return kind, {name: plain(value) for name, value in fields.items()}

    for term in walk(task):
        kind, *fields = _spelt_term(term, key_hints)
        arguments = plain(tuple(fields))
        if isinstance(term, Axis | Symbol):  # Their own names differ between models.
            arguments.insert(0, names.get(term))
        elif isinstance(term, terms.Polynomial):
            arguments = sorted((number, sorted(factors)) for number, factors in arguments)
        digests[term] = _hashed((kind, term.dtype, arguments))
    return _hashed(plain(task))


def _hashed(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _spelt_term(t: Term, key_hints: Mapping[Symbol, int]) -> tuple[object, ...]:
    match t:
        case terms.Constant():
            return "constant", t.text
        case Symbol():
            return "symbol", key_hints.get(t, t.hint)
        case Axis():
            return "axis", t.extent
        case terms.Placeholder():
            return "given", t.name, *t.varies_along
        case terms.Load():
            return "load", t.parameter, t.address
        case terms.Polynomial():
            return "polynomial", *t.parts
        case terms.Unary():
            return t.op.value, t.value
        case terms.Binary():
            return t.op.value, t.left, t.right
        case terms.Cast():
            return "cast", t.value
        case terms.Select():
            return "select", t.condition, t.if_true, t.if_false
        case terms.Branch():
            return "guarded", t.condition, t.if_true, t.if_false
        case terms.Call():
            return "intrinsic" if t.is_intrinsic else "extern", t.function, *t.arguments
        case terms.Reduce():
            return "reduce", t.op.value, t.init, t.over, t.body
    raise TypeError(f"a tuning key has no spelling for {type(t).__name__}")


def _spelt_record(x: object) -> tuple[str, dict[str, object]]:
    match x:
        case Parameter():
            return "Parameter", {"dtype": x.dtype, "shape": x.shape}
        case Stage():
            return "Stage", {"axes": x.axes, "address": x.address, "value": x.value}
        case FormulaTask():
            return "FormulaTask", {"parameters": x.parameters, "stages": x.stages}
        case Window():
            return "Window", {
                "size": x.size, "outputs": x.outputs, "taps": x.taps, "stride": x.stride,
                "dilation": x.dilation, "pad_before": x.pad_before, "pad_after": x.pad_after,
            }  # fmt: skip
        case ConvShape():
            return "ConvShape", {
                "batch": x.batch, "channels": x.channels, "filters": x.filters, "rows": x.rows,
                "columns": x.columns, "groups": x.groups, "planes": x.planes,
            }  # fmt: skip
        case Digit():
            return "Digit", {"axis": x.axis, "divisor": x.divisor, "extent": x.extent}
        case Placement():
            return "Placement", {"axes": x.axes, "start": x.start}
        case KernelOperand():
            return "Stored", {"parameter": x.parameter, "placement": x.placement}
        case ConvTask():
            return "ExactConvTask" if x.is_exact else "ConvTask", {
                "shape": x.shape, "source": x.source, "epilogue": x.epilogue,
                "operands": x.operands, "result": x.result, **_spelt_types(x.types),
                **({"source_zero": x.source_zero} if x.source_zero else {}),
                **({"prologue": x.prologue} if x.prologue else {}),
                **({"wide_pairs": str(x.wide_pairs)} if x.wide_pairs < 1 else {}),
                **({"blocks": x.blocks} if x.blocks else {}),
            }  # fmt: skip
        case BlockFormat():
            return "BlockFormat", {
                "bits": x.bits, "block": x.block, "scales": x.scale_type,
                "zeros": x.zero_type or "", "may_round": x.may_round,
            }  # fmt: skip
        case Matrix():
            return "Matrix", {
                "parameter": x.parameter, "start": x.start, "row_stride": x.row_stride,
                "column_stride": x.column_stride,
            }  # fmt: skip
        case MatmulTask():
            return "ProductTask", {
                "parameters": x.parameters, "batch": x.batch, "rows": x.rows, "depth": x.depth,
                "columns": x.columns, "left": x.left, "right": x.right, "result": x.result,
                **_spelt_types(x.types), **({} if x.scale == 1 else {"scale": str(x.scale)}),
            }  # fmt: skip
        case AttentionTask():
            return "AttentionTask", {
                "parameters": x.parameters, "batch": x.batch, "query": x.query, "key": x.key,
                "depth": x.depth, "width": x.width, "queries": x.queries, "keys": x.keys,
                "values": x.values, "result": x.result, "score": x.score, "weight": x.weight,
                **_spelt_types(x.types), **({} if x.is_blank is None else {"blank": x.is_blank}),
                **({} if x.visible is None else {"visible": (x.visible.first, x.visible.end)}),
                **({} if x.sink is None else {"sink": x.sink}),
            }  # fmt: skip
    raise TypeError(f"a tuning key has no spelling for {type(x).__name__}")


def _spelt_types(types: TaskTypes) -> dict[str, object]:
    """The operand implies the accumulator, and the last parameter has the result's type."""
    return {"precision": types.operand.name}


def packed_task(task: Task) -> bytes:
    """A pickle, whose terms become those of the process that loads it."""
    file = io.BytesIO()
    _TermPickler(file).dump(task)
    return file.getvalue()


class _TermPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Term):
            return _made_here, (type(value), fields_of(value))
        return NotImplemented


def _made_here(kind: type[Term], fields: tuple[Any, ...]) -> Value:
    # Each process has its own order for the parts of a polynomial.
    return rebuilt(kind(*fields), lambda operand: operand)
