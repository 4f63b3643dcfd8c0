"""How curves are dealt into chunks, and what shape of chunk suits the back end."""

from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfit.batch.arrays import offsets_of, spans
from jaxfit.core.sums import LANES, NATIVE, Tiling

_VERSION = tuple(int(part) for part in jax.__version__.split(".")[:2])
_ACCELERATOR_LANES = 4096  # at the least
_ACCELERATOR_CELLS = 2**23  # at the most, so that a batch of any size fits in its memory
_LADDER = np.array([24, 48, 72, *(128 << np.arange(40))])  # the widths
_SMALL_GROUP = 32  # groups up to this size share one program
_LONG = 1024  # beyond this many points a curve fills the vectors by itself
_CHEAP_PADDING = 2e7  # cells of padding that cost far less than compiling another program
EMPTY = -1


class Layout(NamedTuple):
    """The fixed shape that a program is compiled for."""

    width: int  # rows per chunk
    lanes: int
    chunks: int  # the most that one call takes
    tiling: Tiling


class Demands(NamedTuple):
    """What a kernel needs of its layout."""

    exact: bool = False  # the model must see its curve unpadded
    whole: bool = False  # one tile must hold every point
    heavy: bool = False  # it works on matrices of rows, and few curves reach it
    depth: int = 1  # numbers held per point, if that is many
    points_squared: bool = False  # it holds a matrix of points by points
    alone: bool = False  # on a CPU its curves must go one at a time


class Machine(NamedTuple):
    devices: tuple[Any, ...]
    accelerated: bool  # whether to lay out for a GPU


@cache
def machine() -> Machine:
    return Machine(tuple(jax.local_devices()), jax.default_backend() != "cpu")


def impatience(count: int) -> float:
    """The share of a chunk's curves that it need not wait for, in a batch of this many."""
    return 1 / 16 if count > (_ACCELERATOR_LANES if machine().accelerated else 2 * LANES) else 0


def compiler_options(device: Any, tiling: Tiling) -> dict[str, Any]:
    if device.platform != "cpu":
        return {}
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if tiling.compiled_whole:
        options["xla_backend_optimization_level"] = 1  # for such short loops more is only slower
        # A routine can call neither the YNNPACK library nor XLA's thread pool.
        options["xla_cpu_experimental_ynn_fusion_type"] = ""
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
        # Where it sees work for two threads, XLA would rather take a routine apart again.
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    if _VERSION < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False  # the older emitters compile faster
    return options


def length_classes(lengths: np.ndarray) -> dict[int, int]:
    """The few widths that a batch is padded to, from the widest, and how many curves each takes."""
    steps = _LADDER.searchsorted(lengths if lengths.min() < lengths.max() else lengths[:1])
    counts = np.bincount(steps) * (len(lengths) // len(steps))
    classes: dict[int, int] = {}
    widest, left = 0, len(lengths)
    for step in counts.nonzero()[0][::-1]:
        width, count = int(_LADDER[step]), int(counts[step])
        if not classes or (widest - width) * left > _CHEAP_PADDING or widest > _LONG >= width:
            widest = width
        classes[widest], left = classes.get(widest, 0) + count, left - count
    return classes


def deal(
    lengths: np.ndarray,
    groups: np.ndarray | None,
    classes: dict[int, int],
    demands: Demands,
    accelerated: bool,
) -> Iterator[tuple[Layout, np.ndarray]]:
    """For each layout that is needed, the curves' positions as ``(chunks, lanes)``.

    ``classes`` are the whole batch's, so that a part that is run again needs no new program.
    """
    if groups is not None:
        members = np.argsort(groups, kind="stable")
        _, firsts, sizes = np.unique(groups[members], return_index=True, return_counts=True)
        lengths = np.maximum.reduceat(lengths[members], firsts)

    for width, units in _by_width(lengths, None if demands.exact else classes):
        count = len(units) if accelerated else classes.get(width, len(units))
        if groups is None:
            layout = _layout(width, count, 1, demands, accelerated)
            padding = np.full(-len(units) % layout.lanes, EMPTY)
            yield layout, np.concatenate([units, padding]).reshape(-1, layout.lanes)
            continue
        room = np.maximum(_power_above(sizes[units], 2), _SMALL_GROUP if width <= _LONG else 2)
        for largest in np.unique(room):
            chosen = units[room == largest]
            layout = _layout(width, count, int(largest), demands, accelerated)
            yield layout, _pack(members, firsts[chosen], sizes[chosen], layout.lanes)


def _by_width(lengths: np.ndarray, classes: dict[int, int] | None) -> list[tuple[int, np.ndarray]]:
    """Widths, and the curves of each from the longest down, so that a chunk's are alike."""
    longest = int(lengths.max())
    if longest == lengths.min():
        width = min(w for w in classes if w >= longest) if classes else max(longest, 1)
        return [(width, np.arange(len(lengths)))]
    # Sixteen-bit keys get a radix sort.
    order = (longest - lengths).astype(np.uint16 if longest < 2**16 else int).argsort(kind="stable")
    widths = np.maximum(lengths[order], 1)
    if classes:
        allowed = np.array(sorted(classes))
        widths = allowed[allowed.searchsorted(widths)]
    edges = [0, *np.flatnonzero(np.diff(widths)) + 1, len(order)]
    return [(int(widths[begin]), order[begin:end]) for begin, end in pairwise(edges)]


def _power_above(value: Any, base: int) -> Any:
    return base ** np.ceil(np.log2(value) / np.log2(base)).astype(int)


def _layout(width: int, count: int, group: int, demands: Demands, accelerated: bool) -> Layout:
    depth = width if demands.points_squared else demands.depth
    if accelerated:
        # Large chunks, but no larger than the batch needs; XLA fuses the sums itself.
        lanes = min(
            int(_power_above(max(count * group, _ACCELERATOR_LANES), 16)),
            max(_ACCELERATOR_CELLS // (width * depth), 1),
        )
        return Layout(width, max(lanes, group), 1, Tiling(width, "joint"))

    lanes = 24 if demands.whole else 32 if demands.heavy else LANES
    if (
        demands.alone
        or width > _LONG
        or (width > 256 and count < 8)
        or width * depth * lanes > 2**22
    ):
        lanes = 1
    if group > 1:
        lanes = max(lanes, 4 * group if group == _SMALL_GROUP else group)
    if demands.whole:
        tiling = Tiling(width, "separate")
    elif lanes == 1:
        tiling = Tiling(
            min(width, _LONG), "spread" if width > 256 and not demands.alone else "separate"
        )
    else:
        tiling = Tiling(8, "native") if demands.heavy else NATIVE
    return Layout(width, lanes, min(max(2**18 // (width * lanes * depth), 1), 64), tiling)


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
