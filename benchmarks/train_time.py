"""The time and memory of `cb-transformers train` from a cold cache, beside plain fine-tuning or embedding once."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .common import TRAIN_ROWS, print_table
from .image_sets import SUBSETS
from .reason_sets import SETS, load_rows, written_concepts
from .text_sets import load_set

# The same rows, schedule and number format as the command uses.
PLAIN = """
import sys, torch
from pathlib import Path
from benchmarks.plain import our_schedule, plain_classifier
from cb_transformers.data.tokens import DEFAULT_MAX_LENGTH
from cb_transformers.labeling.languages import ENGLISH
from cb_transformers.data.holdout import hold_out

from datasets import Dataset

data = Dataset.from_json(sys.argv[1], keep_in_memory=True)
rows = hold_out(data.map(lambda row: {"label": [row["label"]]}), 0)[0].map(lambda row: {"label": row["label"][0]})
schedule = our_schedule(len(rows))
plain_classifier(Path(sys.argv[2]), ENGLISH.embedder, rows, DEFAULT_MAX_LENGTH, data.unique("label"), **schedule)
"""

# With the stock classes alone, and in batches of the size that the command uses.
EMBED = """
import sys, torch
from pathlib import Path
from PIL import Image
from transformers import AutoImageProcessor, AutoModel
from cb_transformers.labeling.embeddings import EMBEDDING_BATCH_SIZE
from cb_transformers.labeling.embeddings import DEFAULT_ENCODER

model, processor = AutoModel.from_pretrained(DEFAULT_ENCODER), AutoImageProcessor.from_pretrained(DEFAULT_ENCODER)
paths = sorted(Path(sys.argv[1]).rglob("*.jpg"))
with torch.no_grad():
    for start in range(0, len(paths), EMBEDDING_BATCH_SIZE):
        images = [Image.open(path).convert("RGB") for path in paths[start : start + EMBEDDING_BATCH_SIZE]]
        model.get_image_features(**processor(images, return_tensors="pt"))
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
    parser.add_argument("--set", default="sst2", help=f"texts, with written concepts for {SETS}; or one of {SUBSETS}")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["--out", f"{scratch}/model", "--device", "cpu"]
        if options.set in SUBSETS:
            data = str(options.data / options.set / "train")
            runs = {"embedding once": measure(scratch, "-c", EMBED, data)}
        else:
            if options.set in SETS:
                rows = load_rows(options.data, options.set, "train").select_columns(["text", "label"])
                written_concepts(options.set).save(f"{scratch}/concepts.yaml")
                flags += ["--concepts", f"{scratch}/concepts.yaml"]
            else:
                rows = load_set(options.data, options.set, "train", TRAIN_ROWS)
            rows.to_json(data := f"{scratch}/train.jsonl")
            runs = {"plain": measure(scratch, "-c", PLAIN, data, scratch)}
        [(baseline, _)] = runs.values()
        runs["ours"] = measure(scratch, "-m", "cb_transformers", "train", data, *flags)
    rows = [
        [name, f"{seconds:.0f}", f"{seconds / baseline:.2f}", f"{peak:.2f}"] for name, (seconds, peak) in runs.items()
    ]
    print_table(["run", "seconds", "ratio", "peak GiB"], rows)


if __name__ == "__main__":
    main()
