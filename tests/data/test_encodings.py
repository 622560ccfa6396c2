"""Text in any usual encoding is read right, and a wrong guess can be mended with --encoding."""

import csv
import json
import re

import pytest

from fedtrain.core.errors import UsageError
from fedtrain.data import inference
from fedtrain.data.loading import federated_data
from fedtrain.data.settings import DataSettings
from tests.data.writers import csv_text, load, write
from tests.support import REPO

POLISH = ["Gdańsk", "Kraków", "Łódź"]
RUSSIAN = ["Казань", "Москва", "Пермь"]
JAPANESE = ["名古屋", "大阪", "東京"]
GERMAN = ["Düsseldorf", "Gießen", "Köln"]
SPANISH = ["A Coruña", "Logroño", "Málaga"]
GREEK = ["Αθήνα", "Λάρισα", "Πάτρα"]  # Its Windows encoding is not among those that are guessed.


def rows(towns):
    return [{"client": towns[i % 3], "a": i, "label": i % 2} for i in range(30)]


def table(towns):
    return csv_text([["client", "a", "label"], *(row.values() for row in rows(towns))])


def json_lines(towns):
    return "\n".join(json.dumps(row, ensure_ascii=False) for row in rows(towns))


def ids(clients):
    return [client.id for client in clients]


