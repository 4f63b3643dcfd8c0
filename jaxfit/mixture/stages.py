"""Samples a batch in blocks: cheaply at first, and with more care where the diagnostics fail.

R-hat and the effective sample size are the split, rank-normalised ones of Vehtari, Gelman, Simpson,
Carpenter & Bürkner 2021 (arXiv:1903.08008).
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.diagnostics import effective_sample_size, gelman_rubin
from scipy.special import ndtri

from jaxfit._backend import devices
from jaxfit._backend.programs import Demands, Function
from jaxfit._backend.sums import Tiling
from jaxfit.batch.job import Job
from jaxfit.batch.map_curves import map_curves, per_point, progress_bar
from jaxfit.data.arrays import offsets_of
from jaxfit.data.curves import Curves
from jaxfit.inference.derive import Quantity, tied_quantities, x_ranges
from jaxfit.inference.fits import Fits, bounds_of
from jaxfit.inference.refits import in_blocks
from jaxfit.mixture.density import NOISE, Variables
from jaxfit.mixture.initialization import Initialization, initialize
from jaxfit.mixture.misfit import FittedPoints, noise_to_keep, signal_runs
from jaxfit.mixture.modes import drawn_curves, least_squares, sides
from jaxfit.mixture.samplers import Draws, Hamiltonian, Transitions, Variational
from jaxfit.mixture.specification import Specification
from jaxfit.noise.censored import LIMITS
from jaxfit.parameters import shortest_turn
from jaxfit.solver.points import Chunk
from jaxfit.status import Status

LEVELS = 0.5, 0.68, 0.9, 0.95, 0.99  # of the intervals that are kept without the draws
QUANTILES = np.array([0.5, *((1 + side * level) / 2 for level in LEVELS for side in (-1, 1))])
SAMPLERS = "", "HMC", "NUTS", "SVI"

_MOST_R_HAT = 1.05
_LEAST_ESS = 50  # for each chain
_MOST_DIVERGENCES = 0.01  # as a share of the transitions
_LEAST_DEFINED = 0.9  # the share of the draws for which a quantity must exist, to have a summary
_SETTLED = Status.CONVERGED, Status.OVERCLIPPED  # which a later stage would not change
_MANY = 8  # free parameters of the model, from which reverse mode is the quicker
_KEPT_BYTES = 2**30
_BLOCK_DRAWS = 2**21
_BLOCK_POINTS = 2**16


class Pass(NamedTuple):
    """One stage: a pass over the curves that have not yet mixed."""

    algorithm: str  # one of SAMPLERS
    transitions: Transitions
    components: int = 0  # of the Gaussian mixture that proposes further moves
    resumes: bool = False  # whether the chains go on from the last stage, with the modes they found


_HMC = (
    Pass("HMC", Transitions(5, 1, 0.8)),
    Pass("HMC", Transitions(8, 1, 0.88, mixture_moves=4), components=12, resumes=True),
    Pass("HMC", Transitions(12, 2, 0.88, mixture_moves=6), components=12, resumes=True),
    Pass("HMC", Transitions(12, 6, 0.92, mixture_moves=8), components=12, resumes=True),
    Pass("HMC", Transitions(48, 1, 0.95, mixture_moves=8), components=12, resumes=True),
)
_STAGES = {
    "auto": _HMC,
    "hmc": _HMC,
    "nuts": (Pass("NUTS", Transitions(0, 1, 0.85)), Pass("NUTS", Transitions(0, 3, 0.95))),
    "svi": (Pass("SVI", Transitions(0, 1, 0.0)),),
}


class Marginal(NamedTuple):
    """What is kept of one parameter's draws."""

    quantiles: np.ndarray  # (QUANTILES, curves)
    stderr: np.ndarray  # (curves,): the standard deviation


class Statistics(NamedTuple):
    """What sampling leaves of each curve, apart from its draws. Arrays end in ``(curves,)``."""

    marginals: dict[str, Marginal]  # of every parameter and derived quantity
    r_hat: np.ndarray  # with an axis of the free parameters first
    ess: np.ndarray  # likewise
    status: np.ndarray
    divergences: np.ndarray
    sampler: np.ndarray  # an index into SAMPLERS
    n_outliers: np.ndarray  # the expected number


class Samples(NamedTuple):
    """The answer for some curves."""

    statistics: Statistics
    draws: dict[str, np.ndarray] | None  # (curves, chains, draws), for all that is not fixed
    outlier_probability: np.ndarray | None  # for each point; NaN where it was left out


