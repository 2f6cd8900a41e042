"""TotalSegmentator's masks, as the eleven organ groups of an abdominal report."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dloss_hf.files.errors import DlossError
from dloss_hf.files.table_cells import fold_name
from dloss_hf.imaging.volumes import Volume, is_volume, load_volume

# Class names, with their ids in TotalSegmentator 2's `total` task.
ORGAN_CLASSES: dict[str, dict[str, int]] = {
    "liver": {"liver": 5},
    "gallbladder": {"gallbladder": 4},
    "spleen": {"spleen": 1},
    "pancreas": {"pancreas": 7},
    "adrenal glands": {"adrenal_gland_right": 8, "adrenal_gland_left": 9},
    "kidneys": {"kidney_right": 2, "kidney_left": 3, "kidney_cyst_left": 23, "kidney_cyst_right": 24},
    "stomach": {"stomach": 6},
    "small bowel": {"small_bowel": 18, "duodenum": 19},
    "colon": {"colon": 20},
    "urinary bladder": {"urinary_bladder": 21},
    "prostate": {"prostate": 22},
}
_ORGAN_OF = {fold_name(name): organ for organ, names in ORGAN_CLASSES.items() for name in (organ, *names)}
_LABEL = re.compile(rb'<Label\s[^>]{0,500}?Key="(\d+)"[^>]{0,500}>\s*(?:<!\[CDATA\[)?([^<\]]*)')


@dataclass(frozen=True)
class Region:
    """An organ's bounding box with its margin, and which of the box's voxels are the organ's."""

    box: tuple[slice, ...]
    inside: np.ndarray


def organ_regions(mask: Path, scan: Volume, margin: float) -> dict[str, Region]:
    """The organs in the scan. `mask` is one labelled file or a folder; `margin` is in millimetres."""
    masks = _from_folder(mask, scan) if mask.is_dir() else _from_labels(mask, scan)
    reach = np.round(margin / scan.spacing).astype(int).tolist()
    regions = {organ: _region(inside, reach) for organ, inside in masks if inside.any()}
    if not regions:
        raise DlossError(
            f"{mask} is empty: it marks none of the {len(ORGAN_CLASSES)} abdominal organs in {scan.path}. "
            "Segment the scan again, or embed it whole with --crop scan."
        )
    return regions


def class_files(folder: Path) -> dict[str, list[Path]]:
    """The files of a mask folder that belong to each organ."""
    files: dict[str, list[Path]] = {}
    for path in sorted(folder.iterdir()):
        if is_volume(path) and (organ := _organ_named_by(path)):
            files.setdefault(organ, []).append(path)
    return {organ: files[organ] for organ in ORGAN_CLASSES if organ in files}


def _organ_named_by(path: Path) -> str | None:
    return _ORGAN_OF.get(fold_name(path.name.lower().removesuffix(".gz").removesuffix(".nii")))


def _from_folder(folder: Path, scan: Volume) -> Iterator[tuple[str, np.ndarray]]:
    files = class_files(folder)
    if not files:
        raise DlossError(f"{folder} holds no file named after an organ, such as liver.nii.gz.")
    for organ, paths in files.items():
        inside = np.zeros_like(scan.voxels, dtype=bool)
        for path in paths:
            inside |= _load_mask(path, scan).voxels > 0
        yield organ, inside


def _from_labels(path: Path, scan: Volume) -> Iterator[tuple[str, np.ndarray]]:
    mask = _load_mask(path, scan)
    for organ, labels in _labels_by_organ(mask).items():
        inside = np.zeros_like(mask.voxels, dtype=bool)
        for label in labels:
            inside |= mask.voxels == label
        yield organ, inside


def _labels_by_organ(mask: Volume) -> dict[str, list[int]]:
    named = [
        (int(key), name.decode(errors="replace")) for key, name in _LABEL.findall(b"".join(mask.extensions))
    ]
    if named:
        return {
            organ: [label for label, name in named if _ORGAN_OF.get(fold_name(name)) == organ]
            for organ in ORGAN_CLASSES
        }
    top = int(mask.voxels.max())
    if top in (1, 255) and (organ := _organ_named_by(mask.path)):
        return {organ: [top]}
    if top == 1:
        raise DlossError(
            f"{mask.path} holds label 1 alone, and nothing says which organ that is. Name the file after "
            "it, such as liver.nii.gz."
        )
    return {organ: list(classes.values()) for organ, classes in ORGAN_CLASSES.items()}


def _load_mask(path: Path, scan: Volume) -> Volume:
    mask = load_volume(path)
    difference = ""
    if mask.voxels.shape != scan.voxels.shape:
        difference = f"shape {mask.voxels.shape} against {scan.voxels.shape}"
    elif (offset := mask.offset_from(scan)) > 0.1 * scan.spacing.min():
        difference = f"its voxels lie up to {offset:.1f} mm from the scan's"
    if difference:
        raise DlossError(
            f"{path} is on another grid than {scan.path}: {difference}. "
            "Check that they belong together, and resample the mask onto the scan."
        )
    labels = mask.voxels
    if labels.dtype.kind == "f":
        # A scale factor in the header leaves whole numbers slightly off.
        labels = labels.round()
    if labels.min() < 0 or (labels is not mask.voxels and np.abs(labels - mask.voxels).max() > 0.01):
        raise DlossError(
            f"{path} holds negative or fractional values, so it is no mask. Check the table's columns, "
            "and resample masks by nearest neighbour."
        )
    return Volume(path, labels, mask.affine, mask.extensions)


def _region(inside: np.ndarray, reach: list[int]) -> Region:
    box = []
    for axis in range(3):
        hits = np.flatnonzero(inside.any(axis=tuple(other for other in range(3) if other != axis)))
        box.append(slice(max(hits[0] - reach[axis], 0), hits[-1] + 1 + reach[axis]))
    return Region(tuple(box), inside[tuple(box)].copy(order="K"))
