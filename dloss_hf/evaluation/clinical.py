"""GREEN and RadGraph-F1 ("complete"), through RadEval. It is imported only when one is asked for."""

import logging
import multiprocessing
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

import numpy as np

from dloss_hf.evaluation.overlap import Pair, is_empty
from dloss_hf.evaluation.statistics import with_row_count
from dloss_hf.files.errors import DlossError, import_extra
from dloss_hf.files.progress import progress_if_slow
from dloss_hf.files.table_cells import UNSPACED_LETTER

# Our name: RadEval's name, the key of its result, and the Hub repository of its weights.
CLINICAL_METRICS = {
    "green": ("green", "green", "StanfordAIMI/GREEN-radllama2-7b"),
    "radgraph_f1": ("radgraph", "radgraph_complete", "StanfordAIMI/RRG_scorers"),
}
# RadEval reports no progress inside a call, and keeps every annotation until the call ends.
_PAIRS_PER_CALL = 1024


def _load_judge(metric: str) -> Any:
    name, _, weights = CLINICAL_METRICS[metric]
    with _contained():
        radeval = import_extra("radeval", "clinical")
        # RadEval 2.2.1's copy of RadGraph imports itself under the package's former spelling.
        sys.modules.setdefault("RadEval", radeval)
        try:
            return radeval.RadEval(metrics=[name], per_sample=True, show_progress=False)
        except Exception as error:  # RadEval raises plain Exception for a failed download
            reason = str(error).strip().partition("\n")[0]
            raise DlossError(
                f"RadEval could not load {name} ({type(error).__name__}: {reason}). "
                "Install the 'clinical' extra, and run once with network access, "
                f"so that the weights in {weights} are cached."
            ) from error


def clinical_statistics(metric: str, pairs: Sequence[Pair], trust_remote_code: bool) -> np.ndarray:
    """`pairs` hold the text as it was written. An empty prediction scores 0 and is not sent to the judge."""
    if sum(bool(re.search(UNSPACED_LETTER, reference)) for reference, _ in pairs) > len(pairs) / 2:
        raise DlossError("Its model reads English, and these references are in a script without spaces.")
    if metric == "green" and not trust_remote_code:
        raise DlossError(
            f"RadEval lets {CLINICAL_METRICS[metric][2]} run its own Python code. If you trust that "
            "repository, add --trust-remote-code (trust_remote_code=True)."
        )
    judge = _load_judge(metric)
    written = [index for index, (_, prediction) in enumerate(pairs) if not is_empty(prediction)]
    scores = np.zeros(len(pairs))
    for start in progress_if_slow(range(0, len(written), _PAIRS_PER_CALL), metric):
        chunk = written[start : start + _PAIRS_PER_CALL]
        scores[chunk] = _judged(judge, metric, [pairs[index] for index in chunk])
    return with_row_count(scores)


def _judged(judge: Any, metric: str, pairs: Sequence[Pair]) -> np.ndarray:
    try:
        with _contained():
            result = judge(refs=[pair[0] for pair in pairs], hyps=[pair[1] for pair in pairs])
    except Exception as error:
        # Its message may quote a report, so only the kind of error is passed on.
        raise DlossError(
            f"RadEval stopped with {type(error).__name__} while it computed {metric}."
        ) from error
    scores = np.array(result[CLINICAL_METRICS[metric][1]], dtype=float)
    usable = int(np.isfinite(scores).sum())
    if scores.shape != (len(pairs),) or usable != len(pairs):
        raise DlossError(f"RadEval gave {usable} usable {metric} scores for {len(pairs)} reports.")
    return scores


@contextmanager
def _contained() -> Iterator[None]:
    """RadEval prints to standard output, and changes settings that a training run depends on."""
    start_method = multiprocessing.get_start_method(allow_none=True)
    transformers_log = logging.getLogger("transformers")
    level = transformers_log.level or logging.WARNING  # which is what importing transformers sets
    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            yield
    finally:
        multiprocessing.set_start_method(start_method, force=True)
        transformers_log.setLevel(level)
