"""How cells of text spell numbers, dates and durations. Any cell that is in doubt is named."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from jaxfit.catalog.database import Database, literal
from jaxfit.catalog.selection import MISSING, ReadOptions
from jaxfit.data.arrays import TEXT_ADVICE

_SAMPLE = 1000
_TRUE = ("true", "t", "yes", "y", "1", "1.0", "1,0")
_FALSE = ("false", "f", "no", "n", "0", "0.0", "0,0")
_GAPS = r"\pZ'’"  # between thousands, as in 1 234,5
_CLOCK = r"-?(\d+ days?,? )?\d+:\d\d:\d\d([.,]\d+)?"
_TIMES = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_NAMED_MONTHS = ("%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %d %Y", "%Y-%b-%d")
_PLAIN_DATES = (
    "%Y-%m-%d",
    "%d.%m.%Y",
    *_NAMED_MONTHS,
    *(f.replace("b", "B") for f in _NAMED_MONTHS),
)


@dataclass(frozen=True)
class Notation:
    """One way to write a column's values."""

    type: str
    """DuckDB's name for the type of the values."""
    value: Callable[[str], str]
    """SQL for a cell's value, which is null where the cell is not written this way."""
    percent: bool = False


@dataclass(frozen=True)
class Cells:
    """The columns of text in a query."""

    database: Database
    rows: str
    reading: ReadOptions
    delimiter: str | None
    """That of the text file which they come from, if they do."""
    describe: Callable[[str, int, int], str]
    """Where the cell of a column, position and slot is."""

    def infer_type(self, cell: str) -> str:
        """The type that a column's cells spell, going by most of them."""
        [(cells, numbers, integers, truths)] = self.database.rows(f"""
            SELECT count(*), count_if({_is_number(cell)}),
                count(*) FILTER (regexp_full_match(trim({cell}), '[+-]?\\d{{1,38}}')),
                count(*) FILTER ({truth(cell)} IS NOT NULL)
            FROM ({self.rows}) WHERE {self._is_filled(cell)}""")
        if integers == cells:
            return "hugeint"
        if truths == cells and numbers < cells:
            return "boolean"
        return "double" if 2 * numbers >= cells else "varchar"

    def notations(self, columns: list[str]) -> dict[str, Notation]:
        """How each column is written. They have one decimal mark between them."""
        found = {cell: notation for cell in columns if (notation := self._temporal(cell))}
        numbers = [cell for cell in columns if cell not in found]
        may_group = self.reading.decimal_comma or self.delimiter == ";"
        if not may_group and not any(self._first(c, self._fails(c, _plain(c))) for c in numbers):
            return dict.fromkeys(numbers, _PLAIN) | found
        kinds, percent = {}, {}
        for cell in numbers:
            kinds[cell], percent[cell] = self._kinds_of_number(cell)
        number = partial(self._number, self._decimal_mark(list(kinds.values())))
        return {c: found.get(c) or Notation("double", number, percent[c]) for c in columns}

    def check(self, cell: str, notation: Notation, counts: str, is_x: bool) -> None:
        """Raise for a cell that has no value, among those for which `counts` is true."""
        if notation is _PLAIN:  # it is chosen only where every cell passes
            return
        if not (
            bad := self._first(cell, f"{counts} AND {self._fails(cell, notation.value(cell))}")
        ):
            return
        place, text = bad
        problem = "a number"
        if notation.type != "double":
            advice = "Correct it."
            problem = "a duration" if notation.type == "interval" else "a date like the others"
        elif re.search(r"\d[:/-]\d|\d\.\d+\.\d|\d[ -][A-Za-z]{3}[ -]\d", text):
            advice = "Write a date as 2024-01-31, and a duration as hours:minutes:seconds."
        elif re.match(r"[<>≤≥]=?\s*-?[\d.]", text):
            advice = "Leave it out with `where` or, if it is a limit on y, give its sign as "
            advice += "`upper_limit` or `lower_limit`."
        elif re.search(r"\d", text) and not text.startswith("#"):
            advice = "Write the number alone, in the unit of the others, with any minus before it."
        elif not self._first(cell, f"{notation.value(cell)} IS NOT NULL"):
            advice = "Nor is any other cell there. Is that the right column?"
            advice += f" {TEXT_ADVICE}" * is_x
        elif is_x:
            advice = "Give the row its x (0 for a control), or leave it out with `where`."
        else:
            advice = "Correct it or, if it means no measurement, list it in the option `missing`."
        raise ValueError(f"{place}, which is not {problem}. {advice}")

    def check_flags(self, cell: str, is_text: bool, counts: str) -> None:
        """Raise for a cell that is neither true nor false, among those for which `counts` is."""
        text = f"{cell}::VARCHAR"
        wrong = self._fails(text, truth(text))
        if not is_text:  # turning every number into text would be slow
            wrong = f"if({cell} IN (0, 1), false, {wrong})"
        if bad := self._first(cell, f"{counts} AND {wrong}"):
            raise ValueError(
                f"{bad[0]}, which is not true or false, 1 or 0, or yes or no. Mark the rows "
                "with a test, as in \"flag = 'U'\". The values of limits go in y or `limit_y`."
            )

    def _kinds_of_number(self, cell: str) -> tuple[dict[str, str], bool]:
        """An example of each kind of number, and whether they are percentages."""
        # Digits matter only in being zero or not, so a column has few shapes.
        shapes = f"""
            SELECT translate({cell}, '23456789', '11111111') AS shape,
                arg_min((position, slot, {cell}), position) AS first
            FROM ({self.rows}) WHERE {self._is_filled(cell)} GROUP BY ALL"""
        point, comma = _fits(".", "bare"), _fits(",", "bare")
        kinds, signs = {}, {}
        for kind, percent, first in self.database.rows(f"""
            SELECT CASE
                    WHEN {point} AND {comma} THEN 'either' || regexp_extract(bare, '[.,]')
                    WHEN {point} THEN if(contains(bare, ','), 'grouped.', '.')
                    WHEN {comma} THEN if(contains(bare, '.'), 'grouped,', ',') END AS kind,
                contains(shape, '%') AS percent, min(first) AS earliest
            FROM (SELECT *, {_bare("shape")} AS bare FROM ({shapes}))
            WHERE kind IS NOT NULL AND shape <> '0' GROUP BY ALL ORDER BY earliest DESC"""):
            kinds[kind] = signs[percent] = self._holds(cell, *first)
        if len(signs) == 2:
            raise ValueError(
                f"Only some numbers are percentages. {signs[True]}. {signs[False]}. "
                "Write them all one way."
            )
        return kinds, True in signs

    def _decimal_mark(self, columns: list[dict[str, str]]) -> str:
        """1,234 and 1.234 can be read either way, so the other numbers or the user must decide."""
        kinds = {kind: example for column in columns for kind, example in column.items()}
        said = {True: ",", False: "."}.get(self.reading.decimal_comma)  # type: ignore[arg-type]
        if self.delimiter is None and "either." in kinds:  # a number in a sheet is never grouped
            kinds["."] = kinds.pop("either.")
        proofs = {mark: kinds.get(f"grouped{mark}") or kinds.get(mark) for mark in ".,"}
        for mark, other in ".,", ",.":
            if not proofs[mark]:
                continue
            groups = said == mark or f"grouped{mark}" in kinds or self.delimiter == other
            if rival := proofs[other] or (not groups and kinds.get(f"either{other}")):
                raise ValueError(
                    f"The numbers use both commas and points. {proofs[mark]}. {rival}. Write them "
                    "with one decimal mark or, if the other marks thousands, set `decimal_comma`."
                )
            return mark
        doubt = kinds.get("either,")
        if self.delimiter == ";":  # as in 950 and 1.900, from where semicolons are the custom
            doubt = doubt or next(
                (c["either."] for c in columns if {"either", "either."} <= {*c}), None
            )
        if doubt and not said:
            raise ValueError(
                f"{doubt}, whose separator may mark decimals or thousands. Set the option "
                "`decimal_comma`: true if a comma marks decimals, and false if a point does."
            )
        return said or "."

    def _temporal(self, cell: str) -> Notation | None:
        """The notation of dates or durations, if a column's first cells are mostly in one."""
        sample = f"SELECT {cell} FROM ({self.rows}) WHERE {self._is_filled(cell)} LIMIT {_SAMPLE}"
        if self.database.rows(
            f"SELECT 1 FROM ({sample}) HAVING 2 * count({_plain(cell)}) >= count(*)"
        ):
            return None
        counts = self._count(sample, cell, _TEMPORAL)
        if not max(counts):
            return None
        best = _TEMPORAL[counts.index(max(counts))]
        if best is not _DAY_FIRST or counts[-1] < max(counts):
            return best
        distinct = f"SELECT DISTINCT split_part({cell}, ' ', 1) AS {cell} FROM ({self.rows})"
        days, months = self._count(distinct, cell, [_DAY_FIRST, _MONTH_FIRST])
        differs = f"{_DAY_FIRST.value(cell)} <> {_MONTH_FIRST.value(cell)}"
        if days == months and (doubt := self._first(cell, differs)):
            raise ValueError(
                f"{doubt[0]}, where either the day or the month may come first. "
                "Write the dates as 2024-01-31."
            )
        return _DAY_FIRST if days >= months else _MONTH_FIRST

    def _count(self, rows: str, cell: str, notations: Sequence[Notation]) -> tuple[int, ...]:
        """How many cells each notation reads."""
        counts = ", ".join(f"count({each.value(cell)})" for each in notations)
        return self.database.rows(f"SELECT {counts} FROM ({rows})")[0]

    def _number(self, mark: str, cell: str) -> str:
        to_points = (lambda text: f"translate({text}, ',.', '.,')") if mark == "," else str
        digits = f"regexp_replace({to_points(_bare(cell))}, {literal(f'[,{_GAPS}]')}, '', 'g')"
        readable = f"{self._is_filled(cell)} AND {_fits(mark, _bare(cell))}"
        return f"coalesce({_plain(to_points(cell))}, if({readable}, {_plain(digits)}, NULL))"

    def _first(self, cell: str, condition: str) -> tuple[str, str] | None:
        """The start of a sentence about a cell that meets a condition, and its text."""
        query = f"SELECT position, slot, {cell} FROM ({self.rows}) WHERE {condition} LIMIT 1"
        return next(((self._holds(cell, *row), row[2]) for row in self.database.rows(query)), None)

    def _holds(self, cell: str, position: int, slot: int, text: str) -> str:
        return f"{self.describe(cell, position, slot)} holds {text!r}"

    def _fails(self, cell: str, value: str) -> str:
        return f"if({value} IS NULL, {self._is_filled(cell)}, false)"

    def _is_filled(self, cell: str) -> str:
        return is_filled(cell, self.reading)


