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
from jaxfit.batch.layout import EMPTY, Layout
from jaxfit.batch.programs import Kernel, Program, program
from jaxfit.batch.source import Source
from jaxfit.batch.staging import Stage, as_slice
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
    outputs = _Outputs(lengths)
    for layout, slots in layouts.deal(lengths, per_curve.labels, demands, machine.accelerated):
        function, constants = source.for_length(layout.width)
        # Two workers to an accelerator, so that one's transfers overlap the other's compute.
        workers = 2 * len(machine.devices) if machine.accelerated else _cores()
        blocks = _blocks(slots, layout, workers)
        stages = [
            Stage(curves, per_curve, layout, source.dtype) for _ in range(min(workers, len(blocks)))
        ]
        leaves, tree = jax.tree.flatten((constants, common, stages[0].block, np.int32(0)))
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        devices = machine.devices if machine.accelerated else machine.devices[:1]
        with jax.enable_x64(source.x64):
            programs = [
                program(kernel, function, layout, device, tree, shapes)
                for device in devices[: len(stages)]
            ]
        outputs.allocate(programs[0], source.dtype)

        def work(worker: int, queue: Iterator[np.ndarray]) -> None:
            stage, compiled = stages[worker], programs[worker % len(programs)]  # noqa: B023
            with jax.enable_x64(source.x64):  # the setting is per thread
                for block in queue:
                    staged = stage.fill(block, rows)
                    if machine.accelerated:
                        staged = jax.device_put(staged, devices[worker % len(programs)])  # noqa: B023
                    found = compiled.call(constants, common, staged, np.int32(len(block)))  # noqa: B023
                    outputs.store(block, *found)
                    if progress:
                        progress(int((block != EMPTY).sum()))

        _share(work, blocks, len(stages))
    return outputs.unpack(outputs.table), outputs.points


class _Outputs:
    def __init__(self, lengths: np.ndarray) -> None:
        self.lengths = lengths
        self.table = np.empty((0, 0))
        self.points: np.ndarray | None = None

    def allocate(self, compiled: Program, dtype: np.dtype) -> None:
        if self.table.size:
            return
        self.table, self.unpack = (
            np.empty((compiled.rows, len(self.lengths)), dtype),
            compiled.unpack,
        )
        if compiled.point_dtype is not None:
            self.offsets = offsets_of(self.lengths)
            self.points = np.empty(self.offsets[-1], compiled.point_dtype)

    def store(self, slots: np.ndarray, table: jax.Array, points: jax.Array | None) -> None:
        found = np.asarray(table)[: len(slots)].swapaxes(0, 1)
        filled, together = slots != EMPTY, as_slice(slots)
        if together:
            self.table[:, together].reshape(found.shape)[:] = found
        else:
            self.table[:, slots[filled]] = found[:, filled]
        if self.points is None:
            return
        lengths = self.lengths[slots[filled]]
        longest = lengths.max()
        values = np.asarray(points)[: len(slots), :longest].swapaxes(1, 2)[filled]
        values = values[np.arange(longest) < lengths[:, None]]
        if together:
            self.points[self.offsets[together.start] : self.offsets[together.stop]] = values
        else:
            self.points[spans(self.offsets[slots[filled]], lengths)] = values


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


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
