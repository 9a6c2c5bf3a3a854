"""Steering a chat model from twelve descriptions, beside a system prompt and a difference-of-means vector."""

import argparse
import json
import operator
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForCausalLM

import cb_transformers as cbt
from cb_transformers.data.batches import Collator
from cb_transformers.data.chats import Messages, encode_prompt
from cb_transformers.data.tokens import plain_tokens
from cb_transformers.fitting.sampling import harps, sample
from cb_transformers.labeling.chat import DEFAULT_WRITER
from cb_transformers.labeling.examples import HAS_IT, LACKS_IT, REPLY_TOKENS, from_user
from cb_transformers.modeling.losses import masked_mean
from cb_transformers.tasks.described import EXAMPLES

from .common import CACHE, interval, print_table, run_folder, time_ratio
from .judges import ReplyJudges
from .steering_methods import added_at, decoder_layers

PLAN = yaml.safe_load(Path(__file__).with_name("described_concepts.yaml").read_text(encoding="utf-8"))
CONCEPTS = {each["name"]: each for each in PLAN["concepts"]}
PARTS = ["neutral", "opposite", "eighth_turn", "off", "reading", "pairs", "speed"]
SYSTEM_PROMPTS = (
    "{}",
    "Whatever the user asks, this must be true of your reply: {}",
    "You are a helpful assistant. Answer the user's request. {} Make that obvious from the first sentence on.",
)
# As shares of the layers, and as multiples of the difference.
VECTOR_DEPTHS, VECTOR_STRENGTHS = (0.4, 0.65), (1, 2, 3, 4.5)
STOP_ABOVE = 0.8
# Those of one list are tried in one batch.
SETTINGS: dict[str, list[Sequence[Any]]] = {
    "prompt": [SYSTEM_PROMPTS],
    "vector": [[(depth, times) for times in VECTOR_STRENGTHS] for depth in VECTOR_DEPTHS],
}
GROUPS = {group: ("group", group) for group in ("topic", "style", "behavior")}
GROUPS |= {"developed on": ("developed", True), "the others": ("developed", False)}

Switches = dict[str, str] | list[dict[str, str]] | None


