"""A table as people really save it reads like a clean one, or a message says what is unclear."""

import bz2
import csv
import gzip
import json
import lzma
import random
import unicodedata

import numpy as np
import pandas as pd
import pytest

from fedtrain.core.errors import UsageError
from tests.data.writers import (
    HEADER,
    PATIENTS,
    contents,
    csv_text,
    load,
    load_patients,
    pooled,
    write,
)

TABLE = [HEADER, *PATIENTS]
CLEAN = csv_text(TABLE)
OBJECTS = [dict(zip(HEADER, row, strict=True)) for row in PATIENTS]


def changed(column, change, every=1, **dialect):
    """The table with the filled cells of one column changed, in every so many rows."""
    rows = [list(row) for row in PATIENTS]
    for row in rows[::every]:
        if row[at := HEADER.index(column)] is not None:
            row[at] = change(row[at])
    return csv_text([HEADER, *rows], **dialect)


def with_line(number, line):
    lines = CLEAN.splitlines(keepends=True)
    return "".join([*lines[: number - 1], line + "\n", *lines[number - 1 :]])


def continental(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


FORMS = {
    "semicolons": csv_text(TABLE, delimiter=";"),
    "tabs": csv_text(TABLE, delimiter="\t"),
    "bars": csv_text(TABLE, delimiter="|"),
    "sep line": "sep=;\n" + csv_text(TABLE, delimiter=";"),
    "decimal commas": changed("income", lambda v: str(v).replace(".", ","), delimiter=";"),
    "quoted decimal commas": changed("income", lambda v: str(v).replace(".", ",")),
    "thousands points": changed("income", continental, delimiter=";"),
    "thousands commas": changed("income", "{:,}".format),
    "thousands spaces": changed("income", lambda v: f"{v:,}".replace(",", "\u202f")),
    "currency": changed("income", lambda v: f"${v:,.2f}" if v > 0 else f"(${-v})"),
    "exponents": changed("income", "{:.8E}".format),
    "minus sign": CLEAN.replace("-", "\u2212"),
    "whole numbers with a point": changed("age", float),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": csv_text(TABLE, delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-le"),
    "windows-1252": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "carriage returns": CLEAN.replace("\n", "\r"),
    "doubled carriage returns": CLEAN.replace("\n", "\r\r\n"),
    "no last line end": CLEAN.rstrip(),
    "all quoted": csv_text(TABLE, quoting=csv.QUOTE_ALL),
    "title": "Patients of 2024\n\n" + CLEAN,
    "title as a spreadsheet pads it": "Patients,,,,,,\nExported,2024-03-01,,,,,\n,,,,,,\n" + CLEAN,
    "comment": "# from the registry, second wave\n" + CLEAN,
    "empty rows": with_line(4, ",,,,,,\n\n   ") + "\n\n,,,,,,\n",
    "repeated header": with_line(5, ",".join(HEADER)),
    "total row": CLEAN + "Total,,366,85036.25,,,\n",
    "footnote": CLEAN + "Source: the registry,,,,,,\n",
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "index column of pandas": csv_text([["", *HEADER], *([i, *r] for i, r in enumerate(PATIENTS))]),
    "header case and spaces": csv_text([[f" {title.upper()} " for title in HEADER], *PATIENTS]),
    "space after delimiter": csv_text(TABLE, delimiter=";").replace(";", "; "),
    "category case and spaces": changed("pain", lambda v: f" {v.upper()}\u00a0", every=2),
    "client case and spaces": CLEAN.replace("Zürich", " ZÜRICH ", 1),
    "label case": CLEAN.replace("sick", "Sick ", 1),
    "protected ids": changed("site", lambda v: f'="{v}"'),
    "yes and no": changed("smoker", lambda v: "Yes" if v else "no"),
    "one and zero": changed("smoker", int),
    "mixed booleans": changed("smoker", lambda v: "Y" if v else "0", every=2),
    "NA for blanks": csv_text([["NA" if v is None else v for v in row] for row in TABLE]),
    "question marks for blanks": csv_text([["?" if v is None else v for v in r] for r in TABLE]),
}
FILES = {
    **{name: ("t.csv", content) for name, content in FORMS.items()},
    "upper-case suffix": ("T.CSV", CLEAN),
    "no suffix": ("t", CLEAN),
    "tsv": ("t.tsv", FORMS["tabs"]),
    "Excel's Unicode text": ("t.txt", FORMS["utf-16"]),
    "gzip": ("t.csv.gz", gzip.compress(CLEAN.encode())),
    "bzip2": ("t.csv.bz2", bz2.compress(CLEAN.encode())),
    "xz": ("t.csv.xz", lzma.compress(CLEAN.encode())),
    "JSON Lines": ("t.jsonl", "\r\n\r\n".join(map(json.dumps, OBJECTS)).encode("utf-8-sig")),
    "JSON list": ("t.json", json.dumps(OBJECTS, indent=2)),
    "JSON with no nulls": (
        "t.jsonl",
        "\n".join(json.dumps({k: v for k, v in o.items() if v is not None}) for o in OBJECTS),
    ),
    "JSON with a wrapper": ("t.json", json.dumps({"version": 2, "data": OBJECTS})),
    "JSON of pandas": ("t.json", pd.DataFrame(OBJECTS).to_json()),
    "Parquet": ("t.parquet", pd.DataFrame(OBJECTS).to_parquet()),
}


