"""Running a slow model over many inputs, with an estimate, a progress bar, and each answer kept as it comes."""

import hashlib
import json
import os
import random
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import diskcache
from accelerate.utils import convert_file_size_to_int
from diskcache.core import DBNAME, MODE_RAW
from huggingface_hub import cached_assets_path
from huggingface_hub.constants import ENV_VARS_TRUE_VALUES
from tqdm.auto import tqdm
from transformers.utils import logging

from ..data.batches import by_length
from ..text import duration

logger = logging.get_logger(f"transformers.{__name__}")


Item = TypeVar("Item")

OFF_VARIABLE = "CB_TRANSFORMERS_DISABLE_CACHE"
ENOUGH_FAILURES = 16
# Shorter work is not announced: a run has dozens of such steps.
LONG_SECONDS = 60

SIZE_VARIABLE, DEFAULT_SIZE = "CB_TRANSFORMERS_CACHE_SIZE", "4GB"


def cached_map(
    compute: Callable[[list[Item]], Sequence[Any]],
    items: Sequence[Item],
    *,
    identity: object,
    batch_size: int,
    task: str,
    warm_up: Callable[[], object] | None = None,
    length: Callable[[Item], int] = lambda item: len(json.dumps(item)),
    failure: Callable[[], str] = lambda: "The answer was empty.",
) -> list[Any]:
    """`compute` over `items` in batches, skipping those answered under the same `identity` in any earlier run.

    Items and answers are JSON values. Only a hash of an item is stored. An empty or NaN answer is a failure,
    and is not stored. Once most answers are failures, the run stops: each may cost money.

    Args:
        warm_up: Called once if there is work to do, and left out of the estimate.
        length: What an item costs the others in its batch.
        failure: Says why the latest failure came about.
    """
    keys = [hashlib.sha256(json.dumps([identity, item]).encode()).digest() for item in items]
    with answer_store() as store:
        answers, failed = store.look_up(keys), dict[bytes, Any]()
        due = {key: index for index, key in enumerate(keys) if key not in answers}
        indices = list(due.values())
        batches = [
            [indices[i] for i in batch]
            for batch in by_length([length(items[i]) for i in indices], most_rows=batch_size)
        ]
        # Shuffled, so that any few are typical.
        random.Random(0).shuffle(batches)
        if batches and warm_up:
            warm_up()
        for batch in _with_progress(_own_share_first(batches), task, cached=len(answers)):
            answers |= store.look_up([keys[i] for i in batch])
            if not (batch := [i for i in batch if keys[i] not in answers]):
                continue
            new = dict(zip((keys[i] for i in batch), compute([items[i] for i in batch]), strict=True))
            usable = {key: answer for key, answer in new.items() if answer != "" and answer == answer}
            answers |= usable | store.keep(usable)
            failed |= {key: answer for key, answer in new.items() if key not in usable}
            if len(failed) > max(ENOUGH_FAILURES, len(answers)):
                break
    if failed:
        report = f"{task}: no answer for {len(failed):,} of {len(failed) + len(answers):,} inputs. {failure()}"
        if len(failed) > max(ENOUGH_FAILURES, len(answers)) or not answers:
            raise ValueError(report)
        logger.warning(f"{report} They stay unknown, and the next run asks again.")
    answers |= failed
    return [answers[key] for key in keys]


def _own_share_first(batches: list[list[int]]) -> list[list[int]]:
    """The processes of a launch each do a share, and then help the others from the far end of theirs.

    They meet only in the cache, so none ever waits for another, and any of them can finish alone.
    """
    rank, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    others = [batch for nth, batch in enumerate(batches) if nth % processes != rank]
    return batches[rank::processes] + others[::-1]


def _with_progress(batches: list[list[int]], task: str, cached: int) -> Iterator[list[int]]:
    """Time a trial of a hundredth of the batches, say how long the rest will take, and then show a bar."""
    trial = max(1, min(len(batches) // 100, 10))
    start = time.perf_counter()
    yield from batches[:trial]
    if len(batches) <= trial:
        return
    done, total = sum(map(len, batches[:trial])), sum(map(len, batches))
    seconds = (time.perf_counter() - start) / done * (total - done)
    if seconds >= LONG_SECONDS:
        print(
            f"{task}: {total:,} to do and {cached:,} cached. It will take about {duration(seconds)}.", file=sys.stderr
        )
    with tqdm(total=total, initial=done, desc=task, smoothing=0, leave=seconds >= LONG_SECONDS, delay=2) as bar:
        for batch in batches[trial:]:
            yield batch
            bar.update(len(batch))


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


class NoStore(dict):
    set = dict.__setitem__

    def look_up(self, keys: Sequence[bytes]) -> dict[bytes, Any]:
        return {}

    def keep(self, answers: Mapping[bytes, Any]) -> dict[bytes, Any]:
        return {}


def answer_store() -> AbstractContextManager[Any]:
    is_off = os.environ.get(OFF_VARIABLE, "").upper() in ENV_VARS_TRUE_VALUES
    return nullcontext(NoStore()) if is_off else open_store(cached_assets_path("cb_transformers") / "answers")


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
