"""Tables as people save them."""

import csv
import io
import json
import re

import numpy as np
import openpyxl
import pytest
from datasets import Dataset, DatasetDict
from hypothesis import given
from hypothesis import strategies as st

import cb_transformers as cbt
from cb_transformers.data.chats import read_conversations
from cb_transformers.data.columns import label_names
from cb_transformers.data.holdout import hold_out
from cb_transformers.data.labeled import labeled_data, language_data
from cb_transformers.data.sources import read_chunks, read_table
from cb_transformers.data.table import TableFormat

TEXTS = ["None", "NA", "1984", 'Café, "open"; late']
LABELS = ["a", "b", "a", "b"]
RECORDS = [{"text": text, "label": label} for text, label in zip(TEXTS, LABELS, strict=True)]
CLEAN = [{"text": text, "label": [label]} for text, label in zip(TEXTS, LABELS, strict=True)]
BODY = 'None,a\nNA,b\n1984,a\n"Café, ""open""; late",b\n'


def with_separator(separator):
    return 'text|label\nNone|a\nNA|b\n1984|a\n"Café, ""open""; late"|b\n'.replace("|", separator)


@pytest.fixture
def read(tmp_path):
    def read(name, content=None, concepts=(), classes=None, **form):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        table = read_table(tmp_path / name, TableFormat(**form), TableFormat(**form).needs(labeled=True))
        return labeled_data(table, TableFormat(**form), concepts=concepts, classes=classes).to_list()

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(("t.csv", with_separator(separator)) for separator in (",", ";", "\t", "|", ", ")),
        ("t.CSV", "\ufeff" + with_separator(",").replace("\n", "\r\n")),
        ("t.csv", with_separator(",").replace("\n", "\r")),
        ("t.csv", "\ufeffsep=;\n" + with_separator(";")),
        ("t.csv", "sep=^\n" + with_separator("^")),
        ("t.csv", " TEXT , Label\u00a0\n" + BODY),
        ("t.csv", "Review,Sentiment\n" + BODY),
        ("t.csv", "Tickets, March; all teams\n\n" + with_separator(";")),
        ("t.csv", "Description,Customer reviews\ntext,label\n" + BODY),
        ("t.csv", "Text,\nExported,2026-01-01\n,\ntext,label\n" + BODY),
        ("t.csv", "\n\ntext,label,,\n" + BODY.replace("a\n", "a\n,,\n \n")),
        ("t.csv", "text,label\n" + BODY.replace("NA,b\n", "NA,b\ntext,label\n")),
        ("t.tsv", 'text\tlabel\nNone\ta\nNA\tb\n1984\ta\nCafé, "open"; late\tb'),
        ("t.txt", with_separator("\t")),
        ("t.jsonl", "\n\n".join(map(json.dumps, RECORDS)).replace('"1984"', "1984").replace("text", "Text ", 1)),
        ("t.json", "\n".join(map(json.dumps, RECORDS))),
        ("t.json", "\ufeff" + json.dumps(RECORDS, indent=1)),
        ("t.json", json.dumps({"version": 1, "data": RECORDS})),
        ("t.json", json.dumps({"text": TEXTS, "label": LABELS})),
        ("t.json", json.dumps({"text": dict(enumerate(TEXTS)), "label": dict(enumerate(LABELS))})),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, name, content):
    assert read(name, content) == CLEAN


def test_spellings_of_a_label_are_one_class(read):
    rows = read("t.csv", "text,label\none,late\ntwo,Late.\nthree, LATE\nfour,late\nfive,C#\nsix,C\n")
    assert label_names(Dataset.from_list(rows), "label") == ["C", "C#", "late"]


def test_parquet_folders_and_class_names(read, tmp_path):
    data = Dataset.from_list(RECORDS).class_encode_column("label")
    data.to_parquet(tmp_path / "repository" / "train.parquet")
    DatasetDict(test=data.select([0]), train=data).save_to_disk(tmp_path / "saved")
    assert read("repository/train.parquet") == read("repository") == read("saved") == CLEAN


