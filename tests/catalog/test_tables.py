"""Typed tables in memory and on disk: long, nested and wide."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from astropy.io import fits
from astropy.table import MaskedColumn, QTable, Table
from astropy.time import Time
from astropy.units import mag

from jaxfit.catalog.fitting import read_call
from jaxfit.catalog.run import open_catalog
from jaxfit.catalog.sources import locate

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
        lambda data: pl.DataFrame(data).cast({"id": pl.Categorical}),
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
    pq.write_table(pa.table({"X ": [4], "R": [6], "r": [5]}), tmp_path / "u.parquet")
    assert read(tmp_path, y="r") == {"t.parquet": [(1, 2)], "u.parquet": [(4, 5)]}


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
        ("(x > 1) & (y > 1)", "combined with `and`"),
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
    table = {"x": [1, 2], "y": np.float32([1e20, 4]), "z": [5.0, 1e20]}
    assert read(table, missing=[1e20]) == {(): [(2, 4)]}
    assert read(table, x=[1, 2], y=["y", "z"], missing=[1e20]) == {0: [(2, 5)], 1: [(1, 4)]}
    table = {"x": [1, 2], "y": [3, 4], "seeing": [-99, 1]}
    assert read(table, missing=-99, where="seeing < 2") == {(): [(2, 4)]}


def test_a_hats_folder_is_read_without_its_maps_and_samples(read, tmp_path):
    (tmp_path / "dataset/Norder=0").mkdir(parents=True)
    for name in ("hats.properties", "partition_info.csv", "skymap.fits"):
        (tmp_path / name).touch()
    for name in ("Norder=0/Npix=1.parquet", "data_thumbnail.parquet"):
        pq.write_table(pa.table(LONG), tmp_path / "dataset" / name)
    assert list(read(tmp_path, by="id").items()) == CURVES


def test_a_hats_collection_is_read_without_its_margins(read, tmp_path):
    for name, table in {"main": LONG, "main_10arcs": LONG | {"y": [0] * 4}}.items():
        (tmp_path / name / "dataset").mkdir(parents=True)
        (tmp_path / name / "hats.properties").touch()
        pq.write_table(pa.table(table), tmp_path / name / "dataset/Npix=4.parquet")
    (tmp_path / "collection.properties").write_text("hats_primary_table_url=main\n")
    assert list(read(tmp_path, by="id").items()) == CURVES


@pytest.mark.parametrize(("large", "type"), [(2**60, "f8"), (2**24, "f4")])
def test_ids_are_not_rounded_to_suit_another_file(read, tmp_path, large, type):
    def write(name, ids):
        pq.write_table(pa.table({"id": ids, "x": [1, 2], "y": [3, 4]}), tmp_path / name)

    write("a.parquet", [1, 2])
    write("b.parquet", np.array([7, 8], type))
    assert list(read(tmp_path, by="id")) == [1, 2, 7, 8]
    write("a.parquet", [large, large + 1])
    with pytest.raises(ValueError, match="'id' holds integers in some files and floats"):
        read(tmp_path, by="id")


@pytest.mark.parametrize(("form", "stored"), [("I", "i2"), ("2I", "(2,)i2"), ("PI()", "O")])
def test_a_fits_null_is_the_value_before_scaling(read, tmp_path, form, stored):
    x, y = np.empty(2, stored), np.empty(2, stored)
    for i, values in enumerate([(1, 100), (2, -32768)]):
        x[i], y[i] = (np.int16([v]) if stored == "O" else v for v in values)
    columns = [fits.Column("x", form, array=x), fits.Column("y", form, array=y)]
    fits.BinTableHDU.from_columns(columns).writeto(path := tmp_path / "scaled.fits")
    scale = 1 if stored == "O" else 0.25
    for key, value in {"TNULL2": -32768, "TSCAL2": scale}.items():
        fits.setval(path, key, value=value, ext=1)
    assert {point for curve in read(path).values() for point in curve} == {(1, 100 * scale)}


def test_a_fits_ascii_table_with_nulls(read, tmp_path):
    columns = [
        fits.Column("id", "A4", array=["a", "a", "a", "NULL"], null="NULL"),
        fits.Column("x", "I5", array=[0, -99, 2, 3], null="-99"),
        fits.Column("y", "F8.2", array=[4, 5, -99, 0], null="-99.00"),
    ]
    other = fits.BinTableHDU(Table({"note": [1]}), name="LOG")
    hdus = fits.HDUList([fits.PrimaryHDU(), other, fits.TableHDU.from_columns(columns)])
    hdus.writeto(path := tmp_path / "ascii.fits")
    assert read(path, by="id") == read(path, by="id", sheet=2) == {"a": [(0, 4)], None: [(3, 0)]}
    with pytest.raises(ValueError, match="Unknown extension 'DATA'"):
        read(path, sheet="DATA")


@pytest.mark.parametrize("name", ["lc.tbl", "lc.txt"])
def test_an_ipac_table(read, saved, name):
    lines = [
        "\\fixlen = T",
        "|  id|     x|   y|",
        "|char|double|real|",
        "|    |     d| mag|",
        "|null|  null|null|",
        "  a b    1.5-2.25 ",
        "  a b    2.5 null ",
    ]
    assert read(saved("\n".join(lines), name), by="id") == {"a b": [(1.5, -2.25)]}
    assert read(saved("x y\n1 2\n", name)) == {(): [(1, 2)]}
    assert read(saved("|x|y|\n|-|-|\n|1|2|\n", name)) == {(): [(1, 2)]}


@pytest.mark.parametrize("order", ["together", "interleaved in pairs", "shuffled"])
def test_curves_that_span_row_groups_and_files_stay_whole(read, lines, tmp_path, order):
    if order == "shuffled":
        lines = lines.sample(frac=1, random_state=0)
    elif order != "together":
        lines = lines.assign(pair=pd.factorize(lines.id)[0] // 2).sort_values(["pair", "x"])
    for part, start in enumerate(range(0, len(lines), 101)):
        lines[start : start + 101].to_parquet(tmp_path / f"{part}.parquet", row_group_size=7)
    assert list(read(tmp_path, by="id", batch_points=60).items()) == by_pandas(lines)

    table_fit = read_call(None, x="x", y="y", by="id", batch_points=60)
    (scratch := tmp_path / ".scratch").mkdir()
    with open_catalog(table_fit, locate(tmp_path), scratch) as catalog:
        for curves in catalog.batches():
            assert curves.offsets[-1] <= 60
            assert curves.first or any(scratch.glob("*/*")) == (order == "shuffled")


@pytest.mark.parametrize("order", ["together", "in runs", "shuffled"])
@pytest.mark.parametrize("ids", ["integers", "text", "categories"])
def test_memory_and_files_give_the_same_curves(read, lines, tmp_path, order, ids):
    lines["band"] = lines.index // 50 % 2
    lines["id"] = lines.id.astype("Int64" if ids == "integers" else "string")
    lines["id"] = lines.id.mask(lines.id == lines.id[20])
    if order != "together":
        step = 1 if order == "shuffled" else 8
        place = np.random.default_rng(0).permutation(len(lines))[lines.index // step]
        lines = lines.iloc[np.argsort(place, kind="stable")]
    expected = {}
    for row in pa.table(lines).to_pylist():
        if row["band"] == 0 or row["id"] is not None:
            curve = expected.setdefault((row["id"], row["band"]), [])
            curve += [(row["x"], row["y"])] * (row["sigma"] < 0.25)

    parts = [lines[:100], lines[:0], lines[100:]]
    if ids == "categories":  # each part has a dictionary of its own
        parts = [part.astype({"id": "category"}) for part in parts if len(part)]
    table = pa.concat_tables(pa.Table.from_pandas(part, preserve_index=False) for part in parts)
    pq.write_table(table, tmp_path / "lines.parquet")
    options = {"by": ["id", "band"], "where": "sigma < 0.25 and (band == 0 or id is not null)"}
    for source in table, tmp_path / "lines.parquet":
        assert list(read(source, **options, batch_points=60).items()) == list(expected.items())


def test_more_shuffled_curves_than_sixteen_bits_can_number():
    ids = np.tile(np.random.default_rng(0).permutation(70_000), 2)
    table_fit = read_call(None, x="x", y="x", by="id", batch_points=10**7)
    with open_catalog(table_fit, {"id": ids, "x": np.arange(140_000)}) as catalog:
        [curves] = catalog.batches()
    np.testing.assert_array_equal(curves.keys["id"], ids[:70_000])
    np.testing.assert_array_equal(curves["y"].values, np.arange(140_000).reshape(2, -1).T.ravel())


def test_only_points_that_cannot_change_are_borrowed():
    x = np.arange(4.0)
    for table, borrowed in ({"x": x}, False), (pa.table({"x": x}), True):
        with open_catalog(read_call(None, x="x", y="x"), table) as catalog:
            assert np.shares_memory(next(catalog.batches())["y"].values, x) == borrowed


def test_no_group_of_a_global_fit_is_cut(tmp_path):
    table = pa.table({"plate": [*"aababcdc"], "id": range(8), "x": range(8)})
    options = {"x": "x", "y": "x", "by": "id", "shared": ["a"], "share_within": "plate"}
    with open_catalog(read_call(None, **options, batch_points=1), table) as catalog:
        assert [len(curves) for curves in catalog.batches()] == [5, 3]

    # From a file, scattered groups are gathered, and that changes the order of their curves.
    table = pa.table({"plate": np.arange(100) % 10, "id": range(100), "x": range(100)})
    pq.write_table(table, path := tmp_path / "plates.parquet")
    with open_catalog(read_call(None, **options, batch_points=1), locate(path)) as catalog:
        plates = [curves.keys["plate"].to_pylist() for curves in catalog.batches()]
    assert plates == [[plate] * 10 for plate in range(10)]
    table_fit = read_call(None, **options, batch_points=1, p0={"a": np.arange(100)})
    with (
        pytest.raises(ValueError, match="values in a column"),
        open_catalog(table_fit, locate(path)),
    ):
        pass


def test_shuffled_rows_of_lists_keep_their_order(read, lines):
    lines = lines.sample(frac=1, random_state=0)
    nested = lines.assign(x=[[x, np.nan] for x in lines.x], y=[[y, 0] for y in lines.y])
    assert list(read(nested, by="id", batch_points=60).items()) == by_pandas(lines)


def test_one_long_curve_does_not_force_a_shuffle(tmp_path):
    ids = np.repeat(np.arange(20), [3] * 10 + [5000] + [3] * 9)
    pq.write_table(pa.table({"id": ids, "x": ids}), path := tmp_path / "long.parquet")
    table_fit = read_call(None, x="x", y="x", by="id", batch_points=50)
    with open_catalog(table_fit, locate(path), tmp_path) as catalog:
        assert not any(list(tmp_path.glob("*/*")) for _ in catalog.batches())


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


def test_a_long_list_in_a_filter_keeps_the_rows_in_order(tmp_path):
    x = np.arange(400_000)
    table = pa.table({"id": x // 100, "x": x, "band": np.resize(["g", "q"], len(x))})
    pq.write_table(table, path := tmp_path / "rows.parquet", row_group_size=5000)
    options = {"x": "x", "y": "x", "by": "id", "batch_points": 100_000}
    table_fit = read_call(None, **options, where="band in ('u', 'g', 'r', 'i', 'z', 'y', 'w')")
    with open_catalog(table_fit, locate(path)) as catalog:
        batches = [curves.columns for curves in catalog.batches()]
    np.testing.assert_array_equal(np.concatenate([b["x0"][b["keep"]] for b in batches]), x[::2])
    with pytest.raises(ValueError, match="without OVER"):
        read_call(None, **options, where="x > avg(x) over (partition by id)").selection.pick([])
