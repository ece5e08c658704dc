"""What cannot be compiled, found from the nodes alone or on the way, and told in one message."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from frontends.custom.undefined import is_custom
from pipeline.errors import ModelError, UnsupportedModelError
from pipeline.importer.node import Contract
from pipeline.importer.tensors.failures import Contradiction, Unsupported

_NODES_NAMED = 3
_CHECK_SHAPES = "If you gave --input-shapes, check that the model allows those sizes."
NO_CONVERTER = "Express it in other standard operators, or define it with --custom-ops."


@dataclass(frozen=True)
class Refusal:
    node: str
    operator: str
    opset: int
    reason: str
    remedy: str
    is_invalid: bool = False
    is_custom: bool = False


class Refused(Exception):
    """Carries a graph's refusals out through the node that holds the graph."""

    def __init__(self, refusals: Sequence[Refusal]) -> None:
        self.refusals = list(refusals)


def refusal_for(node: onnx.NodeProto, opset: int, cause: Unsupported | Contradiction) -> Refusal:
    operator = f"{node.domain}::{node.op_type}".removeprefix("::")
    if isinstance(cause, Contradiction):
        return Refusal(node.name, operator, opset, str(cause), _CHECK_SHAPES, is_invalid=True)
    return Refusal(
        node.name, operator, opset, str(cause), cause.remedy, is_custom=is_custom(node, opset)
    )


def check_contract(
    contract: Contract, inputs: Sequence[str], attributes: Mapping[str, Any]
) -> None:
    """Nothing that a node says may go unread."""
    ignored = [
        f"attribute {name}" if name not in contract.attributes else f"{name}={value!r}"
        for name, value in attributes.items()
        if (name not in contract.attributes and name not in contract.inputs)
        or (contract.attributes.get(name) and value not in contract.attributes[name])
    ]
    if not contract.takes_more:
        extra = enumerate(inputs[len(contract.inputs) :], len(contract.inputs))
        ignored += [f"input {position}" for position, name in extra if name]
    if ignored:
        raise Unsupported(
            f"{' and '.join(ignored)} {'is' if len(ignored) == 1 else 'are'} not supported",
            "Export the model without it, or spell the operator out in simpler ones.",
        )
    given = {role for role, name in zip(contract.inputs, inputs, strict=False) if name}
    needed = (*contract.required_inputs, *contract.required_attributes)
    if missing := [name for name in needed if name not in given and name not in attributes]:
        raise Contradiction(f"it lacks its {' and '.join(missing)}")


def as_error(refusals: Sequence[Refusal], undefined: str | None) -> ModelError:
    """`undefined` tells of the custom operators, with the definitions to write."""
    refusals = [refusal for refusal in refusals if not (undefined and refusal.is_custom)]
    if undefined and not refusals:
        return UnsupportedModelError(undefined)
    groups: dict[tuple[str, int, str, str], list[str]] = defaultdict(list)
    for refusal in dict.fromkeys(refusals):
        groups[refusal.operator, refusal.opset, refusal.reason, refusal.remedy].append(refusal.node)
    lines = []
    for (operator, opset, reason, remedy), nodes in groups.items():
        named = ", ".join(f'"{name}"' for name in nodes[:_NODES_NAMED])
        more = f" and {len(nodes) - _NODES_NAMED} more" if len(nodes) > _NODES_NAMED else ""
        lines += [f"{operator} (opset {opset}) in {named}{more}: {reason}.", f"  {remedy}"]
    if undefined:
        lines.append(f"Also, {undefined}")
    elif all(refusal.is_invalid for refusal in refusals):
        return ModelError("\n".join(["the model's shapes or types contradict each other.", *lines]))
    return UnsupportedModelError("\n".join(["the model cannot be compiled.", *lines]))
