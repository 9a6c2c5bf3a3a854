"""Every reader either returns the rows that were written, or raises our error."""

import csv
import io
from contextlib import suppress
from unittest.mock import patch

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cb_transformers as cbt
from cb_transformers.data import sources
from cb_transformers.data.images import ImageColumn
from cb_transformers.data.labeled import language_data
from cb_transformers.data.table import TableFormat

from .. import tiny_vision

WRITERS = {
    "csv": lambda table, file: table.to_csv(file, index=False),
    "tsv": lambda table, file: table.to_csv(file, index=False, sep="\t"),
    "json": lambda table, file: table.to_json(file, orient="records"),
    "jsonl": lambda table, file: table.to_json(file, orient="records", lines=True, force_ascii=False),
    "parquet": lambda table, file: table.to_parquet(file),
    "xlsx": lambda table, file: table.to_excel(file, index=False, engine="openpyxl"),
}
MARKS = [" ", ",", ";", "\t", "|", '"', '""', "'", "\n", "\r\n", "\\", "{", "#"]
WORDS = ["a", "é", "🙂", "NA", "None", "null", "#N/A", "007", "1e3", "text", "label", "message", "id", "sep=;"]
texts = st.lists(st.sampled_from(MARKS + WORDS), max_size=5).map("".join)
rows = st.lists(st.tuples(texts, st.sampled_from(["01", "1", "None", "topic"]), texts), min_size=1, max_size=6)
headers = st.sampled_from([("text", "label", "note"), ("Message", "Category", "kind"), ("text", "label", "comment")])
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


def tidy(text):
    """The only changes to a text: line breaks of one kind, and no space at its ends."""
    return text.replace("\r\n", "\n").strip()


def whole(file, form):
    return [sources.read_table(file, form, form.needs(labeled=False))]


def in_chunks(file, form):
    with patch.object(sources, "CHUNK_ROWS", 2):
        return list(sources.read_chunks(file, form, form.needs(labeled=False), ["train"]))


def assert_reads_back(file, header, rows):
    """Tabs may be quoted or not. Where the file cannot show which, the error names the flag that says so."""
    for read in (whole, in_chunks):
        try:
            tables = read(file, form := TableFormat())
        except ValueError as error:
            flag = {"may enclose a text": {"quote": '"'}, "Choose with `header_row`": {"header_row": 1}}
            [settings] = [settings for advice, settings in flag.items() if advice in str(error)]
            tables = read(file, form := TableFormat(**settings | {"quote": '"'}))
        assert [text for table in tables for text in table.texts(table.text_columns(()))] == [
            tidy(row[0]) for row in rows
        ]
        assert [cell for table in tables for cell in table.cells(table.find(header[1]))] == [row[1] for row in rows]
    expected = [{"text": tidy(text), "label": label} for text, label, _ in rows if tidy(text)]
    if expected:
        assert cbt.load_table(file, labels=[row[1] for row in rows], quote=form.quote).to_list() == expected


@settings(max_examples=150)
@given(headers, rows, st.permutations(range(3)), st.sampled_from(",;\t|"), st.booleans())
def test_what_pandas_wrote_with_any_separator_reads_back(tmp_path_factory, header, rows, order, separator, index):
    file = tmp_path_factory.mktemp("table") / "rows.csv"
    pd.DataFrame(rows, columns=header).iloc[:, order].to_csv(file, sep=separator, index=index)
    assert_reads_back(file, header, rows)


@settings(max_examples=100)
@given(headers, rows, st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_what_the_csv_module_wrote_reads_back(tmp_path_factory, header, rows, separator, quoting):
    with open(file := tmp_path_factory.mktemp("table") / "rows.tsv", "w", newline="", encoding="utf-8") as stream:
        csv.writer(stream, delimiter=separator, quoting=quoting).writerows([header, *rows])
    assert_reads_back(file, header, rows)


@given(headers, rows, st.booleans())
def test_what_openpyxl_wrote_reads_back(tmp_path_factory, header, rows, index):
    book = openpyxl.Workbook()
    for number, row in enumerate([header, *rows]):
        book.active.append([number or None] * index + list(row))
    book.save(file := tmp_path_factory.mktemp("table") / "rows.xlsx")
    assert_reads_back(file, header, rows)


@pytest.mark.parametrize("suffix", ["json", "jsonl", "parquet", "xlsx"])
@given(header=headers, rows=rows)
def test_what_pandas_wrote_in_other_formats_reads_back(suffix, tmp_path_factory, header, rows):
    WRITERS[suffix](pd.DataFrame(rows, columns=header), file := tmp_path_factory.mktemp("table") / f"rows.{suffix}")
    assert_reads_back(file, header, rows)


@settings(max_examples=100)
@given(st.lists(texts.map(tidy), min_size=1, max_size=6), st.sampled_from(",;|"), st.booleans())
def test_a_single_column_gives_a_row_for_each_text(tmp_path_factory, texts, separator, index):
    file = tmp_path_factory.mktemp("table") / "rows.csv"
    pd.DataFrame({"text": texts}).to_csv(file, sep=separator, index=index)
    [table] = whole(file, TableFormat())
    assert table.texts(table.text_columns(())) == texts


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "xlsx"])
@given(prompts=st.lists(texts.map(tidy), min_size=1, max_size=4))
def test_prompts_and_completions_read_back(suffix, tmp_path_factory, prompts):
    columns = {"prompt": prompts, "completion": [f"{prompt}." for prompt in prompts]}
    (file := tmp_path_factory.mktemp("table") / f"rows.{suffix}").write_bytes(written(suffix, columns))
    assert language_data(*whole(file, TableFormat()), TableFormat(), concepts=["c"]).to_dict() == columns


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
def test_a_damaged_image_opens_in_rgb_or_raises_a_value_error(suffix, tmp_path_factory, changes):
    tiny_vision.image("sea").save(file := tmp_path_factory.mktemp("images") / f"sea.{suffix}")
    file.write_bytes(damaged(file.read_bytes(), changes))
    with suppress(ValueError):
        assert ImageColumn(cbt.load_pictures(file, labelled=False)).open(0).mode == "RGB"
