"""Where the answers of slow models are kept on disk, for this user alone."""

import json
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diskcache
from accelerate.utils import convert_file_size_to_int
from diskcache.core import DBNAME, MODE_RAW

SIZE_VARIABLE, DEFAULT_SIZE = "CB_TRANSFORMERS_CACHE_SIZE", "4GB"


class _JSONRows(diskcache.Disk):
    """The stock `JSONDisk` still unpickles a row that claims to be a pickle."""

    def store(self, value: Any, read: bool, key: Any = None) -> tuple[int, int, None, str]:
        return 0, MODE_RAW, None, json.dumps(value)

    def fetch(self, mode: int, filename: str | None, value: str, read: bool) -> Any:
        try:
            return json.loads(value)
        except (TypeError, ValueError) as error:
            raise sqlite3.DataError("an answer is not JSON") from error


class Store(diskcache.Cache):
    def look_up(self, keys: Sequence[bytes]) -> dict[bytes, Any]:
        with self.transact():
            return {key: answer for key in keys if (answer := self.get(key)) is not None}

    def keep(self, answers: Mapping[bytes, Any]) -> dict[bytes, Any]:
        """Return the answers that stand: where two processes met, both keep the first."""
        with self.transact():
            standing = {key: new if self.add(key, new) else self[key] for key, new in answers.items()}
        self.cull()
        return standing

    def drop_tag_index(self) -> None:
        """There is none. Opening calls this, and it alone would not wait for another process's write."""


class NoStore:
    def look_up(self, keys: Sequence[bytes]) -> dict[bytes, Any]:
        return {}

    def keep(self, answers: Mapping[bytes, Any]) -> dict[bytes, Any]:
        return {}


@contextmanager
def open_store(folder: Path) -> Iterator[Store]:
    settings: dict[str, Any] = {"size_limit": _size_limit(), "cull_limit": 0}
    # A write-ahead log and mapped memory break on a network drive, which a cluster's nodes often share.
    settings |= {"sqlite_journal_mode": "truncate", "sqlite_mmap_size": 0}
    folder.mkdir(mode=0o700, exist_ok=True)
    (folder / DBNAME).touch(mode=0o600)
    try:
        with Store(folder, timeout=600, disk=_JSONRows, **settings) as store:
            yield store
    except (sqlite3.Error, diskcache.Timeout) as error:
        raise OSError(f"Cannot use the cache {folder}: {error!r}. It is safe to delete.") from error


def _size_limit() -> int:
    size = os.environ.get(SIZE_VARIABLE) or DEFAULT_SIZE
    try:
        return convert_file_size_to_int(int(size) if size.isdecimal() else size.upper())
    except ValueError:
        raise ValueError(f"{SIZE_VARIABLE} must be a size such as 500MB or 10GB, got {size!r}.") from None
