"""The sentences of a report that describe the current study."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from dloss_hf.concepts.headings import HISTORY, Heading, find_headings, opens_description
from dloss_hf.concepts.markup import PlainText
from dloss_hf.concepts.mention import NORMAL
from dloss_hf.concepts.rules import Rules
from dloss_hf.concepts.sentences import sentence_spans
from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.reports.wording import wording_for

FINDINGS, IMPRESSION = "findings", "impression"
_BLANK_LINE = re.compile(r"\n[ \t\r]*\n")
_MARKUP = re.compile(r"\A(?:[\s,*#_>\u2022\u2013-]|\(?\d{1,2}[.)](?!\d))+")
_ADVICE_STARTS = re.compile(r"[,;(]|\s(?:-|and|for which|which|so)\s", re.IGNORECASE)
_WORD = re.compile(r"[^\W_]")


class Sentence(NamedTuple):
    """`label` is the heading that opens it, such as "Liver"; it is None for a section's heading or none."""

    text: str
    section: str
    label: str | None
    opens_section: bool
    opens_paragraph: bool


def current_sentences(text: str, vocabulary: ConceptVocabulary) -> list[Sentence]:
    """The findings and the impression, without history, technique, advice, or lines about other studies.

    A heading with nothing after it gives a sentence with no text.
    """
    kept = []
    for sentence in _with_sections(PlainText(text).text, vocabulary):
        if sentence.section in (FINDINGS, IMPRESSION):
            kept.append(sentence._replace(text=_about_this_study(sentence.text, vocabulary)))
    return kept


def _with_sections(text: str, vocabulary: ConceptVocabulary) -> Iterator[Sentence]:
    rules = vocabulary.rules
    headings = find_headings(text, rules)
    # MIMIC-CXR heads the whole page "FINAL REPORT", so it is the last such heading that counts.
    findings_at = max((heading.start for heading in headings if heading.section == FINDINGS), default=-1)
    waiting = headings[::-1]
    section, described, previous_end, has_body = FINDINGS, FINDINGS, 0, False
    for start, end in sentence_spans(text, rules):
        opens_paragraph = bool(_BLANK_LINE.search(text, previous_end, start))
        previous_end = end
        heading: Heading | None = None
        while waiting and waiting[-1].start < end:
            heading = waiting.pop()
        body = " ".join(_MARKUP.sub("", text[max(start, heading.end) if heading else start : end]).split())
        if heading and heading.section:
            section, has_body = heading.section, False
            described = section if section in (FINDINGS, IMPRESSION) else described
        elif section != described and start > findings_at:
            # Findings often follow another section with no heading of their own.
            is_labelled = heading and (has_body or vocabulary.organ_spans(heading.name))
            if is_labelled or (
                has_body and (opens_paragraph or _resumes_findings(body, section, vocabulary))
            ):
                section = described
        has_body = has_body or bool(body)
        label = heading.name if heading and not heading.section else None
        yield Sentence(body, section, label, bool(heading and heading.section), opens_paragraph)


def _resumes_findings(sentence: str, section: str, vocabulary: ConceptVocabulary) -> bool:
    if section in ("technique", "comparison"):
        return bool(vocabulary.tag(sentence))
    if section != HISTORY:
        return False
    # A history may list diseases too, but it does not describe organs.
    concepts = {mention.concept for mention in vocabulary.tag(sentence)}
    rules = vocabulary.rules
    return NORMAL in concepts or (bool(concepts) and opens_description(rules.words(sentence), rules))


def _about_this_study(sentence: str, vocabulary: ConceptVocabulary) -> str:
    rules = vocabulary.rules
    wording = wording_for(rules)
    words = rules.words(sentence)
    if not _WORD.search(sentence) or tuple(word for word in words if word != ".") in wording.placeholders:
        # "None" after a label is an answer; the caller sees the label.
        return sentence if words[:1] == ("none",) else ""
    if wording.earlier_study.find(words) and not wording.this_study.find(words):
        return ""
    if wording.procedure.find(words) and not _describes(sentence, words, vocabulary):
        return ""
    if wording.advice.find(words):
        return "" if words[0] == "if" else _before_advice(sentence, rules)
    return sentence


def _describes(sentence: str, words: tuple[str, ...], vocabulary: ConceptVocabulary) -> bool:
    wording = wording_for(vocabulary.rules)
    if "protocol" in words or {"communicated", "discussed", "notified"}.intersection(words):
        return False
    is_comparing = not {"compared", "comparison"}.isdisjoint(words) and "made" not in words
    names_organ = is_comparing and vocabulary.organ_spans(sentence)
    return bool(names_organ or wording.abnormal.find(words) or vocabulary.tag(sentence))


def _before_advice(sentence: str, rules: Rules) -> str:
    """What comes before the clause that advises: "A cyst, follow-up is advised" keeps "A cyst."."""
    advice = wording_for(rules).advice
    start = kept = 0
    for cut in [*_ADVICE_STARTS.finditer(sentence), None]:
        if advice.find(rules.words(sentence[start : cut.start() if cut else None])):
            break
        if cut is None:
            return sentence
        start, kept = cut.end(), cut.start()
    return f"{sentence[:kept].rstrip(' ,;')}." if kept else ""
