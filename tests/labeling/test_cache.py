import os
import pickle
import sqlite3
from contextlib import closing

import pytest
from diskcache.core import MODE_PICKLE

from cb_transformers.labeling import cache


def folder():
    return cache.cached_assets_path("cb_transformers") / "answers"


def run(items, answer=lambda item: item * 2, batch_size=10):
    """The answers, and the items that had to be computed."""
    computed = []

    def compute(batch):
        computed.extend(batch)
        return list(map(answer, batch))

    return cache.cached_map(compute, items, identity="test", batch_size=batch_size, task="Testing"), computed


def test_the_cache_is_its_owners_alone_and_holds_no_input():
    run(["a private text"], len)
    assert run(["a private text"], len) == ([14], [])
    assert {path.stat().st_mode & 0o077 for path in [folder(), *folder().iterdir()]} == {0}
    assert not any(b"private" in path.read_bytes() for path in folder().iterdir())


def test_a_cache_that_is_off_is_neither_read_nor_written(monkeypatch):
    run([1])
    before = (folder() / "cache.db").read_bytes()
    monkeypatch.setenv("CB_TRANSFORMERS_DISABLE_CACHE", "true")
    assert run([1, 2, 2]) == ([2, 4, 4], [1, 2])
    assert (folder() / "cache.db").read_bytes() == before


def test_past_its_size_the_oldest_answers_go_and_the_run_loses_none(monkeypatch):
    monkeypatch.setenv("CB_TRANSFORMERS_CACHE_SIZE", "200kb")
    long = "{:<4000}".format
    run([-1], long)
    answers, computed = run(range(200), long)
    assert answers == list(map(long, range(200)))
    assert 100_000 < (folder() / "cache.db").stat().st_size <= 200_000
    assert run([-1, computed[-1]], long)[1] == [-1]
    monkeypatch.setenv("CB_TRANSFORMERS_CACHE_SIZE", "lots")
    with pytest.raises(ValueError, match=r"CB_TRANSFORMERS_CACHE_SIZE.*'lots'"):
        run([1])


def test_a_row_is_never_unpickled():
    run([1])
    with closing(sqlite3.connect(folder() / "cache.db")) as database, database:
        database.execute("UPDATE Cache SET mode = ?, value = ?", [MODE_PICKLE, pickle.dumps(7)])
    with pytest.raises(OSError, match="safe to delete"):
        run([1])


def test_a_damaged_cache_is_named():
    run([1])
    (folder() / "cache.db").write_text("not a database" * 100)
    with pytest.raises(OSError, match=r"answers.*safe to delete"):
        run([1])


def test_processes_that_open_and_write_at_once_all_get_the_same_answers(tmp_path):
    children = []
    for number in range(3):
        if not (child := os.fork()):
            try:
                answers = [run(range(5 * end), lambda item: os.getpid(), batch_size=1)[0] for end in range(6)]
                (tmp_path / str(number)).write_text(str(answers))
            finally:
                os._exit(0)
        children.append(child)
    for child in children:
        os.waitpid(child, 0)
    assert len({(tmp_path / str(number)).read_text() for number in range(3)}) == 1
