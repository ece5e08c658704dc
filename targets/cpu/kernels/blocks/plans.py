"""How a matmul with packed weights treats few rows, and many. The weights' layout is the same."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from targets.cpu.kernels.blocks.activations import EXACT_DIGITS
from targets.cpu.kernels.blocks.products import Product, float_product, integer_product
from targets.cpu.primitives.microkernel import MAX_ROWS, RegisterTile
from targets.cpu.spec import CpuSpec
from targets.ir.blocks.format import PANEL
from targets.ir.conv_task import ConvTask
from targets.ir.indexing import size_hint
from targets.ir.rounding import ceil_div

# Up to this many rows, a layer mostly waits for its weights.
FEW_ROWS = 4
# A thread reads its weights in this many streams, as long as that leaves this many jobs.
_STREAMS, _FEWEST_JOBS = 4, 8
# Registers that unpacking takes, besides two for each vector of filters.
_FOR_UNPACKING = 3
# The fewest and the most rows that share one unpacking of the weights.
_CHUNK_ROWS = (64, 256)


@dataclass(frozen=True)
class Streaming:
    """For few rows, words are unpacked in registers as they arrive. They come in several `streams`.

    A run takes the first of the `tiles` that holds its rows, or else repeats the last. Each of
    their rows is `digits` of the activations.
    """

    product: Product
    digits: int
    tiles: tuple[RegisterTile, ...]
    streams: int


@dataclass(frozen=True)
class Staging:
    """For many rows, a job unpacks `slice_bytes` at a time, and passes `chunk_tiles` over them."""

    product: Product
    tile: RegisterTile
    chunk_tiles: int
    slice_bytes: int


@dataclass(frozen=True)
class BlockPlan:
    """With a dynamic number of rows it has both ways, and each run chooses."""

    streaming: Streaming | None
    staging: Staging | None

    def __str__(self) -> str:
        words = ["blocks"]
        if few := self.streaming:
            words.append(f"streams={few.streams}")
        if many := self.staging:
            words.append(f"{many.tile} tiles={many.chunk_tiles} slice={many.slice_bytes // 1024}k")
        return " ".join(words)


def block_plans(task: ConvTask, cpu: CpuSpec) -> Iterator[BlockPlan]:
    """The rule's plan, and then its neighbours for the planned number of rows."""
    rows, streams = task.shape.pixels, min(max(task.layout.panels // _FEWEST_JOBS, 1), _STREAMS)
    few, many = _streaming(task, cpu, streams), _staging(task, cpu, vectors=2)
    rule = BlockPlan(
        None if isinstance(rows, int) and rows > FEW_ROWS else few,
        None if isinstance(rows, int) and rows <= FEW_ROWS else many,
    )
    yield rule
    if size_hint(rows) <= FEW_ROWS:
        yield from (replace(rule, streaming=replace(few, streams=count)) for count in (1, 2, 4, 8))
        return
    yield from (replace(rule, staging=_staging(task, cpu, vectors)) for vectors in (3, 4))
    for slice_bytes in (many.slice_bytes // 2, many.slice_bytes * 4):
        yield replace(rule, staging=replace(many, slice_bytes=slice_bytes))
    yield replace(rule, staging=replace(many, chunk_tiles=ceil_div(many.chunk_tiles, 2)))


def _streaming(task: ConvTask, cpu: CpuSpec, streams: int) -> Streaming:
    kind = task.layout.format
    product = integer_product(kind.bits, cpu)
    digits = 1 if kind.may_round else EXACT_DIGITS
    # Digits of 16 bits would take more instructions than floats do.
    if product is None or (digits > 1 and product.depth < 4):
        product, digits = float_product(cpu), 1

    def tile(rows: int) -> RegisterTile:
        vectors = PANEL // cpu.lanes
        while (rows * digits + 2) * vectors + _FOR_UNPACKING > cpu.vector_registers:
            vectors //= 2
        return RegisterTile(rows, vectors)

    sizes = (1,) if digits > 1 else (1, 2, FEW_ROWS)
    if isinstance(rows := task.shape.pixels, int):
        sizes = (min(rows, sizes[-1]),)
    return Streaming(product, digits, tuple(map(tile, sizes)), streams)


def _staging(task: ConvTask, cpu: CpuSpec, vectors: int) -> Staging:
    kind, rows = task.layout.format, task.shape.pixels
    product = (kind.may_round and integer_product(kind.bits, cpu)) or float_product(cpu)
    vectors = min(vectors, ceil_div(task.shape.filters, cpu.lanes))
    tiles = [RegisterTile(height, vectors) for height in range(MAX_ROWS, 0, -1)]
    tile = next(each for each in tiles if each.fits(cpu, product.temporaries))
    if isinstance(rows, int):  # As few tiles, with fewer rows to spare.
        tile = replace(tile, rows=ceil_div(rows, ceil_div(rows, tile.rows)))
    # A chunk's activations stay in the second cache, and a slice of the weights in the first.
    in_cache = cpu.l2_bytes // 2 * product.depth // (4 * task.shape.channels)
    chunk_rows = min(max(in_cache, _CHUNK_ROWS[0]), _CHUNK_ROWS[1])
    # Floats are multiplied slowly enough for a longer slice to come from the second cache.
    slice_bytes = cpu.l2_bytes // 12 if product.is_float else cpu.l1_bytes // 2
    return Staging(product, tile, ceil_div(chunk_rows, tile.rows), slice_bytes)
