"""Where a sliding window lies along each spatial axis, under ONNX's padding rules."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pipeline.importer.tensors.sizes import Size
from pipeline.importer.tensors.tensor import Builder
from targets.ir.rounding import ceil_div
from targets.tir.scalars import Scalar, larger, select

AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", ""]
Ints = tuple[int, ...]


@dataclass(frozen=True)
class Window:
    size: Size
    outputs: Size
    taps: int
    stride: int
    dilation: int
    before: Size
    after: Size

    def position(self, output: Scalar, tap: Scalar) -> Scalar:
        """In the input, outside which is padding."""
        return output * self.stride + tap * self.dilation - self.before

    def unpadded(self) -> "Window":
        """The same window, over an input that has been padded already."""
        return replace(self, size=self.size + self.before + self.after, before=0, after=0)


def per_axis(builder: Builder, values: Ints, count: int, default: int, role: str) -> Ints:
    builder.require(len(values) in (0, count), f"its {role} do not match its spatial axes")
    builder.require(all(value >= default for value in values), f"its {role} are out of range")
    return values or (default,) * count


def split_padding(total: Size, auto_pad: AutoPad) -> tuple[Size, Size]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def sliding_windows(
    builder: Builder,
    sizes: Sequence[Size],
    taps: Sequence[int],
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
) -> list[Window]:
    rank, windows = len(sizes), []
    builder.require(len(taps) == rank > 0, "its window does not match its input's spatial axes")
    strides, dilations = (
        per_axis(builder, strides, rank, 1, "strides"),
        per_axis(builder, dilations, rank, 1, "dilations"),
    )
    pads = per_axis(builder, () if auto_pad == "VALID" else pads, 2 * rank, 0, "pads")
    for axis, size in enumerate(sizes):
        stride, span = strides[axis], (taps[axis] - 1) * dilations[axis] + 1
        before, after = pads[axis], pads[rank + axis]
        if auto_pad.startswith("SAME"):
            total = builder.sizes.simplified(larger(span - 1 - (size - 1) % stride, 0))
            (before, after), outputs = split_padding(total, auto_pad), ceil_div(size, stride)
        elif ceil_mode:  # The last window must still start before the padding does.
            last = ceil_div(size + before + after - span, stride)
            outputs = select(builder.sizes.decided(last * stride < size + before), last + 1, last)
        else:
            outputs = (size + before + after - span) // stride + 1
        builder.require(outputs > 0, "its input is smaller than its window")
        windows.append(
            Window(size, builder.size(outputs), taps[axis], stride, dilations[axis], before, after)
        )
    return windows
