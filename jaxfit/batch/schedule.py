"""Runs a kernel over a batch, on every core or device."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxfit.batch import layout as layouts
from jaxfit.batch.context import jax_settings
from jaxfit.batch.curves import Curves
from jaxfit.batch.dealing import deal
from jaxfit.batch.layout import Layout
from jaxfit.batch.outputs import Outputs
from jaxfit.batch.programs import Kernel, program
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
    outputs = Outputs(lengths, source.dtype)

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
            with jax_settings(source.x64):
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

    dealt = deal(lengths, per_curve.labels, curves.classes, demands, machine.accelerated)
    for layout, slots in dealt:
        run_layout(layout, _blocks(slots, layout, workers))
    return outputs.unpack(outputs.table), outputs.points


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _blocks(slots: np.ndarray, layout: Layout, workers: int) -> list[np.ndarray]:
    """The chunks in calls: one for each worker if they are few, and otherwise several each."""
    share = -(-len(slots) // workers)
    size = min(max(share // 4, layout.chunks // 4, 1), share, layout.chunks)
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
