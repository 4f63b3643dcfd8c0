"""Lay results out as tables, and write those in the format that a file's extension names."""

import io
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from jaxfit.catalog.batches import CurveBatch
from jaxfit.catalog.fitting import TableFit
from jaxfit.catalog.selection import PER_POINT
from jaxfit.catalog.sources import Files
from jaxfit.data.arrays import Ragged
from jaxfit.inference.diagnostics import Diagnostics
from jaxfit.inference.tables import with_keys
from jaxfit.noise import LIMITS
from jaxfit.status import require

Pieces = Callable[[], Iterator[pa.Table]]
"""Gives one or more tables of one schema, and can be called again."""

_FIT_COLUMNS = (
    "chi2",
    "dof",
    "n_points",
    "n_clipped",
    "x_min",
    "x_max",
    "p_flat",
    "at_bound",
    "status",
)
_POSTERIOR_COLUMNS = ("n_points", "n_outliers", "r_hat", "ess", "divergences", "ok", "status")
_RESIDUAL_COLUMNS = ("fit", "residual", "used", "clipped")
_POINT_DIAGNOSTICS = ("standardized_residuals", "leverage", "cooks_distance")
_FITS_BLOCK = 2880
_FITS_COLUMNS = 999
_FITS_NAME = re.compile(r"[ -~]{1,68}")


@dataclass(frozen=True)
class Tabulation:
    """What is written about a batch: a row for each curve, and on request one for each point."""

    derive: Sequence[str] = ()
    interval: str | bool | None = None
    """The name of a method, or True to leave it to the result."""
    level: float = 0.95
    diagnostics: bool = False
    residuals: bool = False
    keep_result: bool = False

    def column_names(self, table_fit: TableFit) -> dict[str, list[str]]:
        """Those that follow the keys in each kind of table, as far as they are known unfitted."""
        ends = ["", "_err", *(["_low", "_high"] if self.interval else [])]
        fits = [name + end for name in (*table_fit.parameters, *self.derive) for end in ends]
        fits += _POSTERIOR_COLUMNS if table_fit.mixture else _FIT_COLUMNS
        selection = table_fit.selection
        roles = [role for role in PER_POINT if role in selection.per_point]
        points = [*_predictor_names(len(selection.x)), "y", *roles, *selection.limits]
        points += ["outlier_probability"] if table_fit.mixture else _RESIDUAL_COLUMNS
        if self.diagnostics:
            fits += ["aic", "bic", *Diagnostics.per_curve]
            fits += [name + end for name in table_fit.parameters for end in ("_t", "_p")]
            points += _POINT_DIAGNOSTICS
        return {"fits": fits, "points": points}

    def __call__(self, table_fit: TableFit, curves: CurveBatch) -> tuple[dict[str, pa.Table], Any]:
        """Fit a batch. Gives its tables by kind, and the result itself if that is to be kept."""
        result = table_fit.fit(curves)
        result = result.derive(*self.derive) if self.derive else result
        per_curve: dict[str, np.ndarray] = {}
        if self.interval:
            method = {} if table_fit.mixture or self.interval is True else {"method": self.interval}
            for name, (low, high) in result.interval(self.level, **method).items():
                per_curve |= {f"{name}_low": low, f"{name}_high": high}
        diagnostics = result.diagnostics() if self.diagnostics else None
        if diagnostics is not None:
            per_curve |= {"aic": result.aic, "bic": result.bic} | diagnostics.columns()
        tables = {"fits": with_keys([*per_curve.items()], result.to_arrow())}
        if self.residuals:
            tables["points"] = _point_table(table_fit, curves, result, diagnostics)
        return tables, result if self.keep_result else None


def _point_table(
    table_fit: TableFit, curves: CurveBatch, result: Any, diagnostics: Any
) -> pa.Table:
    """Each point as it was fitted, except the blanks that have no y."""
    data = table_fit.data(curves)
    predictors = data["x"] if isinstance(data["x"], tuple) else (data["x"],)
    names = _predictor_names(len(predictors))
    columns = {name: x.values for name, x in zip(names, predictors, strict=True)}
    columns |= {role: data[role].values for role in ("y", *PER_POINT, *LIMITS) if role in data}
    curve = curves.curve_of_point
    if table_fit.mixture:
        columns["outlier_probability"] = _flat(result.outlier_probability)
    else:
        known = [v.astype(bool) if v.dtype == object else np.isfinite(v) for v in columns.values()]
        offered = np.all(known, axis=0) & curves.wanted
        residual, used = _flat(result.residuals), _flat(result.used)
        columns |= {"fit": columns["y"] - residual, "residual": residual, "used": used}
        columns["clipped"] = offered & ~used & (result.n_clipped > 0)[curve]
    if diagnostics is not None:
        columns |= {name: _flat(diagnostics[name]) for name in _POINT_DIAGNOSTICS}
    table = with_keys([*columns.items()], curves.keys.take(curve) if curves.keys else None)
    return table.filter(~np.isnan(columns["y"]))


