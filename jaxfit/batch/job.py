"""A checked request to fit a batch, and one attempt at it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.programs import Demands, Function, Kernel
from jaxfit._backend.routines import once
from jaxfit._backend.sums import Tiling
from jaxfit.batch import packing
from jaxfit.batch.map_curves import map_curves
from jaxfit.batch.source import Source
from jaxfit.data.arrays import offsets_of, spans
from jaxfit.data.curves import Curves
from jaxfit.noise.base import Noise
from jaxfit.options import Options
from jaxfit.parameters import Parameters
from jaxfit.solver.covariance import Solution
from jaxfit.solver.fit import FAST_ITERATIONS, fit_chunk
from jaxfit.solver.normal_equations import WIDE
from jaxfit.solver.points import Chunk
from jaxfit.solver.problem import Settings, Setup
from jaxfit.status import Status

_GOLDEN = 0x9E3779B97F4A7C15  # 2⁶⁴/φ, whose multiples spread evenly (Fibonacci hashing)


class Outcome(NamedTuple):
    """Solutions for some curves and, after clipping, which of their points were kept (flat)."""

    solution: Solution
    kept: np.ndarray | None
    lengths: np.ndarray

    def take(self, index: np.ndarray) -> "Outcome":
        solution = jax.tree.map(lambda array: array[..., index], self.solution)
        kept = None if self.kept is None else self.kept[self._points(index)]
        return Outcome(solution, kept, self.lengths[index])

    def update(self, index: np.ndarray, new: "Outcome") -> None:
        """Overwrite the curves at ``index``."""
        for old_array, new_array in zip(self.solution, new.solution, strict=True):
            if old_array is not None:
                old_array[..., index] = new_array
        if self.kept is not None:
            self.kept[self._points(index)] = new.kept

    def _points(self, index: np.ndarray) -> np.ndarray:
        return spans(offsets_of(self.lengths)[index], self.lengths[index])


@dataclass(frozen=True)
class Job:
    """The curves, and all that is needed to fit them.

    ``start``, ``low`` and ``high`` are ``(all parameters, curves)``, with NaN where none is given,
    and with the values that the solver holds: see ``jaxfit.parameters``.
    """

    source: Source
    curves: Curves
    setup: Setup
    start: np.ndarray
    low: np.ndarray
    high: np.ndarray
    groups: np.ndarray | None  # a label for each curve, in a global fit
    options: Options
    inputs: Mapping[str, np.ndarray] = field(default_factory=dict)  # further ones, (..., curves)
    constraint_constants: Sequence = ()

    @property
    def parameters(self) -> Parameters:
        return self.setup.parameters

    @property
    def names(self) -> tuple[str, ...]:
        return self.parameters.names

    @property
    def noise(self) -> Noise:
        return self.setup.objective  # type: ignore[return-value]

    @cached_property
    def missing(self) -> list[int]:
        """The model's parameters that need a start, and lack one for some curve."""
        model = self.source.model
        values = self.start if self.start.strides[-1] else self.start[:, :1]
        absent = np.isnan(values[: len(model.names)]).any(1).nonzero()[0].tolist()
        return [i for i in absent if i in self.parameters.free or model.names[i] in model.anchored]

    @property
    def prior_centres(self) -> np.ndarray:
        """``(all parameters, curves)``: the median of each prior before its bounds, or NaN."""
        if not self.parameters.priors:
            return np.broadcast_to(np.nan, self.start.shape)
        parameters, mean = self.parameters, self.inputs["prior_mean"]
        with np.errstate(over="ignore"):
            centre = np.where(parameters.mask(parameters.log_priors), np.exp(mean), mean)
            return np.where(parameters.mask(parameters.squared), centre**2, centre)

    def with_parameters(self, parameters: Parameters) -> "Job":
        return replace(self, setup=self.setup._replace(parameters=parameters))

    def take(self, index: np.ndarray) -> "Job":
        """The job for some of the curves, which may repeat, in the shape of ``index``."""
        rows = index.ravel()
        return replace(
            self,
            curves=self.curves.take(index),
            start=self.start[:, rows],
            low=self.low[:, rows],
            high=self.high[:, rows],
            groups=None if self.groups is None else self.groups[rows],
            inputs={name: _for_curves(values, rows) for name, values in self.inputs.items()},
        )

    @classmethod
    def concatenate(cls, jobs: Sequence["Job"]) -> "Job":
        return replace(
            jobs[0],
            curves=Curves.concatenate([job.curves for job in jobs]),
            start=np.hstack([job.start for job in jobs]),
            low=np.hstack([job.low for job in jobs]),
            high=np.hstack([job.high for job in jobs]),
            groups=join_labels([job.groups for job in jobs]),
            inputs={name: np.hstack([job.inputs[name] for job in jobs]) for name in jobs[0].inputs},
        )

    def run(
        self,
        kernel: Kernel,
        start: np.ndarray,
        common: Any = None,
        rows: np.ndarray | None = None,
        groups: np.ndarray | None = None,
        progress: Callable[[int], Any] | None = None,
        **more: np.ndarray,
    ) -> tuple[Any, np.ndarray | None]:
        """Apply a kernel to the curves at ``rows``. ``start`` and ``more`` have a column each."""
        inputs = {**self.inputs, "low": self.low, "high": self.high}
        inputs = {name: _for_curves(values, rows) for name, values in inputs.items()}
        lengths = _for_curves(self.curves.lengths, rows)
        per_curve = Chunk({}, lengths, inputs | {"start": start, **more}, groups)
        return map_curves(kernel, self.source, self.curves, per_curve, common, rows, progress)

    def attempt(
        self,
        start: np.ndarray,
        max_iter: int,
        rows: np.ndarray | None = None,
        groups: np.ndarray | None = None,
        qr: bool = False,
        cautious: bool = False,
        progress: Callable[[int], Any] | None = None,
    ) -> Outcome:
        """One minimisation of each curve from ``start``.

        A chunk runs as long as its slowest curve, so it stops when few are left and those are run
        again among their own kind. They retrace the same steps, so neighbours change no answer.

        A curve that the QR solver cannot finish is run again too, by a program that follows kinks.
        That takes twice as long to compile and three times as long to run, and few models need it.
        """
        dtype = self.source.dtype
        settings = self.options.settings(dtype, self.noise.absolute)._replace(
            max_iter=np.int32(max_iter),
            cautious=np.bool_(cautious),
            constraint_constants=tuple(self.constraint_constants),
            straggler_share=dtype.type(packing.straggler_share(start.shape[1])),
        )
        kernel = Fit(self.setup.with_absolute(False)._replace(qr=qr))
        (solution, prints), kept = self.run(kernel, start, settings, rows, groups, progress)
        if rows is None and not qr:
            self.curves.fingerprints.setdefault(dtype, prints)
        outcome = Outcome(solution, kept, _for_curves(self.curves.lengths, rows))
        reruns = [(self, solution.status < 0)]
        if qr and not self.setup.kinks and not self.setup.linear:
            crawled = (solution.status == Status.MAX_ITERATIONS) & (max_iter > FAST_ITERATIONS)
            with_kinks = replace(self, setup=self.setup._replace(kinks=True))
            reruns.append((with_kinks, crawled | (solution.status == Status.STALLED)))
        for job, flags in reruns:
            if flags.any():
                at = np.flatnonzero(flags if groups is None else np.isin(groups, groups[flags]))
                begin, which = _for_curves(start, at), at if rows is None else rows[at]
                again = job.attempt(begin, max_iter, which, subset(groups, at), qr, cautious)
                outcome.update(at, again)
        return outcome


