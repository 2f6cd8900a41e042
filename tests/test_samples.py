import csv

import pytest

from dloss_hf import DlossError, samples


def rows_of(table):
    with table.open(newline="") as stream:
        return list(csv.DictReader(stream))


@pytest.mark.parametrize(("write", "column"), [(samples.chest_xrays, "image"), (samples.ct_studies, "mask")])
def test_a_table_names_its_files_and_a_second_call_keeps_them(write, column, tmp_path):
    table = write(tmp_path / "data", 10)
    rows, written = rows_of(table), table.stat().st_mtime_ns
    assert [row["split"] for row in rows].count("test") == 2
    assert all((table.parent / row[column]).is_file() and row["text"] for row in rows)
    assert write(tmp_path / "data", 10).stat().st_mtime_ns == written
    with pytest.raises(DlossError, match="something other than this sample"):
        write(tmp_path / "data", 11)


def test_a_folder_of_the_users_is_left_alone(tmp_path):
    (tmp_path / "reports.csv").write_text("mine")
    with pytest.raises(DlossError, match="new or empty folder"):
        samples.chest_xrays(tmp_path, 5)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_an_interrupted_call_leaves_nothing_in_the_way(tmp_path, monkeypatch):
    def interrupted(folder, studies):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(samples, "write_phantoms", interrupted)
        with pytest.raises(KeyboardInterrupt):
            samples.ct_studies(tmp_path, 2)
    assert len(rows_of(samples.ct_studies(tmp_path, 2))) == 2


@pytest.mark.parametrize("studies", [0, 2.5])
def test_the_number_of_studies_is_checked(studies, tmp_path):
    with pytest.raises(DlossError, match="whole number"):
        samples.chest_xrays(tmp_path, studies)
