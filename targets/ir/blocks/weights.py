"""Such weights as an array of words, and the way there from their parts and back."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from targets.ir.blocks.format import PANEL, WORD, BlockFormat, BlockLayout
from targets.ir.dtypes import DType
from targets.ir.rounding import ceil_div, round_up


class Parts(NamedTuple):
    """Each has a row for each filter. `codes` are bytes, filled from their lowest bits up.

    `scales` and `zeros` have a column for each block.
    """

    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray


def packed_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """Bytes from one code in each element, along the last axis."""
    count = 8 // bits
    packed = np.zeros((*codes.shape[:-1], ceil_div(codes.shape[-1], count)), np.uint8)
    for position in range(count):
        fields = codes[..., position::count].astype(np.uint8, copy=False)
        packed[..., : fields.shape[-1]] |= fields << np.uint8(position * bits)
    return packed


def unpacked_codes(packed: np.ndarray, bits: int) -> np.ndarray:
    fields = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8(2**bits - 1)
    return fields.reshape(*packed.shape[:-1], -1)


@dataclass(frozen=True, eq=False)
class BlockWeights:
    """Stands where a layer's [filters, channels, 1] array of floats would."""

    layout: BlockLayout
    words: np.ndarray

    @classmethod
    def of(cls, parts: Parts, bits: int, block: int, depth: int) -> "BlockWeights":
        """Scales and zeros get the narrowest type that holds them exactly.

        So equal weights give equal words however a file spells them, and are stored once.
        """
        scales, zeros = (np.asarray(x, np.float32) for x in (parts.scales, parts.zeros))
        kind = BlockFormat(bits, block, _narrowest(scales, "float16"))
        if depth <= block:
            kind = replace(kind, block=round_up(depth, kind.codes_per_word))
        if (zeros != kind.middle).any():
            kind = replace(kind, zero_type=_narrowest(zeros, "uint8", "float16"))
        return cls.arranged(BlockLayout(kind, len(parts.codes), depth), parts)

    @classmethod
    def arranged(cls, layout: BlockLayout, parts: Parts) -> "BlockWeights":
        kind, rows = layout.format, layout.panels * PANEL
        whole = np.zeros((layout.panels, layout.blocks, layout.block_words), WORD)
        codes = np.zeros((rows, layout.blocks * layout.block_lines), WORD)
        length, unused = ceil_div(layout.depth * kind.bits, 8), -layout.depth * kind.bits % 8
        codes.view(np.uint8)[: layout.filters, :length] = parts.codes[:, :length]
        codes.view(np.uint8)[:, length - 1] &= 0xFF >> unused
        lines = codes.reshape(layout.panels, PANEL, layout.blocks, -1).transpose(0, 2, 3, 1)
        whole[..., layout.codes_start :] = lines.reshape(layout.panels, layout.blocks, -1)
        for values, field in zip(parts[1:], _header_fields(layout, whole), strict=False):
            padded = np.zeros((rows, layout.blocks), field.dtype)
            padded[: layout.filters] = values
            field[...] = padded.reshape(layout.panels, PANEL, -1).transpose(0, 2, 1)
        return cls(layout, whole.reshape(layout.panels, -1)[:, : layout.panel_words].ravel())

    @classmethod
    def joined(cls, members: Sequence["BlockWeights"]) -> "BlockWeights":
        """Their filters, side by side. They have one format and one depth."""
        layout = replace(members[0].layout, filters=sum(m.layout.filters for m in members))
        if not any(member.layout.filters % PANEL for member in members):
            return cls(layout, np.concatenate([member.words for member in members]))
        by_part = zip(*(member.parts() for member in members), strict=True)
        return cls.arranged(layout, Parts(*map(np.concatenate, by_part)))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.filters, self.layout.depth, 1

    @property
    def dtype(self) -> DType:
        return "float32"

    @property
    def nbytes(self) -> int:
        return self.words.nbytes

    def parts(self) -> Parts:
        """The codes fill whole blocks."""
        layout = self.layout
        padding = layout.blocks * layout.block_words - layout.panel_words
        whole = np.pad(self.words.reshape(layout.panels, -1), [(0, 0), (0, padding)])
        whole = whole.reshape(layout.panels, layout.blocks, -1)

        def by_filter(field: np.ndarray) -> np.ndarray:
            rows = field.reshape(layout.panels, -1, PANEL).transpose(0, 2, 1)
            return np.ascontiguousarray(rows).reshape(layout.panels * PANEL, -1)[: layout.filters]

        scales, *given = map(by_filter, _header_fields(layout, whole))
        zeros = given[0] if given else np.full(scales.shape, layout.format.middle, np.uint8)
        return Parts(by_filter(whole[..., layout.codes_start :]).view(np.uint8), scales, zeros)

    def dequantized(self) -> np.ndarray:
        """The float32 array that it stands for."""
        (codes, scales, zeros), layout = self.parts(), self.layout
        values = unpacked_codes(codes, layout.format.bits).astype(np.float32)
        by_block = values.reshape(*scales.shape, -1)
        by_block -= zeros[..., None]
        by_block *= scales[..., None]
        return values[:, : layout.depth, None]

    @functools.cached_property
    def largest(self) -> float:
        """A bound on the weights' magnitude."""
        scales, zeros = (part.astype(np.float32) for part in self.parts()[1:])
        reach = np.maximum(np.abs(zeros), np.abs(2**self.layout.format.bits - 1 - zeros))
        return float((np.abs(scales) * reach).max())


def _header_fields(layout: BlockLayout, blocks: np.ndarray) -> list[np.ndarray]:
    """Views of the scales, and of any zeros, in an array with a row of words for each block."""
    kind = layout.format
    fields = [blocks[..., : layout.zeros_start].view(kind.scale_type)]
    if kind.zero_type:
        fields.append(blocks[..., layout.zeros_start : layout.codes_start].view(kind.zero_type))
    return fields


def _narrowest(values: np.ndarray, *dtypes: DType) -> DType:
    if not np.isfinite(values).all():
        return "float32"
    with np.errstate(all="ignore"):
        return next((t for t in dtypes if np.array_equal(values.astype(t), values)), "float32")
