"""Plates, the layouts of the bench, hits and rival models, against pandas, NumPy and SciPy."""

import numpy as np
import openpyxl
import pandas as pd
import pytest
from scipy import stats

from jaxfit import FitWarning, Status, fit_table
from jaxfit.catalog import fit_to_file, writers
from jaxfit.catalog.fitting import TableFit

ROLES = {"control": "role = 'control'", "blank": "role = 'blank'", "normalize_within": "plate"}
SCREEN = {"x": "x", "y": "y", "by": "drug", **ROLES}


@pytest.fixture
def wells():
    """Four plates with their own levels. Each drug is on two of them."""
    rng, rows = np.random.default_rng(0), []
    for plate in range(4):
        shares = [("control", None, None, 1)] * 4 + [("blank", None, None, 0)] * 3
        for drug in f"a{plate // 2}", f"b{plate // 2}":
            shares += [("drug", drug, x, 1 - x * (drug < "b") / 5) for x in (1, 2, 3, 4)]
        low, window = 100 * plate, [1000, 3000, -500, 2000][plate]
        rows += [(plate, *well, low + window * rng.normal(share, 0.02)) for *well, share in shares]
    table = pd.DataFrame(rows, columns=["plate", "role", "drug", "x", "y"])
    return table.sample(frac=1, random_state=0).reset_index(drop=True)


def by_hand(wells):
    means = wells.pivot_table("y", "plate", "role").loc[wells.plate].set_index(wells.index)
    window = means.control - means.blank
    return wells.assign(y=(wells.y - means.blank) / window, window=window)[wells.role == "drug"]


def slopes(points):
    return {key: np.polyfit(c.x, c.y, 1)[0] for key, c in points.groupby("drug", sort=False)}


def test_each_point_is_normalised_on_its_own_plate(wells, tmp_path):
    wells.assign(x=wells.x.astype(object).fillna("DMSO")).to_csv(tmp_path / "w.csv", index=False)
    expected = slopes(by_hand(wells))
    for table, batch_points in (wells, None), (tmp_path / "w.csv", 1):
        result = fit_table("line", table, **SCREEN, batch_points=batch_points)
        found = dict(zip(result.keys["drug"].to_pylist(), result.params["slope"], strict=True))
        assert found == pytest.approx(expected)

    fit_to_file("line", wells, tmp_path / "fits.csv", **SCREEN, plates=tmp_path / "plates.csv")
    plates = pd.read_csv(tmp_path / "plates.csv", index_col="plate").sort_index()
    mean, sd = (wells.pivot_table("y", "plate", "role", aggfunc=f) for f in ("mean", "std"))
    z = 1 - 3 * (sd.control + sd.blank) / abs(mean.control - mean.blank)
    np.testing.assert_allclose(plates[["control", "z_prime"]], np.transpose([mean.control, z]))
    assert plates.n_blank.tolist() == [3] * 4


def test_errors_scale_and_limits_turn_over_with_the_window(wells, arguments):
    found = arguments(wells, **SCREEN | {"by": None}, sigma=10, upper_limit="x = 4")
    expected = by_hand(wells)
    np.testing.assert_allclose(found["sigma"], 10 / abs(expected.window))
    assert found["upper_limit"] == ((expected.x == 4) & (expected.plate != 2)).tolist()
    assert found["lower_limit"] == ((expected.x == 4) & (expected.plate == 2)).tolist()


def test_a_filter_drops_failed_controls_but_none_for_its_drug_or_dose(wells, read):
    failed = wells.index[wells.role == "control"][0]
    wells["qc"] = np.where(wells.index == failed, "failed", None)
    where = "drug = 'a0' and x < 4 and role = 'drug' and coalesce(qc, '') <> 'failed'"
    expected = by_hand(wells.drop(failed)).query("drug == 'a0' and x < 4")
    [found] = read(wells, **SCREEN, where=where).values()
    np.testing.assert_allclose(found, expected[["x", "y"]])


@pytest.mark.parametrize("fault", ["absent", "empty", "equal"])
def test_a_plate_with_no_usable_control_says_so(wells, fault):
    spoilt = (wells.plate == 3) & (wells.role != "drug")
    if fault == "absent":
        wells = wells[~spoilt | (wells.role == "blank")]
    else:
        wells.loc[spoilt, "y"] = np.nan if fault == "empty" else 0.1
    with pytest.warns(FitWarning), pytest.warns(UserWarning, match=r"1 of 4 plates.*'plate': 3"):
        result = fit_table("line", wells, **SCREEN)
    fits = result.to_pandas().set_index("drug").sort_index()
    assert fits.status.tolist() == ["converged", "no_control"] * 2
    assert fits.slope.isna().tolist() == [False, True] * 2
    assert "no usable control" in result[result.status == Status.NO_CONTROL][0].summary()


