"""One organ's share of a list: "The liver and spleen are normal" gives "The liver is normal"."""

from typing import NamedTuple

from dloss_hf.concepts.words import Match
from dloss_hf.reports.parsed_sentence import ParsedSentence

_ADJECTIVE_ENDINGS = ("al", "ic", "iac", "ary", "ar", "ous", "bony")
_NOUNS_LIKE_ADJECTIVES = ("adrenal", "ovary")


class _Item(NamedTuple):
    first: int
    name_end: int
    last: int
    organs: list[str]


def without_other_organs(parsed: ParsedSentence, organ: str) -> str:
    """The sentence with its list of organs cut down to `organ`, or unchanged where that is not plain."""
    items = _list_naming(parsed, organ)
    own = [item for item in items if organ in item.organs]
    words, text = parsed.words, parsed.text
    if len(own) == len(items) or "between" in words[: items[0].first]:
        return text
    end = items[-1].last
    following = words[end] if end < len(words) else "."
    ends_here = not following.isalpha() or following in parsed.wording.neutral | parsed.wording.normal
    names = [text[slice(*parsed.span(item.first, item.last))] for item in own]
    if own[-1] is not items[-1]:
        name = words[own[-1].last - 1]
        if name.endswith(_ADJECTIVE_ENDINGS) and name not in _NOUNS_LIKE_ADJECTIVES:
            # "Cardiac and mediastinal contours": the noun serves every item.
            if items[-1].name_end < end:
                names[-1] += " " + text[slice(*parsed.span(items[-1].name_end, end))]
            elif ends_here:
                return text
        elif not ends_here:
            return text
    start, stop = parsed.span(items[0].first, end)
    rest = text[stop:]
    is_plural = len(names) > 1 or (
        names[0].lower().endswith("s") and not names[0].lower().endswith(("as", "us"))
    )
    verb, space, after = rest.lstrip(", ").partition(" ")
    if singular := parsed.wording.singular_verbs.get(verb.lower()):
        is_subject = not {"of", "in"}.intersection(words[: items[0].first][-2:])
        verb = verb if is_plural or not is_subject else singular.upper() if verb.isupper() else singular
        rest = f" {verb}{space}{after}"
    lead = text[:start]
    if words[own[0].first] == "both" and lead.lower().endswith("the "):
        lead = lead[: -len("the ")]
    shortened = lead + " and ".join(names) + rest
    return shortened[:1].upper() + shortened[1:] if text[:1].isupper() else shortened


def _list_naming(parsed: ParsedSentence, organ: str) -> list[_Item]:
    """The first run of names, joined by commas, "and" or "or", that holds the organ."""
    others = [Match(match.first, match.last, []) for match in parsed.others]
    run: list[_Item] = []
    for site in sorted([*parsed.sites, *others], key=lambda match: match.first):
        item = _item(parsed, site, run[-1].last if run else 0)
        between = parsed.words[run[-1].last : item.first] if run else []
        joints = [word for word in between if word != "the"]
        opening = parsed.words[max(0, run[0].first - 2) : run[0].first] if len(run) == 1 else []
        if between == [",", "the"] and not parsed.rules.prepositions.isdisjoint(opening):
            joints = []  # "In the pelvis, the bladder is full" is no list
        if not joints or not parsed.rules.list_words.issuperset(joints):
            if any(organ in listed.organs for listed in run):
                break
            run = []
        run.append(item)
    return run if any(organ in item.organs for item in run) else []


def _item(parsed: ParsedSentence, site: Match, earliest: int) -> _Item:
    words, wording = parsed.words, parsed.wording
    first, last = site.first, site.last
    while first > earliest and words[first - 1] in wording.list_modifiers:
        first -= 1
    while last < len(words) and words[last] in wording.list_nouns:
        last += 1
    return _Item(first, site.last, last, site.value)