def sample(
    specification: Specification, quantities: Mapping[str, Quantity] | None = None
) -> tuple[Fits, Samples]:
    """The least-squares fit, and the posteriors of the parameters and of these quantities."""
    given, present = specification.job, specification.job.curves.present()
    job = _without_absent_points(given, present)
    with np.errstate(all="ignore"):
        plain = Fits.of(given, *least_squares(job))
    ties = tied_quantities(with_nuisance(plain, specification.variables))
    plain = replace(plain, quantities=ties | dict(quantities or {}))
    variables = specification.variables._replace(backward=_suits_reverse_mode(job, plain.values))
    run = _BatchRun.begin(replace(specification, job=job, variables=variables), plain)

    # Longest first, so that a chunk's curves are alike.
    rows = np.flatnonzero(run.found.statistics.status == Status.MAX_ITERATIONS)
    run.through_stages(rows[np.argsort(-job.curves.lengths[rows], kind="stable")])
    everywhere = np.full(len(present), np.nan)
    everywhere[present] = run.found.outlier_probability
    return plain, run.found._replace(outlier_probability=everywhere)


@dataclass
class _BatchRun:
    """A batch that is being sampled."""

    specification: Specification  # whose job holds only the points that are present
    plain: Fits  # flat, and without the points
    found: Samples  # each curve's best answer so far
    in_run: np.ndarray  # for each point, whether it is an outlier that carries the signal
    ends: np.ndarray  # (chains, free parameters, curves): the latest stage's last draws

    @classmethod
    def begin(cls, specification: Specification, plain: Fits) -> "_BatchRun":
        """With room for the answers. Those that are yet to be sampled are MAX_ITERATIONS."""
        variables, sampling = specification.variables, specification.sampling
        curves, count = specification.job.curves, len(specification.job.curves)

        def blank(*shape: int) -> np.ndarray:
            return np.full(shape, np.nan)

        names = {*variables.names, *plain.quantities}
        marginals = {name: Marginal(blank(len(QUANTILES), count), blank(count)) for name in names}
        r_hat, ess = blank(2, len(variables.free), count)
        divergences, sampler = np.zeros((2, count), int)
        status = _first_status(specification, plain)
        statistics = Statistics(marginals, r_hat, ess, status, divergences, sampler, blank(count))

        names = {*(variables.names[index] for index in variables.free), *plain.quantities}
        shape, keep = (count, sampling.chains, sampling.draws), sampling.keep_samples
        if keep is None:
            keep = 8 * len(names) * prod(shape) <= _KEPT_BYTES
        draws = {name: blank(*shape) for name in names} if keep else None
        found, points = Samples(statistics, draws, blank(curves.offsets[-1])), curves.offsets[-1]
        plain = replace(plain, shape=(count,), snapshot=None)
        ends = blank(sampling.chains, len(variables.free), count)
        return cls(specification, plain, found, np.zeros(points, bool), ends)

    def through_stages(self, rows: np.ndarray) -> None:
        """Sample these curves, with more care for as long as they fail.

        One whose outliers form a run begins again with more noise, up to twice. The earliest stage
        that has curves goes first, so that the slow ones get their few curves together.
        """
        specification, status = self.specification, self.found.statistics.status
        done = len(_STAGES[specification.sampling.method])
        # A linear model would follow a run by tilting as a whole, as outliers make it do.
        may_restart = specification.open_noise and not specification.linear_model
        stage, restarts = np.zeros((2, len(status)), int)
        while (number := stage[rows].min(initial=done)) < done:
            now = rows[stage[rows] == number]
            self._run_stage(int(number), now)
            stage[now] = np.where(np.isin(status[now], _SETTLED), done, number + 1)
            clipped = now[status[now] == Status.OVERCLIPPED]
            for before in (1, 0) if may_restart else ():
                again = self._allow_for_runs(clipped[restarts[clipped] == before], before > 0)
                stage[again], restarts[again] = 0, before + 1

    def _run_stage(self, number: int, pending: np.ndarray) -> None:
        variables, sampling = self.specification.variables, self.specification.sampling
        options, shape = self.specification.job.options, (sampling.chains, sampling.draws)
        algorithm, transitions, components, resumes = _STAGES[sampling.method][number]
        kernel = (
            Variational(variables, *shape)
            if algorithm == "SVI"
            else Hamiltonian(variables, *shape, algorithm, components)
        )
        seed = np.random.SeedSequence([options.seed, number]).generate_state(2)
        common = seed, Transitions(*map(np.asarray, transitions))
        with progress_bar(options.progress, len(pending)) as advance:
            for rows in self._blocks(pending):
                part, plain = self.specification.take(rows), self.plain[rows]
                source, curves = part.job.source, part.job.curves
                with np.errstate(all="ignore"):
                    inputs = initialize(part, plain, self.ends[..., rows] if resumes else None)
                chunk = Chunk({}, curves.lengths, inputs._asdict())
                drawn = map_curves(kernel, source, curves, chunk, common, None, advance)
                self.ends[..., rows] = drawn[0].values[:, :, -1].swapaxes(0, 1)
                new, in_run = _assess(part, plain, inputs, *drawn, transitions.thinning)
                new.statistics.sampler[:] = SAMPLERS.index(algorithm)
                self._keep_better(rows, curves, new, in_run)

    def _allow_for_runs(self, rows: np.ndarray, keep_others: bool) -> np.ndarray:
        """Give these curves at least the noise that keeps their runs. Tells which gain any."""
        specification, curves = self.specification, self.specification.job.curves
        low, own = np.array(specification.table.low), specification.variables.n_model
        for block in self._blocks(rows):
            part, points = specification.take(block), curves.points_of(block)
            run, kept = self.in_run[points], self.found.outlier_probability[points] <= 0.5  # type: ignore[index]
            with np.errstate(all="ignore"):
                needed = noise_to_keep(part, self.plain[block], run, kept if keep_others else None)
            low[own, block] = np.fmax(low[own, block], needed)
        self.specification = replace(specification, table=specification.table._replace(low=low))
        rows = rows[low[own, rows] > specification.table.low[own, rows]]
        self.found.statistics.ess[:, rows] = np.nan  # so that any new result replaces the old
        return rows

    def _blocks(self, rows: np.ndarray) -> list[np.ndarray]:
        """As many curves at a time as keep their draws, and their search, in bounded memory."""
        sampling, lengths = self.specification.sampling, self.specification.job.curves.lengths
        draws = sampling.chains * sampling.draws
        cost = np.maximum(draws / _BLOCK_DRAWS, lengths[rows] / _BLOCK_POINTS)
        return in_blocks(rows, cost, 8 if devices.machine().accelerated else 1)

    def _keep_better(self, rows: np.ndarray, part: Curves, new: Samples, in_run: Any) -> None:
        """Store a block's results, except those that are worse than an earlier failure."""
        old: Any = self.found
        worse = np.fmin.reduce(old.statistics.ess[:, rows]) > np.fmin.reduce(new.statistics.ess)
        better = np.flatnonzero(np.isin(new.statistics.status, _SETTLED) | ~worse)
        rows = rows[better]
        arrays = jax.tree.leaves(old.statistics), jax.tree.leaves(new.statistics)
        for held, fresh in zip(*arrays, strict=True):
            held[..., rows] = fresh[..., better]
        for name in old.draws or ():
            old.draws[name][rows] = new.draws[name][better]  # type: ignore[index]
        into, out_of = self.specification.job.curves.points_of(rows), part.points_of(better)
        old.outlier_probability[into] = new.outlier_probability[out_of]  # type: ignore[index]
        self.in_run[into] = in_run[out_of]


