"""The paper's six set-ups, as plain settings under the flags' names."""

from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import yaml

from dloss_hf.files.errors import DlossError, did_you_mean

PRESET_NAMES = ("merlin", "fvlm", "hlip", "btb3d", "spectre", "radfm")


@dataclass(frozen=True)
class Preset:
    """Settings by where they come from: the paper, the backbone's own repository, or this project."""

    name: str
    paper: dict[str, Any]
    upstream: dict[str, Any]
    ours: dict[str, Any]
    feature_shape: list[int]  # [vectors, width] of a typical scan; training takes the real one from the store

    @property
    def settings(self) -> dict[str, Any]:
        """What a run starts from. A YAML file and flags override these."""
        return {**self.ours, **self.upstream, **self.paper}


def load_preset(name: str) -> Preset:
    key = name.strip().lower()
    if key not in PRESET_NAMES:
        raise DlossError(f"There is no preset {name!r}.{did_you_mean(name, PRESET_NAMES)}")
    content = yaml.safe_load(files(__package__).joinpath("presets.yaml").read_bytes())
    shared, own = content["all"], content[key]
    sources = {source: {**shared.get(source, {}), **own[source]} for source in ("paper", "upstream", "ours")}
    return Preset(key, feature_shape=own["feature_shape"], **sources)
