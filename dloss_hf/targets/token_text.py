"""The text of each token, so that a character span maps to positions without encoding anything again."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from dloss_hf.files.errors import DlossError

_BROKEN = "\ufffd"  # What a token decodes to when it holds only some of a character's bytes.


def find_tokenizer(source: Any) -> Any | None:
    """`source` if it is a tokenizer, else the one that it holds, as a processor or a collator does."""
    for candidate in (source, getattr(source, "tokenizer", None)):
        if hasattr(candidate, "convert_ids_to_tokens") and hasattr(candidate, "all_special_ids"):
            return candidate
    return None


def require_tokenizer(source: Any) -> Any:
    if (tokenizer := find_tokenizer(source)) is None:
        raise DlossError(f"A Hugging Face tokenizer or processor is needed, not a {type(source).__name__}.")
    return tokenizer


def tokenizer_fingerprint(tokenizer: Any) -> str:
    return hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()[:16]


class TokenText:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self.special_ids = frozenset(tokenizer.all_special_ids) | {i for i in added if added[i].special}
        self._size = len(tokenizer)
        self._pieces: dict[int, str] = {}
        # Decoded alone, a token loses its leading space or keeps its "##". After another one it does not.
        self._anchor = self.encode("a")[-1:]
        self._anchor_length = len(self._decode(self._anchor))
        self._spaces_punctuation = " -" in "".join(map(self.piece, self.encode("a-a")))

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False)["input_ids"])

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        return list(self.tokenizer(list(texts), add_special_tokens=False)["input_ids"]) if texts else []

    def piece(self, token_id: int) -> str:
        """The token's text in mid-sentence. An id that the tokenizer lacks, such as an image's, has none."""
        if token_id not in self._pieces:
            self._pieces[token_id] = self._continuation([token_id]) if 0 <= token_id < self._size else ""
        return self._pieces[token_id]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """One text for each id. Joined, they are the decoded text."""
        known = self._pieces
        pieces = [known[token] if token in known else self.piece(token) for token in ids]
        if _BROKEN in "".join(pieces):
            self._mend_split_characters(ids, pieces)
        if self._spaces_punctuation:
            _close_up_punctuation(pieces)
        return pieces

    def _mend_split_characters(self, ids: Sequence[int], pieces: list[str]) -> None:
        """Give each character that spans several tokens to the token that completes it."""
        start, done = 0, 0
        for index, piece in enumerate(pieces):
            if _BROKEN not in piece:
                start, done = index + 1, 0
                continue
            text = self._continuation(ids[start : index + 1])
            whole = text.rstrip(_BROKEN)
            pieces[index], done = whole[done:], max(done, len(whole))
            if whole == text or index - start > 16:
                start, done = index + 1, 0

    def _continuation(self, ids: Sequence[int]) -> str:
        return self._decode([*self._anchor, *ids])[self._anchor_length :]

    def _decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def _close_up_punctuation(pieces: list[str]) -> None:
    """WordPiece forgets spacing. Restore it where the tagger needs it: "1.5 cm", "ground-glass", "a:"."""
    for index in range(1, len(pieces)):
        mark = pieces[index].strip()
        if mark not in tuple(".,:;-/'?!"):
            continue
        pieces[index] = mark
        if index + 1 < len(pieces):
            joined = pieces[index - 1][-1:] + mark + pieces[index + 1].lstrip()[:1]
            if re.fullmatch(r"\d\.\d|\w[-/']\w", joined):
                pieces[index + 1] = pieces[index + 1].lstrip()
