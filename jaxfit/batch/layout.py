"""How curves are dealt into chunks, and what shape of chunk suits the back end."""

from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfit.batch.arrays import offsets_of, spans
from jaxfit.core.sums import Tiling

_VERSION = tuple(int(part) for part in jax.__version__.split(".")[:2])
_LANES = 64
_NARROWEST = 24
_LONG = 1536  # beyond this many points a curve fills the vectors by itself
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
    chained: bool = False  # it runs several chains on each curve, and they fill the vectors


class Machine(NamedTuple):
    devices: tuple[Any, ...]
    accelerated: bool  # whether to lay out for a GPU


@cache
def machine() -> Machine:
    return Machine(tuple(jax.local_devices()), jax.default_backend() != "cpu")


def compiler_options(device: Any, tiling: Tiling) -> dict[str, Any]:
    if device.platform != "cpu":
        return {}
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if tiling.style == "native":
        options["xla_backend_optimization_level"] = 1  # for such short loops more is only slower
        options["xla_cpu_experimental_ynn_fusion_type"] = ""  # a routine cannot call that library
    if _VERSION < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False  # the older emitters compile faster
    return options


def deal(
    lengths: np.ndarray, groups: np.ndarray | None, demands: Demands, accelerated: bool
) -> list[tuple[Layout, np.ndarray]]:
    """For each layout that is needed, the curves' positions as ``(chunks, lanes)``."""
    sizes = np.ones(1, int)
    if groups is not None:
        members = np.argsort(groups, kind="stable")
        _, firsts, sizes = np.unique(groups[members], return_index=True, return_counts=True)
        lengths = np.maximum.reduceat(lengths[members], firsts)

    plans = []
    for width, units in _length_classes(lengths, demands.exact):
        if groups is None:
            layout = _layout(width, len(units), 1, demands, accelerated)
            slots = np.full(-(-len(units) // layout.lanes) * layout.lanes, EMPTY)
            slots[: len(units)] = units
            plans.append((layout, slots.reshape(-1, layout.lanes)))
            continue
        room = np.where(sizes[units] <= 30, 30, _ceiling(sizes[units], 2))
        for largest in np.unique(room):
            chosen = units[room == largest]
            layout = _layout(width, len(chosen), int(largest), demands, accelerated)
            plans.append((layout, _pack(members, firsts[chosen], sizes[chosen], layout.lanes)))
    return plans


def _length_classes(lengths: np.ndarray, exact: bool) -> list[tuple[int, np.ndarray]]:
    """Widths, and the curves of each from the longest down, so that a chunk's are alike."""
    longest = int(lengths.max())
    if longest == lengths.min():
        return [(max(longest, 1) if exact else _width(longest), np.arange(len(lengths)))]
    # Sixteen-bit keys get a radix sort.
    keys = (longest - lengths).astype(np.uint16 if longest < 2**16 else np.int64)
    order = np.argsort(keys, kind="stable")
    widths = np.maximum(lengths[order], 1) if exact else _width(lengths[order])
    edges = [0]
    changes = [*np.flatnonzero(np.diff(widths)) + 1, len(order)]
    for begin in changes[:-1]:
        widest = widths[edges[-1]]
        waste = (widest - widths[begin]) * (len(order) - begin)
        if exact or waste > _CHEAP_PADDING or widest > _LONG >= widths[begin]:
            edges.append(begin)
    return [(int(widths[a]), order[a:b]) for a, b in zip(edges, [*edges[1:], None], strict=True)]


def _width(length: Any) -> Any:
    return _NARROWEST * _ceiling(np.maximum(length, 1) / _NARROWEST, 2)


def _ceiling(value: Any, base: int) -> Any:
    power = base ** np.maximum(np.ceil(np.log2(value) / np.log2(base)), 0).astype(int)
    return power if np.ndim(power) else int(power)


def _layout(width: int, count: int, group: int, demands: Demands, accelerated: bool) -> Layout:
    depth = width if demands.points_squared else demands.depth
    if accelerated:
        # Large chunks, but no larger than the batch needs; XLA fuses the sums itself.
        lanes = min(_ceiling(max(count * group, 4096), 16), max(2**23 // (width * depth), 1))
        return Layout(width, max(lanes, group), 1, Tiling(width, "joint"))

    lanes = 24 if demands.whole or demands.chained else 32 if demands.heavy else _LANES
    if width > _LONG or (width > 384 and count < 8) or width * depth * lanes > 2**22:
        lanes = 1
    if group > 1:
        lanes = max(lanes, 4 * group if group <= 30 else group)
    if demands.whole:
        tiling = Tiling(width, "separate")
    elif lanes == 1:
        tiling = Tiling(min(width, _LONG), "separate")
    elif demands.chained:
        tiling = Tiling(12 if width <= 96 else 24, "joint")
    else:
        tiling = Tiling(8 if demands.heavy else 4, "native")
    return Layout(width, lanes, int(np.clip(2**17 // (width * lanes * depth), 1, 32)), tiling)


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
