import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cb_transformers.data.numbers import as_numbers, numbered_data
from cb_transformers.data.sources import read_table
from cb_transformers.data.table import TableFormat


def read(cells):
    return as_numbers(cells, lambda row: f"Line {row + 2}")


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        ([4, 2.5, "3", " -1.5 ", "\u22122", "1e3", ".5"], [4, 2.5, 3, -1.5, -2, 1000, 0.5]),
        (["4,5", "3", "1.200,25"], [4.5, 3, 1200.25]),
        (["1,200.25", "1,200", "7"], [1200.25, 1200, 7]),
        (["1.200", "3.5"], [1.2, 3.5]),
        (["0,125", "1,200"], [0.125, 1.2]),
        (["1 200,50 €", "3 €"], [1200.5, 3]),
        (["$1,200,000", "-$5", "$-6"], [1_200_000, -5, -6]),
        (["1 star", "4 Stars", 5], [1, 4, 5]),
        (["45%", "7.5 %"], [45, 7.5]),
    ],
)
def test_numbers_are_read_as_people_write_them(cells, numbers):
    assert read(cells) == numbers


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1,200", "3"], "Line 2 holds 1,200, whose comma may part thousands or decimals"),
        (["1.5", "2,5"], "Line 3 holds 2,5, which is not written as"),
        (["5 kg", "300 g"], "Line 3 holds '300 g', in another unit than '5 kg'"),
        (["5", "3k"], "in another unit"),
        (["5", ""], "Line 3 holds nothing"),
        ([5, math.nan], "Line 3 holds nothing"),
        (["5", "NA"], "Line 3 holds 'NA', and no number"),
        (["3-4"], "no number"),
        (["2026-01-02"], "no number"),
        (["--4"], "Line 2 holds --4"),
        ([True], "no number"),
        ([[1, 2]], "no number"),
        ([math.inf], "the limit is"),
        (["1e999"], "the limit is"),
    ],
)
def test_a_cell_that_is_no_number_or_is_ambiguous_is_named(cells, message):
    with pytest.raises(ValueError, match=message):
        read(cells)


@given(st.lists(st.integers(-(10**12), 10**12), min_size=1), st.sampled_from([",.", ".,", " ,", "'."]))
def test_amounts_read_back_in_each_convention(cents, marks):
    cells = [f"{each / 100:,.2f}".translate(str.maketrans(",.", marks)) for each in cents]
    assert read(cells) == pytest.approx([each / 100 for each in cents])


@given(st.lists(st.text("01,.-+e $'", max_size=8), max_size=3))
def test_any_cells_give_finite_numbers_or_name_a_line(cells):
    try:
        outcome = all(map(math.isfinite, read(cells)))
    except ValueError as error:
        outcome = str(error).startswith("Line ")
    assert outcome


@pytest.mark.parametrize(("last", "rows"), [("Summe,7.5", 3), ("Total,7", 4), ("A very fine meal,7.5", 4)])
def test_a_spreadsheets_total_is_no_row(last, rows, tmp_path):
    (file := tmp_path / "rows.csv").write_text(f"text,label\ncold soup,1\nfine,2.5\ngood bread,4\n{last}\n")
    form = TableFormat()
    assert len(numbered_data(read_table(file, form, form.needs(labeled=True)), form)) == rows
