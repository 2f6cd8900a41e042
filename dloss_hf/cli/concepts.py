"""`dloss-hf concepts show|mine`: audit a vocabulary, or propose phrases for it."""

import argparse
import warnings
from pathlib import Path
from typing import Any

from dloss_hf.cli.parsing import CommandParser
from dloss_hf.cli.report_flags import TABLE_HELP, add_llm_flags, add_report_flags, llm_from
from dloss_hf.concepts.mention import STATUSES
from dloss_hf.concepts.vocabulary import ConceptVocabulary, as_vocabulary
from dloss_hf.files.errors import DlossError
from dloss_hf.files.outputs import check_output_file
from dloss_hf.reports.concept_survey import Texts, count_concepts, shared_phrases, write_proposals
from dloss_hf.reports.corpus import Corpus
from dloss_hf.reports.llm_concepts import group_with_llm
from dloss_hf.reports.mining import UNPLACED, group_by_spelling, mine_phrases


def _parser() -> argparse.ArgumentParser:
    parser = CommandParser(prog="dloss-hf concepts")
    actions = parser.add_subparsers(dest="action", required=True)
    show = actions.add_parser("show", help="each concept's counts in reports, its tokens and its clashes")
    mine = actions.add_parser("mine", help="propose frequent finding phrases that the vocabulary lacks")
    for action in (show, mine):
        action.add_table(f"reports: {TABLE_HELP}", required=False)
        add_report_flags(action)
    show.add_argument("--tokenizer", "--model", metavar="NAME", help="a model's folder or Hub id")
    show.add_argument("--token-sets", choices=["distinctive", "all"], default="distinctive")
    show.add_argument("--organ", help="this organ alone")
    show.add_argument("--splits", action="store_true", help="also print how each phrase splits into tokens")
    mine.add_argument("--out", required=True, metavar="F.json", help="a vocabulary to edit and load")
    mine.add_argument("--min-reports", type=int, default=3, metavar="N", help="for a phrase (default: 3)")
    mine.add_argument("--top", type=int, default=30, metavar="N", help="phrases an organ (default: 30)")
    add_llm_flags(mine)
    return parser


def run(argv: list[str]) -> None:
    flags = _parser().parse_args(argv)
    table = flags.table or flags.data
    vocabulary = as_vocabulary(flags.concepts)
    corpus = Corpus(table, flags.text_column) if table else None
    if corpus and (warning := corpus.language_warning(vocabulary)):
        warnings.warn(warning, stacklevel=1)
    (_show if flags.action == "show" else _mine)(flags, vocabulary, corpus)


def _show(flags: argparse.Namespace, vocabulary: ConceptVocabulary, corpus: Corpus | None) -> None:
    organs = [vocabulary.find_organ(flags.organ)] if flags.organ else list(vocabulary.organs)
    if flags.splits and not flags.tokenizer:
        raise DlossError("--splits needs --tokenizer.")
    tokens = _token_map(flags, vocabulary) if flags.tokenizer else None
    texts = Texts(corpus) if corpus else None
    counts = count_concepts(texts, vocabulary) if texts else None

    print(f"{vocabulary.name}" + (f", counted in {texts.used:,} reports" if texts else ""))
    width = 2 + max(len(name) for organ in organs for name in (organ, *vocabulary.organs[organ]))
    for organ in organs:
        heads = "".join(f"{status:>10}" for status in STATUSES if texts)
        print(f"\n{organ:<{width}}{heads}  {'tokens' if tokens else 'phrases'}")
        for concept, phrases in vocabulary.organs[organ].items():
            numbers = "" if counts is None else "".join(f"{counts[organ, concept, s]:>10,}" for s in STATUSES)
            listed = " ".join(map(repr, tokens.pieces(organ, concept))) if tokens else ", ".join(phrases)
            print(f"  {concept:<{width - 2}}{numbers}  {listed or 'NONE: this tokenizer cannot spell it'}")

    clashes = [
        f"{organ}: the phrase {phrase!r} is in {', '.join(names)}"
        for organ, phrase, names in shared_phrases(vocabulary)
        if organ in organs
    ]
    clashes += _token_clashes(tokens, organs) if tokens else []
    print(f"\nClashes: {len(clashes):,}", *clashes, sep="\n  ")
    if tokens and flags.splits:
        print(f"\n{tokens.audit_text(flags.organ)}")


def _token_clashes(tokens: Any, organs: list[str]) -> list[str]:
    """A liver cyst and a renal cyst are spelt alike by nature, so only different names clash."""
    shared: dict[tuple[str, ...], list[str]] = {}
    for token_id, owners in tokens.shared_ids.items():
        names = tuple(sorted({concept for organ, concept in owners if organ in organs}))
        if len(names) > 1:
            shared.setdefault(names, []).append(repr(tokens.token(token_id)))
    return [f"{', '.join(names)} share the tokens {' '.join(pieces)}" for names, pieces in shared.items()]


def _token_map(flags: argparse.Namespace, vocabulary: ConceptVocabulary) -> Any:
    from transformers import AutoTokenizer

    from dloss_hf.models.loading import loading
    from dloss_hf.targets.token_map import ConceptTokenizerMap

    with loading(flags.tokenizer):
        tokenizer = AutoTokenizer.from_pretrained(flags.tokenizer)
    return ConceptTokenizerMap(tokenizer, vocabulary, flags.token_sets)


def _mine(flags: argparse.Namespace, vocabulary: ConceptVocabulary, corpus: Corpus | None) -> None:
    if not corpus:
        raise DlossError("Give the reports to mine: dloss-hf concepts mine TABLE.")
    if min(flags.min_reports, flags.top) < 1:
        raise DlossError("--min-reports and --top must be 1 or more.")
    out = Path(flags.out)
    check_output_file(out, [corpus.table.path, flags.concepts], ".json")
    texts = Texts(corpus, training_only=True)
    with llm_from(flags) as llm:
        phrases = mine_phrases(texts, vocabulary, min_reports=flags.min_reports, top=flags.top)
        proposals = (
            group_with_llm(phrases, vocabulary, llm) if llm else group_by_spelling(phrases, vocabulary)
        )
    write_proposals(out, proposals, vocabulary)

    print(f"Mined {texts.used:,} reports; left out {texts.held_out:,} of validation and test.")
    for organ, concepts in proposals.items():
        print(organ + " (no organ was named: move these to theirs)" * (organ == UNPLACED))
        for concept, found in concepts.items():
            kind = "more for" if concept in vocabulary.organs.get(organ, ()) else "new"
            print(f"  {kind} {concept}: " + ", ".join(f"{name} ({phrases[organ][name]:,})" for name in found))
    if not proposals:
        print(f"No new finding phrase occurs in {flags.min_reports} reports or more; see --min-reports.")
    print(f"Wrote {out}. Delete what is no finding, then pass it as --concepts.")
