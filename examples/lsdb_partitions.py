"""Fit every light curve of a HATS catalog from LSDB's `map_partitions`.

    pip install lsdb
    python examples/lsdb_partitions.py

The catalog here is simulated. For a real one, start from `lsdb.open_catalog(path)`.
"""

import warnings

import lsdb
import numpy as np
from dask.distributed import Client
from nested_pandas import NestedFrame

import jaxfit
from jaxfit.cli.demo import simulate_survey


def fit_partition(partition):
    """One row for each object, under the partition's own index, so that it remains a catalog."""
    with warnings.catch_warnings(action="ignore", category=jaxfit.FitWarning):
        fits = jaxfit.fit_table(
            jaxfit.models.bazin, partition, x="lc.mjd", y="lc.flux", sigma="lc.flux_err"
        )
    # With no `by`, each row is a curve, and the fits are in the order of the rows.
    table = fits.to_pandas().drop(columns="row").set_index(partition.index)
    return partition[["object", "ra", "dec"]].assign(**table)


def simulated_catalog(objects):
    rng = np.random.default_rng(0)
    points, truth = simulate_survey(objects, rng)
    frame = NestedFrame.from_flat(points.to_pandas(), base_columns=[], on="object", name="lc")
    frame = frame.reset_index().assign(
        ra=rng.uniform(0, 90, objects), dec=rng.uniform(0, 40, objects)
    )
    return lsdb.from_dataframe(frame, partition_rows=objects // 4, margin_threshold=None), truth


if __name__ == "__main__":
    catalog, truth = simulated_catalog(2000)
    # A fit uses every core, so one worker with one thread on each machine is enough.
    with Client(n_workers=1, threads_per_worker=1, dashboard_address=None):
        fits = catalog.map_partitions(fit_partition).compute().sort_values("object")

    print(fits[["object", "ra", "dec", "fall", "fall_err", "status"]].head())
    within = np.mean(abs(fits["fall"].to_numpy() - truth["fall"]) < fits["fall_err"].to_numpy())
    print(f"{len(fits)} objects; the true fall time is within one error for {within:.0%}.")
