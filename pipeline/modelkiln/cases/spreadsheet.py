"""Reads the rows of a cases file that a spreadsheet saved, each with its line."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from modelkiln.cases.keys import JSON_KEYS, case_key, is_remark
from modelkiln.cases.model import Case, Expect
from modelkiln.cases.rows import JSON, Rows
from modelkiln.recipe.errors import nearest
from modelkiln_serve.common.errors import InputError

_COLUMNS = [*(key for key in Case.model_fields if key != "line"), *Expect.model_fields]
_EXPECTATIONS = {"expect", *Expect.model_fields}
_REPEATABLE = ("contains", "not_contains", "documents", "images")
# The other columns hold names, numbers or JSON, where space around the value means nothing.
_TEXTS = ("prompt", "system", "equals", "contains", "not_contains", "regex", "documents")
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 50


def _column(heading: str) -> str:
    return case_key(re.sub(r"(?i)^expect[\s._-]+", "", heading.strip().strip('" #')))


def _header_index(lines: list[str], origin: str) -> int:
    """Finds the header below any title lines."""
    found = []
    for index, line in enumerate(lines[:_MOST_TITLE_LINES]):
        columns = set(map(_column, re.split(f"[{_DELIMITERS}]", line))) - {""}
        if len(columns) > 1 and {"prompt", "messages"} & columns:
            # A title line can hold the word "prompt" too, so prefer a line that names an
            # expectation.
            found.append((_EXPECTATIONS.isdisjoint(columns), index))
    if not found:
        raise InputError(
            f"{origin}:1: found no header with a prompt and an expectation, such as "
            "`question,answer` or `prompt,contains`"
        )
    return min(found)[1]


def _check_header(header: list[str], place: str) -> None:
    """Refuses a column that would not be used, since it may hold an expectation."""
    columns = list(map(_column, header))
    named = (heading.strip() for heading in header if _column(heading) not in ("", *_COLUMNS))
    if unknown := [heading for heading in named if not is_remark(_column(heading))]:
        raise InputError(
            f"{place}: unknown column {' and '.join(map(repr, unknown))}; "
            f"{nearest(_column(unknown[0]), _COLUMNS)}. To keep a column for yourself, start its "
            "heading with `note:`"
        )
    for column in columns:
        if column in _COLUMNS and column not in _REPEATABLE and columns.count(column) > 1:
            raise InputError(f"{place}: the column {column} stands twice")
    if _EXPECTATIONS.isdisjoint(columns):
        kinds = ", ".join(Expect.model_fields)
        raise InputError(f"{place}: no column says what to expect; name one of them {kinds}")


def _values(column: str, cell: str) -> list[Any]:
    is_list = column == "documents" and cell.lstrip().startswith("[")
    is_call = column == "tool_call" and cell.startswith("{")
    if is_list or is_call or column in (*JSON_KEYS, "messages", "expect"):
        return JSON.decode(cell) if is_list else [JSON.decode(cell)]
    return list(filter(str.strip, cell.split("\n"))) if column == "documents" else [cell]


def _row(columns: list[str], cells: list[str], place: str) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for number, (column, cell) in enumerate(zip_longest(columns, cells, fillvalue=""), 1):
        # pandas writes each row's number under an empty first heading.
        is_row_number = not column and number == 1 and cell.strip().isdecimal()
        if not cell.strip() or is_remark(column) or is_row_number:
            continue
        if not column:
            raise InputError(
                f"{place}: cell {number}, {cell[:40]!r}, has no heading; name its column, or put "
                "quotes around a text that holds the delimiter, with no space before them"
            )
        if re.fullmatch(r' +".*"\s*', cell):
            raise InputError(
                f"{place}: the quotes in {cell[:40]!r} follow a space, so they would be a part of "
                "the text; take the space out"
            )
        try:
            values = _values(column, cell if column in _TEXTS else cell.strip())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{place}: {column} is not valid JSON: {error}") from error
        row[column] = row.get(column, []) + values if column in _REPEATABLE else values[0]
    return row


def _records(text: str, origin: str) -> Iterator[tuple[int, list[str]]]:
    lines = list(io.StringIO(text))
    above = _header_index(lines, origin)
    header, line = lines[above], above + 1
    try:
        delimiter = csv.Sniffer().sniff(header, _DELIMITERS).delimiter
        # If the header has a space after a delimiter, such spaces are not part of the cells.
        spaced = f"{delimiter} " in header
        reader = csv.reader(
            lines[above:], delimiter=delimiter, skipinitialspace=spaced, strict=True
        )
        for cells in reader:
            yield line, cells
            line = above + reader.line_num + 1
    except csv.Error as error:
        problem = f"not valid CSV ({error}); a quote inside quotes is written twice"
        raise InputError(f"{origin}:{line}: {problem}") from error


def table_rows(text: str, origin: str) -> Rows:
    records = _records(text, origin)
    line, header = next(records)
    _check_header(header, f"{origin}:{line}")
    columns = list(map(_column, header))
    for line, cells in records:
        if cells != header and (row := _row(columns, cells, f"{origin}:{line}")):
            yield line, row