def is_filled(cell: str, reading: ReadOptions) -> str:
    """SQL for whether a cell of text holds anything but a mark of a missing value."""
    marks = (literal(mark.strip().lower()) for mark in (*MISSING, *reading.missing))
    return f"(lower(trim(coalesce({cell}, ''))) NOT IN ({', '.join(marks)}))"


def truth(cell: str) -> str:
    """SQL for whether a cell of text says yes or no. It is null if it says neither."""
    word = f"lower(trim({cell}))"
    return f"CASE WHEN {word} IN {_TRUE} THEN true WHEN {word} IN {_FALSE} THEN false END"


def _plain(cell: str) -> str:
    return f"try_cast({cell} AS DOUBLE)"


def _bare(cell: str) -> str:
    """A number in ASCII, with an e for Fortran's D, and no percent sign."""
    trimmed = f"rtrim(trim({cell}), '% \N{NO-BREAK SPACE}')"
    signed = f"translate({trimmed}, '−–－．０１２３４５６７８９', '---.0123456789')"
    return rf"regexp_replace({signed}, '(\d)[dD]([+-]\d)', '\1e\2')"


def _fits(mark: str, bare: str) -> str:
    """SQL for whether a number is well formed under a decimal mark, with or without thousands."""
    grouped = rf"[1-9]\d{{0,2}}([{',' if mark == '.' else '.'}{_GAPS}]\d{{3}})+([{mark}]\d*)?"
    ungrouped = rf"(\d+[{mark}]?\d*|[{mark}]\d+)(e[+-]?\d+)?|inf|infinity"
    return f"regexp_full_match({bare}, {literal(f'(?i)[+-]?({grouped}|{ungrouped})')})"


