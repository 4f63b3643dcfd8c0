"""What is not data in a text file or a sheet: titles, the header, units, comments and totals."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import islice

from jaxfit.catalog.database import Database, literal
from jaxfit.catalog.selection import Selection, find, fold, is_x
from jaxfit.catalog.sources import ROW_BITS, Rows, parquet_scan

LEADING_CELLS = 3
"""A row's label is looked for in so many of its first cells."""
SHEET_ERROR = "#N/A|#[A-Z/0]+[!?]"
_SEARCHED_ROWS = 1000
_SAMPLED_ROWS = 20
_SUBHEADINGS = 3  # as for units, a description and a rule
_POSITIONAL = re.compile(r"col\d+")
_STARTS_WITH_NUMBER = re.compile(r"[^\w\[(]*(?!1/\D|10\^)\d")  # but 1/s and 10^3 are units
_NO_LABEL = re.compile(r"\W*(units?)?\W*|[\[(].*", re.IGNORECASE)
_SUMMARY = literal(
    r"(?i)((.* |sub-?)?totals?|sum|summe|gesamt|mean|average|avg|median|mittelwert"
    r"|sd|sem|std|stdev|std\.? dev\.?):?"
)
_ROWS_PER_SUMMARY = 4  # a label on a larger share of the rows is a condition, as total binding is
_NUMERIC_CELL = literal(r"[#<>]?[\s+−-]*[.,]?\d[\d\s.,:/%eET+-]*")
_IS_HASHED = f"if(lead LIKE '#%', NOT regexp_full_match(lead, '{SHEET_ERROR}'), false)"
_IS_SUMMARY = f"regexp_full_match(lead, {_SUMMARY})"


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]
    width: int
    """The number of cells in a row, counting unnamed ones at its end."""
    skip: int
    """The number of rows before the data."""
    matches: int
    """How many of the requested names it has."""
    units: dict[str, str] = field(default_factory=dict)
    """What a row of units below it gives each name."""
    regular: bool = field(default=False, compare=False)
    """Whether most of the first rows fit its width, which is more than one."""
    numeric: bool = field(default=False, compare=False)
    """Whether they hold a number."""

    @property
    def rank(self) -> tuple[int, ...]:
        """Orders the readings of a file. Split at spaces, `Dose (nM)` matches but is irregular."""
        return self.regular and self.matches > 0, self.matches, self.regular, self.numeric


def find_header(
    rows: Iterable[list[str]], selection: Selection, in_path: Iterable[str], padded: bool = True
) -> Header:
    """The first row with the most of the requested names, which passes over titles and notes.

    Columns without a name are `col1`, `col2`, ...; asking for those alone means there is no header.
    If `padded`, a row may leave off its last cells.
    """
    wanted = {*map(fold, selection.names)} - {*map(fold, in_path)}
    positional = not selection.wide and all(map(_POSITIONAL.fullmatch, wanted))
    rows = ([cell.strip() for cell in row] for row in rows)
    seen: list[list[str]] = []
    scores: list[tuple[int, bool]] = []
    for row in islice(rows, _SEARCHED_ROWS):
        seen.append([] if positional and _is_comment(row) else row)
        matches = len(wanted.intersection(map(fold, _uncommented(seen[-1]))))
        scores.append((matches, bool(matches) and (not selection.wide or sum(map(is_x, row)) > 1)))
        if scores[-1] == (len(wanted), True) and len(row) > 1:
            break

    filled = [sum(map(bool, cells)) for cells in seen]
    if not any(filled):
        return Header((), 0, 0, 0)
    full = max(filled) / 2
    index = max(range(len(seen)), key=lambda i: (scores[i], filled[i] > full))
    cells, matches = _uncommented(seen[index]), scores[index][0]
    numbered = tuple(f"col{i + 1}" for i in range(len(cells)))
    if positional and not matches:
        header = Header(numbered, len(cells), index, len(wanted.intersection(numbered)))
    else:
        last = max(i for i, cell in enumerate(cells) if cell)
        names = tuple(c or number for c, number in zip(cells[: last + 1], numbered, strict=False))
        if selection.x and selection.y_columns(names) is not None:
            names = _with_replicates(cells, selection)
        header = Header(names, len(cells), index + 1, matches)
    below = [*seen[header.skip :], *islice(rows, _SAMPLED_ROWS)][:_SAMPLED_ROWS]
    return _past_units(_with_shape(header, below, padded), below, selection)


