"""Runs a kernel on GPUs, in chunks as large as the batch needs and the memory allows."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from threading import Lock
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfit._backend import programs
from jaxfit._backend.devices import jax_settings, share
from jaxfit._backend.programs import Demands, Kernel, Layout, Program
from jaxfit._backend.sums import Tiling
from jaxfit.batch import resident
from jaxfit.batch.buffers import Outputs
from jaxfit.batch.packing import EMPTY, LONG, all_equal, by_width, length_classes, merged
from jaxfit.batch.resident import Batch, Lanes, Part
from jaxfit.batch.source import Source
from jaxfit.data.arrays import spans
from jaxfit.data.curves import Curves
from jaxfit.solver.points import Chunk

# Sizes of a chunk, in the values that a pass over it holds: a point's y and its derivatives.
_LEAST = 2**17  # too few to give each of a card's threads one
_QUICK = 2**22  # a pass takes no longer than launching it does
_MOST = 2**28  # beyond which a larger chunk gains nothing
_COPIES = 8  # of those values: a first guess at a program's memory, before the compiler tells
_RERUN = 16  # how many times smaller the chunks are for the few curves that are run again
_WORKERS = 2  # for each device, so that one's transfers overlap the other's compute
_compiling: defaultdict[Any, Lock] = defaultdict(Lock)
_compiled: defaultdict[int, set[int]] = defaultdict(set)  # the lanes, by a hash of all the rest


class _Class(NamedTuple):
    """Curves that share programs. A unit is a curve, or the run of lanes that a group is given."""

    width: int
    room: int  # lanes in a unit
    usual: int  # units in a part, when the whole batch is run


def map_curves(
    kernel: Kernel,
    demands: Demands,
    source: Source,
    curves: Curves,
    per_curve: Chunk,
    common: Any,
    rows: np.ndarray | None,
    outputs: Outputs,
    progress: Callable[[int], Any] | None,
) -> None:
    """As ``map_curves.map_curves``, with the results stored in ``outputs``."""
    batch = resident.kept(curves)
    stays = batch is not None
    if batch is None:
        batch, rows = Batch(curves if rows is None else curves.take(rows), per_curve.labels), None
    task = _Run(kernel, demands, source, batch, per_curve, common, outputs, progress)
    places = list(dict.fromkeys(part.device for part in batch.parts))
    queues = [[part for part in batch.parts if part.device == device] for device in places]

    def work(worker: int, parts: Iterator[Part]) -> None:
        with jax_settings(source.x64):
            for part in parts:
                task.run_part(part, *part.find(rows))
                if not stays:
                    part.release()

    share(work, queues, _WORKERS)


def round_size(count: Any) -> Any:
    """The least number at or above ``count`` that has three binary digits: at most 25% above."""
    step = 2 ** np.maximum(np.frexp(np.maximum(count, 1) - 1)[1] - 3, 0).astype(int)
    return -(-np.maximum(count, 1) // step) * step


@dataclass
class _Run:
    """One kernel on its way through a batch's parts."""

    kernel: Kernel
    demands: Demands
    source: Source
    batch: Batch
    per_curve: Chunk
    common: Any
    outputs: Outputs
    progress: Callable[[int], Any] | None

    def run_part(self, part: Part, positions: Any, rows: Any) -> None:
        """Run the curves at these ``positions`` of the call, which are ``rows`` of the part."""
        for kind, slots in self._deal(positions):
            constants = self.source.for_length(kind.width)[1]
            shared = resident.send((constants, self.common), part.device)
            done, count = 0, _size(slots)
            while done < count:
                units = self._units(kind, (count - done) // kind.room)
                program, lanes = self._program(part, kind, units)
                block = _pick(slots, slice(done, min(done + lanes, count)))
                arguments = self._arguments(part, positions, rows, kind, block, lanes)
                with jax.enable_x64(True):
                    chunk = resident.gather(
                        part.columns,
                        *resident.send(arguments, part.device),
                        lanes=lanes,
                        width=kind.width,
                        dtype=self.source.dtype,
                    )
                self._store(program, program.call(*shared, chunk), positions, block)
                done += lanes

    def _deal(self, positions: Any) -> Iterator[tuple[_Class, Any]]:
        """Each class, and its lanes end to end: each one's place in ``positions``, or EMPTY."""
        lengths, labels = self.per_curve.length[positions], self.per_curve.labels
        if not len(lengths):
            return
        widths, parts = self._widths, len(self.batch.parts)
        allowed = None if self.demands.exact else widths
        if labels is None:
            for width, units in by_width(lengths, allowed):
                count = -(-widths[width] // parts) if allowed else _size(units)
                yield _Class(width, 1, count), units
            return
        members = np.argsort(labels[positions], kind="stable")
        _, firsts, sizes = np.unique(labels[positions][members], True, return_counts=True)
        rooms = self._rooms
        ladder = np.array(sorted(rooms))
        for width, units in by_width(np.maximum.reduceat(lengths[members], firsts), allowed):
            units = np.r_[units]
            needed = ladder[ladder.searchsorted(sizes[units])]
            for room in np.unique(needed).tolist():
                chosen = units[needed == room]
                slots = np.full(len(chosen) * room, EMPTY)
                filled = spans(room * np.arange(len(chosen)), sizes[chosen])
                slots[filled] = members[spans(firsts[chosen], sizes[chosen])]
                count = -(-rooms[room] // parts) if allowed and len(widths) == 1 else len(chosen)
                yield _Class(width, room, count), slots

    @cached_property
    def _widths(self) -> dict[int, int]:
        """The batch's widths and their curves. Padding costs a GPU as much as points do."""
        curves = self.batch.curves
        length = int(curves.lengths[0])
        if all_equal(curves.lengths) and length * len(curves) > _LEAST:
            return {int(round_size(length)) if length > LONG else length: len(curves)}
        return length_classes(curves)

    @cached_property
    def _rooms(self) -> dict[int, int]:
        """The few runs of lanes that the batch's groups are given, and how many take each."""
        groups = self.per_curve.labels if self.batch.groups is None else self.batch.groups
        sizes = np.unique(groups, return_counts=True)[1]
        return merged(Counter(round_size(sizes).tolist()), cells=max(self._widths))

    def _tiling(self, width: int) -> Tiling:
        rows = width
        while not self.demands.whole and rows % 2 == 0 and self._values(rows) > self._most:
            rows //= 2
        return Tiling(rows, "separate" if self.demands.heavy else "joint")

    def _values(self, rows: int) -> int:
        demands = self.demands
        return rows * max(demands.derivatives + 1, demands.depth, rows * demands.points_squared)

    @property
    def _most(self) -> int:
        return min(_MOST, self.batch.budget // (_COPIES * self.source.dtype.itemsize))

    def _units(self, kind: _Class, left: int) -> int:
        """The size of the next chunk: that which divides a part evenly, or a much smaller one."""
        values = self._values(kind.width) * kind.room
        most = _round_size_below(self._most // values)
        least = min(2 ** int(np.log2(max(_LEAST // values, 1))), most)
        calls = -(-kind.usual // most)
        usual = max(int(round_size(-(-kind.usual // calls))), least)
        small = max(int(round_size(usual // _RERUN)), _round_size_below(_QUICK // values))
        return small if 2 * small < usual and left <= usual // 4 else usual

    def _program(self, part: Part, kind: _Class, units: int) -> tuple[Program, int]:
        """The program for so many units or, if that would be over the budget, for fewer."""
        function, constants = self.source.for_length(kind.width)
        tiling, source, batch = self._tiling(kind.width), self.source, self.batch

        def shapes(lanes: int) -> tuple[Any, tuple]:
            chunk = _chunk_shapes(batch.curves, self.per_curve, lanes, kind, source.dtype)
            leaves, tree = jax.tree.flatten((constants, self.common, chunk))
            return tree, tuple((leaf.shape, leaf.dtype) for leaf in leaves)

        with _compiling[part.device]:
            key = self.kernel, function, tiling, part.device, *shapes(kind.room)
            known = _compiled[hash(key)]
            # A larger program will do, but a global fit must not depend on what ran before it.
            if batch.groups is None:
                cheap = max(units * 5 // 4, min(_QUICK, self._most) // self._values(kind.width))
                units = min((lanes for lanes in known if units <= lanes <= cheap), default=units)
            while True:
                lanes = units * kind.room
                layout = Layout(kind.width, lanes, 1, tiling, accelerated=True)
                program = programs.program(
                    self.kernel, function, layout, part.device, *shapes(lanes), source.x64
                )
                if program.memory <= batch.budget or units == 1:
                    break
                units = _round_size_below(units * batch.budget // program.memory)
            known.add(lanes)
        if program.memory > batch.free:
            what = "curve" if kind.room == 1 else f"group of up to {kind.room:,} curves"
            needed, free = (f"{size / 2**30:.3g} GiB" for size in (program.memory, batch.free))
            raise MemoryError(
                f"One {what} of up to {kind.width:,} points needs {needed}, and {part.device} has "
                f'{free} free. Fit it under jax.default_device("cpu"), or with --device cpu.'
            )
        return program, lanes

    def _arguments(
        self, part: Part, positions: Any, rows: Any, kind: _Class, block: Any, lanes: int
    ) -> tuple[Lanes, Any, Chunk]:
        """What ``gather`` needs of a block. An empty lane starts as a real curve does."""
        count, dtype, curves = _size(block), self.source.dtype, part.curves
        if isinstance(block, slice):
            filled, real = np.ones(1, bool), block
        else:
            filled = block != EMPTY
            real = np.where(filled, block, block[0])
        here, rows = _pick(positions, real), _pick(rows, real)

        def for_lanes(values: np.ndarray, dtype: Any, blank: Any = None) -> np.ndarray:
            padded = np.empty((*values.shape[:-1], lanes), dtype)
            padded[..., :count] = values
            padded[..., count:] = values[..., :1] if blank is None else blank
            return padded

        def own(array: np.ndarray) -> np.ndarray:
            common = not array.strides[-1]
            return array[..., :1].astype(dtype) if common else for_lanes(array[..., here], dtype)

        if not curves.dense:
            first = for_lanes(np.where(filled, curves.offsets[:-1][rows], EMPTY), np.int64, EMPTY)
            where = Lanes(first, for_lanes(curves.lengths[rows], np.int32))
        elif isinstance(rows, slice):
            where = Lanes(np.int32(rows.start), np.int32(curves.lengths[0]))
        else:
            first = for_lanes(np.where(filled, rows, EMPTY), np.int32, EMPTY)
            where = Lanes(first, np.int32(curves.lengths[0]))
        per_curve = jax.tree.map(own, self.per_curve._replace(length=None, labels=None))
        if self.per_curve.labels is not None:
            members = for_lanes(filled, bool, False).reshape(-1, kind.room)
            per_curve = per_curve._replace(labels=members)
        return where, np.int32(count), per_curve

    def _store(self, program: Program, found: tuple, positions: Any, block: Any) -> None:
        filled = slice(_size(block)) if isinstance(block, slice) else np.flatnonzero(block != EMPTY)
        real = block if isinstance(block, slice) else block[filled]
        table, points = jax.device_get(found)
        self.outputs.allocate(program)
        self.outputs.store(filled, _pick(positions, real), table, points)
        if self.progress:
            self.progress(_size(real))


def _chunk_shapes(
    curves: Curves, per_curve: Chunk, lanes: int, kind: _Class, dtype: np.dtype
) -> Chunk:
    """The shapes and types of what ``gather`` gives."""
    shaped, lead = jax.ShapeDtypeStruct, 2 if curves.dense else 1
    columns = curves.map(lambda a: shaped((lanes, kind.width, *a.shape[lead:]), dtype)).columns
    if "y_cov" in columns:
        columns["y_cov"] = shaped((lanes, kind.width, kind.width), dtype)
    rest = jax.tree.map(lambda a: shaped((*a.shape[:-1], lanes), dtype), per_curve)
    labels = rest.labels and shaped((lanes // kind.room, kind.room), np.dtype(bool))
    return rest._replace(columns=columns, length=shaped((lanes,), np.dtype("i4")), labels=labels)


def _round_size_below(count: int) -> int:
    step = 2 ** max(count.bit_length() - 3, 0)
    return max(count // step * step, 1)


# An index is a slice wherever it can be, so that the host does nothing for each curve.
def _pick(index: slice | np.ndarray, which: slice | np.ndarray) -> slice | np.ndarray:
    if not isinstance(index, slice):
        return index[which]
    if isinstance(which, slice):
        return slice(index.start + which.start, index.start + which.stop)
    return index.start + which


def _size(index: slice | np.ndarray) -> int:
    return index.stop - index.start if isinstance(index, slice) else len(index)
