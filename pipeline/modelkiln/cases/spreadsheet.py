"""The rows of a cases file that a spreadsheet saved, each with its line."""

import csv
import difflib
import io
from collections.abc import Iterator
from itertools import islice, product, zip_longest
from typing import Any

from modelkiln.cases.model import Case, Expect
from modelkiln.cases.rows import JSON, JSON_KEYS, Rows, clean_key
from modelkiln_serve.common.errors import InputError

ALIASES = {"query": "prompt", "id": "name", "image": "images", "document": "documents"}
_COLUMNS = [*(Case.model_fields.keys() - {"line"}), *Expect.model_fields]
_EXPECTATIONS = {"expect", *Expect.model_fields}
_REPEATABLE = ("contains", "not_contains", "documents", "images")
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 50


def _column(heading: str) -> str:
    key = clean_key(heading.strip('" #').replace(".", " ")).removeprefix("expect_")
    return ALIASES.get(key, key)


def _find_header(text: str, origin: str) -> tuple[int, str]:
    """The number of lines above it, and the delimiter."""
    lines = enumerate(islice(io.StringIO(text), _MOST_TITLE_LINES))
    found = []
    for (above, line), delimiter in product(lines, _DELIMITERS):
        headings = {_column(cell) for cell in line.strip().split(delimiter) if cell.strip()}
        if len(headings) > 1 and {"prompt", "messages"} & headings:
            # A title can hold the word too, but names no expectation.
            found.append((_EXPECTATIONS.isdisjoint(headings), above, delimiter))
    if found:
        return min(found)[1:]
    raise InputError(
        f"{origin}:1: found no header with the column `prompt` and an expectation, such as "
        "`prompt,contains`"
    )


def _check_header(columns: list[str], place: str) -> None:
    """Other columns hold the user's notes, unless one looks like a slip for one of ours."""
    if len(set(known := [c for c in columns if c in _COLUMNS and c not in _REPEATABLE])) < len(
        known
    ):
        raise InputError(f"{place}: the column {max(known, key=known.count)} stands twice")
    if _EXPECTATIONS.isdisjoint(columns):
        kinds = ", ".join(Expect.model_fields)
        raise InputError(f"{place}: no column says what to expect; name one of them {kinds}")
    for column in (column for column in columns if column not in _COLUMNS):
        if close := difflib.get_close_matches(column, set(_COLUMNS) - {"expect"}, 1, 0.85):
            raise InputError(f"{place}: unknown column {column!r}; did you mean {close[0]!r}?")


def _values(column: str, cell: str) -> list[Any]:
    is_list = column == "documents" and cell.startswith("[")
    is_call = column == "tool_call" and cell.startswith("{")
    if is_list or is_call or column in (*JSON_KEYS, "messages", "expect"):
        return JSON.decode(cell) if is_list else [JSON.decode(cell)]
    return list(filter(str.strip, cell.split("\n"))) if column == "documents" else [cell]


def _row(columns: list[str], cells: list[str], place: str) -> dict[str, Any]:
    row: dict[str, Any] = {}
    last = max(index for index, column in enumerate(columns) if column)
    if any(cells[last + 1 :]):
        raise InputError(
            f"{place}: this row has more cells than the header; put quotes around a text that "
            "holds the delimiter"
        )
    for column, cell in zip_longest(columns, cells, fillvalue=""):
        if column in _COLUMNS and cell:
            try:
                values = _values(column, cell)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{place}: {column} is not valid JSON: {error}") from error
            row[column] = row.get(column, []) + values if column in _REPEATABLE else values[0]
    return row


def _records(text: str, origin: str) -> Iterator[tuple[int, list[str]]]:
    above, delimiter = _find_header(text, origin)
    lines, line = islice(io.StringIO(text), above, None), above + 1
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = above + reader.line_num + 1
    except csv.Error as error:
        problem = f"not valid CSV ({error}); a quote inside quotes is written twice"
        raise InputError(f"{origin}:{line}: {problem}") from error


def table_rows(text: str, origin: str) -> Rows:
    records = _records(text, origin)
    line, header = next(records)
    _check_header(columns := list(map(_column, header)), f"{origin}:{line}")
    for line, cells in records:
        if cells != header and (row := _row(columns, cells, f"{origin}:{line}")):
            yield line, row