def test_columns_of_controls_in_a_wide_table(read, saved):
    path = saved("name,DMSO,DMSO,media,1,10\na,9,13,1,6,3\nb,20,22,1,11,1\n")
    found = read(path, wide=True, control="DMSO", blank="media")
    assert found == {"a": [(1, 0.5), (10, 0.2)], "b": [(1, 0.5), (10, 0)]}
    path = saved("name,p,Raw DMSO,Raw 30nM,Raw 1.5uM,other\na,1,10,5,2,7\nb,1,30,15,3,7\n")
    options = {"control": "Raw DMSO", "by": "name"}
    assert read(path, wide=True, y="Raw *", **options)["b"] == [(0, 1), (30, 0.5), (1500, 0.1)]
    listed = {"x": [1, 2], "y": ["Raw 30nM", "Raw 1.5uM"], "sigma": ["other", "other"]}
    assert read(path, **listed, **options, log_x=True)["a"] == [(10, 0.5), (100, 0.2)]
    assert read(path, **listed, **options, normalize_within="p")["a"] == [(1, 0.25), (2, 0.1)]
    with pytest.raises(ValueError, match="'Raw DMSO' does not hold exactly one number"):
        read(path, wide=True, y="Raw *")


def test_a_curve_in_each_column(read, saved):
    curves = {"wt": [(1, 5), (1, 6), (2, 7)], "K12A, raw": [(1, 2), (1, 3), (2, 4), (2, 1)]}
    for header in 'Temp,wt,wt,"K12A, raw","K12A, raw"', 'Temp,wt,,"K12A, raw",':
        path = saved(f"Melt 3\n{header}\n1,5,6,2,3\n2,7,,4,1\n")
        for y in "*", ["wt", "k12a*"], 'wt,"K12A, raw"':
            assert read(path, x="Temp", y=y) == curves
    assert read(path, x="temp", y="*", where=""""column" = 'wt'""") == {"wt": curves["wt"]}
    with pytest.raises(ValueError, match=r"Unknown column 'wtt'. Did you mean 'wt'"):
        read(path, x="Temp", y="wtt,K*")
    with pytest.warns(UserWarning, match="Left out, as not numbers: Notes"):
        found = read(saved("t,A1,A2,Notes\n1,5,NA,see p. 2\n2,6,NA,\n"), x="t", y="*")
    assert found == {"A1": [(1, 5), (2, 6)], "A2": []}

    table = {"plate": [1, 1, 2], "t": [0, 1, 0], "A1": [1, 2, 3], "A2": [4, 6, 9], "M*": [2, 2, 3]}
    assert read(table, x="t", y="M*", by="plate") == {1: [(0, 2), (1, 2)], 2: [(0, 3)]}
    found = read(table, x="t", y="A?", by="plate", control="M*")
    assert list(found) == [(1, "A1"), (1, "A2"), (2, "A1"), (2, "A2")]
    assert found[1, "A2"] == [(0, 2), (1, 3)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"control": "role = 'Control'"}, "for which control is true"),
        ({"control": None}, "blank needs control"),
        ({"control": "role"}, "which is not true or false"),
        ({"from_mag": 25}, "cannot normalise"),
        ({"normalize_within": "plat"}, "Did you mean 'plate'"),
    ],
)
def test_a_fault_in_the_normalising(wells, read, options, message):
    with pytest.raises(ValueError, match=message):
        read(wells, **SCREEN | options)


def test_a_spoilt_control_in_the_first_row_is_named(read, saved):
    path = saved("plate,role,drug,x,y\nP,control,,,OVER\nP,control,,,9\nP,drug,a,1,5\n")
    with pytest.raises(ValueError, match="row 1, column 'y', holds 'OVER'"):
        read(path, control="role = 'control'", by="drug")


def test_a_key_may_fix_the_parameter_of_its_name(lines, tmp_path):
    lines = lines.assign(slope=pd.factorize(lines.id)[0] / 4)
    lines.to_csv(tmp_path / "lines.csv", index=False)
    options = {"x": "x", "y": "y", "by": "slope", "fixed": {"slope": "slope"}}
    fit_to_file("line", tmp_path / "lines.csv", tmp_path / "fits.csv", **options)
    expected = (lines.y - lines.slope * lines.x).groupby(lines.slope).mean()
    fits = pd.read_csv(tmp_path / "fits.csv", index_col="slope")
    pd.testing.assert_series_equal(fits.intercept, expected, check_names=False)


