"""Tables without a header, under any name, with repeated columns, and in workbooks."""

import datetime
import gzip
import re
import sys

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest

from fedtrain.core.errors import UsageError
from fedtrain.data import inference, named
from fedtrain.data.records import array_records
from fedtrain.data.settings import DataSettings
from fedtrain.data.stores import Source
from tests.data.writers import HEADER, PATIENTS, contents, csv_text, load, load_patients, write

NAMES = ["secs", "proto", "share", "label"]
FLOWS = [[i, ("tcp", "udp")[i % 3 > 0], i / 8, ("flood", "normal")[i % 2]] for i in range(12)]


@pytest.fixture
def expected(tmp_path):
    return contents(load(write(tmp_path / "clean.csv", [NAMES, *FLOWS])).train)


@pytest.mark.parametrize("name", ["a.csv", "a.txt", "a.test", "a"])
@pytest.mark.parametrize("title", ["", "Flows seen in May\n\n"])
def test_the_advice_for_a_missing_header_works(name, title, tmp_path, expected):
    path = write(tmp_path / name, title + csv_text(FLOWS))
    with pytest.raises(UsageError, match=r"no header.*--column_names.*--noheader --label_column=4"):
        load(path)
    assert contents(load(path, header=False, label_column="4").train) == expected
    assert contents(load(path, column_names=NAMES).train) == expected


@pytest.mark.parametrize(
    "text",
    [
        "K1,4,K7,K3,4,K9,K2,1\nK1,2,K7,K2,1,K9,K2,2\nK1,4,K7,K3,6,K9,K2,2\n",
        "red,n,y,y\nblue,y,n,y\nred,n,y,n\n",
        "red,n,y\nblue,y,y\nred,n,n\n",
    ],
)
def test_a_first_row_of_categories_is_no_header(text, tmp_path):
    with pytest.raises(UsageError, match="--noheader"):
        load(write(tmp_path / "a.csv", text))


def test_a_row_that_counts_the_columns_is_data(tmp_path):
    data = load(write(tmp_path / "a.csv", "1,2,3\n4,5,6\n1,2,3\n"), header=False, label_column=3)
    assert sum(client.num_examples for client in data.train) == 3


def test_too_few_names(tmp_path):
    with pytest.raises(UsageError, match="has 4 columns, and --column_names has 3"):
        load(write(tmp_path / "a.csv", FLOWS), column_names=NAMES[1:])


@pytest.mark.parametrize(
    "flags", [{"column_names": ("label", *NAMES[:3])}, {"header": False, "label_column": "1"}]
)
def test_new_data_may_lack_the_label(flags, tmp_path):
    path = write(tmp_path / "a.csv", [[row[3], *row[:3]] for row in FLOWS])
    assets, settings = load(path, **flags).assets, DataSettings(**flags)
    whole = inference.load_inputs(path, assets, settings)
    assert whole.y.tolist() == [0, 1] * 6
    rows = [row[:3] for row in FLOWS]
    for new in (rows, [NAMES[:3], *rows]) if "column_names" in flags else (rows,):
        found = inference.load_inputs(write(tmp_path / "b.csv", new), assets, settings)
        np.testing.assert_array_equal(found.x, whole.x)


@pytest.mark.parametrize("name", ["a.txt", "a.test", "a.xls", "a.2024", "a.test.gz"])
@pytest.mark.parametrize("delimiter", [",", ", ", "\t", ";"])
def test_a_table_under_any_name(name, delimiter, tmp_path, expected):
    text = "".join(delimiter.join(map(str, row)) + "\n" for row in [[*NAMES[:3], "kind"], *FLOWS])
    path = write(tmp_path / name, gzip.compress(text.encode()) if ".gz" in name else text)
    assert contents(load(path, label_column="kind").train) == expected
    with pytest.raises(UsageError, match="--label_column"):
        load(path)


def test_spaces_between_numbers(tmp_path):
    path = write(tmp_path / "a.txt", " 1.250  A11 0 \n 3.250  A12 1 \n")
    data = load(path, column_names="dose,code,label")
    assert data.assets["inputs"]["fitted"][0]["mean"] == 2.25
    assert data.task.input_shape == (3,)


def test_a_folder_of_tables_with_another_suffix(tmp_path):
    for site in "ab":
        write(tmp_path / f"{site}.data", FLOWS)
    assert list(contents(load(tmp_path, column_names=NAMES).train)) == ["a", "b"]


@pytest.mark.parametrize(
    "text",
    [
        "Tyger, burning bright\nIn the forests, of the night\nWhat hand, or eye\nCould frame, it\n",
        "In 1990, he left.\nIn 1991, she came.\nIn 1992, they met.\n",
        "\tOne line.\n\tAnother line.\n\tA third.\n",
        "line 1 of it\nline 2 of it\nline 3 of it\n",
        "We stay; they go.\nIt rains; we stay.\nSo it is; so be it.\n",
    ],
)
def test_prose_stays_prose(text, tmp_path):
    assert load(write(tmp_path / "a.txt", text)).task.kind == "next_token"
    with pytest.raises(UsageError, match="not in a format"):
        load(write(tmp_path / "a.md", text))