@pytest.mark.parametrize(
    ("towns", "encoding"),
    [
        (POLISH, "cp1250"),
        (RUSSIAN, "cp1251"),
        (RUSSIAN, "koi8-r"),
        (GERMAN, "cp1252"),
        (JAPANESE, "cp932"),
    ],
)
def test_a_guess_gives_the_right_text_and_is_named(towns, encoding, tmp_path, warnings_logged):
    data = load(write(tmp_path / "t.csv", table(towns).encode(encoding)))
    assert ids(data.train) == towns
    assert re.search(rf"t\.csv is not UTF-8.* read as {encoding}.*--encoding", warnings_logged())
    assert data.fingerprint == load(write(tmp_path / "t.csv", table(towns))).fingerprint


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["no mark", "mark"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_unicode_needs_no_flag_and_no_warning(encoding, mark, tmp_path, warnings_logged):
    path = write(tmp_path / "t.csv", (mark + table(POLISH)).encode(encoding))
    assert ids(load(path).train) == POLISH
    assert ids(load(path, encoding=encoding).train) == POLISH
    assert not warnings_logged()


@pytest.mark.parametrize("towns", [["a", "b", "c"], POLISH], ids=["ASCII", "accents"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("BMI study\n", ""),  # These three start as a bitmap, a program and an MP3 file do.
        ("MZ twins\n", ""),
        ("ID3 trial\n", ""),
        ("# coding: cp1251\n", ""),
        ("\x0c\n", ""),
        ("", "\x1a"),
        ("", "\0" * 500),
    ],
    ids=["BM", "MZ", "ID3", "false declaration", "form feed", "Ctrl-Z", "padding"],
)
def test_utf_8_that_looks_like_something_else(before, after, towns, tmp_path, warnings_logged):
    data = load(write(tmp_path / "t.csv", before + table(towns) + after))
    assert ids(data.train) == towns
    assert not warnings_logged()


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accent_may_be_in_the_last_row(encoding, tmp_path):
    text = "client,a,label\n" + "Basel,1,0\nBern,2,1\n" * 20_000 + "Zürich,3,1\n"
    data = load(write(tmp_path / "t.csv", text.encode(encoding)))
    assert ids(data.train) == ["Basel", "Bern", "Zürich"]


def test_a_wrong_guess_is_mended_as_the_warning_says(tmp_path, warnings_logged, caplog):
    path = write(tmp_path / "t.csv", table(SPANISH).encode("cp1252"))
    assert ids(load(path).train)[0] == "A Coruńa"
    assert re.search("read as cp1250.*--encoding", warnings_logged())
    caplog.clear()
    assert ids(load(path, encoding="cp1252").train) == SPANISH
    assert not warnings_logged()


def test_a_file_with_no_good_guess_is_mended_as_the_error_says(tmp_path):
    path = write(tmp_path / "t.csv", ("BMI study\n" + table(GERMAN)).encode("cp1252"))
    with pytest.raises(UsageError, match=r"t\.csv, row 3: this is not valid utf-8") as refusal:
        load(path)
    advised = re.search(r"--encoding=(\w+)", str(refusal.value))[1]
    assert ids(load(path, encoding=advised).train) == GERMAN


def test_a_file_of_two_encodings_is_read_in_one_with_a_warning(tmp_path, warnings_logged):
    text = "client,a,label\nZürich,1,0\n".encode() + "Genève,2,1\nZürich,3,1\n".encode("cp1252")
    path = write(tmp_path / "t.csv", text)
    assert ids(load(path).train) == ["Genève", "ZÃ¼rich", "Zürich"]
    assert "is not UTF-8, so it is read as cp1252" in warnings_logged()
    with pytest.raises(UsageError, match="row 3: this is not valid utf-8, which --encoding names"):
        load(path, encoding="utf-8")


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_wrong_name_is_refused_with_the_row(line_end, tmp_path):
    text = table(["Basel", "Bern", "Zürich"]).replace("\n", line_end)
    with pytest.raises(UsageError, match=r"t\.csv, row 4: .*utf-8.*Give the file's own encoding"):
        load(write(tmp_path / "t.csv", text.encode("cp1252")), encoding="utf-8")


def test_japanese_prose_in_utf_16_with_no_mark_needs_the_flag(tmp_path):
    text = "今日は東京の病院で新しい検査を受けました。" * 20
    path = write(tmp_path / "t.txt", text.encode("utf-16-le"))
    with pytest.raises(UsageError, match="--encoding"):
        load(path)
    vocabulary = inference.token_names(load(path, encoding="utf-16-le").assets)[1:-3]
    assert set(vocabulary) == set(text)


def test_utf_16_that_is_cut_short(tmp_path):
    with pytest.raises(UsageError, match=r"row 31: this is not valid utf-16.*cut short"):
        load(write(tmp_path / "t.csv", table(POLISH).encode("utf-16")[:-1]))


@pytest.mark.parametrize("name", ["klingon", "base64"])
def test_an_unknown_encoding_is_refused_before_anything_is_read(name):
    with pytest.raises(UsageError, match=rf"--encoding={name} is not a text encoding.*cp1252"):
        federated_data("no such file.csv", encoding=name)


@pytest.mark.parametrize(
    ("name", "text"),
    [("t.csv", table(GREEK)), ("t.txt", table(GREEK)), ("t.jsonl", json_lines(GREEK))],
    ids=["CSV", "table as text", "JSON"],
)
def test_the_flag_reaches_tables_folders_and_test_data(name, text, tmp_path):
    content = text.encode("cp1253")
    path = write(tmp_path / "train" / name, content)
    write(tmp_path / "test" / name, content)
    other = write(tmp_path / "test" / f"more {name}", content)
    assert ids(load(path).train) != GREEK
    for given in ([path], [path.parent], [tmp_path], [path, other]):
        data = federated_data(*given, encoding="cp1253")
        assert ids(data.train) == ids(data.test) == GREEK


def test_the_flag_reaches_running_text(tmp_path):
    path = write(tmp_path / "t.txt", "καλή μέρα καλή νύχτα".encode("cp1253"))
    data = load(path, model="word_lstm", encoding="cp1253")
    assert inference.token_names(data.assets)[1:-3] == ["καλή", "μέρα", "νύχτα"]


def test_the_flag_reaches_new_data_for_a_trained_model(tmp_path):
    assets = load(write(tmp_path / "t.csv", table(GREEK))).assets
    new = write(tmp_path / "new.csv", table(GREEK).encode("cp1253"))
    settings = DataSettings(encoding="cp1253")
    assert inference.load_inputs(new, assets, settings).identifiers["client"] == GREEK * 10
    assert ids(inference.load_clients(new, assets, settings)) == GREEK


def test_a_table_keeps_the_fingerprint_that_release_0_1_0_gave_it():
    release = REPO / "tests/releases/0.1.0"
    with (release / "stored/adam/hparams.csv").open(encoding="utf-8", newline="") as file:
        stored = dict(csv.reader(file))["data_fingerprint"]
    flags = {"client_column": "site", "label_column": "outcome", "drop_columns": "id"}
    assert federated_data(release / "clinics.csv", **flags).fingerprint == stored
