"""A saved vocabulary with every optional part, a mined one, the authors' targets, and prepared organ rows."""

from pathlib import Path

import pytest

from dloss_hf import ConceptVocabulary, LabelFile
from dloss_hf.workflows.options import Columns, DataOptions
from dloss_hf.workflows.training_data import read_training_data

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The thyroid is unremarkable.", {("thyroid", "normal", "present")}),
        ("The glottis is unremarkable.", {("larynx", "normal", "present")}),
        ("The thyroid is bulky.", {("thyroid", "goiter", "present")}),
        ("A colloid cyst.", {("thyroid", "cyst", "present"), ("thyroid", "nodule", "present")}),
        ("Goiter clinic.", set()),
        ("Sans Lähmung.", {("larynx", "paralysis", "absent")}),
    ],
    ids=["organs", "organ_names", "patterns", "includes", "ignore", "rules"],
)
def test_each_part_of_a_saved_vocabulary_still_acts(text, expected):
    mentions = ConceptVocabulary.from_pretrained(HERE / "vocabulary-v1").tag(text)
    assert {(found.organ, found.concept, found.status) for found in mentions} == expected


def test_a_saved_vocabulary_keeps_its_names_and_the_fingerprint_that_checkpoints_hold():
    vocabulary = ConceptVocabulary.from_pretrained(HERE / "vocabulary-v1")
    assert (vocabulary.name, vocabulary.find_concept("Struma")) == ("neck", ("thyroid", "goiter"))
    assert vocabulary.fingerprint() == "57730a277d1726f4"


def test_a_mined_vocabulary_extends_its_bundled_one():
    mentions = ConceptVocabulary.from_pretrained(HERE / "mined-v1.json").tag("Peliosis. Hydronephrosis.")
    assert [(found.organ, found.concept) for found in mentions] == [
        ("liver", "peliosis"),
        ("kidneys", "hydronephrosis"),
    ]


def test_a_targets_file_gives_its_sides_weights_and_phrases():
    labels = LabelFile.from_targets(HERE / "targets-v1.jsonl")
    assert labels.for_row("007", "liver") == {
        "organ": "liver",
        "supported": ["cyst"],
        "supported_weights": [2],
        "unsupported": ["normal", "steatosis"],
        "unsupported_weights": [1, 3],
        "sample_weight": 0.5,
    }
    assert labels.for_row("007", "spleen")["supported"] == ["normal"]
    assert labels.for_row("008", "liver")["supported"] == labels.for_row("008", "liver")["unsupported"] == []
    assert labels.vocabulary.organs["liver"]["cyst"] == ("cyst", "cystic lesion")


def test_prepared_rows_are_still_training_data():
    options = DataOptions(data=[str(HERE / "organ-rows-v1.jsonl")], concepts="abdominal-ct")
    data = read_training_data(options, Columns(), has_store=True)
    keys = ("id", "split", "organ", "supported", "text")
    assert sorted(tuple(example[key] for key in keys) for example in data.examples) == [
        ("007", "train", "liver", ["cyst"], "The liver contains a cyst."),
        ("007", "train", "spleen", ["normal"], "The spleen is normal."),
        ("008", "validation", "liver", ["normal"], "The liver is normal."),
        ("008", "validation", "spleen", ["splenomegaly"], "There is splenomegaly."),
    ]
