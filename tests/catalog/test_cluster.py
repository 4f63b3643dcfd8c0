"""A real Dask cluster on loopback, with one worker process."""

import os
import signal

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, WorkerPlugin

from jaxfit import fit_table
from jaxfit.catalog import fit_to_file
from jaxfit.cli import main

pytestmark = pytest.mark.slow

COLUMNS = {"x": "x", "y": "y", "sigma": "sigma", "by": "id"}


@pytest.fixture(scope="module")
def client():
    settings = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **settings) as cluster, Client(cluster) as client:
        yield client


def slopes(frame):
    curves = frame.groupby("id", sort=False)
    return {key: np.polyfit(c.x, c.y, 1, w=1 / c.sigma)[0] for key, c in curves}


def test_a_task_for_each_partition_and_a_worker_killed_among_them(client, lines, tmp_path):
    killed, folder = tmp_path / "killed", tmp_path / "catalog"
    folder.mkdir()
    for part, rows in lines.groupby(pd.factorize(lines.id)[0] // 8):
        rows.to_parquet(folder / f"{part}.parquet")

    class DiesOnce(WorkerPlugin):
        def setup(self, worker):
            self.worker = worker

        def transition(self, key, start, finish, **_):
            if finish == "executing":
                self.worker.log_event("started", key)
                if not killed.exists():
                    killed.touch()
                    os.kill(os.getpid(), signal.SIGKILL)

    client.register_plugin(DiesOnce(), name="dies")
    result = fit_table("line", folder, **COLUMNS, client=client)
    client.unregister_worker_plugin("dies")

    assert killed.exists()
    assert len({key for _, key in client.get_events("started")}) == 5
    assert result.keys["id"].to_pylist() == list(slopes(lines))
    np.testing.assert_allclose(result.params["slope"], list(slopes(lines).values()))


def test_objects_that_span_files_and_one_compilation(client, lines, tmp_path):
    lines = lines.sample(frac=1, random_state=0)
    (tmp_path / "catalog").mkdir()
    for part in range(3):
        lines[part::3].to_parquet(tmp_path / "catalog" / f"{part}.parquet")
    (tmp_path / "model.py").write_text("def line(x, a, slope):\n    return a + slope * (x - 1)\n")

    def count_compilations(dask_worker):
        import jax

        if not hasattr(dask_worker, "events"):
            events = dask_worker.events = []
            jax.monitoring.register_event_duration_secs_listener(
                lambda e, *_, **__: events.append(e)
            )
        return sum("backend_compile" in event for event in dask_worker.events)

    command = ["fit", tmp_path / "catalog", "--model", tmp_path / "model.py:line"]
    command += [f"--{flag}={column}" for flag, column in COLUMNS.items()]
    command += ["--scheduler", client.scheduler.address, "--batch-points", 200]
    counts = []
    for _ in range(2):
        client.run(count_compilations)
        assert main([*map(str, command), "-o", str(tmp_path / "fits.csv")]) == 0
        counts += client.run(count_compilations).values()

    assert 0 < counts[0] == counts[1]
    fits = pd.read_csv(tmp_path / "fits.csv")
    assert dict(zip(fits.id, fits.slope, strict=True)) == pytest.approx(slopes(lines))


def test_text_priors_and_limits_reach_the_workers(client, lines, tmp_path):
    curve = pd.factorize(lines.id)[0]
    lines["band"] = np.where(curve < 20, "1", np.resize(["g", "r"], len(lines)))
    lines["expected"] = curve / 10
    lines["faint"] = np.where(lines.x < 1, "yes", "no")
    for part, rows in lines.groupby(curve // 20):
        rows.to_parquet(tmp_path / f"{part}.parquet")
    options = COLUMNS | {"x": ("x", "band"), "upper_limit": "faint"}
    options["priors"] = {"colour": "normal(expected, 0.1)"}
    formula = "level + slope * x + colour * (band == 'g')"
    there, here = (fit_table(formula, tmp_path, **options, client=c) for c in (client, None))
    np.testing.assert_allclose(there.params["colour"][:20], np.arange(20) / 10, atol=1e-6)
    np.testing.assert_allclose(there.predict((1, "g")), here.predict((1, "g")))


def test_controls_in_another_partition_and_hits_over_all(client, lines, tmp_path):
    (tmp_path / "in").mkdir()
    controls = pd.DataFrame({"id": 0, "x": np.nan, "y": [3.0, 5.0], "sigma": 1.0})
    for part, rows in enumerate([lines[lines.id % 2 == 0], lines[lines.id % 2 == 1], controls]):
        rows.to_parquet(tmp_path / "in" / f"{part}.parquet")
    options = COLUMNS | {"control": "x is null", "hits": True, "batch_points": 300}
    fit_to_file("line", tmp_path / "in", tmp_path / "hits.csv", **options, client=client)
    hits = pd.read_csv(tmp_path / "hits.csv")
    assert dict(zip(hits.id, 4 * hits.slope, strict=True)) == pytest.approx(slopes(lines))
    assert set(hits.call) == {"up"}


def test_the_workers_are_told_which_device_to_use(client, lines):
    result = fit_table("line", lines, **COLUMNS, client=client, device="cpu:0")
    np.testing.assert_allclose(result.params["slope"], list(slopes(lines).values()))
    with pytest.raises(ValueError, match="There is no cpu:99") as refusal:
        fit_table("line", lines, **COLUMNS, client=client, device="cpu:99")
    assert "fit_part" in [entry.name for entry in refusal.traceback]  # it came from the worker
