"""What importing the package adds to importing a stock model class."""

import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator

import numpy as np

PROGRAM = """
import time
start = time.perf_counter()
from transformers import BertForSequenceClassification
stock = time.perf_counter()
import cb_transformers
print(time.perf_counter() - stock, stock - start)
"""


def importing(options: Namespace) -> Iterator[list[str]]:
    runs = [subprocess.check_output([sys.executable, "-c", PROGRAM]).split() for _ in range(5)]
    added, stock = np.array(runs, dtype=float).T
    spread = f"{added.min():.2f} to {added.max():.2f} s"
    yield ["importing, after a stock model class, s", f"{np.median(added):.2f}", f"{np.median(stock):.2f}", "", spread]