def test_a_workbook_with_a_title_a_margin_numbers_and_other_sheets(read, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Rows")
    for row in (["Tickets"], [], ["Text", "LABEL"], ["None", "a"], ["NA", "b"], [], [1984.0, "a"], [TEXTS[3], "b"]):
        sheet.append([None, *row])
    book.save(tmp_path / "t.xlsx")
    assert read("t.xlsx") == CLEAN

    book.copy_worksheet(sheet)["C4"] = None
    book.save(tmp_path / "t.xlsx")
    assert read("t.xlsx", sheet="rows") == CLEAN
    with pytest.raises(ValueError, match=r"'Rows', 'Rows Copy'.*`sheet`"):
        read("t.xlsx")
    with pytest.raises(ValueError, match=r"Row 4 of .*'Rows Copy'.* has no label"):
        read("t.xlsx", sheet="Rows Copy")


@pytest.mark.parametrize("other", [["text", "label", "comment"], ["Label", "Description"]])
def test_a_second_sheet_with_the_columns_never_wins(read, tmp_path, other):
    book = openpyxl.Workbook()
    book.active.title = "Jan"
    for sheet, header in ((book.active, ["text", "label"]), (book.create_sheet("Feb"), other)):
        for row in (header, ["ball", "a"], ["#N/A", "b"], ["soup", "#N/A"]):
            sheet.append(row)
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(ValueError, match=r"\['Jan', 'Feb'\].*`sheet`"):
        read("t.xlsx")
    with pytest.raises(ValueError, match=r"Row 4 .* has no label: #N/A"):
        read("t.xlsx", sheet="jan")


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_data_sets_folder_reads_as_its_files(read, tmp_path, suffix):
    parts = [{"text": ["null", "2020-01-01"], "label": ["01", "1"]}, {"label": ["010", "1"], "text": ["NA", "007"]}]
    (tmp_path / "set").mkdir()
    for number, part in enumerate(parts):
        getattr(Dataset.from_dict(part), f"to_{suffix[:4]}")(tmp_path / "set" / f"train-{number}.{suffix}")
    assert read("set") == read(f"set/train-0.{suffix}") + read(f"set/train-1.{suffix}")
    assert [row["label"] for row in read("set")] == [["01"], ["1"], ["010"], ["1"]]
    with pytest.raises(ValueError, match=r"train-1\..* unknown label '010'"):
        read("set", classes=["01", "1"])


@pytest.mark.parametrize(
    ("name", "content", "form"),
    [
        (
            "t.tsv",
            'a\tNone\nb\tNA\na\t1984\nb\tCafé, "open"; late',
            {"header_row": 0, "text_column": ["2"], "label_column": "1"},
        ),
        ("t.txt", BODY, {"header_row": 0, "text_column": ["1"], "label_column": "2"}),
        ("t.csv", "'text','label'\n'None','a'\n'NA','b'\n1984,a\n'Café, \"open\"; late',b", {"quote": "'"}),
        ("t.csv", with_separator(":"), {"separator": ":"}),
        ("t.csv", "text,label\ntext,label,\n" + BODY, {"header_row": 2}),
    ],
)
def test_flags_read_what_has_no_header_or_other_marks(read, name, content, form):
    assert read(name, content, **form) == CLEAN


def test_a_late_quotation_mark_among_tabs_swallows_no_row(tmp_path):
    texts = [*["ball"] * 20_000, '"Great', "soup", 'so-so"']
    (file := tmp_path / "t.tsv").write_text("text\tn\n" + "".join(f"{text}\t1\n" for text in texts))
    with pytest.raises(ValueError, match=r"Line 20002 .* `quote='none'`"):
        next(read_chunks(file, TableFormat(), [["text"]], []))
    chunks = read_chunks(file, TableFormat(quote="none"), [["text"]], [])
    assert [text for chunk in chunks for text in chunk.texts([0])] == texts


def test_an_empty_text_is_left_out_and_a_lone_class_is_named(read, warnings_logged):
    rows = read("t.csv", "text,label\nw,a\n ,b\nx,a\ny,b\nz,b\nTotal,2")
    assert [row["text"] for row in rows] == [*"wxyz", "Total"]
    assert re.search(r"Left out 1 of 6 rows.*Line 3 of", warnings_logged.text)
    assert re.search(r"single row.*'2' \(Line 7 of", warnings_logged.text)


@pytest.mark.parametrize(
    "cell",
    [
        "{'x', 'café'}",
        '["x", "caf\\u00e9"]',
        "['x' 'café']",
        "('x', 'caf\\xe9')",
        'c("x", "café")',
        "['x', 'café', 'X']",
    ],
)
def test_a_list_in_a_cell_is_read_however_it_was_written(read, cell):
    csv.writer(file := io.StringIO()).writerows([["text", "label"], ["a", cell], ["b", "set()"], ["c", "(1)"]])
    labels = [[label.lower() for label in row["label"]] for row in read("t.csv", file.getvalue())]
    assert labels == [["x", "café"], [], ["(1)"]]


@pytest.mark.parametrize(
    "cells", [("[0, 0, 1]", "[1, 1, 0]"), ("[0. 0. 1.]", "[1. 1. 0.]"), ("False;False;True", "1;1;0")]
)
def test_rows_of_zeros_and_ones_need_the_order_of_their_classes(tmp_path, cells):
    csv.writer(content := io.StringIO()).writerows([["text", "label"], *zip("xy", cells, strict=True)])
    (file := tmp_path / "t.csv").write_text(content.getvalue())
    with pytest.raises(ValueError, match="rows of zeros and ones"):
        cbt.load_table(file, label_separator=";")
    assert list(cbt.load_table(file, label_separator=";", labels=list("cba"))["label"]) == [["a"], ["c", "b"]]


def test_a_quoted_or_listed_na_is_a_class(read):
    assert read("t.csv", 'text,label\nx,"NA"\ny,EU')[0]["label"] == ["NA"]
    assert read("t.csv", "text,label\nx,NA\ny,EU", classes=["NA", "EU"])[0]["label"] == ["NA"]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("t.txt", "text\n\nOne, two\u2028three\r\n1984", ["text", "One, two\u2028three", "1984"]),
        ("t.csv", "text\nOne, two\ntext\nthree", ["One, two", "text", "three"]),
        ("t.csv", 'text\n"One, two"\n"three\nfour"', ["One, two", "three\nfour"]),
        ("t.tsv", 'text\tn\n"a\nb"\t1\n', ["a\nb"]),
        ("t.tsv", 'text\tn\n"a ""b"""\t1\n', ['a "b"']),
        ("t.tsv", '"text"\t"n"\n"a"\t1\n', ["a"]),
        ("t.csv", 'text\nball\n""\n\nrain\n', ["ball", "", "rain"]),
        ("t.csv", ",message,type\n0,ball,text\n1,soup,text\n2,cake,photo\n", ["ball", "soup", "cake"]),
        ("t.csv", "message,kind\nball,text\nsoup,text\ncake,photo\n", ["ball", "soup", "cake"]),
        ("t.csv", "review,kind\ntext,a\nsoup,b\n", ["text", "soup"]),
        ("t.csv", "Description,Customer reviews\nstars,text\n5,ball\n", ["ball"]),
        ("t.csv", "Text\nid;text\n5;ball\n", ["ball"]),
        ("t.json", '["a", null, "b"]', ["a", "", "b"]),
        ("t.tsv", 'text\tn\n"Great" film\t1\n', ['"Great" film']),
        ("t.json", '["a", "half \\ud83d"]', ["a", "half ?"]),
        ("t.jsonl", '{"text": "only"}', ["only"]),
        ("t.csv", "id,text\n1,\n2,a\n", ["", "a"]),
    ],
)
def test_texts_alone(name, content, texts, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    table = read_table(tmp_path / name, TableFormat(), TableFormat().needs(labeled=False))
    assert table.texts(table.text_columns([])) == texts


def test_named_columns_are_joined(read):
    content = "Subject line,Body,Team\nHello,Help me,a\n,Refund,b\n"
    rows = read("t.csv", content, text_column=["subject_line", "BODY"], label_column="team")
    assert [row["text"] for row in rows] == ["Hello\nHelp me", "Refund"]


@pytest.mark.parametrize(
    ("name", "content", "form"),
    [
        ("t.csv", "text,label\nx,a; b\ny,\nz,b\nw,a;A", {"label_separator": ";"}),
        ("t.csv", "text,label\nx,\"['a', 'b']\"\ny,[]\nz,['b']\nw,a", {}),
        ("t.json", json.dumps({"text": list("xyzw"), "labels": [["a", "b"], [], "b", ["a"]]}), {}),
    ],
)
def test_several_labels(read, name, content, form):
    assert [[label.lower() for label in row["label"]] for row in read(name, content, **form)] == [
        ["a", "b"],
        [],
        ["b"],
        ["a"],
    ]


def test_a_column_named_after_a_concept_holds_its_labels(read):
    rows = read("t.csv", "text;label;Is Late\nw;a;Yes\nx;b;0,25\ny;a;\nz;b;FALSE", concepts=["is late", "other"])
    np.testing.assert_array_equal([row["is late"] for row in rows], [1, 0.25, np.nan, 0])


@pytest.mark.parametrize(
    ("name", "content", "keywords", "message"),
    [
        (
            "t.csv",
            "words,label\nx,a",
            {},
            r"no header.*no column 'text'.*'words', 'label'.*`text_column`.*`header_row=0`",
        ),
        ("t.csv", "text,team\nx,a", {}, r"no column 'label'.*`label_column`"),
        ("t.csv", "text,Text ,label\nx,y,a", {}, "'text' is ambiguous.*'text' and 'Text'"),
        ("t.jsonl", '{"text": "x", "Text": "y", "label": "a"}', {}, "'text' is ambiguous"),
        ("t.csv", "text,topic,category\nx,a,b", {}, r"'topic', 'category'.*`label_column`"),
        ("t.csv", "text,label\nx,a\ny,A", {}, "'label' of .* holds a single class"),
        ("t.csv", 'Title\ntext,label\n"x\ny",a\n\nz,\n', {}, "Line 6 of .* has no label in the column 'label'"),
        ("t.csv", "text,label\n,a\n ,b", {}, "'text' of .* is empty"),
        ("t.csv", '"text","label"\n"x","a"\n"y",NA', {}, "Line 3 of .* has no label: NA stands for"),
        ("t.tsv", 'text\tlabel\n"a\tb\nc"\tpos\nd\tneg', {}, "Line 2 of .* `quote"),
        ("t.tsv", 'ham\tSee you\nspam\tWin cash, cars, and "more" now', {}, r"no header.*\['ham', 'See you'\]"),
        ("t.csv", "text,label\n'a, b',x", {}, "Line 2 .* single ones, pass `quote"),
        ("t.csv", "Review,Topic\nlabel,text\na,x", {}, "could be row 1.* or row 2.*`header_row`"),
        ("t.csv", "a,b;c\nd,e;f", {"header_row": 0}, "Choose with `separator`"),
        ("t.csv", "text,label\nx,a\ny,bee", {"classes": ["a", "be"]}, "Line 3 .* 'bee'.*closest names are 'be'"),
        ("t.csv", "text,label\nx,a\ny, z,b", {}, "Line 3 .* has 3 cells"),
        ("t.csv", 'text,label\nx,a\n"y,b\nz,a', {}, "Line 3 .* quotation mark"),
        ("t.csv", "text,label\nx,a\ny,a;b", {}, "`label_separator=';'`"),
        ("t.csv", "text,label\n" + "\n".join(f"x,{n}" for n in range(30)), {}, "30 different labels in 30 rows"),
        ("t.csv", "text,label,late\nx,a,1\ny,b,2", {"concepts": ["late"]}, "Line 3 .* '2' in the column 'late'"),
        ("t.csv", "text,label\n", {}, "has no rows"),
        ("t.csv", "", {}, "has no rows"),
        ("t.csv", ("text,label\n" + BODY).encode("cp1252"), {}, "`encoding`"),
        ("t.csv", ("text,label\n" + BODY).encode("utf-16"), {}, "`encoding`"),
        ("t.csv", "text", {"encoding": "klingon"}, "`encoding`"),
        ("t.jsonl", '{"text": "x"}\n\n{"text": ', {}, "Line 3 .* is not JSON"),
        ("t.jsonl", '{"text": ["x"], "label": "a"}\n{}', {}, "Line 1 .* holds no text"),
        ("t.xlsx", "text,label", {}, "as an Excel workbook"),
        ("t.parquet", "text,label", {}, "as Parquet"),
        ("t.xls", "text,label", {}, r"save it as one of .*\.xlsx"),
    ],
)
def test_what_cannot_be_read_is_named(read, name, content, keywords, message):
    with pytest.raises(ValueError, match=message):
        read(name, content, **keywords)


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_a_text_past_the_limit_is_refused(read, name):
    content = "text,label\n{},a" if name == "t.csv" else '{{"text": "{}", "label": "a"}}'
    with pytest.raises(ValueError, match=r"Line \d|Record 1"):
        read(name, content.format("x" * 1_000_001))


def test_another_encoding_and_a_missing_file(read):
    assert read("t.csv", ("text,label\n" + BODY).encode("utf-16"), encoding="utf-16") == CLEAN
    with pytest.raises(FileNotFoundError, match=r"absent\.csv"):
        read("absent.csv")


@given(st.lists(st.tuples(st.integers(0, 60), st.sets(st.sampled_from("abcd"), max_size=2)), min_size=1, max_size=80))
def test_held_out_texts_are_new_and_every_class_stays_in_training(rows):
    data = Dataset.from_list([{"text": str(text), "label": sorted(labels)} for text, labels in rows])
    train, validation = hold_out(data, seed=0)
    held = [] if validation is None else list(validation["text"])
    assert len(train) + len(held) == len(data)
    assert not set(train["text"]) & set(held)
    assert set().union(*train["label"]) == set().union(*data["label"])


def test_a_tenth_of_each_class_is_held_out():
    data = Dataset.from_dict({"text": list(map(str, range(120))), "label": [["a"]] * 100 + [["b"]] * 20})
    assert list(hold_out(data, seed=0)[1]["label"]) == [["a"]] * 10 + [["b"]] * 2


def test_load_table_gives_a_name_per_row_in_one_spelling_and_the_users_concept_labels(tmp_path):
    (tmp_path / "rows.csv").write_text("Title;Body;Team;Urgent\nA;b;Sales;yes\nC;d;sales ;no\nE;f;Sales;1\nG;h;IT;0\n")
    data = cbt.load_table(
        tmp_path / "rows.csv", text_column=["title", "body"], label_column="team", concepts=["urgent"]
    )
    assert data.to_dict() == {
        "text": ["A\nb", "C\nd", "E\nf", "G\nh"],
        "label": ["Sales", "Sales", "Sales", "IT"],
        "urgent": [1, 0, 1, 0],
    }


def test_load_table_gives_lists_if_a_row_has_several_labels_and_spells_them_as_told(tmp_path):
    (tmp_path / "rows.csv").write_text("text,label\nx,a|b\ny,\nz,B\n")
    data = cbt.load_table(tmp_path / "rows.csv", label_separator="|", labels=["A", "b"])
    assert list(data["label"]) == [["A", "b"], [], ["b"]]


def test_a_language_models_labels_are_never_discarded(tmp_path):
    def read(labels, concepts):
        (tmp_path / "t.csv").write_text("text,label\n" + "".join(f"x,{label}\n" for label in labels))
        return language_data(
            read_table(tmp_path / "t.csv", TableFormat(), [["text"]]), TableFormat(), concepts=concepts
        )

    assert list(read(["sky", "food"], ["food", "sky"])["label"]) == [["sky"], ["food"]]
    assert read(["sky", "food"], ["food", "sky", "polite"]).to_list()[0] == {"text": "x", "food": 0, "sky": 1}
    assert read(["good", "bad"], ["food", "sky"]).column_names == ["text"]
    with pytest.raises(ValueError, match=r"Line 4 .* 'fod'.*closest names are 'food'"):
        read(["sky", "food", "fod"], ["food", "sky"])


def test_a_chats_tools_and_calls_come_through_a_table_as_written(tmp_path):
    def chat(arguments):
        call = {"type": "function", "function": {"name": "find", "arguments": arguments}}
        return [{"role": "user", "content": "a"}, {"role": "assistant", "content": "", "tool_calls": [call]}]

    rows = [{"messages": chat({"n": 3}), "tools": [{"name": "find"}]}, {"messages": chat({"n": "x", "m": None})}]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = language_data(read_table(tmp_path / "t.jsonl", TableFormat(), []), TableFormat(), concepts=["c"])
    data.save_to_disk(tmp_path / "saved")
    again = language_data(read_table(tmp_path / "saved", TableFormat(), []), TableFormat(), concepts=["c"])
    for found in map(read_conversations, (data, again)):
        assert [each.messages for each in found] == [row["messages"] for row in rows]
        assert [each.keywords for each in found] == [{"tools": [{"name": "find"}]}, {}]
