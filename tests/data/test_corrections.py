"""A corrections table, as people save and type it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cb_transformers.data import corrections
from cb_transformers.data.corrections import answers_for, correction_columns, read_corrections, write_corrections

NAMES = ["The food was bad.", "slow"]
CLEAN = "text,concept,value\nCold soup,The food was bad.,yes\nCold soup,slow,no\nAn hour!,slow,1\n"


def answers(file, content, known=()):
    file.write_text(content, encoding="utf-8")
    found = answers_for(read_corrections(file, "utf-8"), NAMES, known)
    return dict(zip(found.texts, np.nan_to_num(found.labels, nan=-1).tolist(), strict=True))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeffMy answers\n\n" + CLEAN.replace(",", ";") + ";;\n",
        "Value\tNote\tTEXT\tConcept\nY\t\tCold soup\tthe food was bad\n"
        "FALSE\thm\tcold  SOUP\tSlow\nx\t\tAn hour!\tslow\n",
        CLEAN + "Cold soup,slow,NO\nWho knows,slow,\nNor this,typo,?\n",
    ],
)
def test_a_table_as_people_save_it_gives_the_answers_of_a_clean_one(content, tmp_path):
    assert answers(tmp_path / "a.csv", content) == {"Cold soup": [1, 0], "An hour!": [-1, 1]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "Cold soup,slow,yes\n", "Line 5 .* and Line 3 .* different values for 'slow'"),
        (CLEAN + "Hot,sloww,yes\n", "Line 5 .* unknown concept 'sloww'. The closest names are 'slow'"),
        (CLEAN + "Hot,slow,maybe\n", "Line 5 .* 'maybe'"),
        (CLEAN + ",slow,yes\n", "Line 5 .* no text"),
        (CLEAN + "Hot,,yes\n", "Line 5 .* no concept"),
        ("text,concept,value\nHot,slow,\n", "No row .* is answered"),
        ("text,concept,answer\nHot,slow,no\n", "no column 'value'.* Corrections need"),
        (CLEAN + "Hot,slow,no\n" * 3, "more rows than the limit of 5"),
    ],
)
def test_what_cannot_be_learned_is_refused_with_its_line(content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(corrections, "MAX_CORRECTIONS", 5)
    with pytest.raises(ValueError, match=message):
        answers(tmp_path / "a.csv", content)


TEXTS = st.text("=+-@'\",;\t\r\n\x1b aÉ汤1", min_size=1).map(str.strip).filter(bool)


@given(text=TEXTS, name=TEXTS, encoding=st.sampled_from(["utf-8", "utf-16"]))
def test_any_text_and_name_are_written_as_text_and_found_again(text, name, encoding, tmp_path_factory):
    file = tmp_path_factory.mktemp("a") / "a.csv"
    write_corrections(file, correction_columns("text"), [[text, name, "yes"]], encoding)
    [read] = read_corrections(file, encoding)
    assert not any(cell.startswith(("=", "@")) or "\x1b" in cell for cell in read[:2])
    found = answers_for([read], ["other", name], ["another", text])
    assert (found.texts, found.labels[0, 1]) == ([text], 1)


def test_a_text_that_is_no_training_row_loses_the_apostrophe_that_guarded_it(tmp_path):
    found = answers(tmp_path / "a.csv", "text,concept,value\n'=1+1,slow,no\n'tis,slow,no\n")
    assert list(found) == ["=1+1", "'tis"]