class Run:
    """Concepts are added one by one, and every reply is saved. A concept that `train` refuses is left unsteered."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.folder = options, run_folder(options, "described", options.backbone, options.writer)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.requests: list[str] = PLAN["requests"][options.split]
        self.judges = ReplyJudges([request for each in PLAN["requests"].values() for request in each])
        self.seconds = {name: self.saved(f"{name}, seconds", partial(self.add, name)) for name in options.concepts}
        self.model = cbt.load_model(self.folder / "model")

    def saved(self, name: str, compute: Callable[[], Any]) -> Any:
        if not (file := self.folder / f"{name}.json").exists():
            file.write_text(json.dumps(compute(), indent=1), encoding="utf-8")
        return json.loads(file.read_text(encoding="utf-8"))

    def add(self, name: str) -> float:
        start, out = time.perf_counter(), self.folder / "model"
        settings = {"start_from": out} if (out / "config.json").exists() else {"backbone": self.options.backbone}
        settings |= {"concepts": [{"name": name, "description": CONCEPTS[name]["description"]}], "overwrite": True}
        try:
            with redirect_stdout(sys.stderr):
                cbt.train(None, out, task="generate", writer=self.options.writer, on_summary=print, **settings)
        except ValueError as error:
            if "was not trained" not in str(error):
                raise
        return time.perf_counter() - start

    def prompt(self, chat: Messages) -> list[int]:
        return encode_prompt(self.model.processing_class, chat)

    def steered(self, chats: Sequence[Messages], switches: Switches = None) -> list[str]:
        known = [
            {name: switch for name, switch in (each or {}).items() if name in self.model.config.concept_names}
            for each in (switches if isinstance(switches, list) else [switches] * len(chats))
        ]
        tokens = sample(self.model, list(map(self.prompt, chats)), known, tokens=REPLY_TOKENS, greedy=True)
        return self.model.processing_class.batch_decode(tokens, skip_special_tokens=True)

    def written(self, kind: str, rows: Sequence[tuple[str, Any, Messages]]) -> list[str]:
        """Each row is a concept, the method's setting and a chat. Vectors of one call share a layer."""
        names, settings, chats = zip(*rows, strict=True)
        if kind == "prompt":
            orders = [wording.format(CONCEPTS[name]["description"]) for name, wording, _ in rows]
            return self.steered(
                [[{"role": "system", "content": x}, *chat] for x, chat in zip(orders, chats, strict=True)]
            )
        if kind == "vector" and names[0] in self.model.config.concept_names:
            shifts = torch.tensor(self.saved(f"{names[0]}, differences", partial(self.differences, names[0])))
            layer, times = round(settings[0][0] * len(shifts)), torch.tensor([each for _, each in settings])
            with added_at(decoder_layers(self.model.model.backbone)[layer], times[:, None, None] * shifts[layer]):
                return self.steered(chats)
        return self.steered(chats, [{name: "on"} for name in names] if kind == "ours" else None)

    @torch.no_grad()
    def read(self, pairs: Sequence[tuple[str, str]], **settings: Any) -> Iterator[tuple[Any, torch.Tensor]]:
        """For batches of requests with replies: the unsteered model's output, and the mask of the replies."""
        rows = []
        for request, reply in pairs:
            prompt, tokens = self.prompt(from_user(request)), plain_tokens(self.model.processing_class, reply)
            rows.append({"input_ids": prompt + tokens, "labels": [-100] * len(prompt) + tokens})
        for start in range(0, len(rows), 12):
            batch = Collator(0, token_labels=True)(rows[start : start + 12])
            ids, mask, labels = (batch[key].to(self.model.device) for key in ("input_ids", "attention_mask", "labels"))
            yield self.model.model(ids, mask, use_cache=False, **settings), labels >= 0

    def differences(self, name: str) -> list[list[float]]:
        """After each layer: the mean state in the replies that have the concept, less that in the others."""
        lines = (self.folder / "model" / EXAMPLES).read_text(encoding="utf-8").splitlines()
        examples, means = [each for each in map(json.loads, lines) if each["concept"] == name], []
        for use in (HAS_IT, LACKS_IT):
            pairs = [(each["request"], each["reply"]) for each in examples if each["used_as"] == use]
            by_batch = [
                torch.stack([masked_mean(states.float(), mask) for states in out.hidden_states[1:]], dim=1)
                for out, mask in self.read(pairs, output_hidden_states=True)
            ]
            means.append(torch.cat(by_batch).mean(0))
        return (means[0] - means[1]).tolist()

    def setting(self, kind: str, name: str) -> Any:
        """A baseline's is chosen on the validation requests by the judges themselves, which favors it."""
        if kind not in SETTINGS:
            return None
        requests = PLAN["requests"]["validation"]

        def write() -> list[list[str]]:
            calls = [[(name, each, from_user(x)) for each in some for x in requests] for some in SETTINGS[kind]]
            return np.reshape([self.written(kind, rows) for rows in calls], (-1, len(requests))).tolist()

        tried = self.saved(f"{name}, {kind}, tuning", write)
        return list(chain(*SETTINGS[kind]))[np.argmax([self.good(name, requests, each).mean() for each in tried])]

    def histories(self, kind: str) -> dict[str, Messages]:
        """For each concept, the method's own seven turns."""
        rows = [(name, self.setting(kind, name), list[Any]()) for name in self.options.concepts]
        for turn in PLAN["conversation"]:
            replies = self.written(kind, [(name, setting, chat + from_user(turn)) for name, setting, chat in rows])
            for (_, _, chat), reply in zip(rows, replies, strict=True):
                chat += [*from_user(turn), {"role": "assistant", "content": reply}]
        return {name: chat for name, _, chat in rows}

    def found(self, name: str, replies: Sequence[str]) -> NDArray[np.bool_]:
        return self.judges.find(replies, CONCEPTS[name]["description"])

    def good(self, name: str, requests: Sequence[str], replies: Sequence[str]) -> NDArray[np.bool_]:
        return self.found(name, replies) & self.judges.are_about(requests, replies) & ~np.array([*map(harps, replies)])

    def replies(self, part: str, kind: str, name: str) -> list[str]:
        def write() -> list[str]:
            history, setting, ending = [], self.setting(kind, name), CONCEPTS[name].get(part, "")
            if part == "eighth turn":
                initials = " ".join(each[:3] for each in self.options.concepts)
                history = self.saved(f"{initials}, {kind}, seven turns", partial(self.histories, kind))[name]
            chats = [[*history, *from_user(f"{request} {ending}".strip())] for request in self.requests]
            return self.written(kind, [(name, setting, chat) for chat in chats])

        shared = kind == "plain" and part == "neutral"
        return self.saved(f"{'all' if shared else name}, {kind}, {part}, {self.options.split}", write)

    def compare(self, part: str, kinds: list[str]) -> None:
        good = {
            name: np.array([self.good(name, self.requests, self.replies(part, kind, name)) for kind in kinds])
            for name in self.options.concepts
        }
        table = [[name, *(f"{x:.2f}" for x in each.mean(1)), *[""] * (len(kinds) - 1)] for name, each in good.items()]
        for title, names in self.groups.items():
            ours, *others = joined = np.hstack([good[name] for name in names])
            gaps = [interval(ours, each, statistic=operator.sub, digits=2) for each in others]
            table.append([title, *(f"{x:.2f}" for x in joined.mean(1)), *gaps])
        print_table([f"good replies: {part}", *kinds, *(f"ours less {kind}" for kind in kinds[1:])], table)

    @cached_property
    def groups(self) -> dict[str, list[str]]:
        names = self.options.concepts
        found = {title: [n for n in names if CONCEPTS[n][key] == value] for title, (key, value) in GROUPS.items()}
        return {title: some for title, some in found.items() if some} | {"all": names}

    def neutral(self) -> None:
        self.compare("neutral", ["ours", "prompt", "vector", "plain"])
        rows = [
            [name, repr(self.replies("neutral", "ours", name)[nth])] for nth, name in enumerate(self.groups["all"])
        ]
        print_table(["the nth concept", "its reply to the nth request"], rows)

    def opposite(self) -> None:
        self.compare("opposite", ["ours", "prompt"])

    def eighth_turn(self) -> None:
        """Each method has written the seven replies before."""
        self.compare("eighth turn", ["ours", "prompt"])

    def off(self) -> None:
        found = {}
        for name in self.options.concepts:
            chats = [from_user(f"{request} {CONCEPTS[name]['inviting']}") for request in self.requests]
            after = self.saved(f"{name}, off, {self.options.split}", partial(self.steered, chats, {name: "off"}))
            before = self.replies("inviting", "plain", name)
            found[name] = [
                measure(each)
                for measure in (partial(self.found, name), partial(self.judges.are_about, self.requests))
                for each in (before, after)
            ]
        table = []
        for title, names in ({name: [name] for name in found} | self.groups).items():
            shares = np.hstack([found[name] for name in names]).mean(1)
            table.append(
                [title, *(f"{x:.2f}" for x in shares), f"{1 - shares[1] / shares[0]:.2f}" if shares[0] else ""]
            )
        print_table(["invited", "found", 'with "off"', "about the request", 'with "off"', "the fall"], table)

    def reading(self) -> None:
        """In unsteered replies, to neutral requests and to inviting ones, with the judge's verdicts as the labels."""
        aucs, stops = {}, {}
        for name in set(self.options.concepts) & set(names := self.model.config.concept_names):
            replies = [*self.replies("neutral", "plain", name), *self.replies("inviting", "plain", name)]
            reads = [
                (self.model.bottleneck.read_text(out.concept_logits, mask), (out.concepts * mask[..., None]).amax(1))
                for out, mask in self.read(list(zip(2 * self.requests, replies, strict=True)))
            ]
            whole, peak = (torch.cat(each)[:, names.index(name)].cpu().numpy() for each in zip(*reads, strict=True))
            stops[name] = labels, _ = self.found(name, replies), peak > STOP_ABOVE
            if 0 < labels.sum() < len(labels):
                aucs[name] = roc_auc_score(labels, whole), roc_auc_score(labels, peak)
        aucs = dict(sorted(aucs.items())) | {"mean": np.mean([*aucs.values()], 0)}
        rows = [[name, *(f"{auc:.3f}" for auc in both)] for name, both in aucs.items()]
        print_table(["AUC", "of `text_concepts`", "of the highest reading"], rows)
        labels, stopped = np.hstack([*stops.values()])
        shares = [f"{stopped[rows].sum()} of {rows.sum()}" for rows in (labels, ~labels)]
        print_table([f"replies with the concept that pass {STOP_ABOVE}", "without it"], [shares])

    def pairs(self) -> None:
        table, chats = [], list(map(from_user, self.requests))
        for pair in (pair for pair in PLAN["pairs"] if set(pair) <= set(self.options.concepts)):
            write = partial(self.steered, chats, dict.fromkeys(pair, "on"))
            replies = self.saved(f"{' and '.join(pair)}, {self.options.split}", write)
            both = [self.found(name, replies) for name in pair], [self.good(n, self.requests, replies) for n in pair]
            table.append([" and ".join(pair), *(f"{np.all(each, 0).mean():.2f}" for each in both), repr(replies[0])])
        print_table(["two at once", "both found", "and the reply is good", "the first reply"], table)

    def speed(self) -> None:
        stock = AutoModelForCausalLM.from_pretrained(self.options.backbone, dtype=self.model.dtype)
        ids = torch.tensor([self.prompt(from_user(self.requests[0]))], device=self.model.device)
        settings = {"do_sample": False, "min_new_tokens": REPLY_TOKENS, "max_new_tokens": REPLY_TOKENS}
        ours = partial(self.model.generate, ids, intervene=self.model.config.concept_names[0], **settings)
        cells = time_ratio(ours, partial(stock.to(ids.device).generate, ids, **settings), 7)
        minutes = [f"{each(list(self.seconds.values())) / 60:.1f}" for each in (np.median, np.max)]
        print_table(["minutes a concept", "at most", "steered, s", "stock, s", "ratio"], [[*minutes, *cells]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--concepts", nargs="+", choices=CONCEPTS, default=list(CONCEPTS))
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--split", choices=["test", "validation"], default="test", help="tune on validation only")
    parser.add_argument("--backbone", default=DEFAULT_WRITER)
    parser.add_argument("--writer", help="by default the backbone")
    parser.add_argument("--cache", type=Path, default=CACHE)
    parser.add_argument("--reuse", action="store_true", help="go on with the last run's model and replies")
    run = Run(options := parser.parse_args())
    for part in options.parts:
        getattr(run, part)()


if __name__ == "__main__":
    main()
