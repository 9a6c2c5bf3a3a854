"""Time and memory, beside the plain model and beside the tools that a user would otherwise use."""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch

from ..common import CACHE, print_table
from . import inference, language_training, startup, tools

MODEL_WORK = {
    "generate": inference.generate,
    "forward": inference.forward,
    "train": language_training.lora,
    "vocabulary": language_training.large_vocabulary,
}
OTHER_WORK = {
    "predict": tools.predict,
    "entailment": tools.entailment,
    "head": tools.sparse_head,
    "viral": tools.viral_training,
    "onnx": tools.onnx,
    "import": startup.importing,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="holds text/ and images/; not needed with --device cuda")
    parser.add_argument("--work", nargs="+", choices=[*MODEL_WORK, *OTHER_WORK], help="by default all that applies")
    parser.add_argument("--device", type=torch.device, default="cpu", help="cuda takes large random models")
    parser.add_argument("--onnx-python", type=Path, help="of an environment with optimum-onnx, for the peers on ONNX")
    parser.add_argument("--cache", type=Path, default=CACHE)
    options = parser.parse_args()
    work = MODEL_WORK | OTHER_WORK if options.device.type == "cpu" else MODEL_WORK
    if unknown := set(options.work or ()) - set(work):
        parser.error(f"{sorted(unknown)} run on the CPU only")
    if options.data is None and options.device.type == "cpu":
        parser.error("give the folder of data")
    print_table(["work", "ours", "theirs", "ratio (quartiles)", "check"], [])
    for name in options.work or work:
        with redirect_stdout(sys.stderr):
            rows = list(work[name](options))
        for row in rows:
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
