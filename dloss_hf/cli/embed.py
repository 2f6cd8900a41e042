"""`dloss-hf embed`: images or CT volumes to a store of frozen features."""

import argparse
import sys

from dloss_hf.cli.parsing import CommandParser
from dloss_hf.files.errors import DlossError, require
from dloss_hf.imaging.settings import PRECOMPUTED, EmbedSettings
from dloss_hf.workflows.options import given_for
from dloss_hf.workflows.presets import PRESET_NAMES, load_preset


def _parser() -> argparse.ArgumentParser:
    parser = CommandParser(
        prog="dloss-hf embed",
        description="Turn images or CT volumes into frozen features. Run it again to resume or add scans.",
    )
    parser.add_table("columns id and image, or id, volume and mask")
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="the store; datasets.load_from_disk opens it"
    )
    parser.add_argument("--preset", type=str.lower, choices=PRESET_NAMES, help="a backbone's preprocessing")
    parser.add_argument("--id-column", metavar="NAME", help="default: id, uid, study id, ...")
    parser.add_argument("--image-column", metavar="NAME", help="default: image, volume or features")
    parser.add_argument("--mask-column", metavar="NAME", help="default: mask")
    parser.add_argument("--device", help="default: the GPU if there is one")
    parser.add_argument("--skip-bad-scans", action="store_true", help="list bad scans, but end with status 0")
    parser.add_argument(
        "--replace-changed", action="store_true", help="redo the ids whose files have changed"
    )
    parser.add_argument("--trust-remote-code", action="store_true", help="run a Hub model's own code")
    parser.add_settings(EmbedSettings, "encoder and preprocessing")
    return parser


def run(argv: list[str]) -> None:
    flags = _parser().parse_args(argv)
    preset = load_preset(flags.preset).settings if flags.preset else {}
    settings = EmbedSettings(**given_for(EmbedSettings, preset | vars(flags)))
    if not settings.encoder:
        raise DlossError("Name an encoder with --encoder, such as facebook/dinov2-small, or give --preset.")

    from dloss_hf.workflows.embed.table import read_scans

    scans, without_file = read_scans(
        flags.table or flags.data,
        id_column=flags.id_column,
        image_column=flags.image_column,
        mask_column=flags.mask_column,
        precomputed=settings.encoder == PRECOMPUTED,
    )

    from dloss_hf.imaging.embedder import Embedder
    from dloss_hf.workflows.embed.job import check_settings_apply, embed_missing

    check_settings_apply(vars(flags), settings, scans)
    embedder = Embedder(settings, device=flags.device, trust_remote_code=flags.trust_remote_code)
    result = embed_missing(scans, embedder, flags.out, replace_changed=flags.replace_changed)
    skipped = f" Rows with no file, skipped: {without_file:,}." if without_file else ""
    print(result.summary() + skipped)
    require(flags.skip_bad_scans or not result.failures, result.describe_failures())
    for message in result.failures.values():
        print(f"Skipped {message}", file=sys.stderr)