@pytest.mark.parametrize("form", FILES)
def test_a_form_reads_like_the_clean_file(form, tmp_path):
    name, content = FILES[form]
    clean = load_patients(write(tmp_path / "clean.csv", CLEAN))
    found = load_patients(write(tmp_path / name, content))
    assert list(contents(found.train)) == ["007", "St Mary", "Zürich"]
    assert contents(found.train) == contents(clean.train)
    assert found.task == clean.task


def test_forms_combine(tmp_path):
    rng = random.Random(0)
    expected = contents(load_patients(write(tmp_path / "t.csv", CLEAN)).train)
    for _ in range(40):
        delimiter = rng.choice(",;\t")
        number = rng.choice([str, continental, "{:,}".format])
        text = changed("income", number, delimiter=delimiter, quoting=rng.choice([0, 1]))
        text = rng.choice(["", "Trial 7, wave 2\n", "Trial\n\n"]) + text + rng.choice(["", "\n\n"])
        text = text.replace("\n", rng.choice(["\n", "\r\n", "\r"]))
        content = text.encode(rng.choice(["utf-8", "utf-8-sig", "cp1252", "utf-16"]))
        assert contents(load_patients(write(tmp_path / "t.csv", content)).train) == expected, text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("999.0", "about 999"), "row 6, column 'income': 'about 999' is not a num"),
        (CLEAN.replace("999.0", "#DIV/0!"), "row 6, column 'income': '#DIV/0!' is not a number"),
        (CLEAN.replace("999.0", "10³"), "row 6, column 'income': '10³' is not a number"),
        (CLEAN.replace("999.0", "10⁶"), "row 6, column 'income': '10⁶' is not a number"),
        (CLEAN.replace("999.0", "999¹"), "row 6, column 'income': '999¹' is not a number"),
        (CLEAN.replace("999.0", "inf"), "row 6, column 'income': 'inf' is not a number"),
        (CLEAN.replace("999.0", "1e300"), "row 6, column 'income': 1e300 is too large"),
        (CLEAN.replace("999.0", "45%"), "row 6, column 'income': '45%' does not go with"),
        ("Title\r\r" + CLEAN.replace("37", "3x7"), "row 8, column 'age': '3x7' is not a number"),
        (with_line(2, ",all,years,EUR,,,none"), "row 2, column 'age': 'years' is not a number"),
        (CLEAN.replace("999.0", "999,5"), "row 6: there are 8 cells; the header has 7"),
        (with_line(3, "9;007;41;5;True;dull;well"), "row 3: all values are in one cell"),
        (CLEAN.replace("St Mary", "1.23457E+15"), "row 5, column 'site': a spreadsheet has round"),
        (CLEAN[:-12], "row 9: there are 5 cells; the header has 7"),
        (CLEAN.replace("légère", '"légère', 1), "row 6: a quote opens here"),
        (CLEAN.replace("St Mary", "", 1), "row 5, column 'site': the client is blank"),
        (CLEAN.replace("smoker", "age"), "more than one column 'age'"),
        (CLEAN.replace("outcome", "outcomes"), "no column 'outcome'.* Did you mean 'outcomes'"),
        (CLEAN.replace("dull", "du\0ll"), "row 2: this is not text"),
        (changed("age", lambda v: f"2024-01-{v % 28 + 1}"), "column 'age': the column holds dates"),
        ("1,2,3\n4,5,6\n", "row 1 holds numbers where the column names should be"),
        (",".join(HEADER), "has no examples"),
        ("", "is empty"),
        (b"PK\x03\x04 a workbook", "Save the sheet as CSV"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (gzip.compress(CLEAN.encode())[:-20], r"is compressed .* Rename it to t\.csv\.gz"),
    ],
    ids=lambda value: "" if not isinstance(value, str) or "\n" in value else value,
)
def test_an_unclear_file_is_refused_with_the_place(content, message, tmp_path):
    with pytest.raises(UsageError, match=rf"t\.csv.*{message}"):
        load_patients(write(tmp_path / "t.csv", content))


def mean_of_first_column(data):
    return data.assets["inputs"]["fitted"][0]["mean"]


