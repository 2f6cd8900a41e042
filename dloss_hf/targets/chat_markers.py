"""What a chat template writes around an answer, learnt by rendering a made-up conversation."""

import os
import re
from dataclasses import dataclass, replace
from typing import Any

from dloss_hf.targets.token_text import TokenText

# Private-use characters stand in for the turns' text.
_TURNS = (("user", "\ue000"), ("assistant", "\ue001"), ("user", "\ue002"), ("assistant", "\ue003"))


@dataclass(frozen=True)
class ChatMarkers:
    stop_ids: frozenset[int]
    answer: re.Pattern[str] | None = None  # everything between a user's text and the answer
    generation_prompt: re.Pattern[str] | None = None  # the end of that alone
    user: re.Pattern[str] | None = None
    closes_answers: bool = False  # the template ends an answer with a special token
    is_users_own: bool = False  # `answer` is the user's response_template


def find_chat_markers(processing: Any, text: TokenText, response_template: str | None) -> ChatMarkers:
    tokenizer = text.tokenizer
    markers = ChatMarkers(frozenset({tokenizer.eos_token_id, tokenizer.sep_token_id} - {None}))
    if rendered := _render(processing) or _render(tokenizer):
        markers = _from_template(markers.stop_ids, text, *rendered)
    if response_template is None:
        return markers
    answer = _pattern(response_template, text)
    return replace(markers, answer=answer, generation_prompt=None, is_users_own=True)


def _render(processing: Any) -> tuple[str, str, str] | None:
    """Two exchanges; a first question with the generation prompt; and that question without it."""
    if not getattr(processing, "chat_template", None):
        return None
    for as_parts in (False, True):
        turns = [
            {"role": role, "content": [{"type": "text", "text": mark}] if as_parts else mark}
            for role, mark in _TURNS
        ]
        try:
            whole, prompted, bare = (
                processing.apply_chat_template(shown, tokenize=False, add_generation_prompt=prompt)
                for shown, prompt in ((turns, False), (turns[:1], True), (turns[:1], False))
            )
        except Exception:  # A template is free to raise anything at content in the other form.
            continue
        if all(mark in whole for _, mark in _TURNS):
            return whole, prompted, bare
    return None


def _from_template(
    stop_ids: frozenset[int], text: TokenText, whole: str, prompted: str, bare: str
) -> ChatMarkers:
    _, first_opening, between, last_opening, *_ = re.split("[\ue000-\ue003]", whole)
    # Reasoning models open the last answer, or a generated one, differently from the earlier ones.
    openings = [first_opening, last_opening]
    generation_prompt = prompted[len(_shared_start([prompted, bare])) :]
    if generation_prompt.strip():
        openings.append(prompted.partition(_TURNS[0][1])[2])
    closing = text.encode(between.strip())[:2]
    closing = [token for token in closing if text.piece(token).strip()][:1]
    closes = bool(closing) and closing[0] in text.special_ids - {text.tokenizer.unk_token_id}
    if closes:
        stop_ids |= {closing[0]}
        between = between.replace(text.piece(closing[0]).strip(), "", 1)
    return ChatMarkers(
        stop_ids=stop_ids,
        answer=_pattern(_shared_start(openings), text),
        generation_prompt=_pattern(generation_prompt, text),
        user=_pattern(between, text),
        closes_answers=closes,
    )


def _pattern(marker: str, text: TokenText) -> re.Pattern[str] | None:
    """Matches `marker` as the tokenizer gives it back, however it is spaced, and the line break after it."""
    characters = "".join("".join(text.pieces(text.encode(marker))).split())
    if not characters:
        return None
    trailing = marker[len(marker.rstrip()) :]
    return re.compile(r"\s*".join(map(re.escape, characters)) + (rf"\s{{0,{len(trailing)}}}"))


def _shared_start(texts: list[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071
