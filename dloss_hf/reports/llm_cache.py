"""A language model's accepted replies, kept so that a run can resume."""

import sqlite3
import threading
from pathlib import Path
from typing import Any

from dloss_hf.files.errors import DlossError


class ReplyCache:
    """An SQLite file, made on first use. Replies quote reports, so only its owner may read it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None

    def get(self, key: str) -> str | None:
        if not self.path.exists():
            return None
        found = self._run("SELECT reply FROM replies_v1 WHERE key = ?", key)
        return found[0] if found else None

    def put(self, key: str, reply: str) -> None:
        self._run("INSERT OR REPLACE INTO replies_v1 VALUES (?, ?)", key, reply)

    def close(self) -> None:
        with self._lock:
            if self._database:
                self._database.close()
                self._database = None

    def _run(self, statement: str, *values: str) -> Any:
        with self._lock:
            try:
                self._database = self._database or self._open()
                return self._database.execute(statement, values).fetchone()
            except sqlite3.Error as error:
                raise DlossError(
                    f"The cache {self.path} cannot be used: {error}. Name another file with --llm-cache."
                ) from error

    def _open(self) -> sqlite3.Connection:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not self.path.exists():
            self.path.touch(mode=0o600)
        database = sqlite3.connect(self.path, isolation_level=None, check_same_thread=False)
        database.execute("CREATE TABLE IF NOT EXISTS replies_v1 (key TEXT PRIMARY KEY, reply TEXT NOT NULL)")
        return database