def test_the_advice_for_prose_that_looks_delimited_works(tmp_path):
    path = write(tmp_path / "a.txt", "1\tIn the start\n2\tAnd then\n3\tAt last\n")
    with pytest.raises(UsageError, match="If it is prose, pass --preprocessing=characters"):
        load(path)
    data = load(path, preprocessing="characters")
    assert data.task.kind == "next_token"
    assert contents(load(path, assets=data.assets).train) == contents(data.train)


def test_client_ids_that_differ_in_a_full_stop(tmp_path, warnings_logged):
    load(write(tmp_path / "a.csv", "client,a,label\nNorth,1,0\nNorth.,2,1\n"))
    assert "'North', 'North.' count as different clients" in warnings_logged()


def saved_as(kind, rows, folder):
    if kind == "frame":
        return pd.DataFrame(rows[1:], columns=rows[0])
    if kind == "parquet":
        table = pyarrow.table(list(map(list, zip(*rows[1:], strict=True))), names=rows[0])
        pyarrow.parquet.write_table(table, folder / "a.parquet")
        return folder / "a.parquet"
    return write(folder / "a.csv", rows)


@pytest.mark.parametrize("kind", ["csv", "frame", "parquet"])
def test_repeated_columns(kind, tmp_path, expected):
    twins = [[*row, row[0]] for row in [NAMES, *FLOWS]]
    assert contents(load(saved_as(kind, twins, tmp_path)).train) == expected
    unlike = saved_as(kind, [[*NAMES, "n", "n"], *([*row, 1, 2] for row in FLOWS)], tmp_path)
    with pytest.raises(UsageError, match=r"more than one column 'n'.*--drop_columns"):
        load(unlike)
    assert contents(load(unlike, drop_columns="n").train) == expected


def test_a_dropped_column_may_hold_anything(expected):
    frame = pd.DataFrame(FLOWS, columns=NAMES).assign(notes=[[1], [1, 2], {"a": 1}, "b"] * 3)
    assert contents(load(frame, drop_columns="notes").train) == expected


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(np.inf, "float64"), (-np.inf, "float32"), (1e300, "float64"), ("Infinity", object)],
)
def test_the_advice_to_declare_a_missing_value_works(value, dtype):
    def frame(cell):
        return pd.DataFrame({"a": np.array([1, 2, cell, 4], dtype), "label": [0, 1, 0, 1]})

    with pytest.raises(UsageError, match="--missing_values"):
        load(frame(value))
    found = load(frame(value), missing_values=[value])
    assert contents(found.train) == contents(load(frame(np.nan)).train)


def test_a_code_among_narrow_floats():
    frame = pd.DataFrame({"a": np.float32([1, 3, -99.9]), "label": [0, 1, 0]})
    assert load(frame, missing_values="-99.9").assets["inputs"]["fitted"][0]["mean"] == 2


def workbook(path, **sheets):
    import openpyxl  # The JAX environment lacks it, and collects this file too.

    book = openpyxl.Workbook()  # Its first sheet stays empty.
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_sheet_reads_like_its_csv(tmp_path):
    clean = load_patients(write(tmp_path / "a.csv", [HEADER, *PATIENTS]))
    rows = [["Trial 7, wave 2"], [], HEADER, *PATIENTS, [], ["Source: our own wards"]]
    for shift in ([], [None]):
        path = workbook(tmp_path / "a.xlsx", data=[shift + row for row in rows])
        assert contents(load_patients(path).train) == contents(clean.train)


def test_several_sheets(tmp_path, expected):
    path = workbook(tmp_path / "a.xlsx", Notes=[["Read me"]], Flows=FLOWS)
    with pytest.raises(UsageError, match=r"sheets 'Notes', 'Flows'. Which.*--sheet"):
        load(path)
    with pytest.raises(UsageError, match="Did you mean 'Flows'"):
        load(path, sheet="flow")
    assert contents(load(path, sheet="flows", column_names=NAMES).train) == expected


def test_a_sheet_keeps_its_numbers_and_row_numbers(tmp_path):
    path = workbook(tmp_path / "a.xlsx", a=[["dose", "label"], [1.125, 0], [3.125, 1]])
    assert load(path, decimal_mark="comma").assets["inputs"]["fitted"][0]["mean"] == 2.125
    days = [[datetime.date(2024, 1, day), day % 2] for day in (1, 2)]
    with pytest.raises(UsageError, match="row 4, column 'day': the column holds dates"):
        load(workbook(path, a=[[], [], ["day", "label"], *days]))


def test_a_workbook_without_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(UsageError, match=re.escape('pip install ".[excel]"')):
        load(workbook(tmp_path / "a.xlsx", a=[NAMES, *FLOWS]))


def test_a_word_with_an_invisible_mark_is_another_word(tmp_path):
    write(tmp_path / "stackoverflow.word_count", "\ufeffthe\t90\nof\t50\n\ufeffthe\t2\n\ufeff\t1\n")
    source = Source(array_records("stackoverflow.sqlite", {"x": [1]}))
    words = named.with_vocabularies(source, tmp_path, "utf-8").words
    assert words == ["the", "of", "\ufeffthe", "\ufeff"]
