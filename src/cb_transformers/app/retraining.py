"""Running `cb-transformers train` in a process of its own, which can be ended at any moment."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# A line of tqdm's. The Trainer's own bar has no title.
PROGRESS = re.compile(r"(?:(?P<step>[A-Z][\w ]+): )? *(?P<percent>\d+)%\|")


class Retraining:
    """`options` are those of `train`. The model is saved as `out`, within the empty `folder`."""

    def __init__(self, data: str, folder: Path, options: Mapping[str, Any]) -> None:
        self.out, self._summary = folder / "model", folder / "summary.txt"
        self.step, self.is_cancelled = "Starting", False
        self.percent: int | None = None
        flags = [
            f"--{name.replace('_', '-')}={each}"
            for name, value in {**options, "out": self.out}.items()
            for each in (value if isinstance(value, list | tuple) else [value])
            if each is not None
        ]
        with self._summary.open("wb") as summary:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "cb_transformers", "train", *flags, "--", data],
                stdin=subprocess.DEVNULL,
                stdout=summary,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
                env=os.environ | {"PYTHONIOENCODING": "utf-8"},
            )

    def wait(self) -> str:
        """Follow its progress to the end, and return its summary."""
        last = ""
        with self._process as process:
            for line in filter(str.strip, process.stderr or ()):
                if bar := PROGRESS.match(line):
                    self.step, self.percent = bar["step"] or "Training", int(bar["percent"])
                    if self.percent == 100:
                        self.step, self.percent = "Fitting", None
                else:
                    last = line.strip()
                    self.step = "Fitting" if line.startswith("Training on") else self.step
        if process.returncode < 0:
            raise OSError("Training was killed, perhaps for lack of memory.")
        if process.returncode:
            raise ValueError(last.removeprefix("Error: "))
        return self._summary.read_text(encoding="utf-8")

    def cancel(self) -> None:
        self.is_cancelled = True
        self._process.kill()
