"""Text as a predictor, from arrays and from tables, against NumPy's least squares."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import jaxfit
from jaxfit import fit, fit_table
from jaxfit.catalog import fit_to_file
from jaxfit.data.categories import encode, text_predictors, warn_of_mismatch
from jaxfit.models.base import as_model

pytestmark = pytest.mark.slow

COLUMNS = {"x": ("x", "band"), "y": "y", "sigma": "sigma", "by": "id"}


def coloured(x, level, slope, colour):
    t, band = x
    return level + slope * t + colour * (band == "g")


@pytest.fixture
def bands(lines):
    lines["band"] = np.resize(["g", "r", "g", "350"], len(lines))
    lines["y"] += 3 * (lines.band == "g")
    return lines


def solved(curve):
    design = np.column_stack([np.ones(len(curve)), curve.x, curve.band == "g"])
    return np.linalg.lstsq(design / curve[["sigma"]].to_numpy(), curve.y / curve.sigma)[0]


def test_every_form_of_text_has_the_same_codes():
    labels = ["g", "é", None, "g"]
    codes, names = encode(labels)
    assert [names.get(code) for code in codes] == labels
    for same in [
        np.array(["g ", "e\N{COMBINING ACUTE ACCENT}", "", "g"]),
        np.ma.array([b"g", "é".encode(), b"z", b"g"], mask=[0, 0, 1, 0]),
        ["g", "é", np.nan, "g"],
        *(pd.Series(labels, dtype=dtype) for dtype in (object, "string", "category")),
        pa.array(labels).dictionary_encode(),
    ]:
        np.testing.assert_array_equal(encode(same)[0], codes)
    for ragged in [labels[:1], labels[1:]], pa.array([labels[:1], labels[1:]]):
        np.testing.assert_array_equal(np.concatenate(encode(ragged)[0]), codes)


def test_the_model_says_which_predictors_are_text():
    @jax.jit
    def several(x, a, b):
        camera, t, band, _ = x
        return band.map({"g": a, "r": b}) * t * jnp.where(camera.isin(["1", "2"]), 1, 2)

    assert text_predictors(as_model(several), 4, True) == {0: {"1", "2"}, 2: {"g", "r"}}
    assert text_predictors(as_model(lambda x, a: a * (x != "wild")), 1, False) == {0: {"wild"}}
    assert text_predictors(as_model(lambda x, a: a * (x[1] == 1)), 2, True) == {}


@pytest.mark.filterwarnings("error")
def test_a_label_in_another_case_gets_a_warning():
    warn_of_mismatch({"g", "r"}, {"g", "i"})
    warn_of_mismatch({"r", "R"}, {"R"})
    with pytest.warns(UserWarning, match="with 'g', 'r', but these curves have 'R', 'g'"):
        warn_of_mismatch({"g", "r"}, {"g", "R"})


def test_arrays_of_text_in_fit_and_predict(bands):
    curves = [curve for _, curve in bands.groupby("id", sort=False)]
    t, band, y, sigma = (
        [c[name].to_numpy() for c in curves] for name in ("x", "band", "y", "sigma")
    )
    result = fit(coloured, (t, band), y, sigma)
    level, slope, colour = np.transpose([*map(solved, curves)])
    np.testing.assert_allclose(result.params["colour"], colour)
    for each in result, pickle.loads(pickle.dumps(result.without_data())):
        np.testing.assert_allclose(each.predict((2, "g")), level + 2 * slope + colour)
    np.testing.assert_allclose(
        result[0].predict(([0, 0], ["r", "g"])), [level[0], level[0] + colour[0]]
    )
    with pytest.raises(TypeError, match="was text in the fit"):
        result.predict((2, 1.0))
    with pytest.raises(TypeError, match="compares it with text"):
        fit(lambda x, a: a * x[0] * x[1], (t, band), y)


def test_the_meaning_is_the_same_whatever_labels_a_batch_holds(bands, tmp_path):
    first = bands.id == bands.id[0]
    bands.loc[first, "band"] = "350"  # a batch, and a file, in which no label is a word
    bands[first].to_csv(tmp_path / "1.csv", index=False)
    bands[~first].to_csv(tmp_path / "2.csv", index=False)
    expected = [solved(curve)[2] for _, curve in bands[~first].groupby("id", sort=False)]
    for table in bands.astype({"band": "category"}), tmp_path:
        absent = pytest.warns(UserWarning, match="with 'g', but these curves have '350'")
        with pytest.warns(jaxfit.FitWarning, match="1 undetermined"), absent:
            result = fit_table(coloured, table, **COLUMNS, batch_points=1)
        np.testing.assert_allclose(result.params["colour"][1:], expected)
        assert result._fits.form.columns == ("x", "band")
        np.testing.assert_allclose(
            (result.predict((0, "g")) - result.predict((0, "r")))[1:], expected
        )


def test_a_formula_and_the_residuals_of_shuffled_rows(bands, tmp_path):
    bands = bands.sample(frac=1, random_state=0).reset_index(drop=True)
    bands.loc[bands.index[bands.id == bands.id.mode()[0]][0], "band"] = None
    bands.to_parquet(tmp_path / "bands.parquet")
    formula = "level + slope * x + colour * (band == 'g')"
    paths = [tmp_path / name for name in ("bands.parquet", "fits.parquet", "points.parquet")]
    fit_to_file(formula, *paths[:2], **COLUMNS, residuals=paths[2], batch_points=100)
    expected = [solved(curve.dropna())[2] for _, curve in bands.groupby("id", sort=False)]
    np.testing.assert_allclose(pd.read_parquet(paths[1]).colour, expected)
    points = pd.read_parquet(paths[2]).merge(bands, left_on="x1", right_on="x")
    assert points.x2.fillna("").tolist() == points.band.fillna("").tolist()
    assert points.used.tolist() == points.band.notna().tolist()


def test_labels_in_lists_and_as_numbers(arguments):
    def model(x, a):
        return a * x[0] * (x[1] == "1")

    nested = pa.table({"t": [[1, 2], [3]], "fid": [[1, 2], [None]], "y": [[4, 5], [6]]})
    assert arguments(nested, model, x=("t", "fid"))["x1"] == ["1", "2", None]
    flat = {"t": [1, 2], "fid": [1, 2], "y": [4, 5]}
    assert arguments(flat, model, x=("t", "fid"))["x1"] == ["1", "2"]
