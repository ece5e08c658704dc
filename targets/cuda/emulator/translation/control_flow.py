"""Put a kernel's operations in the order that lets parted lanes join, and find its main loop.

The lanes that are furthest behind run first. So a block comes after all that lead to it, a loop's
blocks stay together, and every way back to a loop's head goes through one branch at its end.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from targets.cuda.emulator.translation.linking import BRANCH, EXIT, Operation, Place


@dataclass(frozen=True)
class Layout:
    """`places` are positions in `operations`. No two of `loops` overlap: they are the outermost."""

    operations: list[Operation]
    places: dict[Place, int]
    loops: list[range]


@dataclass
class _Block:
    """Only the last operation may branch. `following` is where lanes that do not will go."""

    operations: list[Operation] = field(default_factory=list)
    following: Place | None = None

    @property
    def successors(self) -> list[Place]:
        target = self.operations[-1].target if self.operations else None
        return [place for place in (target, self.following) if place]


def lay_out(body: Sequence[Operation | Place]) -> Layout:
    blocks = _blocks(body)
    order, back_edges = _depth_first(blocks)
    rank = {place: i for i, place in enumerate(order)}
    heads = _enclosing_heads(blocks, rank, back_edges)
    keys: dict[Place, tuple[float, ...]] = {place: (*heads[place], rank[place]) for place in order}
    for head, sources in back_edges.items():
        latch = Place()
        blocks[latch], keys[latch] = _Block(following=head), (*heads[head], math.inf)
        for source in sources:
            _redirect(blocks[source], head, latch)

    order = sorted(keys, key=keys.__getitem__)
    operations, places = list[Operation](), {}
    for place, after in zip(order, [*order[1:], None], strict=True):
        places[place] = len(operations)
        operations += blocks[place].operations
        if blocks[place].following not in (None, after):
            operations.append(Operation(BRANCH, target=blocks[place].following))
    return Layout(operations, places, list(_outermost_loops(operations, places)))


def main_loop(layout: Layout) -> list[range]:
    """The outermost loops with an `mma`, or else the span from the first to the last of those.

    Without `mma` it is the outermost loops with a multiply-add, or else the whole kernel.
    """

    def positions(*names: str) -> list[int]:
        return [i for i, op in enumerate(layout.operations) if op.form.opcode.startswith(names)]

    products = positions("mma.", "wgmma.mma_async")
    marks = products or positions("fma.", "dp4a.")
    if loops := [loop for loop in layout.loops if any(mark in loop for mark in marks)]:
        return loops
    return [range(products[0], products[-1] + 1) if products else range(len(layout.operations))]


def _blocks(body: Sequence[Operation | Place]) -> dict[Place, _Block]:
    """The first is the entry."""
    block = _Block()
    blocks = {Place(): block}
    for item in body:
        if isinstance(item, Place):
            block.following = item
        else:
            block.operations.append(item)
            if not item.target and item.form != EXIT:
                continue
            block.following = Place() if item.guard else None
        place, block = block.following or Place(), _Block()
        blocks[place] = block
    return blocks


def _depth_first(blocks: dict[Place, _Block]) -> tuple[list[Place], dict[Place, list[Place]]]:
    """The blocks that can be reached, in reverse postorder, and what leads back to each head."""
    entry = next(iter(blocks))
    path, finished = {entry: iter(blocks[entry].successors)}, dict[Place, None]()
    back_edges = defaultdict(list)
    while path:
        place = next(reversed(path))
        successor = next(path[place], None)
        if successor is None:
            del path[place]
            finished[place] = None
        elif successor in path:
            back_edges[successor].append(place)
        elif successor not in finished:
            path[successor] = iter(blocks[successor].successors)
    return list(reversed(finished)), back_edges


def _enclosing_heads(
    blocks: dict[Place, _Block], rank: dict[Place, int], back_edges: dict[Place, list[Place]]
) -> dict[Place, list[int]]:
    """For each block, the ranks of the heads of the loops that it is in, the outermost first."""
    predecessors, heads = defaultdict(list), defaultdict(list)
    for place in rank:
        for successor in blocks[place].successors:
            predecessors[successor].append(place)
    for head in sorted(back_edges, key=rank.__getitem__):
        members, waiting = {head}, list(back_edges[head])
        while waiting:
            place = waiting.pop()
            if place not in members and rank[place] > rank[head]:
                members.add(place)
                waiting += predecessors[place]
        for member in members:
            heads[member].append(rank[head])
    return heads


def _redirect(block: _Block, old: Place, new: Place) -> None:
    if block.following is old:
        block.following = new
    if block.operations and block.operations[-1].target is old:
        block.operations[-1] = dataclasses.replace(block.operations[-1], target=new)


def _outermost_loops(operations: Sequence[Operation], places: dict[Place, int]) -> Iterator[range]:
    jumps = ((places[op.target], i) for i, op in enumerate(operations) if op.target)
    loop = range(0)
    for start, end in sorted(jump for jump in jumps if jump[0] <= jump[1]):
        if loop and start not in loop:
            yield loop
        loop = range(loop.start if start in loop else start, max(loop.stop, end + 1))
    if loop:
        yield loop
