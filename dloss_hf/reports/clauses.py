"""A sentence cut where it turns to another organ."""

from bisect import bisect_right
from dataclasses import dataclass, field

from dloss_hf.concepts.mention import NORMAL, PRESENT, Mention
from dloss_hf.concepts.rules import FALSE_TRIGGER
from dloss_hf.concepts.segments import Segment
from dloss_hf.concepts.words import Match
from dloss_hf.reports.abnormality import Evidence
from dloss_hf.reports.parsed_sentence import ParsedSentence

# What follows these words cannot stand alone.
_DEPENDENT = ("which", "who", "because", "due", "secondary", "after", "following", "since", "to")


@dataclass
class Clause:
    """The words of a sentence from `first` up to `last`, with the organs and findings that they name."""

    first: int
    last: int
    has_verb: bool = False
    sites: list[Match] = field(default_factory=list)
    mentions: list[Mention] = field(default_factory=list)
    names_other: bool = False  # a structure that is no organ of the vocabulary
    has_unlisted_finding: bool = False  # one that the vocabulary lacks
    says_something: bool = False

    @property
    def named(self) -> list[str]:
        return list(dict.fromkeys(organ for site in self.sites for organ in site.value))

    @property
    def organs(self) -> list[str]:
        return list(dict.fromkeys([*self.named, *(mention.organ for mention in self.mentions)]))

    def absorb(self, other: "Clause") -> None:
        self.last = other.last
        self.sites += other.sites
        self.mentions += other.mentions
        self.has_verb |= other.has_verb
        self.names_other |= other.names_other
        self.has_unlisted_finding |= other.has_unlisted_finding
        self.says_something |= other.says_something


def split_clauses(parsed: ParsedSentence, evidence: Evidence) -> list[Clause]:
    """Clauses that each read the same alone as they do in the sentence."""
    segments = parsed.scopes.segments
    pieces = _pieces(parsed, evidence)
    # For each piece, the first from it on that is more than an item in a list of names.
    speakers: list[Clause | None] = [None] * (len(pieces) + 1)
    for at in reversed(range(len(pieces))):
        speakers[at] = pieces[at] if pieces[at].says_something else speakers[at + 1]
    clauses = [pieces[0]]
    organs = set(pieces[0].organs)
    for segment, piece, speaker in zip(segments[1:], pieces[1:], speakers[1:], strict=False):
        turns = bool(set(piece.organs) - organs or (piece.names_other and organs and not piece.organs))
        turns |= bool(piece.organs and len(organs) > 1 and (segment.is_new_clause or piece.has_verb))
        turns |= bool(piece.organs and len(organs) > 1 and "with" in segment.joint)
        if turns and speaker and _can_cut(parsed, clauses[-1], segment, piece, speaker):
            piece.first = _opening(parsed.words, clauses[-1].last, piece.first)
            clauses.append(piece)
            organs = set()
        else:
            clauses[-1].absorb(piece)
        organs.update(piece.organs)
    return clauses


def clause_text(parsed: ParsedSentence, clause: Clause) -> str:
    """The clause as a sentence of its own."""
    if clause.first == 0 and clause.last == len(parsed.words):
        return parsed.text
    start, end = parsed.span(clause.first, clause.last)
    text = parsed.text[start:end].rstrip(".")
    text += ")" * (text.count("(") > text.count(")"))
    return f"{text[:1].upper()}{text[1:]}."


def _opening(words: list[str], previous_end: int, first: int) -> int:
    """Where a clause starts: with "there is" or "status post", but after "but" or "except for"."""
    kept = (at for at in range(previous_end, first) if words[at] in ("there", "status"))
    return next(kept, first + (words[first] == "for" and first + 1 < len(words)))


def _pieces(parsed: ParsedSentence, evidence: Evidence) -> list[Clause]:
    segments = parsed.scopes.segments
    pieces = [Clause(segment.first, segment.last, segment.has_verb) for segment in segments]
    firsts = [piece.first for piece in pieces]

    def piece_at(word: int) -> Clause:
        return pieces[max(0, bisect_right(firsts, word) - 1)]

    for site in parsed.sites:
        piece_at(site.first).sites.append(site)
    for other in parsed.others:
        piece_at(other.first).names_other = True
    for at in evidence.words:
        # "Status post" parts two pieces, and speaks of the later one.
        holder = piece_at(at)
        index = bisect_right(firsts, at)
        (pieces[index] if holder.last <= at and index < len(pieces) else holder).has_unlisted_finding = True
    named_in: dict[str, list[int]] = {}
    for site in parsed.sites:
        for organ in site.value:
            named_in.setdefault(organ, []).append(site.first)
    for first, last, mention in parsed.mentions:
        # Wording that several organs share belongs where its organ is named, at or before its end.
        places = named_in.get(mention.organ, [])
        before = bisect_right(places, last - 1)
        is_shared = before and (places[before - 1] >= first or mention.concept == NORMAL)
        piece_at(last - 1).says_something = True
        is_here = not is_shared or mention.organ in piece_at(last - 1).named
        piece_at(last - 1 if is_here else places[before - 1]).mentions.append(mention)
    for piece, segment in zip(pieces, segments, strict=True):
        is_normal = not parsed.wording.normal.isdisjoint(parsed.words[piece.first : piece.last])
        piece.says_something |= piece.has_verb or piece.has_unlisted_finding or is_normal
        piece.says_something |= piece.names_other and "with" in segment.joint
        piece.says_something |= any(FALSE_TRIGGER not in trigger.value for trigger in segment.triggers)
    pieces[0].first = 0
    return pieces


def _can_cut(
    parsed: ParsedSentence, clause: Clause, segment: Segment, piece: Clause, speaker: Clause
) -> bool:
    if not clause.says_something or piece.first >= piece.last or not segment.joint.isdisjoint("(:/"):
        return False
    if parsed.words[piece.first] in parsed.rules.verbs and "there" not in segment.joint:
        return False  # "but shows a mass" needs the subject before it
    scope = parsed.scopes.scope_at(piece.first)
    if scope and scope.trigger.first < piece.first:
        return False  # an item of a negated or hedged list
    if "with" in segment.joint:
        return piece.says_something
    if segment.is_new_clause:
        return segment.joint.isdisjoint(_DEPENDENT)
    if clause.has_verb:
        return piece.says_something or speaker.has_verb
    last_word = Match(clause.last - 1, clause.last, None)
    if parsed.scopes.scope_at(last_word.first) is None and parsed.scopes.status(last_word) != PRESENT:
        return False  # "a, b and c are not seen"
    return piece.says_something and ("," in segment.joint or not piece.has_verb)