def _without_absent_points(job: Job, present: np.ndarray) -> Job:
    """The job as a ragged one with a sigma, and without the points that are left out."""
    flat = {"sigma": np.ones(len(present))} | job.curves.flat()
    columns = {name: flat[name] for name in ("x", "y", "sigma", *LIMITS) if name in flat}
    columns = jax.tree.map(lambda column: column[present].astype(float, copy=False), columns)
    lengths = job.curves.total(present).astype(int)
    return replace(job, curves=Curves(columns, lengths.shape, offsets_of(lengths)))


def _suits_reverse_mode(job: Job, values: np.ndarray) -> bool:
    """Whether the model has many parameters, and reverse mode gives finite derivatives by them.

    It gives NaN where the branch that a ``where`` does not take is NaN, and forward mode does not.
    """
    free = job.parameters.free
    if len(free) < _MANY or not (job.source.pointwise and job.source.for_length(1)[0].reversible):
        return False
    return not per_point(job.source, job.curves, values, _ReverseFaults(free)).any()


class _ReverseFaults(NamedTuple):
    """The kernel that finds the points at which the model is finite, and its gradient is not."""

    free: tuple[int, ...]
    demands: Demands = Demands()

    def __call__(
        self, function: Function, tiling: Tiling, constants: Sequence, common: None, chunk: Chunk
    ) -> tuple[Array, Array]:
        def faulty(x: Any, params: list[Array]) -> Array:
            value, gradient = jax.value_and_grad(partial(function, constants, x))(params)
            total = sum(gradient[index] for index in self.free)
            return (jnp.isfinite(value) & ~jnp.isfinite(total)).astype(value.dtype)

        mapped = jax.vmap(jax.vmap(faulty, -1, -1), (0, None))
        return chunk.length, mapped(chunk.columns["x"], list(chunk.inputs["start"]))


