from pathlib import Path

import pytest

from dloss_hf import DlossError
from dloss_hf.files.table_cells import shown_cell
from dloss_hf.files.tables import open_table


@pytest.mark.parametrize(
    "name", ["007", "s50414267", "7::liver", "Study 12", "1.2.840.10008.5.1", "train/patient1/view1.jpg", 0.7]
)
def test_a_name_is_quoted(name):
    assert shown_cell(name) == repr(str(name))


@pytest.mark.parametrize(
    "text",
    ["Mr Zebulon", "no effusion", "Normal.", "Clear\nlungs", "双肺未见异常", "x" * 500, ["Mr Zebulon"]],
)
def test_what_could_be_part_of_a_report_is_not(text):
    assert shown_cell(text) == shown_cell(text, like=["pleural effusion"]) == "(text)"


def test_a_near_miss_of_a_valid_name_is_quoted():
    assert shown_cell("Pleural efusion", like=["pleural effusion"]) == "'Pleural efusion'"


def test_a_path_is_judged_by_the_part_that_does_not_exist(tmp_path):
    (folder := tmp_path / "my chest scans").mkdir()
    for name in ("007", "case one/front view.PNG"):
        assert shown_cell(folder / name) == repr(str(folder / name))
    assert shown_cell(folder / "Mr Zebulon s/p") == shown_cell(Path("Mr Zebulon " * 99)) == "(text)"


def test_escape_codes_are_spelt_out():
    assert shown_cell("\x1b[31mA") == r"'\x1b[31mA'"
    assert str(DlossError("a\x1b[2J\x9b.csv:\n  b")) == "a\\x1b[2J\\x9b.csv:\n  b"


@pytest.mark.parametrize(
    ("first_row", "listed"),
    [
        ("Study ID,Body of the report", "'Study ID', 'Body of the report'"),
        ("scan,body", "'scan', 'body'"),
        ("1,Zebulon,chest pain", "'1', (text), (text)"),
    ],
)
def test_columns_are_listed_only_if_the_row_is_a_header(tmp_path, first_row, listed):
    (tmp_path / "t.csv").write_text(first_row)
    with pytest.raises(DlossError) as error:
        open_table(tmp_path / "t.csv", required=["text"])
    assert str(error.value).endswith(f"Its columns are: {listed}.")
