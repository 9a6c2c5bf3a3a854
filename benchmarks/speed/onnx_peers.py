"""The peers on their ONNX back ends. Those need transformers 4, so they run in another environment's process."""

import json
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

CROSS_ENCODER = """
from sentence_transformers import CrossEncoder
model = CrossEncoder(name, device="cpu", backend="onnx")
answer = lambda pairs: model.predict(pairs, apply_softmax=True)[:, 0].tolist()
"""
PIPELINE = """
from optimum.onnxruntime import ORTModelForSequenceClassification
from transformers import AutoTokenizer, pipeline
model = ORTModelForSequenceClassification.from_pretrained(name, export=True)
classify = pipeline("text-classification", model, tokenizer=AutoTokenizer.from_pretrained(name), device="cpu")
answer = lambda request: classify(**request)
"""
SERVE = """
import json, sys
name, replies, sys.stdout = sys.argv[1], sys.stdout, sys.stderr
{}
for line in sys.stdin:
    print(json.dumps(answer(json.loads(line))), file=replies, flush=True)
"""


@contextmanager
def onnx_peer(python: Path, setup: str, model: str) -> Iterator[Callable[[Any], Any]]:
    """Its first answer includes loading and exporting the model."""
    command = [python, "-c", SERVE.format(setup), model]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(request: Any) -> Any:
            print(json.dumps(request), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask
