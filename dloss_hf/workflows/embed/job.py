"""Embedding the scans that a feature store lacks."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from dloss_hf.data.image_checks import listed_failures
from dloss_hf.files.errors import DlossError
from dloss_hf.files.progress import progress_if_slow, with_progress
from dloss_hf.files.table_cells import fold_name, shown_cell
from dloss_hf.imaging.checksums import CHECKSUM_FILE, Checksums
from dloss_hf.imaging.embedder import Embedder
from dloss_hf.imaging.masks import ORGAN_CLASSES
from dloss_hf.imaging.scans import Scan
from dloss_hf.imaging.settings import PACKAGED_ENCODERS, PRECOMPUTED, EmbedSettings
from dloss_hf.imaging.store import FeatureStore, StoreWriter, is_store, leftovers, remove_scans, write_index
from dloss_hf.imaging.volumes import is_volume
from dloss_hf.workflows.options import refuse_unused

_LOCK_FILE = ".embed.lock"
# So many failures before any success point to the settings, not to the scans.
_HOPELESS = 50


@dataclass
class EmbedResult:
    store: FeatureStore
    embedded: int = 0
    reused: int = 0
    failures: dict[Scan, str] = field(default_factory=dict)  # each message names the row and the file
    absent_organs: Counter[str] = field(default_factory=Counter)  # masked scans without the organ

    def summary(self) -> str:
        text = f"Embedded {self.embedded:,} scans, and {self.reused:,} were already done. "
        text += f"{self.store.path} has {len(self.store):,} rows."
        if self.absent_organs:
            counts = ", ".join(f"{organ} {count:,}" for organ, count in self.absent_organs.items())
            text += f" Organs outside their scan, which get no row: {counts}."
        return text

    def describe_failures(self) -> str:
        kept = f"The other scans are kept in {self.store.path}. Mend or remove those rows and run again."
        return f"{listed_failures(list(self.failures.values()))}\n{kept}"


def embed_missing(
    scans: Iterable[Scan], embedder: Embedder, out: str | Path, *, replace_changed: bool = False
) -> EmbedResult:
    """Add to the store in `out` the scans that it lacks. A Hub encoder loads only if there are any.

    A scan may be given more than once, as organ rows do. A bad scan goes into `failures` and stops nothing,
    unless the store would be empty. An id whose files have changed is an error, or with `replace_changed` is
    embedded again. Processes that call this together take turns, so the later ones find the work done.
    """
    out = Path(out)
    wanted = _distinct(scans, embedder.settings)
    if embedder.settings.crop == "organ" and any(is_volume(s.paths[0]) and not s.mask for s in wanted):
        warnings.warn(
            "The volumes have no masks, so each is embedded whole. Name a column of masks with "
            "--mask-column, or confirm with --crop scan.",
            stacklevel=2,
        )
    with _locked(out):
        store = FeatureStore(out) if is_store(out) else None
        if store is not None:
            stored = EmbedSettings.from_record(store.record).to_record(None)
            check_same_encoder(out, stored, embedder.settings.to_record(None))
        checksums = Checksums(out)
        digests, failures, changed = _plan(wanted, store, checksums, replace_changed)
        reused = len(wanted) - len(digests) - len(failures)
        if store is not None and (digests or embedder.is_editable):
            checksums.encoder = store.record["weights"] or checksums.encoder or embedder.record["weights"]
            check_same_encoder(out, {"weights": checksums.encoder}, embedder.record)
        if changed:
            remove_scans(out, {(scan.id, scan.organ) for scan in changed})
        checksums.save()
        embedded = _embed(digests, embedder, out, store, failures) if digests else 0
        if not embedded and not reused:
            raise DlossError(listed_failures(list(failures.values())))
        write_index(out)
        embedder.note_choice()
        store = FeatureStore(out)
    masked = [scan for scan in wanted if scan.mask and scan not in failures]
    absent = Counter(organ for scan in masked for organ in ORGAN_CLASSES if not store.has(scan.id, organ))
    return EmbedResult(store, embedded, reused, failures, absent)


def check_settings_apply(given: Mapping[str, Any], settings: EmbedSettings, scans: Sequence[Scan]) -> None:
    """`given` is what the user typed. A preset may hold more than one encoder uses."""
    if settings.encoder == PRECOMPUTED:
        refuse_unused(EmbedSettings, given, "(?!encoder|feature_dtype).*", "on ready features")
    if settings.is_function or settings.encoder in PACKAGED_ENCODERS:
        refuse_unused(EmbedSettings, given, "pooling|slice.*", "on this encoder, which pools for itself")
    if not any(is_volume(scan.paths[0]) for scan in scans):
        refuse_unused(EmbedSettings, given, "(?!encoder|feature_dtype|pooling).*", "on 2-D pictures")


def _distinct(scans: Iterable[Scan], settings: EmbedSettings) -> list[Scan]:
    """Each scan once, without what its encoder does not read."""
    first: dict[tuple[str, str], Scan] = {}
    for scan in scans:
        is_precomputed = settings.encoder == PRECOMPUTED
        uses_mask = settings.crop == "organ" and is_volume(scan.paths[0])
        scan = replace(
            scan,
            mask=scan.mask if uses_mask else None,
            organ=scan.organ if is_precomputed else "",
        )
        earlier = first.setdefault((scan.id, fold_name(scan.organ)), scan)
        if (earlier.paths, earlier.mask) != (scan.paths, scan.mask):
            raise DlossError(
                f"{scan.where}: the id {shown_cell(scan.id)} already stands for other files at "
                f"{earlier.where}. Give each scan an id of its own, or name such a column with --id-column."
            )
    distinct = list(first.values())
    volumes = [scan for scan in distinct if is_volume(scan.paths[0])]
    if any(scan.mask for scan in volumes) and (bare := next((s for s in volumes if not s.mask), None)):
        raise DlossError(
            f"{bare.where}: {bare.paths[0]} has no mask, though other volumes do. Give it one, or embed "
            "all of them whole with --crop scan."
        )
    return distinct


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    if out.exists() and not is_store(out):
        scratch = {out / _LOCK_FILE, out / CHECKSUM_FILE, *leftovers(out)}
        if (not out.is_dir() or set(out.iterdir()) - scratch) and not is_store(out):
            raise DlossError(f"{out} exists and is not a feature store. Name a new or empty folder.")
    is_new = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(out / _LOCK_FILE):
            for path in leftovers(out):
                path.unlink()
            yield
    finally:
        if not is_store(out):
            with suppress(OSError):
                (out / CHECKSUM_FILE).unlink(missing_ok=True)
                (out / _LOCK_FILE).unlink(missing_ok=True)
                if is_new:
                    out.rmdir()


def check_same_encoder(
    out: Path,
    stored: Mapping[str, Any],
    asked: Mapping[str, Any],
    fix: str = "Use its settings, or a new folder.",
) -> None:
    differences = [
        f"{'weights or code' if name == 'weights' else name} {value}, not {asked.get(name)}"
        for name, value in stored.items()
        # The first release recorded no digest of a function.
        if value != asked.get(name) and (name != "weights" or (value and asked.get(name)))
    ]
    if differences:
        raise DlossError(
            f"{out} holds features from another encoder or preprocessing: it has {'; '.join(differences)}. "
            f"{fix}"
        )


def _plan(
    scans: Sequence[Scan], store: FeatureStore | None, checksums: Checksums, replace_changed: bool
) -> tuple[dict[Scan, str], dict[Scan, str], list[Scan]]:
    """The scans to embed with their digests, those that cannot be opened, and stored ones that changed."""
    digests, failures, changed = {}, {}, []
    for scan in progress_if_slow(scans, "Checking scans"):
        stored = None if store is None else store.scans.get((scan.id, scan.organ))
        try:
            digest, has_changed = scan.digest(), checksums.has_changed(scan)
        except OSError as error:
            # Features often travel without their scans.
            if stored is None:
                file = shown_cell(Path(error.filename))
                failures[scan] = f"{scan.where}: {file} cannot be read: {error.strerror}."
            continue
        if stored is None or stored.digest != digest or has_changed:
            digests[scan] = digest
            changed += [scan] if stored else []
    if changed and not replace_changed:
        assert store is not None
        raise DlossError(
            f"{changed[0].where}: {store.path} has features for the id {shown_cell(changed[0].id)} from "
            f"other files than {changed[0].paths[0]} and its mask, if any (such rows: {len(changed):,}). "
            "Use a new folder, or run dloss-hf embed with --replace-changed."
        )
    return digests, failures, changed


def _embed(
    digests: Mapping[Scan, str],
    embedder: Embedder,
    out: Path,
    store: FeatureStore | None,
    failures: dict[Scan, str],
) -> int:
    writer = StoreWriter(out, embedder.record, None if store is None else store.width)
    embedded = 0
    try:
        for count, (scan, features) in enumerate(
            with_progress(embedder.embed(digests), "Embedding", len(digests)), 1
        ):
            try:
                if isinstance(features, DlossError):
                    raise features
                writer.add(scan.id, scan.organ, digests[scan], features)
                embedded += 1
            except DlossError as error:
                file = "" if str(scan.paths[0]) in str(error) else f" ({scan.paths[0]})"
                failures[scan] = f"{scan.where}{file}: {error}"
            if count == _HOPELESS and not embedded and store is None:
                break
    finally:
        writer.flush()
    return embedded