def _first_status(specification: Specification, plain: Fits) -> np.ndarray:
    """Curves that least squares could not begin on keep its status."""
    table, free = specification.table, list(specification.variables.free)
    status, curves = plain.solution.status.astype(np.int8), specification.job.curves
    status[status < Status.NONFINITE] = Status.MAX_ITERATIONS
    too_few = curves.total(sides(curves) == 0) < _measurements_needed(specification)
    status[(too_few | (curves.lengths == 0)) & (status < Status.BAD_DATA)] = Status.TOO_FEW_POINTS
    improper = ~np.isnan(table.mean) & ~(np.isfinite(table.mean) & (table.width > 0))
    status[((table.low > table.high) | improper)[free].any(0)] = Status.BAD_DATA
    return status


def _measurements_needed(specification: Specification) -> np.ndarray:
    """For each curve that has limits: one for each default prior that is scaled by its fit."""
    variables, table, curves = (
        specification.variables,
        specification.table,
        specification.job.curves,
    )
    scaled = [i for i in variables.free if i < variables.n_model and i not in table.others]
    needed = np.isnan(table.mean[scaled]).sum(0)
    own = variables.n_model
    if NOISE in variables.roles and own in variables.free and own not in table.others:
        needed = np.where(
            np.isnan(table.mean[own]), len(specification.job.parameters.free) + 1, needed
        )
    return needed * (curves.total(sides(curves) != 0) > 0)


def _assess(
    specification: Specification,
    plain: Fits,
    inputs: Initialization,
    drawn: Draws,
    probability: Any,
    thinning: int,
) -> tuple[Samples, np.ndarray]:
    """A block's answers, and which of its points are in a run that carries the signal."""
    job, variables, free = (
        specification.job,
        specification.variables,
        list(specification.variables.free),
    )
    _, chains, length, count = drawn.values.shape
    values = np.empty((len(variables.names), count, chains, length))
    values[:], values[free] = inputs.modes[0, ..., None, None], np.moveaxis(drawn.values, -1, 1)
    draws, ranges = dict(zip(variables.names, values, strict=True)), x_ranges(plain)
    draws |= {name: quantity_draws(q, ranges, values) for name, q in plain.quantities.items()}
    mixing = partial(_mixing, correlated=drawn.efficiency is None)
    with ThreadPoolExecutor(4) as pool:
        marginals = dict(zip(draws, pool.map(marginal, draws.values()), strict=True))
        r_hat, ess = np.swapaxes([*pool.map(mixing, (values[i] for i in free))], 0, 1)

    if drawn.efficiency is not None:
        ess[:] = drawn.efficiency * chains * length
    held = (inputs.low == inputs.high)[free]  # at one value, which is then known exactly
    r_hat[held], ess[held] = 1, np.inf
    mixed = (r_hat < _MOST_R_HAT) & (ess >= min(_LEAST_ESS, length / 5) * chains)
    status = np.where(mixed.all(0), Status.CONVERGED, Status.MAX_ITERATIONS)
    status[drawn.divergences > _MOST_DIVERGENCES * chains * length * thinning] = Status.STALLED
    points = FittedPoints.of(job, variables, values.reshape(len(values), count, -1), probability)
    in_run = signal_runs(job.curves, points)
    status[job.curves.total(in_run) > 0] = Status.OVERCLIPPED
    n_outliers = job.curves.total(probability)
    statistics = Statistics(
        marginals, r_hat, ess, status, drawn.divergences, 0 * status, n_outliers
    )
    return Samples(statistics, draws, probability), in_run


