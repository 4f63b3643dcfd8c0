import numpy as np
import pandas as pd
import pytest

from jaxfit.catalog.fitting import read_call
from jaxfit.catalog.run import open_catalog
from jaxfit.catalog.sources import locate


@pytest.fixture
def read():
    """What would be fitted: {key: [(x, y), ...]} in order, without left-out points."""

    def read(table, **options):
        table_fit = read_call(
            None, **(options if "wide" in options else {"x": "x", "y": "y"} | options)
        )
        found = {}
        with open_catalog(table_fit, locate(table)) as catalog:
            for curves in catalog.batches():
                data = table_fit.data(curves)
                for i in range(len(curves)):
                    key = tuple(column[i].as_py() for column in curves.keys or ())
                    key = key[0] if len(key) == 1 else key
                    assert key not in found, "a curve was split between batches"
                    x, y = data["x"][i], data["y"][i]
                    kept = ~np.isnan(x + y) & (data["where"][i] if "where" in data else True)
                    found[key] = list(zip(x[kept], y[kept], strict=True))
        return found

    return read


@pytest.fixture
def column():
    """The values that the fit would get for one role, such as "sigma"."""

    def column(role, table, **options):
        table_fit = read_call(None, **{"x": "x", "y": "y"} | options)
        with open_catalog(table_fit, locate(table)) as catalog:
            return np.concatenate([curves.columns[role] for curves in catalog.batches()]).tolist()

    return column


@pytest.fixture
def arguments():
    """The flat arrays that `fit` would get for a table's points."""

    def arguments(table, model=None, **options):
        table_fit = read_call(
            model, **options if "wide" in options else {"x": "x", "y": "y"} | options
        )
        with open_catalog(table_fit, locate(table)) as catalog:
            [data] = map(table_fit.data, catalog.batches())
        x = data.pop("x")
        data |= {f"x{i}": each for i, each in enumerate(x)} if isinstance(x, tuple) else {"x": x}
        return {role: points.values.tolist() for role, points in data.items()}

    return arguments


@pytest.fixture
def saved(tmp_path):
    def saved(text, name="table.csv", encoding="utf-8"):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return saved


@pytest.fixture
def lines():
    """Forty noisy straight lines of 5 to 12 points, each one's rows together."""
    rng = np.random.default_rng(0)
    curve = np.repeat(np.arange(40), rng.integers(5, 13, 40))
    x, sigma = rng.uniform(0, 10, len(curve)), rng.uniform(0.1, 0.3, len(curve))
    ids = 2**62 + rng.permutation(40)  # neighbours that a float cannot tell apart
    y = rng.normal(curve + (1 + curve / 10) * x, sigma)
    return pd.DataFrame({"id": ids[curve], "x": x, "y": y, "sigma": sigma})
