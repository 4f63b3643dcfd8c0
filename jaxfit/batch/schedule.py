"""Runs a kernel over a batch, on every core or device."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxfit.batch import layout as layouts
from jaxfit.batch.arrays import offsets_of, spans
from jaxfit.batch.curves import Curves
from jaxfit.batch.layout import Layout
from jaxfit.batch.programs import Kernel, Program, program
from jaxfit.batch.source import Source
from jaxfit.batch.staging import Block, Stage
from jaxfit.core.setup import Chunk


def run(
    kernel: Kernel,
    source: Source,
    curves: Curves,
    per_curve: Chunk,
    common: Any = None,
    rows: np.ndarray | None = None,
    progress: Callable[[int], Any] | None = None,
) -> tuple[Any, np.ndarray | None]:
    """Apply ``kernel`` to the curves numbered ``rows``, or to all.

    ``per_curve`` has one entry per row on the last axis of each of its arrays, and ``common`` goes
    to every chunk. The outputs are the kernel's, with an entry per row and a flat one per point.
    """
    machine, lengths = layouts.machine(), per_curve.length
    demands = kernel.demands
    if not source.pointwise:
        demands = demands._replace(exact=True, whole=True)
    if source.for_length(max(int(lengths.max()), 1))[0].calls_lapack:
        demands = demands._replace(alone=True)
    # Two workers to an accelerator, so that one's transfers overlap the other's compute.
    workers = 2 * len(machine.devices) if machine.accelerated else cores()
    devices = machine.devices if machine.accelerated else machine.devices[:1]
    outputs = _Outputs(lengths, source.dtype)

    def run_layout(layout: Layout, blocks: list[np.ndarray]) -> None:
        function, constants = source.for_length(layout.width)
        stages = [Stage(curves, per_curve, layout, source.dtype) for _ in blocks[:workers]]
        leaves, tree = jax.tree.flatten((constants, common, stages[0].block, np.int32(0)))
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        programs = [
            program(kernel, function, layout, device, tree, shapes, source.x64)
            for device in devices[: len(stages)]
        ]
        outputs.allocate(programs[0])

        def work(worker: int, queue: Iterator[np.ndarray]) -> None:
            place = worker % len(programs)
            with jax.enable_x64(source.x64):  # the setting is per thread
                for slots in queue:
                    block = Block.of(slots)
                    staged = stages[worker].fill(block, rows)
                    if machine.accelerated:
                        staged = jax.device_put(staged, devices[place])
                    found = programs[place].call(constants, common, staged, np.int32(len(slots)))
                    outputs.store(block, *found)
                    if progress:
                        progress(block.curves)

        _share(work, blocks, len(stages))

    dealt = layouts.deal(lengths, per_curve.labels, curves.classes, demands, machine.accelerated)
    for layout, slots in dealt:
        run_layout(layout, _blocks(slots, layout, workers))
    return outputs.unpack(outputs.table), outputs.points


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Outputs:
    def __init__(self, lengths: np.ndarray, dtype: np.dtype) -> None:
        self.lengths = lengths
        self.table = np.empty((0, 0), dtype)
        self.points: np.ndarray | None = None

    def allocate(self, compiled: Program) -> None:
        if self.table.size:
            return
        self.table = np.empty((compiled.rows, len(self.lengths)), self.table.dtype)
        self.unpack = compiled.unpack
        if compiled.point_dtype is not None:
            self.offsets = offsets_of(self.lengths)
            self.points = np.empty(self.offsets[-1], compiled.point_dtype)

    def store(self, block: Block, table: jax.Array, points: jax.Array | None) -> None:
        chunks, lanes = block.slots.shape
        found = np.asarray(table)[:, : chunks * lanes]
        self.table[:, block.positions] = found[:, block.filled]
        if self.points is None:
            return
        lengths = self.lengths[block.positions]
        longest = lengths.max()
        values = np.asarray(points)[:chunks, :longest].swapaxes(1, 2)
        values = values.reshape(chunks * lanes, longest)[block.filled]
        values = (
            values[np.arange(longest) < lengths[:, None]] if lengths.min() < longest else values
        )
        if isinstance(block.positions, slice):
            begin = self.offsets[block.positions.start]
            self.points[begin : begin + values.size] = values.ravel()
        else:
            self.points[spans(self.offsets[block.positions], lengths)] = values.ravel()


def _blocks(slots: np.ndarray, layout: Layout, workers: int) -> list[np.ndarray]:
    """The chunks in calls as full as they can be while every worker has several to take."""
    size = min(layout.chunks, -(-len(slots) // (4 * workers)))
    return [slots[begin : begin + size] for begin in range(0, len(slots), size)]


def _share(work: Callable[[int, Iterator], None], blocks: list[np.ndarray], workers: int) -> None:
    """Let the workers take blocks from one queue. An error or an interrupt stops them all."""
    queue = iter(blocks)
    if workers == 1:
        return work(0, queue)
    with ThreadPoolExecutor(workers - 1) as pool:
        others = [pool.submit(work, worker, queue) for worker in range(1, workers)]
        try:
            work(0, queue)
        finally:
            blocks.clear()
    for other in others:
        other.result()
