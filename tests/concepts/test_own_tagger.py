import pickle
from types import SimpleNamespace

import pytest

from dloss_hf import ConceptVocabulary, DlossError
from tests.concepts.reading import bundled, findings

FIELDS = {"organ": "Lungs", "concept": "Edema", "start": 0, "end": 3, "status": "uncertain"}


def doubtful_edema(text):
    return [FIELDS]


def with_tagger(tagger):
    return bundled("chest-xray").extend(tagger=tagger)


@pytest.mark.parametrize("mention", [FIELDS, tuple(FIELDS.values()), SimpleNamespace(**FIELDS)])
def test_a_function_replaces_the_rules(mention):
    vocabulary = with_tagger(lambda text: iter([mention]))
    assert findings(vocabulary, "No effusion.") == "?edema"
    assert vocabulary.language_warning(["Kein Erguss."]) is None


def test_a_function_can_wrap_the_rules():
    rules = bundled("chest-xray")
    assert with_tagger(rules.tag).tag("Consolidation.") == rules.tag("Consolidation.")


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "must return a list"),
        (FIELDS, "must return a list"),
        (["edema"], "needs organ, concept, start, end, status"),
        ([{**FIELDS, "status": "negated"}], "'negated'"),
        ([{**FIELDS, "end": 99}], "span 0 to 99"),
        ([{**FIELDS, "concept": "edemma"}], "nearest valid name is 'edema'"),
    ],
)
def test_a_bad_result_is_refused(result, message):
    with pytest.raises(DlossError, match=message):
        with_tagger(lambda text: result).tag("No effusion.")


def test_pickling_keeps_the_function():
    assert findings(pickle.loads(pickle.dumps(with_tagger(doubtful_edema))), "No effusion.") == "?edema"


def test_a_saved_vocabulary_never_falls_back_to_the_rules_in_silence(tmp_path):
    vocabulary = with_tagger(doubtful_edema)
    vocabulary.save_pretrained(tmp_path)
    with pytest.raises(DlossError, match="its own tagger, doubtful_edema"):
        ConceptVocabulary.from_pretrained(tmp_path)
    assert ConceptVocabulary.from_pretrained(tmp_path, tagger=doubtful_edema) == vocabulary
    assert vocabulary.fingerprint() != bundled("chest-xray").fingerprint()
