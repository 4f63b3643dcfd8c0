"""Runs a kernel over a batch, on every core or device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
lazy from tqdm.auto import tqdm

from jaxfit._backend import devices, programs
from jaxfit._backend.devices import jax_settings, share
from jaxfit._backend.programs import Demands, Function, Kernel, Layout
from jaxfit._backend.sums import Tiling
from jaxfit.batch import gpu
from jaxfit.batch.buffers import Block, Outputs, Stage
from jaxfit.batch.packing import deal, in_calls, length_classes, longest_of
from jaxfit.batch.source import Source
from jaxfit.data.curves import Curves
from jaxfit.solver.points import Chunk

_MOST_LENGTHS = 32  # in a batch whose model is not pointwise


def map_curves(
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
    machine, lengths = devices.machine(), per_curve.length
    demands = kernel.demands
    if not source.pointwise:
        _check_lengths(source, lengths)
        demands = demands._replace(exact=True, whole=True)
    if source.for_length(max(longest_of(lengths), 1))[0].calls_lapack:
        demands = demands._replace(alone=True)
    outputs = Outputs(lengths, source.dtype)
    if machine.accelerated:
        gpu.map_curves(kernel, demands, source, curves, per_curve, common, rows, outputs, progress)
        return outputs.unpack(outputs.table), outputs.points

    def run_layout(layout: Layout, blocks: list[np.ndarray]) -> None:
        function, constants = source.for_length(layout.width)
        stages = [Stage(curves, per_curve, layout, source.dtype) for _ in blocks[:workers]]
        leaves, tree = jax.tree.flatten((constants, common, stages[0].block, np.int32(0)))
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        program = programs.program(
            kernel, function, layout, machine.devices[0], tree, shapes, source.x64
        )
        outputs.allocate(program)

        def work(worker: int, queue: Iterator[np.ndarray]) -> None:
            with jax_settings(source.x64):
                for slots in queue:
                    block = Block.of(slots)
                    staged = stages[worker].fill(block, rows)
                    table, points = program.call(constants, common, staged, np.int32(len(slots)))
                    found = block.trim(table, points, lengths)
                    outputs.store(block.filled, block.positions, *found)
                    if progress:
                        progress(block.curves)

        share(work, [blocks], workers)

    workers = devices.cores()
    for layout, slots in deal(lengths, per_curve.labels, length_classes(curves), demands):
        run_layout(layout, in_calls(slots, lengths, layout, demands.depth, workers))
    return outputs.unpack(outputs.table), outputs.points


def _check_lengths(source: Source, lengths: np.ndarray) -> None:
    if (count := len(np.unique(lengths))) > _MOST_LENGTHS:
        raise ValueError(
            f"The points of {source.model.name} affect each other, as in a convolution, a "
            "cumulative sum or x.mean(), so it must be compiled for each length of curve, for "
            f"seconds each. These curves have {count} lengths, not counting missing points, and "
            f"the most is {_MOST_LENGTHS}. Work out that part beforehand and pass it as another "
            "predictor, or resample the curves to a few lengths, or fit fewer lengths in a call."
        )


class Evaluate(NamedTuple):
    """The model's value at each point."""

    demands: Demands = Demands()

    def __call__(
        self, function: Function, tiling: Tiling, constants: Sequence, common: None, chunk: Chunk
    ) -> tuple[Array, Array]:
        mapped = jax.vmap(lambda x, params: function(constants, x, params), -1, -1)
        if function.pointwise:
            mapped = jax.vmap(mapped, (0, None))
        return chunk.length, mapped(chunk.columns["x"], list(chunk.inputs["start"]))


def per_point(
    source: Source,
    curves: Curves,
    values: np.ndarray | dict[str, np.ndarray],
    kernel: Kernel = Evaluate(),  # noqa: B008
) -> np.ndarray:
    """A kernel's flat output for each point, given the parameters' values or all of its inputs.

    By default that is the model's value. A model that is not pointwise sees only the points that
    are present, as it did in the fit, and has NaN at the others.
    """
    if not curves.lengths.any():
        return np.empty(0)
    if not source.pointwise and not (present := curves.present()).all():
        found = np.full(len(present), np.nan)
        found[present] = per_point(source, curves.only(present), values, kernel)
        return found
    chunk = Chunk({}, curves.lengths, values if isinstance(values, dict) else {"start": values})
    points = map_curves(kernel, source, curves, chunk)[1]
    assert points is not None
    return points


@contextmanager
def progress_bar(shown: bool, total: int) -> Iterator[Callable[[int], Any] | None]:
    """Gives a function to call with each number of curves done, or None."""
    if not shown:
        yield None
        return
    with tqdm(total=total, unit=" curves", unit_scale=True) as bar:
        yield bar.update