def marginal(draws: np.ndarray, shares: np.ndarray = QUANTILES) -> Marginal:
    """Of ``(curves, chains, draws)``. The few for which a quantity is NaN are left out."""
    ordered = np.sort(draws.reshape(len(draws), prod(draws.shape[1:])))
    defined = ~np.isnan(ordered)
    count = defined.sum(1, keepdims=True)
    below, share = np.divmod(shares * (count - 1), 1)
    lower, upper = (np.take_along_axis(ordered, below.astype(int) + i, 1) for i in (0, 1))
    with np.errstate(all="ignore"):
        between = np.where(np.isinf(lower), lower, lower + share * (upper - lower))
        quantiles = np.where(share == 0, lower, between)
        centred = np.where(defined, ordered - quantiles[:, :1], 0)
        centred -= defined * centred.sum(1, keepdims=True) / count
        stderr = np.sqrt((centred**2).sum(1) / (count[:, 0] - 1))
    stderr = np.where(np.isinf(ordered).any(1), np.inf, stderr)
    enough = count[:, 0] >= _LEAST_DEFINED * ordered.shape[1]
    return Marginal(np.where(enough, quantiles.T, np.nan), np.where(enough, stderr, np.nan))


def _mixing(draws: np.ndarray, correlated: bool) -> tuple[np.ndarray, np.ndarray]:
    """R-hat and the effective size of ``(curves, chains, draws)``. Constant draws have neither."""
    half, size = draws.shape[2] // 2, draws[0].size
    with np.errstate(all="ignore"):
        centred = draws - np.median(draws, (1, 2), keepdims=True)
        if correlated:
            halves = np.concatenate([centred[..., :half], centred[..., -half:]], axis=1)
            bulk, tails = _normal_scores(halves), _normal_scores(abs(halves))
            r_hat = np.maximum(gelman_rubin(bulk), gelman_rubin(tails))
            # Antithetic chains can make the estimate any size or sign, so Stan caps it like this.
            ess = 1 / np.maximum(1 / effective_sample_size(bulk), 1 / (size * np.log10(size)))
        else:
            r_hat, ess = gelman_rubin(centred.transpose(1, 2, 0)), size
    varies = np.ptp(draws, (1, 2)) > 0
    return np.where(varies, r_hat, np.nan), np.where(varies, ess, np.nan)


def _normal_scores(draws: np.ndarray) -> np.ndarray:
    """Each draw replaced by the normal quantile of its rank, as ``(chains, draws, curves)``."""
    order = draws.reshape(len(draws), -1).argsort()
    size = order.shape[1]
    scores = np.empty(order.shape, np.float32)
    np.put_along_axis(scores, order, ndtri((np.arange(size) + 5 / 8) / (size + 1 / 4)), axis=1)
    return np.moveaxis(scores.reshape(draws.shape), 0, -1)


def with_nuisance(plain: Fits, variables: Variables) -> Fits:
    """The fit under all of the posterior's names, for reading functions that may ask for any."""
    bounds = np.full((2, len(variables.names), len(plain.solution.cost)), np.nan)
    bounds[:, : variables.n_model] = bounds_of(plain)
    setup = plain.setup._replace(parameters=replace(plain.parameters, names=variables.names))
    return replace(plain, setup=setup, remembered={"bounds": bounds})


def quantity_draws(quantity: Quantity, ranges: np.ndarray, values: np.ndarray) -> np.ndarray:
    """``(curves, chains, draws)``, from those of all of the parameters, and the curves' x_ranges.

    A dose is carried on beyond those that were tested, and an angle's draws are kept in one turn.
    """
    size, count, *_ = values.shape
    source = quantity.smooth if quantity.notes else quantity.source
    curves = Curves({"x": ranges.T[:, None], "y": np.zeros((count, 1))}, (count,))
    found = drawn_curves(source, curves, values.reshape(size, count, -1)).T
    undefined = np.isnan(found)
    if quantity.notes:  # if most draws have such a dose, the others never reach it
        found = np.where(undefined & (undefined.mean(1, keepdims=True) < 0.5), np.inf, found)
    if quantity.angle:
        centre = np.angle(np.nansum(np.exp(1j * found), 1, keepdims=True))
        near = np.take_along_axis(found, abs(shortest_turn(found - centre)).argmin(1)[:, None], 1)
        found = near + shortest_turn(found - near)
    return found.reshape(values.shape[1:])
