"""Every reader either returns the rows that were written, or raises our error."""

import io
from contextlib import suppress
from unittest.mock import patch

import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import cb_transformers as cbt
from cb_transformers.data import chunks
from cb_transformers.data.language_tables import language_data
from cb_transformers.data.pictures import Pictures
from cb_transformers.data.readers import TableFormat, read_table

from . import tiny_vision

WRITERS = {
    "csv": lambda table, file: table.to_csv(file, index=False),
    "tsv": lambda table, file: table.to_csv(file, index=False, sep="\t"),
    "json": lambda table, file: table.to_json(file, orient="records"),
    "jsonl": lambda table, file: table.to_json(file, orient="records", lines=True, force_ascii=False),
    "parquet": lambda table, file: table.to_parquet(file),
    "xlsx": lambda table, file: table.to_excel(file, index=False, engine="openpyxl"),
}
pieces = st.sampled_from(
    ["a", "é", "🙂", " ", ",", ";", '"', "'", "\n", "\\", "NA", "None", "007", "1e3", "{", "#", "|"]
)
texts = st.lists(pieces, min_size=1, max_size=5).map("".join).map(str.strip).filter(bool)
# A place, and what to put there: nothing, or a few bytes.
damages = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 40), st.binary(max_size=3)), min_size=1, max_size=3)


def damaged(content, changes):
    for place, lost, new in changes:
        start = int(place * len(content))
        content = content[:start] + new + content[start + lost :]
    return content


def written(suffix, columns):
    WRITERS[suffix](pd.DataFrame(columns), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("suffix", WRITERS)
@given(rows=st.lists(texts, min_size=2, max_size=5))
def test_a_table_reads_back_as_written(suffix, tmp_path_factory, rows):
    columns = {"text": rows, "label": ["x", *"y" * (len(rows) - 1)]}
    (file := tmp_path_factory.mktemp("table") / f"rows.{suffix}").write_bytes(written(suffix, columns))
    assert cbt.load_table(file).to_dict() == columns

    columns = {"prompt": rows, "completion": rows[::-1]}
    file.write_bytes(written(suffix, columns))
    assert language_data(read_table(file, TableFormat()), TableFormat(), concepts=["c"]).to_dict() == columns


@pytest.mark.parametrize("suffix", WRITERS)
@settings(max_examples=60)
@given(changes=damages)
def test_a_damaged_table_gives_texts_or_an_error_that_names_it(suffix, tmp_path_factory, changes):
    content = written(suffix, {"text": ["one, two", 'a "b"', "three\nfour"], "label": list("xyx")})
    (file := tmp_path_factory.mktemp("table") / f"rows.{suffix}").write_bytes(damaged(content, changes))
    try:
        found = list(cbt.load_table(file)["text"])
    except ValueError as error:
        found = [str(error)] * (file.name in str(error))
    assert found
    assert all(isinstance(text, str) and text for text in found)


@pytest.mark.parametrize("suffix", ["json", "yaml", "txt"])
@settings(max_examples=60)
@given(changes=damages)
def test_a_damaged_concepts_file_gives_concepts_or_an_error_that_names_it(suffix, tmp_path_factory, changes):
    file, described = tmp_path_factory.mktemp("concepts") / f"c.{suffix}", {"name": "c", "description": "It is c."}
    cbt.ConceptSet(["a", "b"] if suffix == "txt" else {"x": ["a", "b"], "y": [described]}).save(file)
    file.write_bytes(damaged(file.read_bytes(), changes))
    try:
        found = cbt.ConceptSet.load(file).names
    except ValueError as error:
        found = [str(error)] * (file.name in str(error))
    assert found


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tiff", "gif", "bmp"])
@given(changes=damages)
def test_a_damaged_picture_opens_in_rgb_or_raises_a_value_error(suffix, tmp_path_factory, changes):
    tiny_vision.picture("sea").save(file := tmp_path_factory.mktemp("pictures") / f"sea.{suffix}")
    file.write_bytes(damaged(file.read_bytes(), changes))
    with suppress(ValueError):
        assert Pictures(cbt.load_pictures(file, labelled=False)).open(0).mode == "RGB"


@pytest.mark.parametrize("suffix", [*WRITERS, "txt"])
@given(rows=st.lists(texts | st.just(""), min_size=1, max_size=60), size=st.integers(1, 7))
def test_chunks_hold_the_rows_of_the_whole_table(suffix, tmp_path_factory, rows, size):
    columns = {"id": list(map(str, range(len(rows) + 1))), "text": ["a", *rows]}
    content = "\n".join(columns["text"]).encode() if suffix == "txt" else written(suffix, columns)
    (file := tmp_path_factory.mktemp("table") / f"rows.{suffix}").write_bytes(content)

    def listed(table):
        return [(table.place(row), text) for row, text in enumerate(table.texts(table.text_columns(())))]

    # The first rows settle how tabs are quoted, and these are too few to show it.
    assume(suffix != "tsv" or not any('"' in text or "\n" in text for text in rows[30:]))
    with patch.object(chunks, "CHUNK_ROWS", size):
        parts = list(chunks.read_chunks(file, TableFormat(), ["train"]))
    assert [row for part in parts for row in listed(part)] == listed(read_table(file, TableFormat()))
    assert suffix in ("json", "xlsx") or max(len(part.rows) for part in parts) <= size + 30