def _predictor_names(count: int) -> list[str]:
    return [f"x{i + 1}" for i in range(count)] if count > 1 else ["x"]


def _flat(per_point: Ragged | np.ndarray) -> np.ndarray:
    return per_point.values if isinstance(per_point, Ragged) else per_point.ravel()


def check_format(path: Path, columns: Sequence[str]) -> None:
    """Raise now what `write_table` would raise at the end of a long run."""
    if _suffix(path) not in _WRITERS:
        raise ValueError(f"The name {path.name!r} must end in one of {', '.join(_WRITERS)}.")
    if _suffix(path) in (".fits", ".ecsv"):
        require("astropy", "astro")
    if _suffix(path) != ".fits":
        return
    if len(columns) > _FITS_COLUMNS:
        raise ValueError(
            f"A FITS table holds {_FITS_COLUMNS} columns, and this one needs {len(columns):,} "
            "or more. Write Parquet, ECSV or CSV instead."
        )
    for name in columns:
        if not _FITS_NAME.fullmatch(name.replace("'", "''")):
            raise ValueError(
                f"FITS cannot name a column {name!r}: its names are at most 68 ASCII characters. "
                "Rename it, or write Parquet, ECSV or CSV instead."
            )


def write_table(path: Path, pieces: Pieces, metadata: dict[str, Any]) -> None:
    with whole_file(path) as file:
        _WRITERS[_suffix(path)](file, pieces, metadata)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other runs from an output. The system frees the lock when its process dies."""
    name = path.with_name(f".{path.name}.lock")
    try:
        held = FileLock(name, blocking=False).acquire()
    except Timeout:
        raise FileExistsError(
            f"Another run is writing {str(path)!r}. Wait for it, or choose another output."
        ) from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows removes it on release, and not before
                name.unlink()


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes its name only once it is complete."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _write_csv(file: BinaryIO, pieces: Pieces, metadata: object, delimiter: str = ",") -> None:
    for index, piece in enumerate(pieces()):
        names = _escape_formulas(pa.array(piece.column_names)).to_pylist()
        columns = [
            _escape_formulas(column.cast(pa.string())) if _is_text(column) else column
            for column in piece.columns
        ]
        options = pyarrow.csv.WriteOptions(include_header=index == 0, delimiter=delimiter)
        pyarrow.csv.write_csv(pa.table(columns, names=names), file, options)


def _escape_formulas(text: pa.Array) -> pa.Array:
    """A spreadsheet runs a cell such as `=1+1` as a formula, unless an apostrophe comes first."""
    guarded = pc.replace_substring_regex(text, r"^([=+\-@\t\r])", r"'\1")
    return pc.if_else(pc.match_substring_regex(text, r"^-\d+(\.\d+)?$"), text, guarded)


def _write_gzipped_csv(file: BinaryIO, pieces: Pieces, metadata: dict[str, Any]) -> None:
    with pa.CompressedOutputStream(file, "gzip") as compressed:
        _write_csv(compressed, pieces, metadata)


def _write_parquet(file: BinaryIO, pieces: Pieces, metadata: dict[str, Any]) -> None:
    schema = next(pieces()).schema.with_metadata({"jaxfit": json.dumps(metadata)})
    repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
    with pq.ParquetWriter(file, schema, use_dictionary=repeating) as writer:
        for piece in pieces():
            writer.write_table(piece)


def _write_ecsv(file: BinaryIO, pieces: Pieces, metadata: dict[str, Any]) -> None:
    header = _to_astropy(next(pieces()).slice(0, 0), str)
    header.meta["jaxfit"] = metadata
    text = io.StringIO()
    header.write(text, format="ascii.ecsv", delimiter=",")
    file.write(text.getvalue().encode())
    for piece in pieces():
        columns = [
            pc.if_else(column, "True", "False") if column.type == pa.bool_() else column
            for column in piece.columns
        ]
        options = pyarrow.csv.WriteOptions(include_header=False)
        pyarrow.csv.write_csv(pa.table(columns, names=piece.column_names), file, options)


def _write_fits(file: BinaryIO, pieces: Pieces, metadata: dict[str, Any]) -> None:
    """astropy encodes each piece with the same widths, and their rows are laid end to end."""
    fits = require("astropy.io.fits", "astro")
    rows, widths, nullable = 0, dict[str, int](), set[str]()
    for piece in pieces():
        rows += len(piece)
        for name, column in zip(piece.column_names, piece.columns, strict=True):
            if _is_text(column):
                longest = pc.max(pc.binary_length(column.cast(pa.string()))).as_py() or 1
                widths[name] = max(widths.get(name, 1), longest)
            elif column.null_count:
                nullable.add(name)

    size = 0
    for index, piece in enumerate(pieces()):
        table = _to_astropy(piece, bytes)
        for name in table.colnames:
            if table[name].dtype == np.int8:  # astropy would write it as true or false
                table[name] = table[name].astype(np.int16)
            if name in widths:
                table[name] = table[name].astype(f"S{widths[name]}")
            elif name in nullable and table[name].dtype.kind in "iu":
                limits = np.iinfo(table[name].dtype)
                table[name].fill_value = limits.min or limits.max
            if name not in nullable:
                table[name] = table[name].filled()
        encoded = io.BytesIO()
        fits.table_to_hdu(table, character_as_bytes=True).writeto(encoded)
        encoded.seek(0)
        primary, header = fits.Header.fromfile(encoded), fits.Header.fromfile(encoded)
        if index == 0:
            header.update(NAXIS2=rows, EXTNAME="FITS", CREATOR=f"jaxfit {metadata['version']}")
            header.update(MODEL=json.dumps(metadata["model"])[1:-1])
            header.update(OPTIONS=json.dumps(metadata["options"]))
            file.write((primary.tostring() + header.tostring()).encode("ascii"))
        size += file.write(encoded.read(len(piece) * header["NAXIS1"]))
    file.write(bytes(-size % _FITS_BLOCK))


def _to_astropy(piece: pa.Table, text: type) -> Any:
    astropy = require("astropy.table", "astro")
    table = astropy.Table()
    for name, column in zip(piece.column_names, piece.columns, strict=True):
        mask = column.is_null().to_numpy()
        if _is_text(column):
            encoded = column.cast(pa.string()).fill_null("").cast(pa.binary())
            values = encoded.to_numpy().astype(text)
        else:
            values = column.fill_null(pa.scalar(0).cast(column.type)).to_numpy()
        table[name] = astropy.MaskedColumn(
            values, mask=mask, fill_value="" if _is_text(column) else None
        )
    return table


def _is_text(column: pa.ChunkedArray) -> bool:
    """Whatever is not a plain number: ids may also be dates or decimals."""
    types = pa.types
    return not any(
        test(column.type) for test in (types.is_integer, types.is_floating, types.is_boolean)
    )


def _suffix(path: Path) -> str:
    return "".join(path.suffixes[-2:] if path.suffix.lower() == ".gz" else [path.suffix]).lower()


_WRITERS: dict[str, Callable[[BinaryIO, Pieces, dict[str, Any]], None]] = {
    ".csv": _write_csv,
    ".csv.gz": _write_gzipped_csv,
    ".tsv": partial(_write_csv, delimiter="\t"),
    ".parquet": _write_parquet,
    ".fits": _write_fits,
    ".ecsv": _write_ecsv,
}


def check_outputs(outputs: list[Path], files: Files | None) -> None:
    """Refuse, before any work, what could not be written or would destroy the input."""
    inputs = files.on_disk if files else []
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise ValueError("Each output needs a file of its own.")
    for path in outputs:
        if not path.parent.is_dir():
            raise FileNotFoundError(f"There is no folder {str(path.parent)!r} to write in.")
        if not os.access(path.parent, os.W_OK):
            raise PermissionError(f"The folder {str(path.parent)!r} cannot be written in.")
        if path.is_dir():
            raise IsADirectoryError(f"The output {str(path)!r} is a folder. Name a file.")
        if path.exists() and any(map(path.samefile, inputs)):
            raise ValueError(
                f"The output {str(path)!r} is part of the input. Choose another place."
            )
