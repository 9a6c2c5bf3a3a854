"""The command line, data, cache and intervals that the benchmarks share."""

import argparse
import json
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from datasets.fingerprint import Hasher
from numpy.typing import ArrayLike, NDArray

CACHE = Path.home() / ".cache" / "cb_transformers" / "benchmarks"
TRAIN_ROWS = 2000
# The training rows from here on train the judges, and no language model.
JUDGE_START = 3000


def data_parser(description: str | None, data_help: str = "a folder per data set") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help=data_help)
    parser.add_argument("--split", choices=["test", "validation"], default="test", help="tune on validation only")
    parser.add_argument("--cache", type=Path, default=CACHE)
    return parser


def time_ratio(ours: Callable[[], object], theirs: Callable[[], object], rounds: int) -> list[str]:
    """Run the two in turn, after a warm-up. Return their median seconds, and the median ratio with its quartiles."""
    seconds = np.zeros((rounds + 1, 2))
    for nth, row in enumerate(seconds):
        for side in (0, 1) if nth % 2 else (1, 0):
            start = time.perf_counter()
            (ours, theirs)[side]()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            row[side] = time.perf_counter() - start
    low, middle, high = np.percentile(seconds[1:, 0] / seconds[1:, 1], [25, 50, 75])
    return [*(f"{median:.3g}" for median in np.median(seconds[1:], axis=0)), f"{middle:.3f} ({low:.3f} to {high:.3f})"]


def read_rows(folder: Path, split: str) -> list[dict[str, str]]:
    with open(folder / f"{split}.jsonl", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def cached(cache: Path, name: str, inputs: object, build: Callable[[Path], object]) -> Path:
    """A folder that `build` has filled, now or in an earlier run with the same `inputs`."""
    folder = cache / f"{name}-{Hasher.hash(json.dumps(inputs))}"
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        partial.mkdir(parents=True, exist_ok=True)
        build(partial)
        partial.rename(folder)
    return folder


def run_folder(options: argparse.Namespace, *settings: object) -> Path:
    """Where a run keeps its models, named after the settings that were given. Only `--reuse` keeps the last run's."""
    folder = options.cache / "-".join(str(part).replace("/", "-") for part in settings if part is not None)
    if not options.reuse:
        shutil.rmtree(folder, ignore_errors=True)
    return folder


def interval(*columns: ArrayLike, statistic: Callable[..., float] = float, digits: int = 3) -> str:
    """`statistic` of the columns' means, with a paired 95% bootstrap interval."""
    table = np.array(columns, dtype=float)
    generator = np.random.default_rng(0)
    draws = [
        statistic(*table[:, generator.integers(table.shape[1], size=table.shape[1])].mean(1)) for _ in range(2000)
    ]
    low, high = np.percentile(draws, [2.5, 97.5])
    return f"{statistic(*table.mean(1)):.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def mean_gap(gaps: list[NDArray[np.float64]]) -> str:
    """The mean over data sets of their rows' mean gaps, with a 95% interval."""
    mean = np.mean([gap.mean() for gap in gaps])
    margin = 1.96 * np.sqrt(sum(gap.var() / len(gap) for gap in gaps)) / len(gaps)
    return f"{mean:.2f} ({mean - margin:.2f} to {mean + margin:.2f})"


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print()
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |", flush=True)
