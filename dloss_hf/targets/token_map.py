"""The token ids of every concept, for one tokenizer."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from dloss_hf.concepts.vocabulary import ConceptVocabulary, as_vocabulary
from dloss_hf.files.errors import DlossError
from dloss_hf.targets.distinctive import Concept, distinctive_ids
from dloss_hf.targets.token_audit import AuditedConcept, TokenAudit
from dloss_hf.targets.token_text import TokenText, require_tokenizer


class ConceptTokenizerMap:
    """Token ids per concept, for any tokenizer or processor. No set holds a special or unknown token.

    With `token_sets="distinctive"`, a phrase gives the one piece that tells it from the other concepts,
    with and without a leading space or a capital, and never a function word. With `"all"`, as in the
    paper, it gives every piece, with and without a leading space.

    ```python
    ConceptTokenizerMap(tokenizer, "chest-xray").pieces("pleura", "pneumothorax")
    ```
    """

    def __init__(
        self, tokenizer: Any, concepts: str | Path | ConceptVocabulary, token_sets: str = "distinctive"
    ) -> None:
        if token_sets not in ("distinctive", "all"):
            raise DlossError(f"token_sets must be one of distinctive, all, not {token_sets!r}.")
        self.vocabulary = as_vocabulary(concepts)
        self.token_sets = token_sets
        self._text = TokenText(require_tokenizer(tokenizer))
        choose = distinctive_ids if token_sets == "distinctive" else _every_id
        self._ids = {
            concept: tuple(sorted(ids - self._text.special_ids))
            for concept, ids in choose(self._text, self.vocabulary).items()
        }

    def token_ids(self, organ: str, concept: str) -> tuple[int, ...]:
        """Empty if the tokenizer cannot spell the concept, which then gets no target."""
        if (organ, concept) in self._ids:
            return self._ids[organ, concept]
        return self._ids[self.vocabulary.find_concept(concept, organ)]

    def pieces(self, organ: str, concept: str) -> tuple[str, ...]:
        return tuple(map(self.token, self.token_ids(organ, concept)))

    def token(self, token_id: int) -> str:
        """A token's text, with its leading space if it has one."""
        return self._text.piece(token_id)

    @property
    def shared_ids(self) -> dict[int, list[Concept]]:
        """Each id that belongs to more than one (organ, concept), with those."""
        owners = defaultdict(list)
        for concept, ids in self._ids.items():
            for token_id in ids:
                owners[token_id].append(concept)
        return {token_id: owners[token_id] for token_id in sorted(owners) if len(owners[token_id]) > 1}

    def audit(self, organ: str | None = None) -> None:
        """Print how each phrase splits, which of its pieces count, and the ids that concepts share."""
        print(self.audit_text(organ))

    def audit_text(self, organ: str | None = None) -> str:
        return repr(self.show(organ))

    def show(self, organ: str | None = None) -> TokenAudit:
        """The audit as a table, for the last line of a notebook's cell. The map alone shows every organ."""
        organs = list(self.vocabulary.organs) if organ is None else [self.vocabulary.find_organ(organ)]
        concepts = [
            AuditedConcept(
                f"{name}/{concept}",
                len(self._ids[name, concept]),
                {phrase: self._split(phrase, self._ids[name, concept]) for phrase in phrases},
            )
            for name in organs
            for concept, phrases in self.vocabulary.organs[name].items()
        ]
        shared = [
            f"{token_id} {self.token(token_id)!r}: {', '.join(map('/'.join, owners))}"
            for token_id, owners in self.shared_ids.items()
            if any(owner in organs for owner, _ in owners)
        ]
        return TokenAudit(f"{self.vocabulary.name}, {self.token_sets} pieces", concepts, shared)

    def _repr_html_(self) -> str:
        return self.show()._repr_html_()

    def _split(self, phrase: str, chosen: tuple[int, ...]) -> list[tuple[str, bool]]:
        return [(self.token(token_id), token_id in chosen) for token_id in self._text.encode(f" {phrase}")]


def _every_id(text: TokenText, vocabulary: ConceptVocabulary) -> dict[Concept, set[int]]:
    return {
        (organ, concept): {
            token_id
            for ids in text.encode_all([lead + phrase for phrase in phrases for lead in ("", " ")])
            for token_id in ids
        }
        for organ, concepts in vocabulary.organs.items()
        for concept, phrases in concepts.items()
    }