def _with_replicates(cells: list[str], selection: Selection) -> tuple[str, ...]:
    """Prism names only the first column of a sample's replicates, as a merged cell does."""
    names: list[str] = []
    others = {*map(fold, selection.single_names)}
    for i, cell in enumerate(cells):
        continues = any(cells[:i]) and fold(names[-1]) not in others
        names.append(cell or (names[-1] if continues else f"col{i + 1}"))
    return tuple(names)


def _with_shape(header: Header, below: list[list[str]], padded: bool) -> Header:
    """Add what tells the right delimiter from a wrong one."""
    data = [row for row in below if any(row) and not _is_comment(row)]
    fewest = 2 if padded else header.width
    fitting = [row for row in data if len(row) >= fewest and not any(row[header.width :])]
    regular = header.width > 1 and 2 * len(fitting) >= len(data)
    numeric = any(is_x(cell) for row in data for cell in row)
    return replace(header, regular=regular, numeric=numeric)


def _past_units(header: Header, below: list[list[str]], selection: Selection) -> Header:
    """Pass over the rows without a number that instruments put between header and data."""
    numbers = selection.numbers_in(header.names)
    passed: list[list[str]] = []
    for count, row in enumerate(below):
        if any(_STARTS_WITH_NUMBER.match(row[i]) for i in numbers if i < len(row)):
            units = zip(header.names, passed[0] if passed else (), strict=False)
            given = {name: unit.strip("[]() ") for name, unit in units if re.search(r"[\w%]", unit)}
            return replace(header, skip=header.skip + count, units=given) if passed else header
        if any(row) and not _is_comment(row):
            passed.append(row)
            if len(passed) > _SUBHEADINGS or not _is_subheading(row, numbers, selection):
                break
    return header


def _is_subheading(row: list[str], numbers: list[int], selection: Selection) -> bool:
    """A curve whose cells are all words or missing values must keep its place in the table."""
    cells = [cell for i, cell in enumerate(row) if i in numbers]
    labels = [cell for i, cell in enumerate(row) if i not in numbers]
    if all(map(_NO_LABEL.fullmatch, labels[:1])):
        return True
    # A control has no x, so with a word for its y it would pass for a row of units.
    is_long = bool(selection.x) and not selection.references
    return (
        is_long and not any(map(selection.reading.is_missing, filter(None, cells))) and any(cells)
    )


def _is_comment(row: list[str]) -> bool:
    return bool(row) and row[0].startswith("#") and not re.fullmatch(SHEET_ERROR, row[0])


def _uncommented(row: list[str]) -> list[str]:
    """A row without the `#` that NumPy and TOPCAT put before a header."""
    return [row[0].lstrip("# ") or row[0], *row[1:]] if _is_comment(row) else row


