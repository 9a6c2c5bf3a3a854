"""Reading JSON and JSON Lines as a table."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from .grids import Lines
from .table import Table, column_key


def read_json(lines: Lines, source: str, size: int | None) -> Iterator[Table]:
    """JSON Lines, or one value: a list of records or of texts, bare or under one key, or a mapping of columns."""
    filled = ((number, line) for number, line in enumerate(lines(), 1) if line.strip())
    opening = list(islice(filled, 2))
    if not opening or (len(opening) > 1 and re.fullmatch(r'\s*(\{.*\}|".*"|null)\s*', opening[0][1])):
        records = ((number, _parse(line, source, number)) for number, line in chain(opening, filled))
        header: list[str] = []
        while chunk := list(islice(records, size)):
            yield (table := _from_records(chunk, source, "Line", header))
            header = table.header
        return
    content = _parse("".join(lines()), source)
    if isinstance(content, dict):
        content = _records_in(content, source)
    yield _from_records(enumerate(content if isinstance(content, list) else [content], 1), source, "Record", [])


def _parse(text: str, source: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text.rstrip(), strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(f"Line {first_line + error.lineno - 1} of {source} is not JSON: {error.msg}.") from error
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{source} is nested too deeply, or holds too long a number, to be a table.") from error


def _records_in(content: dict[str, Any], source: str) -> list[Any]:
    lists = [key for key, value in content.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if any(isinstance(value, str) and column_key(key) == "text" for key, value in content.items()):
        return [content]
    if len(lists) > 1:
        raise ValueError(f"{source} holds several lists of records, under {lists}. Save one of them alone.")
    if lists:
        return content[lists[0]]
    if not all(isinstance(value, list | dict) for value in content.values()):
        return [content]
    columns = {key: value if isinstance(value, dict) else dict(enumerate(value)) for key, value in content.items()}
    if len(set(map(len, columns.values()))) > 1:
        raise ValueError(f"The columns {list(columns)} of {source} differ in length.")
    rows = dict.fromkeys(row for column in columns.values() for row in column)
    return [{key: column.get(row) for key, column in columns.items()} for row in rows]


def _from_records(records: Iterable[tuple[int, Any]], source: str, unit: str, header: list[str]) -> Table:
    """The table starts with the columns in `header`, whether these records have them or not."""
    table, columns = Table(source, list(header), [], [], unit, named=False), dict[tuple[str, int], int]()
    for index, name in enumerate(header):
        columns[column_key(name), sum(key == column_key(name) for key, _ in columns)] = index
    numbers = []
    for number, record in records:
        if isinstance(record, list):
            raise ValueError(f"{unit} {number} of {source} is a list, not a text or a mapping from column to value.")
        table.named |= isinstance(record, dict)
        cells: dict[int, Any] = {}
        fields = record if isinstance(record, dict) else {} if record is None else {"text": record}
        for name, value in fields.items():
            # Records may spell a key differently. Two spellings in one record stay two columns.
            key = (column_key(name), 0)
            while columns.get(key) in cells:
                key = (key[0], key[1] + 1)
            if key not in columns:
                columns[key] = len(table.header)
                table.header.append(name)
            cells[columns[key]] = value
        table.rows.append([cells.get(index) for index in range(len(columns))])
        numbers.append(number)
    table.numbers = numbers
    return table
