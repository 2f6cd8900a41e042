"""A report coloured by target, for a notebook."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from dloss_hf.concepts.mention import Mention
from dloss_hf.concepts.vocabulary import ConceptVocabulary, as_vocabulary
from dloss_hf.files.markup import notebook_html
from dloss_hf.loss.config import DiagnosticLossConfig
from dloss_hf.targets.answers import Span
from dloss_hf.targets.report_targets import ReportTargets, report_targets
from dloss_hf.targets.row_columns import RowColumns

SUPPORTED, UNSUPPORTED, NO_TARGET = "supported", "unsupported", "no target"
# Where mentions overlap, the first of these gives the colour.
COLOURS = {SUPPORTED: "#a8e6cf", UNSUPPORTED: "#ffc9b5", NO_TARGET: "#e2e5ea"}

_LISTED_OPENLY = 8
_TEMPLATE = """\
{% macro mark(role, text) -%}
<mark style="background-color:{{ colours[role] }};color:#1c2430;padding:2px 0">{{ text }}</mark>
{%- endmacro %}
<p style="white-space:pre-wrap;font-size:1.15em;line-height:2">
{%- for part in parts -%}
{% set text = mark(part.role, part.text) if part.role else part.text %}
{% if part.in_clause %}<u>{{ text }}</u>{% else %}{{ text }}{% endif %}
{% if part.note %}<sub style="opacity:0.7"> {{ part.note }}</sub>{% endif %}
{%- endfor %}</p>
<div style="line-height:1.9">
{% for role, names in concepts.items() %}
{% if names | length > listed_openly %}
<details><summary>{{ mark(role, role) }} {{ names | length }} concepts</summary>
{{ names | join(", ") }}</details>
{% else %}
<div>{{ mark(role, role) }} {{ names | join(", ") or "none" }}</div>
{% endif %}
{% endfor %}
{% if parts | selectattr("in_clause") | list %}<div><u>clause</u> the words up to a stated finding</div>
{% endif %}
</div>"""


@dataclass(frozen=True)
class Part:
    """A stretch of the report that is drawn in one way."""

    text: str
    role: str | None
    in_clause: bool
    note: str  # how the tagger read the mentions that end here


@dataclass(frozen=True, repr=False)
class ReportView:
    parts: list[Part]
    concepts: dict[str, list[str]]  # each role's "organ/concept" names

    def __repr__(self) -> str:
        text = "".join(part.text + (f" [{part.note}]" if part.note else "") for part in self.parts)
        lines = [f"{role}: {', '.join(names) or 'none'}" for role, names in self.concepts.items()]
        return "\n".join([text, *lines])

    def _repr_html_(self) -> str:
        return notebook_html(
            _TEMPLATE, parts=self.parts, concepts=self.concepts, colours=COLOURS, listed_openly=_LISTED_OPENLY
        )


def show_targets(
    text: str,
    concepts: str | Path | ConceptVocabulary,
    config: DiagnosticLossConfig | None = None,
    *,
    organ: str | None = None,
) -> ReportView:
    """A report coloured by the targets that it gives. It shows as HTML in a notebook, and prints as text.

    Args:
        concepts: a bundled vocabulary's name, a path, a Hub id or a `ConceptVocabulary`.
        config: the loss settings, which decide the targets.
        organ: the one organ that the text describes, as in a row's `organ` column.

    ```python
    show_targets("Small left effusion. No pneumothorax.", "chest-xray")
    ```
    """
    vocabulary, config = as_vocabulary(concepts), config or DiagnosticLossConfig()
    organ = None if organ is None else vocabulary.find_organ(organ)
    targets = report_targets(text, RowColumns(organ=organ), vocabulary, config.target_rules)
    mentions = named_mentions(text, vocabulary, organ)
    supported, unsupported = list(targets.supported), list(targets.unsupported)
    mentioned = dict.fromkeys((mention.organ, mention.concept) for mention in mentions)
    spared = [concept for concept in mentioned if concept not in supported + unsupported]
    sides = {SUPPORTED: supported, NO_TARGET: spared, UNSUPPORTED: unsupported}
    return ReportView(
        list(_parts(text, mentions, targets, with_clauses=config.lambda_clause > 0)),
        {role: list(map("/".join, side)) for role, side in sides.items()},
    )


def named_mentions(text: str, vocabulary: ConceptVocabulary, organ: str | None = None) -> list[Mention]:
    """The mentions that have words of their own."""
    return [mention for mention in vocabulary.tag(text, organ) if not mention.implied]


def _mention_role(mention: Mention, targets: ReportTargets) -> str:
    concept = mention.organ, mention.concept
    if concept in targets.supported:
        return SUPPORTED
    within = targets.only_within.get(concept, [(mention.start, mention.end)])
    is_covered = any(start < mention.end and mention.start < end for start, end in within)
    return UNSUPPORTED if concept in targets.unsupported and is_covered else NO_TARGET


def span_role(span: Span, mentions: Sequence[Mention], targets: ReportTargets) -> str | None:
    """None where no mention reaches into the span."""
    start, end = span
    roles = {_mention_role(m, targets) for m in mentions if m.start < end and start < m.end}
    return next((role for role in COLOURS if role in roles), None)


def _parts(
    text: str, mentions: Sequence[Mention], targets: ReportTargets, with_clauses: bool
) -> Iterator[Part]:
    clauses = list(targets.clauses.values()) if with_clauses else []
    spans = [*clauses, *((mention.start, mention.end) for mention in mentions)]
    for start, end in pairwise(sorted({0, len(text), *(edge for span in spans for edge in span)})):
        notes = dict.fromkeys(_note(mention, text) for mention in mentions if mention.end == end)
        in_clause = any(first <= start < last for first, last in clauses)
        yield Part(text[start:end], span_role((start, end), mentions, targets), in_clause, "; ".join(notes))


def _note(mention: Mention, text: str) -> str:
    is_named = text[mention.start : mention.end].casefold() == mention.concept.casefold()
    return mention.status if is_named else f"{mention.concept}: {mention.status}"
