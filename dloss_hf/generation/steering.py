"""Steers one report, token by token, to state the chosen findings and no others. The tagger is the judge.

The model writes as it would, but gives up a word that would make its sentence wrong if it has a likely other
one. A sentence that still comes out wrong is left out of the report. For a finding that it has not stated,
a sentence is opened with one of the finding's phrases, and the model writes the rest.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

from torch import Tensor

from dloss_hf.concepts.lexicon import Concept
from dloss_hf.concepts.mention import ABSENT, NORMAL, PRESENT, Mention
from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.targets.report_targets import whole_sentences
from dloss_hf.targets.token_text import TokenText

Tokens = tuple[int, ...]
_MAY_END_SENTENCE = re.compile(r"[.!\n\N{IDEOGRAPHIC FULL STOP}]\s*$")
_LOOP_TOKENS, _LOOP_TIMES = 3, 3  # A sentence that has one run of tokens this many times is a loop.
_STARTS = 5
_KNOWN_TEXTS = 50_000
_LIKELY_OPENING = 0.001


def implied_by(finding: Concept, vocabulary: ConceptVocabulary) -> set[Concept]:
    """The wider findings that go with it, as airspace disease does with consolidation."""
    mentions = vocabulary.tag(vocabulary.organs[finding[0]][finding[1]][0], finding[0])
    return {(mention.organ, mention.concept) for mention in mentions if mention.implied}


class Wording:
    """A vocabulary as one tokenizer spells it. Reports repeat their sentences, so each is read once."""

    def __init__(self, tokenizer: Any, vocabulary: ConceptVocabulary) -> None:
        self.vocabulary, self.text = vocabulary, TokenText(tokenizer)
        self._before = self.text.encode("a.")
        self.full_stop = self._before[-1]
        self.tag = lru_cache(_KNOWN_TEXTS)(vocabulary.tag)
        self.organ_spans = lru_cache(_KNOWN_TEXTS)(vocabulary.organ_spans)
        self.is_whole = lru_cache(_KNOWN_TEXTS)(lambda text: whole_sentences(text, vocabulary) == text)
        self.openings, self.implied_by = cache(self._openings), cache(lambda one: implied_by(one, vocabulary))
        phrases = {one for named in vocabulary.organs.values() for own in named.values() for one in own}
        words = {f" {form}" for one in phrases for word in one.split() for form in (word, word.capitalize())}
        # Only these tokens can change what a sentence states.
        self.word_ends = {ids[-1] for ids in self.text.encode_all([*words]) if ids}

    def _openings(self, finding: Concept) -> list[Tokens]:
        """Its phrases, and last its name, which can stand alone."""
        phrases = [*self.vocabulary.organs[finding[0]][finding[1]], finding[1]]
        # After other text, since at the start SentencePiece spells the space as a token of its own.
        spelt = self.text.encode_all([f"a. {phrase[0].upper()}{phrase[1:]}" for phrase in phrases])
        return [tuple(ids[len(self._before) :]) for ids in spelt]


@dataclass
class _Sentence:
    finding: Concept | None = None  # the one that it was opened for
    opening: Tokens = ()
    tokens: list[int] = field(default_factory=list)
    runs: Counter[Tokens] = field(default_factory=Counter)
    # After a word that was given up or a sentence that was left out, one that names nothing makes no sense.
    must_name: bool = False


class Draft:
    """One report while it is written. `organ` is that of an organ row."""

    def __init__(
        self, wording: Wording, chosen: Sequence[Concept], organ: str | None, stops: Sequence[int]
    ) -> None:
        self._wording, self._organ, self._stops = wording, organ, stops
        self._missing = list(chosen)
        self._true = {*chosen, *(wider for finding in chosen for wider in wording.implied_by(finding))}
        self._ill_organs = {organ for organ, _ in chosen}
        self.kept: list[int] = []
        self.has_ended = self._is_looping = False
        self._kept_text = ""
        self._seen: set[str] = set()
        self._sentence = _Sentence()
        self._other_starts: list[int] | None = None  # the next best first tokens of the report

    def next_token(self, likely: list[int], logits: Tensor) -> int:
        """`likely` are the model's few likeliest tokens, the best first, and `logits` is [V]."""
        token = self._stops[0] if self._is_looping and not self._sentence.tokens else self._allowed(likely)
        if self._other_starts is None:
            self._other_starts = [
                one for one in logits.topk(_STARTS).indices.tolist() if one not in (token, *self._stops)
            ]
        if token not in self._stops:
            return self._add(token)
        text = self._text(self._sentence.tokens)
        if self._missing and text.strip() and not _MAY_END_SENTENCE.search(text):
            return self._add(self._wording.full_stop)  # Or the next finding would join this sentence.
        self.end_sentence()
        if self._seen and not self._kept_text.strip() and self._other_starts:  # All that it wrote was wrong.
            self._is_looping = False
            return self._add(self._other_starts.pop(0))
        if openings := [(finding, one) for finding in self._missing for one in self._openings(finding)]:
            # The phrase whose start the model finds likeliest or, if none is likely, the first.
            starts = logits.softmax(dim=0)[[opening[0] for _, opening in openings]]
            self._sentence = _Sentence(*openings[int(starts.clamp(min=_LIKELY_OPENING).argmax())])
            return self._add(self._sentence.opening[0])
        self.has_ended = True
        return token

    def _allowed(self, likely: list[int]) -> int:
        """The likeliest token that leaves the sentence right or, if there is none, the likeliest."""
        sentence = self._sentence
        if len(sentence.tokens) < len(sentence.opening):
            return sentence.opening[len(sentence.tokens)]
        for token in likely if len(likely) > 1 else ():
            is_telling = token in self._wording.word_ends
            mentions = self._mentions([*sentence.tokens, token]) if is_telling else ()
            if not any(map(self._is_wrong, mentions)):
                sentence.must_name |= token != likely[0]
                return token
        return likely[0]

    def _add(self, token: int) -> int:
        """Returns the token that the model is to go on from."""
        sentence = self._sentence
        sentence.tokens.append(token)
        sentence.runs[run := tuple(sentence.tokens[-_LOOP_TOKENS:])] += 1
        if sentence.runs[run] == _LOOP_TIMES:
            self.end_sentence(is_whole=False)
            return self._wording.full_stop
        is_opened = len(sentence.tokens) >= len(sentence.opening)
        if is_opened and _MAY_END_SENTENCE.search(self._wording.text.piece(token)):
            text = self._text(sentence.tokens)
            if text.endswith("\n") or self._wording.is_whole(text):
                self.end_sentence()
        return token

    def end_sentence(self, is_whole: bool = True) -> None:
        """Keeps it, or leaves it out of the report. The model goes on from it either way."""
        sentence = self._sentence
        text = self._text(sentence.tokens).strip()
        self._is_looping |= text in self._seen
        is_right = is_whole and text not in self._seen and self._is_right(sentence)
        if ":" in text:  # "No mass." may come again under another heading.
            self._seen = {seen for seen in self._seen if ":" in seen}
        self._seen.update(filter(None, [text]))
        tokens = sentence.tokens
        if sentence.finding and not is_right:
            tokens = [*self._openings(sentence.finding)[-1], self._wording.full_stop]
        elif not is_right:
            tokens = self._heading(sentence.tokens)
        self._sentence = _Sentence(must_name=not is_right)
        settled = {sentence.finding, *_stated(self._mentions(tokens))}
        self._missing = [finding for finding in self._missing if finding not in settled]
        self.kept, self._kept_text = self.kept + tokens, self._kept_text + self._text(tokens)

    def end_at_limit(self) -> None:
        """For a report that ran out of tokens. The findings that it lacks are added by name."""
        self.end_sentence(is_whole=False)
        while lacking := [finding for finding in self._missing if self._openings(finding)]:
            self._sentence = _Sentence(lacking[0])
            self.end_sentence(is_whole=False)

    def _heading(self, sentence: list[int]) -> list[int]:
        """Its start, up to a colon. It stays, or what follows would fall under another heading."""
        ends = (at + 1 for at, token in enumerate(sentence) if self._wording.text.piece(token).endswith(":"))
        heading = sentence[: next(ends, 0)]
        return [] if self._is_looping or self._mentions(heading) else heading

    def _is_right(self, sentence: _Sentence) -> bool:
        mentions = self._mentions(sentence.tokens)
        if not mentions and self._ill_organs:  # "Normal study" names no organ, and speaks of all.
            text = self._text(sentence.tokens)
            if any(one.concept == NORMAL for one in self._wording.tag(text, min(self._ill_organs))):
                return False
        if sentence.finding:
            # After an opening that it seldom wrote, a model may call the finding normal, or put it anywhere.
            named = {organ for organ, _, _ in self._wording.organ_spans(self._text(sentence.tokens))}
            named -= {mention.organ for mention in mentions if mention.concept != NORMAL}
            if named or sentence.finding not in _stated(mentions):
                return False
        return not any(map(self._is_wrong, mentions)) and bool(mentions or not sentence.must_name)

    def _is_wrong(self, mention: Mention) -> bool:
        if self._organ not in (None, mention.organ):
            return True  # That organ's own row decides what is said of it.
        if mention.concept == NORMAL:
            return mention.status == PRESENT and mention.organ in self._ill_organs
        is_true = (mention.organ, mention.concept) in self._true
        return is_true == (mention.status == ABSENT) and not mention.implied

    def _openings(self, finding: Concept) -> list[Tokens]:
        """Those that state it here, and nothing wrong."""
        read = ((opening, self._mentions(opening)) for opening in self._wording.openings(finding))
        return [
            one for one, found in read if finding in _stated(found) and not any(map(self._is_wrong, found))
        ]

    def _mentions(self, sentence: Sequence[int]) -> list[Mention]:
        """Only through a heading does the text before a sentence change what it says."""
        before = self._kept_text if ":" in self._kept_text else ""
        mentions = self._wording.tag(before + self._text(sentence), self._organ)
        return [mention for mention in mentions if mention.end > len(before)]

    def _text(self, tokens: Sequence[int]) -> str:
        return "".join(self._wording.text.pieces(tokens))


def _stated(mentions: Sequence[Mention]) -> set[Concept]:
    return {(mention.organ, mention.concept) for mention in mentions if mention.status == PRESENT}
