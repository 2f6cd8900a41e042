"""`dloss_run.json`: what `generate` needs beside the weights. It holds no report, token or data path."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from dloss_hf.files.errors import DlossError
from dloss_hf.files.versioned import read_versioned, write_versioned
from dloss_hf.workflows.train.output_folder import remove_run

RUN_FILE = "dloss_run.json"
_VERSION = 1


@dataclass(frozen=True)
class SavedRun:
    prompt: str
    columns: dict[str, str]  # the column flags that training was given
    organs: list[str]  # empty for a model that writes whole reports
    max_report_tokens: int
    dtype: str  # of the frozen weights in training
    tile_images: bool = False
    max_image_size: int = 0
    features: dict[str, Any] | None = None  # how scans become features, for a projector + decoder model

    def save(self, folder: str | Path) -> None:
        write_versioned(Path(folder, RUN_FILE), "run", _VERSION, asdict(self))

    @classmethod
    def load(cls, path: Path) -> "SavedRun":
        try:
            return cls(**read_versioned(path, "run", _VERSION))
        except TypeError as error:
            raise DlossError(f"{path} is not as `dloss-hf train` wrote it: {error}.") from error


def check_same_run(run: SavedRun, folder: Path, resume: str) -> None:
    """Refuses to go on from a checkpoint that learnt from another prompt, encoder or kind of row."""
    named = Path(resume, RUN_FILE)
    for path in [named] if named.is_file() else folder.glob(f"{PREFIX_CHECKPOINT_DIR}-*/{RUN_FILE}"):
        earlier = SavedRun.load(path)
        for name in ("prompt", "organs", "tile_images", "max_image_size", "features"):
            if getattr(earlier, name) != getattr(run, name):
                raise DlossError(
                    f"{path.parent} was trained with {name} {getattr(earlier, name)!r}, and this run has "
                    f"{getattr(run, name)!r}. Resume with the same settings, or start anew with --overwrite."
                )


class SaveRunCallback(TrainerCallback):
    """Puts the file in every checkpoint, so that `generate` can read any of them."""

    def __init__(self, run: SavedRun, *, replaces_a_run: bool) -> None:
        self._run = run
        self._replaces_a_run = replaces_a_run

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # This late, so that a run that is refused costs nobody the earlier one.
        if self._replaces_a_run and args.should_save:
            remove_run(Path(args.output_dir))
        if args.push_to_hub and args.should_save:
            # A checkpoint's upload comes before `on_save`, and takes this one.
            self._run.save(args.output_dir)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.should_save:
            self._run.save(Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"))
