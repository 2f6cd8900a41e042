"""A report without the markup that hospital systems, spreadsheets and language models leave in it."""

import html
import re
from bisect import bisect_right

_ATTRIBUTES = r"""(?:\s+[\w:-]+\s*=\s*(?:\\?"[^"<>]*"|'[^'<>]*'|[^\s"'<>]+))*\s*/?"""
_BLOCKS = "br|hr|p|paragraph|div|h[1-6]|li|item|[uod]l|d[dt]|list|table|tbody|thead|t[rdh]|pre|blockquote"
_INLINE = "a|b|i|u|em|strong|span|font|mark|small|big|su[bp]|ins|abbr|code|tt|wbr|content"
_SECTIONS = "indications?|history|comparison|technique|findings|impression"
_MARKUP = re.compile(
    rf"""(?P<blocks>(?:<\s?/?(?:{_BLOCKS}){_ATTRIBUTES}>\s*)+)
    |<(?P<section>{_SECTIONS}){_ATTRIBUTES}>
    |(?P<nothing>
        </?(?:{_INLINE}){_ATTRIBUTES}> | <(?:style|script|title)\b[^<]* | <!\[CDATA\[ | \]\]> | <[!?][^<>]*>
        | (?-i:\\(?:[HN]|\.(?:fi|nf|(?:in|ti)\ ?[+-]?\d*))\\)
        | (?<![\w*])\*{{1,3}}(?=[^\s*]) | (?<=[^\s*])\*{{1,3}}(?![\d*]) | `
        | (?<!\w)_{{1,2}}(?=[^\W_]) | (?<=[^\s_])_{{1,2}}(?!\w)
        | \\(?=[-*_.\#()\[\]"'](?![a-z]{{2}}[ +\d]*\\))
    )
    |(?P<placeholder>\[\*\*[^\[\]]{{0,100}}\*\*\])
    |(?P<line></[a-z][\w:.-]*> | \\\.(?:br|ce|sp\ ?\d*)\\ | (?<=[^\s(])~(?=[a-z~]) | (?<=~)~ | [\v\x85])
    |(?P<space><[a-z][\w:.-]*{_ATTRIBUTES}> | \\\.sk\ ?\d*\\)
    |(?P<entity>&(?:\#\d{{1,7}};|\#x[\da-f]{{1,6}};|[a-z]{{2,8}}\d{{0,2}};|nbsp))
    |(?-i:\\X(?P<bytes>(?:[\dA-Fa-f]{{2}})+)\\ | \\(?P<hl7>[FSTRE])\\ | \\{{1,2}}(?P<escape>[nrt]))
    |(?:_x|\\u|\\x)(?P<code>(?<=_x)[\da-f]{{4}}_|(?<=u)[\da-f]{{4}}|(?<=\\x)[\da-f]{{2}})""",
    re.IGNORECASE | re.VERBOSE,
)
_RTF = re.compile(
    r"""(?P<line>\\(?:par|line|row)\b\ ?\r?\n?) | \\'(?P<bytes>[\da-f]{2}) | (?P<space>\\(?:tab\b|cell\b|~))
    |(?P<nothing>\{\\(?:\*|fonttbl|colortbl|stylesheet)(?:[^{}]|\{[^{}]*\})*\}
        | \\[a-z]+-?\d*\ ? | [{}\r\n])""",
    re.VERBOSE,
)
_MAY_HOLD_MARKUP = re.compile(r"[<&\\*_`~\]\v\x85]")
_FIXED = {"nothing": "", "line": "\n", "space": " ", "placeholder": "___"}
_ESCAPED = dict(zip("nrtFSTRE", "\n\r\t|^&~\\", strict=True))
_LAYERS = 3  # "&amp;lt;br&amp;gt;" is a line break that was escaped twice


class PlainText:
    """`text` is the report as a reader sees it, and `span` leads from there back to the report as written."""

    def __init__(self, written: str) -> None:
        self.text = written
        # For each layer of markup, its replacements: start and end afterwards, start and end before.
        self._layers: list[list[tuple[int, int, int, int]]] = []
        if written.lstrip().startswith("{\\rtf"):
            self._replace(_RTF)
        while len(self._layers) < _LAYERS and _MAY_HOLD_MARKUP.search(self.text) and self._replace(_MARKUP):
            pass

    def span(self, start: int, end: int) -> tuple[int, int]:
        """Where `text[start:end]` stands in the report as written."""
        for edits in reversed(self._layers):
            start, end = _source(edits, start)[0], _source(edits, end - 1)[1]
        return start, end

    def _replace(self, markup: re.Pattern[str]) -> bool:
        edits = [(0, 0, 0, 0)]

        def replacement(match: re.Match[str]) -> str:
            shown = _shown_as(match)
            start = edits[-1][1] + match.start() - edits[-1][3]
            edits.append((start, start + len(shown), *match.span()))
            return shown

        self.text, count = markup.subn(replacement, self.text)
        if count:
            self._layers.append(edits)
        return count > 0


def _source(edits: list[tuple[int, int, int, int]], at: int) -> tuple[int, int]:
    """The span that the character at `at` came from."""
    _, end, old_start, old_end = edits[bisect_right(edits, at, key=lambda edit: edit[0]) - 1]
    return (old_start, old_end) if at < end else (old_end + at - end, old_end + at - end + 1)


def _shown_as(match: re.Match[str]) -> str:
    kind = str(match.lastgroup)
    value = match[kind]
    if kind == "blocks":
        tags = re.findall(r"<\s?(/?[a-z]+)", value.lower())
        if {"td", "th", "/td", "/th"}.issuperset(tags):
            return " | "
        if "li" in tags or "item" in tags:
            return "\n- "
        return "\n" if tags.count("br") < 2 and {"/p", "/paragraph", "p", "h"}.isdisjoint(tags) else "\n\n"
    if kind == "section":
        return f"\n\n{value}: "
    if kind == "entity":
        return html.unescape(value.lower() if value.isupper() else value).replace("\xa0", " ")
    if kind == "bytes":
        return bytes.fromhex(value).decode("latin-1")
    if kind == "code":
        return chr(int(value.rstrip("_"), 16))
    return _FIXED[kind] if kind in _FIXED else _ESCAPED[value]
