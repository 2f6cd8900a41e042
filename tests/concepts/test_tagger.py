"""Properties of the tagger on random text, and its accuracy on public data."""

import random
import subprocess
import sys

import pytest

from benchmarks.tagger import ct_rate_scores, negation_scores, openi_scores
from dloss_hf import ConceptVocabulary
from dloss_hf.concepts.sentences import sentence_spans
from dloss_hf.concepts.vocabulary import BUNDLED
from tests.concepts.reading import bundled

WORDS = (
    "no not without resolved absent possible versus but and or with of in the is none heart liver "
    "kidney lungs nodes effusion cyst mass enlarged large normal abnormality FINDINGS History Liver "
    "1.5 2 cm it adjacent"
)
PIECES = [*WORDS.split(), *'.,;:?()/-|*"İß', "\n", "\r\n", "\n\n", "\n- ", ":\n", "\x00", "\u00ad", "\u3002"]


@pytest.mark.parametrize("name", BUNDLED)
def test_any_text_gives_ordered_spans_inside_one_sentence(name):
    rng, vocabulary, total = random.Random(name), bundled(name), 0
    for _ in range(1500):
        text = "".join(rng.choice(PIECES) + rng.choice([" ", " ", " ", ""]) for _ in range(rng.randrange(16)))
        sentences = sentence_spans(text)
        assert "".join("".join(text[start:end].split()) for start, end in sentences) == "".join(text.split())
        spans = [(found.start, found.end) for found in vocabulary.tag(text)]
        assert spans == sorted(spans)
        for start, end in spans:
            assert any(first <= start < end <= last for first, last in sentences), text
        total += len(spans)
    assert total > 50


def test_a_phrase_of_any_length_is_found_and_negated():
    rng = random.Random(0)
    for length in [*range(1, 40), 500]:
        phrase = " ".join(["pain", *rng.choices([*WORDS.split(), ",", "(", "/"], k=length), "rash"])
        vocabulary = ConceptVocabulary({"x": {"c": [phrase]}})
        for opening, status in (("There is ", "present"), ("There is no ", "absent")):
            (found,) = vocabulary.tag(f"{opening}{phrase.upper()}.")
            assert (found.start, found.end, found.status) == (len(opening), len(opening + phrase), status)


def test_tagging_needs_neither_torch_nor_the_hub():
    script = (
        "import sys, dloss_hf;"
        "assert dloss_hf.ConceptVocabulary.from_pretrained('chest-xray').tag('No edema.');"
        "assert not {'torch', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_negation_f1(public_data):
    assert negation_scores(public_data)["all"]["f1"] >= 97


def test_openi_f1(public_data):
    assert openi_scores(public_data, "validation")["micro"]["f1"] >= 95


def test_ct_rate_f1(public_data):
    assert ct_rate_scores(public_data, "train")["micro"]["f1"] >= 94.5
