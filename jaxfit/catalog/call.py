"""``fit_table`` and ``fit_to_file``: a table in, and a result or a file of fits out."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from jaxfit._backend.devices import using
from jaxfit.catalog.batches import CurveBatch
from jaxfit.catalog.checkpoint import Checkpoint, describe, fingerprint
from jaxfit.catalog.fitting import BATCH_POINTS, MIXTURE_BATCH_POINTS, TableFit, read_call
from jaxfit.catalog.run import Catalog, open_catalog
from jaxfit.catalog.sources import Files, locate
from jaxfit.catalog.tabulation import Tabulation, with_calls
from jaxfit.catalog.writers import Pieces, check_format, check_outputs, locked, write_table
from jaxfit.inference.screening import check_calling
from jaxfit.options import Clip, Options, checks_keywords
from jaxfit.status import warn_of_failures

if TYPE_CHECKING:
    from distributed import Client
    from numpyro.distributions import Distribution

    from jaxfit.mixture import Posterior
    from jaxfit.result import FitResult

Names = str | Sequence[str]
type PerCurve = str | ArrayLike

FDR = 0.05
_KEPT_BATCHES = 5  # by default, a result holds the points of no more batches than this
_RUNNING = "client", "device", "progress"  # these never change a result
_ARRAYS_ONLY = {
    "groups": "For a table, name the columns that define the groups in share_within.",
    "dim": "dim is for an xarray.DataArray that is given to `fit`.",
}


@checks_keywords(_ARRAYS_ONLY)
def fit_table(
    model: Callable | str,
    table: Any,
    *,
    x: Names | ArrayLike | None = None,
    y: Names | None = None,
    sigma: Names | float | None = None,
    by: Names | None = None,
    wide: bool = False,
    where: str | None = None,
    log_x: bool = False,
    from_mag: float | None = None,
    control: Names | None = None,
    blank: Names | None = None,
    normalize_within: Names | None = None,
    p0: Mapping[str, PerCurve] | Sequence[PerCurve] | float | None = None,
    bounds: Mapping[str, tuple[PerCurve | None, PerCurve | None]] | None = None,
    fixed: Mapping[str, PerCurve] | None = None,
    tied: Mapping[str, str | Callable] | None = None,
    priors: Mapping[str, "Distribution | tuple | str"] | None = None,
    shared: Names | None = None,
    share_within: Names | None = None,
    upper_limit: Names | None = None,
    lower_limit: Names | None = None,
    limit_y: Names | float | None = None,
    limit_sigma: Names | float | None = None,
    absolute_sigma: bool | None = None,
    scatter: bool | None = None,
    y_cov: ArrayLike | None = None,
    x_sigma: Names | float | None = None,
    xy_corr: Names | float | None = None,
    family: Literal["gaussian", "poisson", "binomial", "gamma"] = "gaussian",
    trials: Names | float | None = None,
    link: Literal["identity", "log", "logit", "probit", "inverse"] | None = None,
    offset: Names | float | None = None,
    clip: float | Clip | None = None,
    loss: Literal["linear", "huber", "soft_l1", "cauchy", "arctan"] = "linear",
    loss_scale: PerCurve | None = None,
    mixture: bool = False,
    outliers: bool = True,
    chains: int = 4,
    draws: int = 500,
    keep_samples: bool | None = None,
    starts: int | None = None,
    method: Literal["lm", "gauss-newton", "auto", "hmc", "nuts", "svi"] | None = None,
    tol: float = Options.tol,
    max_iter: int = Options.max_iter,
    dtype: Literal["float64", "float32"] = "float64",
    seed: int = 0,
    sheet: str | int | None = None,
    delimiter: str | None = None,
    encoding: str = "utf-8",
    decimal_comma: bool | None = None,
    missing: str | float | Sequence[str | float] | None = None,
    batch_points: int | None = None,
    client: "Client | None" = None,
    device: str | None = None,
    progress: bool | None = None,
    keep_data: bool | None = None,
) -> "FitResult | Posterior":
    """Fit a model to each group of rows in a table or file.

    Where ``fit`` takes an array, this takes the name of a column. A value for each *curve* is one
    number, a column that is constant within each curve, an array in the order in which the curves
    first appear, or a pandas Series that is indexed by their keys.

    Parameters
    ----------
    model
        A function of ``(x, *parameters)``, a built-in model or its name, or a formula in which
        the names of the columns ``x`` are the predictors. ``"linear"`` is ``fit_linear`` on an
        intercept and those columns.
    table
        A pandas, Polars, Arrow or astropy table or a dict of columns; or a file, folder, pattern
        or list of files (text, Parquet, FITS, ECSV, IPAC or a spreadsheet).
    x, y
        Columns, which may hold lists or be nested, as in ``"lc.mjd"``. A tuple ``x`` is several
        predictors. Beside one column ``x``, a list or a pattern of columns ``y``, such as ``"*"``,
        gives a curve for each name, under the key ``column``. For a wide table, ``y`` is a list of
        columns and ``x`` a number for each.
    sigma, x_sigma, xy_corr, trials, offset
        As for ``fit`` and ``fit_linear``: a column, a list of them like ``y``'s, or one number.
    by
        The columns that tell curves apart. ``"filename"`` stands for each row's file.
    wide
        Whether the header holds x, so that each row is a curve. Leave out ``x``. Give ``y``, as a
        pattern such as ``"Raw *"``, only if the names hold more than a number: ``Raw 30nM``.
    where
        An SQL expression over the columns; points are left out where it is not true.
    log_x
        Whether x is the decimal logarithm of the dose. The model is given the dose itself.
    control, blank
        Expressions like ``where``'s. Fit (y − blank) / (control − blank), with the means of those
        rows on each plate. Rows that have no x serve only for this. Where ``y`` is several columns,
        these may be columns too. Without ``blank``, y is divided by the control.
    normalize_within
        The columns that tell plates apart. By default the table is one plate or, for columns of
        controls, each row is.
    from_mag
        Take ``y`` and ``sigma`` as magnitudes, and fit the flux for this zero point.
    p0, bounds, fixed, loss_scale : for each curve
        As for ``fit``.
    priors : for each curve
        As for ``fit`` or ``fit_mixture``, or as text: ``"normal(10, 2)"``, ``"lognormal(1, 0.5)"``,
        ``"truncatednormal(10, 2, low=0)"``, ``"halfnormal(2)"`` or ``"flat(0, 5)"``. Any of those
        numbers may be a column, as in ``"normal(t_discovery, 5)"``.
    shared, share_within
        The parameters of a global fit, and the columns that define its groups. By default the
        table is one group.
    upper_limit, lower_limit
        Which points are limits and not measurements: a column of true or false, 1 or 0, or yes or
        no; an expression like ``where``'s; or ``"<"`` or ``">"``, for the cells of ``y`` that begin
        so. Null is false. With ``from_mag`` they are limits on the flux, so that a non-detection
        is an ``upper_limit``.
    limit_y, limit_sigma
        A column or a number, which the limits take in place of ``y`` and ``sigma``. A limit that
        has no error takes that of the measurement in its curve that is nearest to it in y.
    y_cov : (N, N)
        The covariance of ``y``, for curves that all have N rows.
    tied, absolute_sigma, scatter, family, clip, loss, starts, method, tol, max_iter, dtype, seed
        As for ``fit``, or for ``fit_mixture``.
    link
        For the model ``"linear"``, as for ``fit_linear``.
    mixture
        Whether to call ``fit_mixture`` instead of ``fit``, and return its posterior.
    outliers, chains, draws, keep_samples
        As for ``fit_mixture``.
    sheet
        The worksheet or the FITS extension. By default it is the one that has the columns.
    delimiter, encoding
        Those of a text file. Commas, semicolons, bars, tabs and spaces are found by themselves.
    decimal_comma
        Whether a comma marks decimals, where the numbers leave that open, as ``1,234`` does.
    missing
        Marks of a missing value, such as ``-99``, beside the usual ones.
    batch_points
        About how many points are fitted at a time: by default 2,000,000, or 50,000 for a mixture.
    client
        A Dask client, to fit on its cluster.
    device
        ``"cpu"``, ``"gpu"`` or one such as ``"gpu:1"``: here, or with a ``client`` on each worker.
        By default it is that of ``jax.default_device``, or else every GPU that there is.
    progress
        Whether to show a progress bar. By default a terminal gets one.
    keep_data
        Whether the result holds the points, which ``plot``, ``diagnostics`` and some intervals
        need. By default it does up to ten million of them (for a mixture, 250,000).

    Returns
    -------
    FitResult, or with ``mixture`` a Posterior
        One entry for each curve, in the order in which the curves first appear. Its ``keys``
        holds their ``by`` columns.

    Examples
    --------
    >>> table = {"well": ["a"] * 3 + ["b"] * 3, "t": [0, 1, 2] * 2, "od": [1, 3, 5, 2, 3, 4]}
    >>> fit_table("line", table, x="t", y="od", by="well").params["slope"].round(6)
    array([2., 1.])
    """
    table_fit = read_call(model, **_given(locals()))
    kept_points = _KEPT_BATCHES * (MIXTURE_BATCH_POINTS if mixture else BATCH_POINTS)
    table = locate(table)
    if not (mixture or client or progress or batch_points or isinstance(table, Files)):
        # There is no reading to overlap with the fit, and joining batches copies their points.
        table_fit = replace(table_fit, batch_points=kept_points)
    with using(None if client else device), open_catalog(table_fit, table) as catalog:
        if keep_data is None:
            keep_data = catalog.points <= kept_points
        parts = catalog.run(partial(_fit, table_fit, keep_data), client, progress, device=device)
        results = [result for _, part in parts for result in part]
        # A table with no curves still gives a result, which has all the columns.
        results = results or [table_fit.fit(next(catalog.batches()))]
    result = join_results(results)
    warn_of_failures(result.status)
    return result[0] if not catalog.keys and len(result.ok) else result


@checks_keywords(_ARRAYS_ONLY)
def fit_to_file(
    model: Callable | str,
    table: Any,
    output: str | os.PathLike,
    *,
    derive: Names = (),
    interval: Literal["wald", "profile", "bootstrap"] | bool | None = None,
    level: float = 0.95,
    diagnostics: bool = False,
    invert: float | Sequence[float] = (),
    versus: Callable | str | None = None,
    hits: bool = False,
    fdr: float = FDR,
    min_effect: float | None = None,
    residuals: str | os.PathLike | None = None,
    plates: str | os.PathLike | None = None,
    resume: bool = False,
    on_result: Callable[[Any], None] | None = None,
    on_plates: Callable[[pa.Table], None] | None = None,
    x: Names | ArrayLike | None = None,
    y: Names | None = None,
    sigma: Names | float | None = None,
    by: Names | None = None,
    wide: bool = False,
    where: str | None = None,
    log_x: bool = False,
    from_mag: float | None = None,
    control: Names | None = None,
    blank: Names | None = None,
    normalize_within: Names | None = None,
    p0: Mapping[str, PerCurve] | Sequence[PerCurve] | float | None = None,
    bounds: Mapping[str, tuple[PerCurve | None, PerCurve | None]] | None = None,
    fixed: Mapping[str, PerCurve] | None = None,
    tied: Mapping[str, str | Callable] | None = None,
    priors: Mapping[str, "Distribution | tuple | str"] | None = None,
    shared: Names | None = None,
    share_within: Names | None = None,
    upper_limit: Names | None = None,
    lower_limit: Names | None = None,
    limit_y: Names | float | None = None,
    limit_sigma: Names | float | None = None,
    absolute_sigma: bool | None = None,
    scatter: bool | None = None,
    y_cov: ArrayLike | None = None,
    x_sigma: Names | float | None = None,
    xy_corr: Names | float | None = None,
    family: Literal["gaussian", "poisson", "binomial", "gamma"] = "gaussian",
    trials: Names | float | None = None,
    link: Literal["identity", "log", "logit", "probit", "inverse"] | None = None,
    offset: Names | float | None = None,
    clip: float | Clip | None = None,
    loss: Literal["linear", "huber", "soft_l1", "cauchy", "arctan"] = "linear",
    loss_scale: PerCurve | None = None,
    mixture: bool = False,
    outliers: bool = True,
    chains: int = 4,
    draws: int = 500,
    keep_samples: bool | None = None,
    starts: int | None = None,
    method: Literal["lm", "gauss-newton", "auto", "hmc", "nuts", "svi"] | None = None,
    tol: float = Options.tol,
    max_iter: int = Options.max_iter,
    dtype: Literal["float64", "float32"] = "float64",
    seed: int = 0,
    sheet: str | int | None = None,
    delimiter: str | None = None,
    encoding: str = "utf-8",
    decimal_comma: bool | None = None,
    missing: str | float | Sequence[str | float] | None = None,
    batch_points: int | None = None,
    client: "Client | None" = None,
    device: str | None = None,
    progress: bool | None = None,
) -> Counter[str]:
    """Fit a table as ``fit_table`` does, and write a row for each curve.

    No more than a batch is held in memory, and a run that is stopped can be resumed.

    Parameters
    ----------
    output
        A CSV, TSV, Parquet, FITS, ECSV or xlsx file, by its extension. It appears whole or not at
        all, and only one run at a time may write it.
    derive
        Names of the model's own quantities to add, such as ``"t_peak"``.
    interval, level
        True, or a method of ``FitResult.interval``, to add ``NAME_low`` and ``NAME_high``.
    diagnostics
        Whether to add the columns of ``FitResult.diagnostics``.
    invert
        Values of y, to add ``x_at_VALUE`` and its error: where each curve has that value.
    versus
        A second model, to add its estimates and ``preferred``, the one that the data support at
        ``level``. Each model takes the starts, bounds and so on of its own parameters.
    hits, fdr, min_effect
        Whether to add the columns of ``FitResult.hits``, over the whole catalog, and its settings.
    residuals
        A second file, with each point's residual and whether it was used or clipped.
    plates
        With ``control``, a file with each plate's controls and blanks, and its Z′.
    resume
        Go on with a run that was stopped, provided that the input and options are the same.
    on_result
        Called with the result of each batch, in order.
    on_plates
        Called first with the table that ``plates`` would hold, unless each row is its own plate.
    model, table, x, y, sigma, by, wide, where, log_x, from_mag, control, blank, normalize_within
        What to fit, as for ``fit_table``.
    p0, bounds, fixed, tied, priors, shared, share_within
        What is known of the parameters, as for ``fit_table``.
    upper_limit, lower_limit, limit_y, limit_sigma
        The points that are limits, as for ``fit_table``.
    absolute_sigma, scatter, y_cov, x_sigma, xy_corr, family, trials, link, offset
        The noise, as for ``fit_table``.
    clip, loss, loss_scale, mixture, outliers, chains, draws, keep_samples
        What to do about outliers, as for ``fit_table``.
    starts, method, tol, max_iter, dtype, seed
        The solver's settings, as for ``fit_table``.
    sheet, delimiter, encoding, decimal_comma, missing, batch_points, client, device, progress
        How to read the table and where to fit it, as for ``fit_table``.

    Returns
    -------
    Counter
        How many curves ended with each status.
    """
    options = _given(locals())
    derive = [derive] if isinstance(derive, str) else list(derive)
    values = list(dict.fromkeys(map(float, np.ravel(invert))))
    extras: dict[str, Any] = {
        "derive": derive,
        "interval": interval,
        "level": (interval or versus) and level,
    }
    extras |= {"invert": values, "hits": hits, "fdr": hits and fdr, "min_effect": min_effect}
    check_calling(fdr, min_effect)
    if not hits and (min_effect or fdr != FDR):
        raise ValueError("fdr and min_effect are settings of hits=True.")
    if plates and not control:
        raise ValueError("plates describes each plate's controls, so it needs control.")
    if mixture and (
        diagnostics or values or versus or hits or interval in ("profile", "bootstrap")
    ):
        raise ValueError(
            "A mixture has no diagnostics, invert, versus or hits, and one kind of interval."
        )
    # A posterior's quantities need its draws, and would otherwise sample them again.
    kept: dict[str, Any] = {"keep_samples": True} if mixture and derive else {}
    table_fit = read_call(model, **kept | options)
    table_fit, rival = table_fit.beside(versus) if versus else (table_fit, None)
    tabulation = Tabulation(
        derive, interval, level, diagnostics, bool(residuals), hits, values, rival, bool(on_result)
    )

    table = locate(table)
    files = table if isinstance(table, Files) else None
    if resume and not files:
        raise ValueError("Only a run on files can be resumed.")
    paths = {"fits": output, "points": residuals, "plates": plates}
    outputs = {kind: Path(path) for kind, path in paths.items() if path}
    check_outputs(list(outputs.values()), files)
    columns: dict[str, list[str]] = tabulation.column_names(table_fit) | {"plates": []}
    _check_columns(outputs, columns, table_fit.selection.by)

    description = describe(table_fit, options | {name: v for name, v in extras.items() if v}, rival)
    run = fingerprint(table_fit, files, description, rival) | {
        "diagnostics": diagnostics,
        "residuals": bool(residuals),
        "the use of Dask": bool(client),
    }
    with using(None if client else device), ExitStack() as locks:
        for path in outputs.values():
            locks.enter_context(locked(path))
        checkpoint = Checkpoint(Path(f"{output}.partial"), run, resume)
        try:
            with open_catalog(table_fit, table, checkpoint.scratch) as catalog:
                _check_columns(outputs, columns, catalog.keys)  # these may come from the header
                _check_size(outputs, catalog)
                if on_plates and catalog.plates and not catalog.plates.by_row:
                    on_plates(catalog.plates.table)
                done = _finished(checkpoint, refit=bool(on_result))
                rows: Counter[str] = Counter()
                for index, made in catalog.run(
                    partial(tabulation, table_fit), client, progress, done, device
                ):
                    for tables, result in made:
                        for kind, piece in tables.items():
                            rows[kind] += len(piece)
                            check_format(outputs[kind], piece.column_names, rows[kind])
                        if on_result:
                            on_result(result)
                    checkpoint.save(index, [tables for tables, _ in made])
        finally:
            if not checkpoint.done:
                checkpoint.remove()
        counts = _count_statuses(checkpoint)
        if counts:
            pieces: dict[str, Pieces] = {kind: partial(checkpoint.tables, kind) for kind in outputs}
            if hits:
                pieces["fits"] = with_calls(pieces["fits"], fdr, min_effect)
            if measured := catalog.plates:
                pieces["plates"] = lambda: iter([measured.table])
            for kind, path in reversed(outputs.items()):
                write_table(path, pieces[kind], description)
        checkpoint.remove()
    if not counts:
        chosen = f" that pass the filter {where!r}" if where else ""
        raise ValueError(f"The table has no rows{chosen}.")
    return counts


_DEFAULTS = {
    name: keyword.default
    for name, keyword in signature(fit_table).parameters.items()
    if name in signature(fit_to_file).parameters and name not in ("model", "table", *_RUNNING)
}


def _given(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that say what to fit and how, where they are not None or the default."""
    return {
        name: value
        for name, default in _DEFAULTS.items()
        if (value := arguments[name]) is not None
        and not (type(value) is type(default) and value == default)
    }