def _for_curves(values: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
    """``values[..., rows]``. What is common to all curves stays one value, and is sent as one."""
    if rows is None:
        return values
    if values.strides[-1] or not values.size:
        return values[..., rows]
    return np.broadcast_to(values[..., :1], (*values.shape[:-1], len(rows)))


def subset(labels: np.ndarray | None, index: np.ndarray) -> np.ndarray | None:
    return None if labels is None else labels[index]


def join_labels(parts: Sequence[Any]) -> np.ndarray | None:
    """Group labels end to end, shifted so that no two parts share one."""
    if parts[0] is None:
        return None
    shifts = offsets_of(np.array([part.max(initial=-1) + 1 for part in parts]))
    return np.concatenate([part + shift for part, shift in zip(parts, shifts, strict=False)])


def demands_of(setup: Setup, width: int) -> Demands:
    """The layout for a kernel that forms rows of ``width`` derivatives."""
    whole = not setup.objective.pointwise
    heavy, depth = setup.qr or width > WIDE, 1 + width // WIDE**2
    constraint = setup.parameters.constraint
    alone = bool(constraint and constraint.function.calls_lapack)
    return Demands(
        whole=whole, heavy=heavy, depth=depth, points_squared=whole, alone=alone, derivatives=width
    )


class Fit(NamedTuple):
    """Each curve's solution and, in the fast pass, the fingerprint of its points."""

    setup: Setup

    @property
    def demands(self) -> Demands:
        setup, size = self.setup, len(self.setup.parameters.free)
        uneven = setup.qr and not setup.linear and size <= WIDE
        return demands_of(setup, size)._replace(uneven=uneven)

    def __call__(
        self,
        function: Function,
        tiling: Tiling,
        constants: Sequence,
        common: Settings,
        chunk: Chunk,
    ) -> tuple[Any, Array | None]:
        setup = self.setup._replace(function=function)
        prints = None if setup.qr else once(fingerprints(chunk.columns, chunk.length))
        solution, kept = fit_chunk(setup, tiling, constants, common, chunk)
        return (solution, prints), kept


class Fingerprint(NamedTuple):
    """The fingerprints alone."""

    demands: Demands

    def __call__(
        self, function: Function, tiling: Tiling, constants: Sequence, common: None, chunk: Chunk
    ) -> tuple[Array, None]:
        return fingerprints(chunk.columns, chunk.length), None


def fingerprints(columns: dict[str, Any], length: Array) -> Array:
    """``(C,)`` floats, for the first ``length`` rows of ``(N, C)`` or ``(N, D, C)`` columns.

    Each changes if any of its curve's values does, or their order. It is the leading bits of
    Σ mᵢ·bᵢ, where bᵢ is a value's bits and mᵢ an odd, scrambled number for its place. The
    arithmetic is in wrapping integers, so every device and layout gives the same.
    """
    real = np.finfo(columns["y"].dtype)
    word = np.dtype(f"uint{real.bits}").type
    half, golden = word(real.bits // 2), word(_GOLDEN >> (64 - real.bits) | 1)

    def folded(bits: Array) -> Array:
        """A product carries bits only upwards, so without this two changes of sign would cancel."""
        return bits ^ (bits >> half)

    def scrambled(place: Array) -> Array:
        return folded((place + word(1)) * golden) * golden

    def hashed(values: Array, place: Array) -> Array:
        # A NaN's other bits can differ once a device has converted it.
        bits = jnp.where(jnp.isnan(values), word(1), lax.bitcast_convert_type(values, word))
        return folded(bits) * (scrambled(place) | word(1))

    def count(size: int) -> Array:
        return lax.broadcasted_iota(word, (size, 1), 0)

    row, length = count(len(columns["y"])), length.astype(word)
    hashes: list[Array] = []
    for name in sorted(columns):
        for column in jax.tree.leaves(columns[name]):
            place = scrambled(row) + word(len(hashes))
            if column.ndim == 2:
                hashes.append(hashed(column, place))
                continue
            entry = count(column.shape[1])
            found = hashed(column, scrambled(place)[:, None] + entry)
            given = entry < length if name == "y_cov" else True  # it is padded on both axes
            hashes.append(once(jnp.where(given, found, 0)).sum(1, word))
    total = once(jnp.where(row < length, sum(hashes[1:], hashes[0]), 0)).sum(0, word)
    return (total >> word(real.nexp)).astype(real.dtype)  # as many bits as a float holds
