"""HTML in which users' text stays text."""

from typing import Any

from jinja2 import Environment, StrictUndefined

TEMPLATES = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)


def notebook_html(template: str, **values: Any) -> str:
    """`template` with `values` escaped. Its styles must be inline: Jupyter drops a style sheet."""
    body = TEMPLATES.from_string(template).render(values)
    # Without these classes, Jupyter would typeset any text between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'
