"""The time and memory of `cb-transformers train` from a cold cache of scores, beside plain fine-tuning."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .common import TRAIN_ROWS, print_table
from .text_sets import load_set

# The same rows, schedule and number format as the command uses.
PLAIN = """
import sys, torch
from pathlib import Path
from benchmarks.plain import plain_classifier
from cb_transformers.cli.models import DEFAULT_MAX_LENGTH
from cb_transformers.cli.texts import DEFAULT_BACKBONE
from cb_transformers.data.holdout import hold_out
from cb_transformers.training.schedule import default_schedule
from datasets import Dataset

data = Dataset.from_json(sys.argv[1], keep_in_memory=True)
rows = hold_out(data.map(lambda row: {"label": [row["label"]]}), 0)[0].map(lambda row: {"label": row["label"][0]})
schedule = default_schedule(len(rows), torch.device("cpu"))
plain_classifier(Path(sys.argv[2]), DEFAULT_BACKBONE, rows, DEFAULT_MAX_LENGTH, data.unique("label"), **schedule)
"""


def measure(scratch: str, *arguments: str) -> tuple[float, float]:
    """The seconds and the peak GiB of a new Python process."""
    start = time.perf_counter()
    environment = os.environ | {"HF_ASSETS_CACHE": scratch, "HF_DATASETS_CACHE": scratch}
    with subprocess.Popen([sys.executable, *arguments], stdout=sys.stderr, env=environment) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"The run failed with status {status}.")
    return time.perf_counter() - start, usage.ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder per data set")
    parser.add_argument("--set", default="sst2")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        load_set(options.data, options.set, "train", TRAIN_ROWS).to_json(file := f"{scratch}/train.jsonl")
        plain = measure(scratch, "-c", PLAIN, file, scratch)
        ours = measure(scratch, "-m", "cb_transformers", "train", file, "--out", f"{scratch}/model", "--device", "cpu")
    rows = [
        [name, f"{seconds:.0f}", f"{seconds / plain[0]:.2f}", f"{memory:.2f}"]
        for name, (seconds, memory) in (("plain", plain), ("ours", ours))
    ]
    print_table(["run", "seconds", "times plain", "peak GiB"], rows)


if __name__ == "__main__":
    main()
