"""`train --push-to-hub`: the Hub is tried before any work, and its failures are worded for a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers import TrainingArguments

from dloss_hf.files.errors import DlossError
from dloss_hf.training.hub_part import ensure_run_repository


def check_can_push(arguments: TrainingArguments) -> None:
    if arguments.push_to_hub and arguments.process_index == 0:
        with hub_failure_meaning("Run `hf auth login` and check --hub-model-id, or leave out --push-to-hub."):
            ensure_run_repository(arguments)


@contextmanager
def hub_failure_meaning(advice: str) -> Iterator[None]:
    try:
        yield
    except DlossError:
        raise
    except Exception as error:  # The client's errors share no base class across its releases.
        cause = str(error).strip().partition("\n")[0]
        raise DlossError(f"The push to the Hub failed ({type(error).__name__}: {cause}). {advice}") from error