@pytest.mark.parametrize("mark", ",.")
def test_a_number_with_two_readings_needs_a_flag(mark, tmp_path):
    path = write(tmp_path / "t.csv", f"dose;label\n1{mark}200;a\n3{mark}400;b\n")
    with pytest.raises(UsageError, match=r"row 2, column 'dose'.*could be.*--decimal_mark"):
        load(path)
    as_decimal, as_thousands = ("comma", "point") if mark == "," else ("point", "comma")
    assert mean_of_first_column(load(path, decimal_mark=as_decimal)) == pytest.approx(2.3)
    assert mean_of_first_column(load(path, decimal_mark=as_thousands)) == 2300


@pytest.mark.parametrize(("other", "mean"), [("0,5", 2.3), ("0.5", 2300)])
def test_another_column_may_show_the_decimal_mark(other, mean, tmp_path):
    path = write(tmp_path / "t.csv", f"dose;other;label\n1,200;{other};a\n3,400;2;b\n")
    assert mean_of_first_column(load(path)) == pytest.approx(mean)


def test_a_declared_mark_is_not_forced_on_a_column_that_shows_the_other(tmp_path):
    path = write(tmp_path / "t.csv", "dose,label\n1.234,a\n0.5,b\n")
    with pytest.raises(UsageError, match=r"row 3, column 'dose'.* not go with --decimal_mark"):
        load(path, decimal_mark="comma")


def test_numbers_of_json_keep_their_value_beside_decimal_commas(tmp_path):
    rows = [{"a": 1.234, "b": "1,5", "label": 0}, {"a": "NA", "b": "2,5", "label": 1}]
    assert mean_of_first_column(load(write(tmp_path / "t.json", json.dumps(rows)))) == 1.234


def test_a_coordinate_is_not_taken_for_the_label(tmp_path):
    data = load(write(tmp_path / "t.csv", "x,y,target\n1.5,2.5,a\n3.5,4.5,b\n"))
    assert data.task.class_names == ("a", "b")
    with pytest.raises(UsageError, match="could be any of 'label', 'target'"):
        load(write(tmp_path / "t.csv", "x,label,target\n1,2,a\n3,4,b\n"))


def test_percentages_are_shares(tmp_path):
    path = write(tmp_path / "t.csv", "share,label\n10%,a\n0.5,b\n90 %,a\n")
    assert mean_of_first_column(load(path)) == pytest.approx(0.5)


def test_a_y_in_the_data_is_not_taken_for_the_header(tmp_path):
    path = write(tmp_path / "t.csv", "party,vote,age\nred,n,30\nblue,y,40\n")
    with pytest.raises(UsageError, match="Did you mean 'party'"):
        load(path, label_column="prty")


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("hart_rate", "Did you mean 'Heart Rate'?"),
        ("chol", "Did you mean 'Serum cholesterol (mg/dl)'?"),
        ("zip", "There are: 'Heart Rate', 'Serum cholesterol (mg/dl)', 'label'."),
    ],
)
def test_a_column_is_suggested_as_the_file_spells_it(typed, advice, tmp_path):
    path = write(tmp_path / "t.csv", "Heart Rate,Serum cholesterol (mg/dl),label\n1,2,a\n3,4,b\n")
    with pytest.raises(UsageError) as refusal:
        load(path, drop_columns=typed)
    assert str(refusal.value).endswith(advice)


def test_ids_that_differ_in_leading_zeros_are_two_clients(tmp_path, warnings_logged):
    data = load(write(tmp_path / "t.csv", "client,a,label\n007,1,0\n7,2,1\n7.0,3,1\n"))
    assert {client.id: client.num_examples for client in data.train} == {"007": 1, "7": 2}
    assert "'007', '7' count as different clients" in warnings_logged()


def test_text_in_another_script_and_a_windows_encoding(tmp_path):
    towns = ["Москва и область", "Нижний Новгород", "Великий Устюг"]
    rows = [["client", "a", "label"], *([towns[i % 3], i, i % 2] for i in range(30))]
    data = load(write(tmp_path / "t.csv", csv_text(rows).encode("cp1251")))
    assert [client.id for client in data.train] == sorted(towns)


def test_text_from_a_word_processor_reads_like_plain_text(tmp_path):
    plain = '"It\'s 5 km - or so..."\nA café.\n'
    typeset = "\u201cIt\u2019s 5\u00a0km \u2013 or so\u2026\u201d\r\n\r\n A cafe\u0301. "
    one, other = (
        load(write(tmp_path / "t.txt", text.encode("utf-8-sig"))) for text in (plain, typeset)
    )
    assert one.assets == other.assets
    np.testing.assert_array_equal(pooled(one.train)[0], pooled(other.train)[0])
