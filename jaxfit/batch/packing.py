"""Which curves go into which chunk, and what shape of chunk suits them on a CPU."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from jaxfit._backend import devices
from jaxfit._backend.programs import Demands, Layout
from jaxfit._backend.sums import LANES, NATIVE, Tiling
from jaxfit.data.arrays import offsets_of, spans
from jaxfit.data.curves import Curves

_LADDER = np.array([24, 48, 72, *(128 << np.arange(40))])  # the widths
SMALL_GROUP = 32  # groups up to this size share one program
LONG = 1024  # beyond this many points a curve fills the vectors by itself
_CHEAP_PADDING = 2e7  # cells of padding that cost far less than compiling another program
_CROWDED = 2**14  # curves on a GPU, among which it pays to run the slowest again

# A chunk's work is counted in rows of points.
_ALGEBRA = 12  # that of its steps between the passes
_PADDING = 8  # rows of padding that cost as much as one of points
_LEAST_CALL = 512  # that is worth a call of its own
_BALANCING = 4  # calls for each worker, which are enough to even out their loads

EMPTY = -1


def straggler_share(count: int) -> float:
    """The share of a chunk's curves that it need not wait for, in a batch of this many."""
    if devices.machine().accelerated:  # an iteration costs less than the host's part in a rerun
        return 1 / 64 if count > _CROWDED else 0
    return 1 / 16 if count > 8 * LANES else 0


