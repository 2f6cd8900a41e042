"""What makes the commands' flags alike."""

import argparse
from collections.abc import Iterable
from typing import Any

CONCEPTS_HELP = "chest-xray, chest-ct, abdominal-ct, a path or a Hub id"


class CommandParser(argparse.ArgumentParser):
    """Reads `--id_column` as `--id-column`, as Transformers' own parser does for `train`."""

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        return super().parse_known_args([_with_hyphens(word) for word in args or ()], namespace)

    def add_table(self, description: str, *, required: bool = True) -> None:
        """Its path is then `flags.table or flags.data`."""
        either = self.add_mutually_exclusive_group(required=required)
        either.add_argument("table", nargs="?", metavar="TABLE", help=description)
        either.add_argument("--data", metavar="TABLE", help="the same, as `train` spells it")


def _with_hyphens(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word
