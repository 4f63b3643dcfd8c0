"""`fit_table`: a table in, one result out."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from jaxfit._backend.devices import using
from jaxfit.catalog.call import BATCH_POINTS, MIXTURE_BATCH_POINTS, make_job
from jaxfit.catalog.curves import Curves
from jaxfit.catalog.files import Files, locate
from jaxfit.catalog.job import Job
from jaxfit.catalog.run import open_catalog
from jaxfit.status import warn_of_failures

_KEPT_BATCHES = 5


def fit_table(
    model: Any,
    table: Any,
    *,
    x: Any = None,
    y: Any = None,
    sigma: Any = None,
    by: str | Sequence[str] | None = None,
    client: Any = None,
    device: str | None = None,
    progress: bool | None = None,
    keep_data: bool | None = None,
    **options: Any,
) -> Any:
    """Fit a model to each group of rows in a table or file.

    Parameters
    ----------
    model
        A function of ``(x, *parameters)``, or a built-in model or its name. ``"linear"`` is
        `fit_linear` on an intercept and the columns ``x``, and so takes ``link`` and ``offset``.
    table
        A pandas, Polars, Arrow or astropy table or a dict of columns; or a file, folder, pattern
        or list of files (text, Parquet, FITS, ECSV or a spreadsheet).
    x, y, sigma
        Names of columns, which may hold lists or be nested, as in ``"lc.mjd"``. A tuple ``x`` is
        several predictors, and ``sigma`` may be one number. For a wide table, ``y`` is a list of
        columns and ``x`` a list of numbers, or ``wide=True`` reads x from the header.
    by
        The columns that tell curves apart. ``"filename"`` stands for each row's file.
    client
        A Dask client, to fit on its cluster.
    progress
        Whether to show a progress bar. By default a terminal gets one.
    keep_data
        Whether the result holds the points, which ``plot``, ``diagnostics`` and some intervals
        need. By default it does up to ten million of them (for a mixture, 250,000).
    where : str
        An SQL expression over the columns; points are left out where it is not true.
    share_within : str or list of str
        With ``shared``, the columns that define a group. By default the table is one group.
    from_mag : float
        Take ``y`` and ``sigma`` as magnitudes, and fit the flux for this zero point.
    mixture : bool
        Call `fit_mixture` instead of `fit`, and return its posterior.
    sheet, delimiter, encoding, decimal_comma, missing
        For a file: its worksheet or FITS extension; how its text is written; further marks of a
        missing value.
    device : str
        ``"cpu"``, ``"gpu"`` or one such as ``"gpu:1"``: here, or with a ``client`` on each worker.
        By default it is that of ``jax.default_device``, or else every GPU that there is.
    batch_points : int
        About how many points are fitted at a time.
    **options
        Those of `fit`. A string in ``p0``, ``bounds`` or ``fixed`` names a column, as it does
        for ``trials``, ``x_sigma`` and ``xy_corr``.

    Returns
    -------
    FitResult
        One entry for each curve, in the order in which the curves first appear. Its ``keys``
        holds their ``by`` columns.

    Examples
    --------
    >>> table = {"well": ["a"] * 3 + ["b"] * 3, "t": [0, 1, 2] * 2, "od": [1, 3, 5, 2, 3, 4]}
    >>> fit_table("line", table, x="t", y="od", by="well").params["slope"].round(6)
    array([2., 1.])
    """
    job = make_job(model, x=x, y=y, sigma=sigma, by=by, **options)
    kept_points = _KEPT_BATCHES * (MIXTURE_BATCH_POINTS if job.mixture else BATCH_POINTS)
    table = locate(table)
    in_parts = job.mixture or client or progress or options.get("batch_points")
    if not in_parts and not isinstance(table, Files):
        # There is no reading to overlap with the fit, and joining batches copies their points.
        job = replace(job, batch_points=kept_points)
    with using(None if client else device), open_catalog(job, table) as catalog:
        if keep_data is None:
            keep_data = catalog.points <= kept_points
        parts = catalog.run(partial(_fit, job, keep_data), client, progress, device=device)
        results = [result for _, part in parts for result in part]
        results = results or [job.fit(next(catalog.batches()))]  # no curves, but all the columns
    result = join_results(results)
    warn_of_failures(result.status)
    return result[0] if not catalog.keys and len(result.ok) else result


def join_results(results: list[Any]) -> Any:
    if len(results) == 1:
        return results[0]
    joined = type(results[0]).concatenate([result.with_keys(None) for result in results])
    if results[0].keys is None:
        return joined
    # Partitions that were read apart can differ in the types of their ids.
    keys = pa.concat_tables([result.keys for result in results], promote_options="permissive")
    return joined.with_keys(keys)


def _fit(job: Job, keep_data: bool, curves: Curves) -> Any:
    result = job.fit(curves)
    return result if keep_data else result.without_data()
