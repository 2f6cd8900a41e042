from functools import cache

import pytest

from dloss_hf import ConceptTokenizerMap, ConceptVocabulary
from tests.targets.real_tokenizers import NAMES, SMOLLM, load

KIDNEY = ConceptVocabulary(
    {
        "kidney": {
            "cyst": ["renal cyst", "cyst of the kidney"],
            "stone": ["renal calculus"],
            "odd": ["肾☃ mass"],
        }
    }
)


@cache
def chest_map(name):
    return ConceptTokenizerMap(load(name), "chest-xray")


def every_set(token_map):
    organs = token_map.vocabulary.organs
    return {
        (organ, concept): token_map.token_ids(organ, concept) for organ in organs for concept in organs[organ]
    }


@pytest.mark.parametrize("name", NAMES)
def test_each_phrase_as_reports_write_it_holds_an_id_of_its_concept(name):
    tokenizer, token_map = load(name), chest_map(name)
    for (organ, concept), ids in every_set(token_map).items():
        phrase = token_map.vocabulary.organs[organ][concept][0]
        for text in (phrase, phrase.capitalize(), f"with {phrase}.", f"Seen. {phrase.capitalize()}"):
            assert set(ids) & set(tokenizer.encode(text)), (organ, concept, text)


@pytest.mark.parametrize("name", NAMES)
def test_distinctive_sets_hold_no_function_word(name):
    tokenizer = load(name)
    words = tokenizer.encode("the of in is are no and a with to", add_special_tokens=False)
    assert not {token for ids in every_set(chest_map(name)).values() for token in ids} & set(words)


@pytest.mark.parametrize("name", NAMES)
def test_the_papers_sets_are_every_piece_but_special_and_unknown_ones(name):
    tokenizer = load(name)
    for (organ, concept), ids in every_set(ConceptTokenizerMap(tokenizer, KIDNEY, "all")).items():
        texts = [lead + phrase for phrase in KIDNEY.organs[organ][concept] for lead in ("", " ")]
        pieces = {token for text in texts for token in tokenizer.encode(text)}
        assert set(ids) == pieces - set(tokenizer.all_special_ids)


@pytest.mark.parametrize("name", NAMES)
def test_a_shared_word_is_reported_and_left_out_of_distinctive_sets(name):
    tokenizer = load(name)
    renal = tokenizer.encode(" renal", add_special_tokens=False)[-1]
    assert ConceptTokenizerMap(tokenizer, KIDNEY, "all").shared_ids[renal] == [
        ("kidney", "cyst"),
        ("kidney", "stone"),
    ]
    assert renal not in ConceptTokenizerMap(tokenizer, KIDNEY).token_ids("kidney", "cyst")


def test_the_audit_shows_how_phrases_split(capsys):
    ConceptTokenizerMap(load(SMOLLM), KIDNEY).audit()
    assert "renal cyst:  renal|[ cyst]" in capsys.readouterr().out


@pytest.mark.parametrize("name", NAMES)
def test_a_denied_finding_holds_no_id_of_its_neighbour(name):
    denial = load(name).encode("There is no pneumothorax.")
    assert not set(denial) & set(chest_map(name).token_ids("pleura", "pleural effusion"))


@pytest.mark.parametrize("name", [SMOLLM, "FacebookAI/xlm-roberta-base"])
def test_chinese_concepts_get_pieces_that_tell_them_apart(name):
    phrases = ["气胸", "胸腔积液", "胸膜增厚", "肺结节", "肺炎", "肺不张"]
    rules = {"language": "Chinese", "negation_before": ["未见"]}
    token_map = ConceptTokenizerMap(
        load(name), ConceptVocabulary({"x": {p: [p] for p in phrases}}, rules=rules)
    )
    for phrase in phrases[1:]:
        ids = set(token_map.token_ids("x", phrase))
        assert [other for other in phrases if ids & set(load(name).encode(f"左侧{other}不大"))] == [phrase]
