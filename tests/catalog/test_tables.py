"""Typed tables in memory and on disk: long, nested and wide."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from astropy.table import MaskedColumn, QTable, Table
from astropy.time import Time
from astropy.units import mag

from jaxfit.catalog.files import find_files
from jaxfit.catalog.job import make_job
from jaxfit.catalog.run import open_catalog

LONG = {"id": ["b", "a", "b", None], "x": [1, 2, 3, 4], "y": [5.0, 6.0, 7.0, 8.0]}
CURVES = [("b", [(1, 5), (3, 7)]), ("a", [(2, 6)]), (None, [(4, 8)])]
POINTS = [
    [{"x": 1, "y": 2, "band": "g"}, {"x": 3, "y": 4, "band": "r"}, {"x": 5, "y": 6, "band": "g"}],
    None,
    [{"x": 7, "y": None, "band": "r"}],
]


def by_pandas(frame):
    groups = frame.groupby("id", sort=False)
    return [(key, list(zip(rows.x, rows.y, strict=True))) for key, rows in groups]


@pytest.mark.parametrize(
    "convert",
    [
        dict,
        pa.table,
        pl.DataFrame,
        pd.DataFrame,
        lambda data: pd.DataFrame(data).astype({"id": "category", "x": "Int8"}).set_index("id"),
        lambda data: pd.DataFrame(data | {"y": [5, "6", 7.0, "8"], "junk": [object()] * 4}),
    ],
)
def test_tables_in_memory(read, convert):
    assert list(read(convert(LONG), by="id").items()) == CURVES


def test_astropy_masks_units_and_times(read):
    table = QTable({"x": Time([1.0, 2.0], format="mjd"), "y": [3, 4] * mag})
    assert read(table) == {(): [(1, 3), (2, 4)]}
    table = Table({"x": [1, 2], "y": MaskedColumn([3, 4], mask=[True, False])})
    assert read(table) == {(): [(2, 4)]}


@pytest.mark.parametrize("suffix", ["fits", "fits.gz", "ecsv"])
def test_astropy_files(read, tmp_path, suffix):
    path = tmp_path / f"table.{suffix}"
    Table({"id": ["007", "b"], "x": [1, 2], "y": np.float32([3, 4])}).write(path)
    assert read(path, by="id") == {"007": [(1, 3)], "b": [(2, 4)]}
    Table({"id": [2**62 + 1], "x": [[1, 2]], "y": [[3.0, 4.0]]}).write(path, overwrite=True)
    assert read(path, by="id") == {2**62 + 1: [(1, 3), (2, 4)]}


def test_a_snana_pair(read, tmp_path):
    head = Table({"SNID": ["a", "none", "b"], "PTROBS_MIN": [1, 4, 4], "PTROBS_MAX": [2, 3, 4]})
    head.write(tmp_path / "S_HEAD.FITS", format="fits")
    phot = Table({"x": [1.0, 2, -777, 3, -777], "y": [4.0, 5, 0, 6, 0]})
    phot.write(tmp_path / "S_PHOT.FITS", format="fits")
    for path in (tmp_path / "S_HEAD.FITS", tmp_path / "S_PHOT.FITS", tmp_path):
        assert read(path, by="SNID") == {"a": [(1, 4), (2, 5)], "none": [], "b": [(3, 6)]}


def test_names_that_differ_only_in_case(read, tmp_path):
    pq.write_table(pa.table({"x": [1], "r": [2], "R": [3]}), path := tmp_path / "t.parquet")
    assert (read(path, y="r"), read(path, y="R")) == ({(): [(1, 2)]}, {(): [(1, 3)]})


@pytest.mark.parametrize("layout", ["list of structs", "struct of lists", "lists"])
def test_nested_tables(read, layout):
    lists = {k: [p and [point[k] for point in p] for p in POINTS] for k in ("x", "y", "band")}
    columns, prefix = {
        "list of structs": ({"lc": POINTS}, "lc."),
        "struct of lists": ({"lc": pa.table(lists).to_struct_array()}, "LC."),
        "lists": (lists, ""),
    }[layout]
    table = pa.table({"id": [10, 11, 12]} | columns)
    x, y, band = (prefix + name for name in lists)
    assert read(table, x=x, y=y) == {0: [(1, 2), (3, 4), (5, 6)], 1: [], 2: []}
    assert read(table, x=x, y=y, by=["id", band], batch_points=1) == {
        (10, "g"): [(1, 2), (5, 6)],
        (10, "r"): [(3, 4)],
        (11, None): [],
        (12, "r"): [],
    }
    assert read(table, x=x, y=y, by="id", where=f"{band} == 'r' and id < 12") == {
        10: [(3, 4)],
        11: [],
    }


def test_lists_of_lists(read):
    table = pa.table({"id": [1], "match": [{"field": [8, 9], "lc": [POINTS[0], POINTS[0][:1]]}]})
    assert read(table, x="match.lc.x", y="match.lc.y", by=["id", "match.field"]) == {
        (1, 8): [(1, 2), (3, 4), (5, 6)],
        (1, 9): [(1, 2)],
    }
    with pytest.raises(ValueError, match=r"Did you mean .*'match\.lc\.band'"):
        read(table, x="match.lc.x", y="match.lc.bend")


def test_listed_columns_of_a_wide_table(read):
    table = pd.DataFrame({"id": ["a", "b"], "low": [1, 2], "high": [3.0, np.nan]})
    assert read(table, x=[0.1, 10], y=["low", "high"], by="id") == {
        "a": [(0.1, 1), (10, 3)],
        "b": [(0.1, 2)],
    }
    with pytest.raises(ValueError, match="x has 3 numbers, but y has 2 columns"):
        read(table, x=[1, 2, 3], y=["low", "high"])


def test_a_filter_on_keys_chooses_curves_and_any_other_only_points(read):
    table = {"band": [*"ggrr"], "x": [1, 2, 3, 4], "y": [1, 2, 3, 4], "snr": [9, np.nan, 1, 1]}
    assert read(pa.table(table), by="band", where="snr > 5") == {"g": [(1, 1)], "r": []}
    assert read(table, by="band", where="snr > 5 and band == 'g'") == {"g": [(1, 1)]}


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("x >", "not understood"),
        ('id == "a"', "single quotes"),
        ("id + 1 > 2", "cannot be applied"),
        ("true); SELECT (1", "one expression"),
        ("true) WHERE (false", "one expression"),
        ("x in (select 1)", "one expression"),
    ],
)
def test_a_bad_filter(read, where, message):
    with pytest.raises(ValueError, match=message):
        read(LONG, where=where)


def test_a_number_can_mark_a_missing_value(read):
    table = {"x": [1, 2, 3], "y": np.float32([99.9, 4, -99])}
    assert read(table, missing=[99.9, "-99"]) == {(): [(2, 4)]}


def test_a_hats_folder_is_read_without_its_maps_and_samples(read, tmp_path):
    (tmp_path / "dataset/Norder=0").mkdir(parents=True)
    for name in ("hats.properties", "partition_info.csv", "skymap.fits"):
        (tmp_path / name).touch()
    for name in ("Norder=0/Npix=1.parquet", "data_thumbnail.parquet"):
        pq.write_table(pa.table(LONG), tmp_path / "dataset" / name)
    assert list(read(tmp_path, by="id").items()) == CURVES


def test_dates_are_not_numbers(read):
    with pytest.raises(ValueError, match="'x' is of type timestamp"):
        read(pd.DataFrame({"x": pd.to_datetime(["2020-01-01"]), "y": [1]}))


@pytest.mark.parametrize("order", ["together", "interleaved in pairs", "shuffled"])
def test_curves_that_span_row_groups_and_files_stay_whole(read, lines, tmp_path, order):
    if order == "shuffled":
        lines = lines.sample(frac=1, random_state=0)
    elif order != "together":
        lines = lines.assign(pair=pd.factorize(lines.id)[0] // 2).sort_values(["pair", "x"])
    for part, start in enumerate(range(0, len(lines), 101)):
        lines[start : start + 101].to_parquet(tmp_path / f"{part}.parquet", row_group_size=7)
    assert list(read(tmp_path, by="id", batch_points=60).items()) == by_pandas(lines)

    job = make_job(None, x="x", y="y", by="id", batch_points=60)
    with open_catalog(job, find_files(tmp_path)) as catalog:
        assert catalog.plan.shuffled == (order == "shuffled")
        assert max(curves.offsets[-1] for curves in catalog.batches()) <= 60


def test_shuffled_rows_of_lists_keep_their_order(read, lines):
    lines = lines.sample(frac=1, random_state=0)
    nested = lines.assign(x=[[x, np.nan] for x in lines.x], y=[[y, 0] for y in lines.y])
    assert list(read(nested, by="id", batch_points=60).items()) == by_pandas(lines)


def test_one_long_curve_does_not_force_a_shuffle():
    ids = np.repeat(np.arange(20), [3] * 10 + [5000] + [3] * 9)
    job = make_job(None, x="x", y="x", by="id", batch_points=50)
    with open_catalog(job, {"id": ids, "x": ids}) as catalog:
        assert not catalog.plan.shuffled


def test_partitions_are_checked_and_their_types_widened(read, tmp_path):
    pq.write_table(pa.table({"id": [1], "x": [1], "y": [2]}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"y": [0.5], "id": [1], "x": [2]}), tmp_path / "b.parquet")
    assert read(tmp_path, by="id") == {1: [(1, 2), (2, 0.5)]}
    pq.write_table(pa.table({"id": [1], "x": [1]}), tmp_path / "c.parquet")
    with pytest.raises(ValueError, match=r"c\.parquet: Unknown column 'y'"):
        read(tmp_path, by="id")
    (tmp_path / "c.parquet").write_bytes(b"PAR1 and then the download stopped")
    with pytest.raises(ValueError, match=r"c\.parquet is not a whole Parquet file"):
        read(tmp_path, by="id")
