"""Token sets that stay informative: of each phrase, the one piece that tells it from its neighbours.

Under teacher forcing the later pieces of a word are nearly certain, so a set that holds them has a mass
near 1 whether or not the model would ever have begun the word.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain

from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.concepts.words import MARKS, UNSPACED
from dloss_hf.targets.token_text import TokenText

Concept = tuple[str, str]

_WORD = re.compile(rf"(?:[^\W_]|[{MARKS}]|{UNSPACED.pattern})+")
_FUNCTION_WORDS = frozenset(
    """a all also am an and any are as at be been but by can do for from had has have he her his if in into
    is it its may me my no non nor not of off on onto or other our out over per she so than that the their
    there these this to under up upon us was we were where which with within without
    不 无 未 非 的 和 及 或 有 见 左 右 双 两 侧 性 の と な""".split()  # noqa: SIM905
)
_MANY_CHARACTERS = 2_000
_BARE_PREFIXES = frozenset({"de", "re", "un"})
_VAGUE_WORDS = frozenset({"appearance", "area", "change", "changes", "disease", "process", "sign", "status"})
_MODIFIERS = frozenset(
    """abnormal acute bilateral chronic decreased diffuse focal high increased large left lesion limits low
    lower mild moderate multiple old poor post prior right severe size small upper wall well""".split()  # noqa: SIM905
)


def distinctive_ids(text: TokenText, vocabulary: ConceptVocabulary) -> dict[Concept, set[int]]:
    phrases = {
        (organ, concept): [words for phrase in listed if (words := _WORD.findall(phrase))]
        for organ, concepts in vocabulary.organs.items()
        for concept, listed in concepts.items()
    }
    users: dict[str, set[Concept]] = defaultdict(set)
    for concept, listed in phrases.items():
        for words in listed:
            for word in words:
                users[word.lower()].add(concept)

    typed = sorted({word for listed in phrases.values() for words in listed for word in words})
    # A tokenizer that lacks a Chinese character spells its bytes, and some of those start thousands.
    characters = list(map(chr, range(0x4E00, 0xA000))) if any(map(UNSPACED.match, typed)) else []
    uses = Counter(chain.from_iterable(text.encode_all([lead + c for c in characters for lead in ("", " ")])))
    spelled = [(word, spelling) for word in typed for spelling in _spellings(word)]
    encodings: dict[str, dict[str, list[int]]] = defaultdict(dict)
    words_that_start: dict[tuple[int, ...], set[str]] = defaultdict(set)
    words_that_go_on: dict[int, set[str]] = defaultdict(set)
    for (word, spelling), ids in zip(
        spelled, text.encode_all([spelling for _, spelling in spelled]), strict=True
    ):
        ids = [token for token in ids if text.piece(token).strip() and uses[token] < _MANY_CHARACTERS]
        encodings[word][spelling] = ids
        # Without spaces, a word's first piece goes on from the text before it, as its later ones do.
        for later in ids if UNSPACED.match(word) else ids[1:]:
            words_that_go_on[later].add(word.lower())
        for length in range(1, len(ids) + 1):
            words_that_start[tuple(ids[:length])].add(word.lower())
    organ_words = {word.lower() for word in typed if vocabulary.organ_spans(word)}

    def telling_word(words: Sequence[str], concept: Concept) -> str:
        def rank(word: str) -> tuple[bool | int, ...]:
            folded = word.lower()
            others = users[folded] - {concept}
            has_neighbour = any(organ == concept[0] for organ, _ in others)
            is_modifier = folded in _MODIFIERS or len(word) < 2 or word.isdigit()
            tier = (folded in _FUNCTION_WORDS, folded in _VAGUE_WORDS, folded in organ_words)
            return *tier, has_neighbour, is_modifier, len(others)

        return min(reversed(words), key=rank)

    taken_by: dict[int, str] = {}

    def is_vague(token: int, word: str, concept: Concept) -> bool:
        piece = text.piece(token).strip().lower()
        # "ax" would tell "hemothorax" apart, but is certain at the end of "no pneumothorax".
        is_inside_another = any(concept not in users[rival] for rival in words_that_go_on[token])
        is_letter = len(piece) < 2 and not UNSPACED.match(word)
        return is_inside_another or is_letter or piece in _BARE_PREFIXES

    def telling_piece(word: str, ids: list[int], concept: Concept) -> int | None:
        def rank(index: int) -> tuple[int, ...]:
            is_taken = concept not in users[taken_by.get(ids[index], word)]
            is_shared = any(
                concept not in users[rival] for rival in words_that_start[tuple(ids[: index + 1])]
            )
            holders = words_that_go_on[ids[index]] if UNSPACED.match(word) else ()
            rivals = sum(concept not in users[rival] for rival in holders)
            return is_vague(ids[index], word, concept), is_taken, rivals, is_shared, uses[ids[index]]

        usable = [
            index
            for index, token in enumerate(ids)
            if token not in text.special_ids and text.piece(token).strip().lower() not in _FUNCTION_WORDS
        ]
        return ids[min(usable, key=rank)] if usable else None

    # Every concept's first phrase chooses before any second one, so a rare synonym never takes its piece.
    turns = [
        (place, words, c) for c, listed in phrases.items() for place, words in enumerate(_shortest(listed))
    ]
    chosen: dict[Concept, set[int]] = {concept: set() for concept in phrases}
    for place, words, concept in sorted(turns, key=lambda turn: turn[0]):
        word = telling_word(words, concept)
        for spelling, ids in encodings[word].items():
            token = telling_piece(word.lower(), ids, concept)
            # A vague piece is better than none for a concept's main name, but not for a synonym or capitals.
            is_needed = place == 0 and (word.isupper() or not spelling.isupper())
            if token is not None and (is_needed or not is_vague(token, word, concept)):
                chosen[concept].add(token)
                taken_by.setdefault(token, word.lower())
    return chosen


def _spellings(word: str) -> list[str]:
    """In mid-sentence, and at the start of a text or a line, where SentencePiece adds no space."""
    cased = [word, word[0].upper() + word[1:]]
    if not word.isupper():
        cased.append(word.lower())
    spellings = [lead + form for form in cased for lead in (" ", "", "\n")]
    return list(dict.fromkeys([*spellings, f" {word.upper()}"]))


def _shortest(phrases: list[list[str]]) -> list[list[str]]:
    """The phrases that hold no other: "large mass" says nothing that "mass" does not."""
    folded = [frozenset(word.lower() for word in words) for words in phrases]
    return [words for words, own in zip(phrases, folded, strict=True) if not any(f < own for f in folded)]