def test_hits_are_called_over_every_batch_of_a_resumed_run(lines, tmp_path, monkeypatch):
    curve = pd.factorize(lines.id)[0]
    lines["y"] = np.random.default_rng(1).normal((curve - 20) / 100 * lines.x, 0.3)
    lines.to_parquet(tmp_path / "lines.parquet")
    options = {"x": "x", "y": "y", "by": "id", "hits": True, "fdr": 0.1, "batch_points": 200}
    paths, fit = (tmp_path / "lines.parquet", tmp_path / "hits.csv"), TableFit.fit
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(TableFit, "fit", lambda f, curves: 1 / 0 if curves.first else fit(f, curves))
        fit_to_file("line", *paths, **options)
    fit_to_file("line", *paths, **options, resume=True)

    found, groups = pd.read_csv(paths[1]), lines.groupby(curve)
    regressions = [stats.linregress(rows.x, rows.y) for _, rows in groups]
    q = stats.false_discovery_control([line.pvalue for line in regressions])
    effect = [line.slope for line in regressions] * groups.x.agg(np.ptp).to_numpy()
    np.testing.assert_allclose(found[["q_flat", "effect"]], np.transpose([q, effect]), rtol=1e-6)
    assert found.call.tolist() == np.select([q > 0.1, effect > 0], ["flat", "up"], "down").tolist()


def test_a_drug_with_its_full_effect_at_the_lowest_dose_is_not_flat(wells, tmp_path):
    potent = wells.drug == "b1"
    wells.loc[potent, "y"] -= 0.9 * by_hand(wells).window
    fit_to_file("line", wells, tmp_path / "hits.csv", **SCREEN, hits=True, min_effect=0.2)
    calls = {"a0": "down", "a1": "down", "b0": "flat", "b1": "unclear"}
    found = pd.read_csv(tmp_path / "hits.csv", index_col="drug")
    assert found.call.to_dict() == calls
    assert found.off_control["b1"] == pytest.approx(-0.9, abs=0.03)
    in_memory = fit_table("line", wells, **SCREEN, batch_points=1).hits(min_effect=0.2)
    assert in_memory.set_index("drug").call.to_dict() == calls


def test_two_models_and_the_x_of_a_value(lines, tmp_path):
    lines["y"] += (pd.factorize(lines.id)[0] % 2) * 0.1 * lines.x**2
    options = {"x": "x", "y": "y", "by": "id", "bounds": {"slope": (-99, 99), "c2": (-9, 9)}}
    fit_to_file("line", lines, tmp_path / "f.csv", **options, versus="polynomial:2", invert=30)
    found, p, crossings = pd.read_csv(tmp_path / "f.csv"), [], []
    for _, curve in lines.groupby("id", sort=False):
        (line, [small]), (_, [large]) = (
            np.polyfit(curve.x, curve.y, n, full=True)[:2] for n in (1, 2)
        )
        p.append(stats.f.sf((small - large) / large * (len(curve) - 3), 1, len(curve) - 3))
        x = (30 - line[1]) / line[0]
        crossings.append(x if curve.x.min() < x < curve.x.max() else np.nan)
    np.testing.assert_allclose(found.p_compare, p, rtol=1e-5)
    assert found.preferred.tolist() == np.where(np.less(p, 0.05), "polynomial:2", "line").tolist()
    np.testing.assert_allclose(found.x_at_30, crossings, rtol=1e-6)


def test_a_spreadsheet_keeps_text_as_text(tmp_path, monkeypatch):
    ids = ["=1+1", "007", "#N/A", "a\x07b", "_x0041_"]
    table = {"id": np.repeat(ids, 3), "big": [2**62 + 1] * 15, "x": [0, 1, 2] * 5}
    table["y"] = [1, 3, 5] * 4 + [np.nan] * 3
    options = {"x": "x", "y": "y", "by": ["id", "big"]}
    fit_to_file("line", table, tmp_path / "fits.xlsx", **options)
    book = openpyxl.load_workbook(tmp_path / "fits.xlsx")
    assert {cell.data_type for cell in book["fits"]["A"]} == {"s"}
    assert book["jaxfit"]["B1"].value == "line"
    read = {"engine": "calamine", "dtype": {"id": str, "big": str}, "keep_default_na": False}
    fits = pd.read_excel(tmp_path / "fits.xlsx", **read)
    assert fits.id.tolist() == ids
    assert fits.big[0] == str(2**62 + 1)
    assert fits.slope.tolist() == [pytest.approx(2)] * 4 + [""]

    monkeypatch.setattr(writers, "_SHEET_ROWS", 4)
    monkeypatch.delattr(TableFit, "fit")
    with pytest.raises(ValueError, match="A worksheet holds 4 rows"):
        fit_to_file("line", table, tmp_path / "more.xlsx", **options)
