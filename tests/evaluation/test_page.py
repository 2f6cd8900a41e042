"""The page in headless Chromium. A second page holds it in a frame, acts on it and reports what it shows."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from dloss_hf import compare_reports
from tests.evaluation.samples import QUICK, noisy_rows, report

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
MARKUP = '</script><!-- <b>Size < 5 mm & "stable"</b> {{ 1 + 1 }} \N{ANATOMICAL HEART}'
_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
)


def runs():
    baseline, candidate = noisy_rows(39, 0.1, 0), noisy_rows(39, 0.8, 1)
    first = {"id": "<b>1</b>", "reference": f"{MARKUP}. {report({'nodule'})}", "site": "internal"}
    return (
        [first | {"prediction": "Cardiomegaly."}, *baseline],
        [first | {"prediction": f"{MARKUP}. A nodule."}, *candidate],
    )


def write(page, **settings):
    defaults = {"concepts": "chest-xray", "metrics": QUICK, "resamples": 200, "group_by": "site"}
    compare_reports(*runs(), page=page, names=("CE", "<b>DLoss</b>"), **defaults | settings)
    return page.read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    if CHROMIUM is None:
        pytest.skip("Chromium is not on the PATH")
    folder = tmp_path_factory.mktemp("page")
    write(folder / "page.html", page_text=True)
    shutil.copy(Path(__file__).with_name("page_driver.html"), folder / "driver.html")
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    flags = [*_FLAGS.split(), *as_root, f"--user-data-dir={folder / 'profile'}"]
    command = [CHROMIUM, *flags, (folder / "driver.html").as_uri()]
    document = subprocess.run(command, capture_output=True, check=True, timeout=300, encoding="utf-8").stdout
    return json.loads(html.unescape(re.search(r'<pre id="seen">(.*?)</pre>', document, re.DOTALL)[1]))


def ids_where(holds):
    return sorted(after["id"] for before, after in zip(*runs(), strict=True) if holds(before, after))[:25]


def test_the_verdict_and_the_plot_agree(seen):
    assert seen["headline"] == "<b>DLoss</b> reports findings better than CE."
    assert seen["dotIsRightOfZero"]
    assert seen["requests"] == 0


def test_users_text_stays_text(seen):
    assert seen["bold"] == []
    assert seen["start"]["ids"][0] == "<b>1</b>"
    assert seen["first"][2]["text"] == f"{MARKUP}. A nodule."


def test_findings_are_marked_on_their_words(seen):
    _, baseline, candidate = seen["first"]
    assert baseline["tags"] == ["missed: nodule", "invented: cardiomegaly"]
    assert baseline["invented"] == ["Cardiomegaly"]
    assert (candidate["tags"], candidate["correct"]) == (["correct: nodule"], ["nodule"])


def test_paging(seen):
    assert seen["start"]["position"] == "1\N{EN DASH}25 of 40"
    assert seen["start"]["ids"] + seen["next"]["ids"] == sorted(row["id"] for row in runs()[0])


def test_filters(seen):
    def mentioned(word):
        return ids_where(lambda one, two: word in f"{one['reference']}{one['prediction']}{two['prediction']}")

    missed = ids_where(lambda _, row: "apical" in row["reference"] and "apical" not in row["prediction"])
    assert missed
    assert seen["missed"]["ids"] == missed
    assert seen["heart"]["ids"] == mentioned("ardiomegaly")
    assert seen["heartFindings"] == ["all", "cardiomegaly"]
    assert seen["link"]["ids"] == mentioned("nodule")
    assert seen["external"]["ids"] == ids_where(lambda row, _: row["site"] == "external")
    assert seen["search"]["ids"] == ["<b>1</b>"]
    assert seen["nothing"] == {"position": "No row matches", "ids": []}


def test_the_page_names_no_other_file(tmp_path):
    assert not re.search(r"https?:|\bsrc=|<link|url\(|@import", write(tmp_path / "page.html", page_text=True))


def test_the_page_holds_no_report_or_id_unless_asked(tmp_path):
    private = ("apical", "stable", '"s17"')
    assert all(words in write(tmp_path / "page.html", page_text=True) for words in private)
    shared = write(tmp_path / "page.html")
    assert not any(words in shared for words in (*private, "<script"))
    assert "pneumothorax" in shared
