"""Small tables of reports, and the commands that read them."""

import csv
import json

from dloss_hf.cli.main import main


def write_rows(path, *rows, delimiter=","):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream, delimiter=delimiter).writerows(rows)
    return path


def write_reports(path, texts):
    return write_rows(path, ["id", "text"], *([f"{n:03d}", text] for n, text in enumerate(texts, 1)))


def run(*words):
    return main([str(word) for word in words])


def prepare(source, out, *flags, concepts="abdominal-ct"):
    vocabulary = () if "--concepts" in flags else ("--concepts", concepts)
    return run("prepare", source, *vocabulary, "--out", out, *flags)


def read_rows(path, *keys):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    return [tuple(row[key] for key in keys) for row in rows] if keys else rows