def _is_number(cell: str) -> str:
    either = " OR ".join(_fits(mark, _bare(cell)) for mark in ".,")
    return f"if({_plain(cell)} IS NULL, {either}, true)"


def _iso_date(cell: str) -> str:
    """A date with the year first, in UTC unless it says otherwise."""
    # Only the slower type heeds a zone, and the faster ignores whatever follows the time.
    return rf"""CASE
        WHEN regexp_full_match({cell}, '\d{{4}}[/-][\d/-]+([ T][\d:.]+Z?)?')
            THEN try_cast({cell} AS TIMESTAMP)
        WHEN regexp_matches({cell}, '^\d{{4}}[/-]')
            THEN try_cast({cell} AS TIMESTAMPTZ)::TIMESTAMP END"""


def _date(formats: tuple[str, ...], cell: str) -> str:
    """A year needs four digits: 01/02/03 has too many readings."""
    listed = ", ".join(literal(date + time) for date in formats for time in _TIMES)
    parsed = f"try_strptime({cell}, [{listed}])"
    return rf"if(regexp_matches({cell}, '^[^:]*\d{{4}}'), {parsed}, NULL)"


def _duration(cell: str) -> str:
    """It needs all three parts: 10:30 may be hours or minutes."""
    parsed = f"try_cast(replace(replace({cell}, ', ', ' '), ',', '.') AS INTERVAL)"
    return f"if(regexp_full_match({cell}, '{_CLOCK}'), {parsed}, NULL)"


_PLAIN = Notation("double", _plain)
_DAY_FIRST = Notation("timestamp", partial(_date, ("%d/%m/%Y", "%d-%m-%Y")))
_MONTH_FIRST = Notation("timestamp", partial(_date, ("%m/%d/%Y", "%m-%d-%Y")))
_TEMPORAL = (
    Notation("timestamp", _iso_date),
    Notation("interval", _duration),
    Notation("timestamp", partial(_date, _PLAIN_DATES)),
    _DAY_FIRST,
    _MONTH_FIRST,
)