def data_rows(database: Database, source: Rows, selection: Selection) -> Rows:
    """The rows that are data. The source also has `lead`, the first cell of each that is filled."""
    cells = {f"c{i}": name for i, name in enumerate(source.header)}
    same = [f"{cell} = {literal(name)}" for cell, name in cells.items()]
    is_header = "false" if all(map(is_x, cells.values())) else f"({' AND '.join(same)}) IS TRUE"
    [(hashed, headers, summaries)] = database.rows(f"""
        SELECT bool_or({_IS_HASHED}), bool_or(is_header), bool_or({_IS_SUMMARY})
        FROM (SELECT DISTINCT lead, {is_header} AS is_header FROM ({source.sql})
            WHERE is_header OR try_cast(lead AS DOUBLE) IS NULL)""")

    def among(positions: list[int | None]) -> str:
        columns = "".join(f", c{i}" for i in positions if i is not None)
        return f"(lead IN (NULL{columns})) IS TRUE"

    numbers = selection.numbers_in(source.header)
    keys = [find(name, source.header) for name in selection.by]
    keys = keys or [i for i in range(len(cells)) if selection.wide and i not in numbers]
    filtered = among([find(name, source.header) for name in selection.filtered])
    valued = " OR ".join(f"regexp_full_match(c{i}, {_NUMERIC_CELL})" for i in numbers) or "false"
    rows = f"""
        SELECT *, position >> {ROW_BITS} AS file, {among(keys)} AS is_key, {filtered} AS filtered,
            ({valued}) IS TRUE AS has_values
        FROM ({source.sql}) WHERE NOT {is_header}"""
    if hashed:
        rows = _without_comments(database, source, rows)
    if summaries:
        _refuse_summaries(database, source, rows)
    if not (hashed or headers):
        return source
    path = database.scratch_file()
    kept = f"SELECT position, {', '.join(cells)} FROM ({rows}) ORDER BY position"
    database.connection.sql(kept).write_parquet(str(path))
    return replace(source, sql=f"FROM {parquet_scan([path])}")


def _without_comments(database: Database, source: Rows, rows: str) -> str:
    """`#a` among rows of `a` is commented out, as is `#1.5` among numbers. `#7` may be an id."""
    judged = f"""
        WITH rows AS (SELECT *, {_IS_HASHED} AS hashed FROM ({rows})),
            plain AS (SELECT DISTINCT file, lead FROM rows WHERE NOT hashed)
        SELECT * EXCLUDE (hashed), CASE
            WHEN NOT hashed THEN false
            WHEN NOT has_values OR (file, ltrim(lead, '# ')) IN (FROM plain) THEN true
            WHEN is_key OR file NOT IN (SELECT file FROM plain) THEN false
            WHEN regexp_full_match(lead, {_NUMERIC_CELL}) AND file IN (
                SELECT file FROM plain WHERE regexp_full_match(lead, {_NUMERIC_CELL})) THEN true
            WHEN filtered THEN false
            WHEN lead LIKE '# %' THEN true END AS is_comment
        FROM rows"""
    for position, lead in database.rows(
        f"SELECT position, lead FROM ({judged}) WHERE is_comment IS NULL ORDER BY ALL LIMIT 1"
    ):
        raise ValueError(
            f"{source.describe_row(database, position)} begins with {lead!r}, whose # may start "
            "a comment or a label. Delete the row, or name its first column in `by` or `where`."
        )
    return f"FROM ({judged}) WHERE NOT is_comment"


def _refuse_summaries(database: Database, source: Rows, rows: str) -> None:
    """A total would be fitted as a point. As an id, it is suspect only alone and at the foot."""
    for position, lead in database.rows(f"""
        SELECT min(position), lead FROM (
            SELECT *, count(*) OVER (PARTITION BY file) AS size,
                lead = lag(lead) OVER (PARTITION BY file ORDER BY position) AS follows_its_like,
                max(position) FILTER (NOT {_IS_SUMMARY}) OVER (PARTITION BY file) AS foot
            FROM ({rows}) WHERE has_values)
        WHERE {_IS_SUMMARY} AND NOT filtered GROUP BY file, lead, size, foot
        HAVING ({_ROWS_PER_SUMMARY} * count(*) <= size OR (min(position) > foot AND size > 2))
            AND bool_or(follows_its_like) IS NOT TRUE
            AND (NOT bool_or(is_key) OR min(position) > foot)
        ORDER BY ALL LIMIT 1"""):
        raise ValueError(
            f"{source.describe_row(database, position)} is labelled {lead!r}, so it may be a "
            "total or an average of other rows. Delete it, or keep or drop it by its label with "
            "`where`."
        )
