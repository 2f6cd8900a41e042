"""The tokenizer audit, as text and for a notebook."""

from dataclasses import dataclass

from dloss_hf.files.markup import notebook_html

_UNSPELLABLE = "NO IDS: this tokenizer cannot spell it"
_TEMPLATE = """\
<p>{{ audit.title }}. A <mark>marked</mark> piece counts towards its concept.</p>
<table>
{% for concept in audit.concepts %}
<tr><th style="text-align:left">{{ concept.name }}</th><td style="white-space:nowrap">{{ concept.size }}</td>
<td style="text-align:left;font-family:monospace">
{% for pieces in concept.phrases.values() %}
{% for piece, counts in pieces %}
{% if counts %}<mark>{{ piece }}</mark>{% else %}{{ piece }}{% endif %}{{ "" if loop.last else "|" -}}
{% endfor %}{{ "" if loop.last else "," }}
{% endfor %}
</td></tr>
{% endfor %}
</table>
<details><summary>{{ audit.shared | length }} shared ids</summary>
{% for line in audit.shared %}{{ line }}<br>{% endfor %}
</details>"""


@dataclass(frozen=True)
class AuditedConcept:
    name: str
    id_count: int
    phrases: dict[str, list[tuple[str, bool]]]  # each phrase's pieces, and whether they count

    @property
    def size(self) -> str:
        return f"{self.id_count} ids" if self.id_count else _UNSPELLABLE


@dataclass(frozen=True, repr=False)
class TokenAudit:
    title: str
    concepts: list[AuditedConcept]
    shared: list[str]  # a line for each id that several concepts use

    def __repr__(self) -> str:
        lines = [f"{self.title}. A [piece] counts towards its concept."]
        for concept in self.concepts:
            lines.append(f"{concept.name} ({concept.size})")
            for phrase, pieces in concept.phrases.items():
                split = "|".join(f"[{piece}]" if counts else piece for piece, counts in pieces)
                lines.append(f"  {phrase}: {split}")
        return "\n".join([*lines, f"{len(self.shared)} shared ids", *(f"  {line}" for line in self.shared)])

    def _repr_html_(self) -> str:
        return notebook_html(_TEMPLATE, audit=self)