def _fit(table_fit: TableFit, keep_data: bool, curves: CurveBatch) -> Any:
    result = table_fit.fit(curves)
    return result if keep_data else result.without_data()


def join_results(results: list[Any]) -> Any:
    """One result, or posterior, from those of a table's batches."""
    if len(results) == 1:
        return results[0]
    joined = type(results[0]).concatenate([result.with_keys(None) for result in results])
    if results[0].keys is None:
        return joined
    # Partitions that were read apart can differ in the types of their ids.
    keys = pa.concat_tables([result.keys for result in results], promote_options="permissive")
    return joined.with_keys(keys)


def _check_columns(
    outputs: dict[str, Path], columns: dict[str, list[str]], keys: Sequence[str]
) -> None:
    """Refuse, before any fit, the keys and columns that an output could not hold."""
    for kind, path in outputs.items():
        for key in {*keys} & {*columns[kind]}:
            raise ValueError(
                f"Two columns of {path.name} would be called {key!r}: the one that tells curves "
                "apart, and one of the results. Rename that column of the table."
            )
        check_format(path, [*keys, *columns[kind]])


def _check_size(outputs: dict[str, Path], catalog: Catalog) -> None:
    """Refuse, before any fit, more rows than an output holds, unless some may yet be left out."""
    selection = catalog.table_fit.selection
    if not (selection.where or selection.references):
        rows = {"fits": catalog.fewest_curves, "points": catalog.points}
        for kind, path in outputs.items():
            check_format(path, (), rows[kind])


def _finished(checkpoint: Checkpoint, refit: bool) -> set[int]:
    """The parts that need not be fitted."""
    if checkpoint.done and refit:
        warnings.warn(
            "A report or summary needs every fit, so the finished parts are fitted again.",
            stacklevel=4,
        )
    return set() if refit else checkpoint.done


def _count_statuses(checkpoint: Checkpoint) -> Counter[str]:
    counts: Counter[str] = Counter()
    for fits in checkpoint.tables("fits"):
        counts.update({c["values"]: c["counts"] for c in fits["status"].value_counts().tolist()})
    return counts