def length_classes(curves: Curves) -> dict[int, int]:
    """The few widths that a batch is padded to, from the widest, and how many curves each takes.

    Curves that were taken from a batch keep to its widths, and so need no new programs.
    """
    if curves.widths:
        return curves.widths
    lengths, ladder = curves.lengths, _LADDER
    if curves.inherited:
        ladder = np.r_[sorted(curves.inherited), ladder[ladder > max(curves.inherited)]]
    steps = ladder.searchsorted(lengths[:1] if all_equal(lengths) else lengths)
    counts = np.bincount(steps) * (len(lengths) // len(steps))
    widths = {int(ladder[step]): int(counts[step]) for step in counts.nonzero()[0]}
    curves.widths.update(merged(widths, apart=LONG))
    return curves.widths


def merged(counts: dict[int, int], cells: int = 1, apart: int = 0) -> dict[int, int]:
    """Counts by size, largest first, with each size joined to a larger where the padding is cheap.

    A unit of size takes so many ``cells``. Sizes up to ``apart`` never join one above it.
    """
    classes: dict[int, int] = {}
    largest, left = 0, sum(counts.values())
    for size, count in sorted(counts.items(), reverse=True):
        padding = (largest - size) * left * cells
        if not classes or padding > _CHEAP_PADDING or largest > apart >= size:
            largest = size
        classes[largest], left = classes.get(largest, 0) + count, left - count
    return classes


def all_equal(lengths: np.ndarray) -> bool:
    """A dense batch's lengths are one number broadcast, and need not be read."""
    return not lengths.strides[0] or lengths.min() == lengths.max()


def longest_of(lengths: np.ndarray) -> int:
    return int(lengths.max() if lengths.strides[0] else lengths[0])


def power_of_two(at_least: Any) -> Any:
    return 2 ** np.ceil(np.log2(at_least)).astype(int)


def choose_layout(width: int, count: int, group: int, demands: Demands) -> Layout:
    """For ``count`` curves or groups of this width, with up to ``group`` curves in a group."""
    depth = width if demands.points_squared else demands.depth
    lanes = 8 if demands.few else 24 if demands.whole else 32 if demands.heavy else LANES
    if (
        demands.alone
        or width > LONG
        or (width > 256 and count < 8)
        or width * depth * lanes > 2**22
    ):
        lanes = 1
    if group > 1:
        lanes = max(lanes, 4 * group if group == SMALL_GROUP else group)
    if demands.whole:
        tiling = Tiling(width, "separate")
    elif demands.uneven and lanes > 1 and group == 1:
        return Layout(width, 1, 2**16 // width, Tiling(8, "native"))
    elif lanes == 1:
        tiling = Tiling(
            min(width, LONG), "spread" if width > 256 and not demands.alone else "separate"
        )
    else:
        tiling = Tiling(8, "native") if demands.heavy else NATIVE
    return Layout(width, lanes, min(max(2**18 // (width * lanes * depth), 1), 128), tiling)


def deal(
    lengths: np.ndarray, groups: np.ndarray | None, classes: dict[int, int], demands: Demands
) -> Iterator[tuple[Layout, np.ndarray]]:
    """For each layout that is needed, the curves' positions as ``(chunks, lanes)``.

    ``classes`` are the whole batch's, so that a part that is run again needs no new program.
    """
    if groups is not None:
        members = np.argsort(groups, kind="stable")
        _, firsts, sizes = np.unique(groups[members], return_index=True, return_counts=True)
        lengths = np.maximum.reduceat(lengths[members], firsts)

    for width, units in by_width(lengths, None if demands.exact else classes):
        units = np.arange(len(lengths)) if isinstance(units, slice) else units
        count = classes.get(width, len(units))
        if groups is None:
            layout = choose_layout(width, count, 1, demands)
            padding = np.full(-len(units) % layout.lanes, EMPTY)
            yield layout, np.concatenate([units, padding]).reshape(-1, layout.lanes)
            continue
        room = np.maximum(power_of_two(sizes[units]), SMALL_GROUP if width <= LONG else 2)
        for largest in np.unique(room):
            chosen = units[room == largest]
            layout = choose_layout(width, count, int(largest), demands)
            yield layout, _pack(members, firsts[chosen], sizes[chosen], layout.lanes)


def by_width(
    lengths: np.ndarray, classes: dict[int, int] | None
) -> list[tuple[int, slice | np.ndarray]]:
    """Widths, and the curves of each from the longest down, so that a chunk's are alike."""
    longest = longest_of(lengths)
    if all_equal(lengths):
        width = min(w for w in classes if w >= longest) if classes else max(longest, 1)
        return [(width, slice(0, len(lengths)))]
    # Sixteen-bit keys get a radix sort.
    order = (longest - lengths).astype(np.uint16 if longest < 2**16 else int).argsort(kind="stable")
    widths = np.maximum(lengths[order], 1)
    if classes:
        allowed = np.array(sorted(classes))
        widths = allowed[allowed.searchsorted(widths)]
    edges = [0, *np.flatnonzero(np.diff(widths)) + 1, len(order)]
    return [(int(widths[begin]), order[begin:end]) for begin, end in pairwise(edges)]


def in_calls(
    slots: np.ndarray, lengths: np.ndarray, layout: Layout, depth: int, workers: int
) -> list[np.ndarray]:
    """The chunks in runs of about equal work: one for each worker, or several if there is much."""
    if len(slots) == 1:
        return [slots]
    work = depth * (lengths[slots[:, 0]] + _ALGEBRA + layout.width // _PADDING)
    ends = work.cumsum()
    needed = -(-len(slots) // (workers * layout.chunks))
    each = max(needed, min(ends[-1] // (workers * _LEAST_CALL), _BALANCING))
    call = (ends - work // 2) * (each * workers) // ends[-1]
    runs = np.split(slots, np.flatnonzero(np.diff(call)) + 1)
    return [part for run in runs for part in np.array_split(run, -(-len(run) // layout.chunks))]


def _pack(members: np.ndarray, firsts: np.ndarray, sizes: np.ndarray, lanes: int) -> np.ndarray:
    """Fill chunks with whole groups. One may begin wherever the largest would still fit."""
    begins = offsets_of(sizes)[:-1]
    _, leaders, chunk = np.unique(
        begins // (lanes - sizes.max() + 1), return_index=True, return_inverse=True
    )
    slots = np.full(len(leaders) * lanes, EMPTY)
    slots[spans(chunk * lanes + begins - begins[leaders][chunk], sizes)] = members[
        spans(firsts, sizes)
    ]
    return slots.reshape(-1, lanes)
