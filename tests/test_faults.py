"""Kills, full disks, damaged files and input past the limits."""

import errno
import json
import multiprocessing
import os
import pkgutil
import shutil
import signal
from itertools import count

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, TrainerCallback

import cb_transformers as cbt
from cb_transformers.labeling.cache import cached_map
from cb_transformers.modeling.configuration_concepts import MAX_CONCEPTS
from cb_transformers.trainer.losses import DivergenceWatch

from . import tiny
from . import tiny_vision as vision
from .cli.test_commands import run

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="A new interpreter for each kill would take minutes.")


def killed(work, targets, call):
    """Run `work` in a child that gets SIGKILL just before its `call`th call of any of `targets`. Say if it did."""

    def child():
        # After a fork torch rebuilds its thread pool at first use, and the threads that load weights would race to.
        torch.set_num_threads(torch.get_num_threads())
        calls = count(1)

        def deadly(function):
            def wrapper(*args, **kwargs):
                if next(calls) == call:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*args, **kwargs)

            return wrapper

        with pytest.MonkeyPatch.context() as patch:
            for owner, name in targets:
                patch.setattr(owner, name, deadly(getattr(owner, name)))
            work()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(120)
    process.kill()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def two_models():
    old, new = tiny.scrambled(tiny.classifier()), tiny.classifier()
    new.config.concept_names = ["x", "y", "z"]
    old.processing_class.chat_template = "old"
    return old, new


def which(folder, *models):
    """The index of the one that `folder` holds: names, weights and tokenizer alike."""
    loaded = AutoModel.from_pretrained(folder)
    index = [model.config.concept_names for model in models].index(loaded.config.concept_names)
    assert_close(loaded.state_dict(), models[index].state_dict(), rtol=0, atol=0)
    assert AutoTokenizer.from_pretrained(folder).chat_template == models[index].processing_class.chat_template
    return index


@needs_fork
def test_a_save_killed_at_any_point_leaves_the_old_model_or_the_new(tmp_path):
    old, new = two_models()
    old.save_pretrained(tmp_path / "old")
    (tmp_path / "old" / "notes.txt").write_text("mine")
    targets, held = [(os, "replace"), (os, "unlink"), (os, "rmdir"), (json, "dumps")], []
    for call in count(1, 2):
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(call))
        died = killed(lambda folder=folder: new.save_pretrained(folder, max_shard_size="40KB"), targets, call)
        held.append(which(folder, old, new))
        assert (folder / "notes.txt").read_text() == "mine"
        if not died:
            break
    assert held == sorted(held)
    assert min(held.count(0), held.count(1)) > 1
    assert not {"model.safetensors", "_cb_saving", "chat_template.jinja"} & set(os.listdir(folder))


def test_a_full_disk_leaves_the_old_model_and_no_litter(tmp_path):
    resource = pytest.importorskip("resource")
    old, new = two_models()
    old.save_pretrained(tmp_path)
    before, limits = sorted(os.listdir(tmp_path)), resource.getrlimit(resource.RLIMIT_FSIZE)
    # Past this size a write fails, as on a full disk. The code fits, and the weights do not.
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, limits[1]))
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            new.save_pretrained(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (which(tmp_path, old, new), sorted(os.listdir(tmp_path))) == (0, before)


def test_a_full_disk_during_a_checkpoint_is_named_and_leaves_the_earlier_one(tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class FillDisk(TrainerCallback):
        def on_save(self, *args, **kwargs):  # the weights will fit, and the optimizer's state will not
            size = (tmp_path / "checkpoint-1" / "model.safetensors").stat().st_size
            resource.setrlimit(resource.RLIMIT_FSIZE, (size + 100, limits[1]))

    args = tiny.arguments(tmp_path, max_steps=2, save_strategy="steps", save_steps=1, save_total_limit=1)
    try:
        with pytest.raises(OSError, match=f"checkpoint-2.*{os.strerror(errno.EFBIG)}"):
            cbt.CBTrainer(tiny.classifier(), args, None, tiny.class_data(), callbacks=[FillDisk]).train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == ["checkpoint-1"]
    assert cbt.CBTrainer(tiny.classifier(), args, None, tiny.class_data()).train(True).global_step == 2


def test_a_save_deletes_no_file_that_is_not_the_models(tmp_path):
    mine = ["model-best.safetensors", "pytorch_model.bin", "special_tokens_map.json", "README.md"]
    for name in mine:
        (tmp_path / name).write_text("{}")
    vision.classifier().save_pretrained(tmp_path)
    assert [(tmp_path / name).read_text() for name in mine] == ["{}"] * 4
    (tmp_path / "_cb_saving").mkdir()
    (tmp_path / "_cb_saving" / "_plan.json").write_text(json.dumps({"config": "config.json", "stale": mine[:2]}))
    AutoModel.from_pretrained(tmp_path)
    assert all((tmp_path / name).exists() for name in mine)


@pytest.fixture(scope="module")
def commands(tmp_path_factory, encoder):
    """For each kind of model, a `train` command and the weights that it gives when nothing goes wrong."""
    folder = tmp_path_factory.mktemp("commands")
    tiny.class_data(60).select_columns(["text", "label"]).to_csv(folder / "classes.csv")
    tiny.topic_data(60).to_csv(folder / "topics.csv")
    (folder / "concepts.txt").write_text("ball\nsoup\nrain")
    fast, dropout = ("--learning-rate", 1e-2), {"hidden_dropout_prob": 0.1}
    found = {
        "classifier": (folder / "classes.csv", "--concepts", folder / "concepts.txt", "--scorer", encoder),
        "language": (folder / "topics.csv", "--task", "generate"),
        "images": (vision.save_images(folder / "images", 8), "--captions-per-class", 8),
    }
    found["classifier"] += ("--backbone", tiny.save_backbone(folder / "bert", "bert", **dropout), *fast)
    found["language"] += ("--backbone", tiny.save_backbone(folder / "llama", "llama", AutoModelForCausalLM), *fast)
    found["images"] += ("--backbone", vision.save_encoder(folder / "siglip"))
    found["images"] += ("--captioner", vision.save_captioner(folder / "captioner", "blip"), "--scorer", encoder)
    return {kind: ("train", *flags, "--epochs", 3) for kind, flags in found.items()}, {}


@needs_fork
@pytest.mark.parametrize(
    ("kind", "target", "call", "resumes"),
    [
        ("classifier", "labeling.scorers.EntailmentScorer._score_batch", 3, False),
        ("classifier", "trainer.CBTrainer.compute_loss", 8, True),
        pytest.param("classifier", "trainer.CBTrainer._save_rng_state", 2, True, marks=pytest.mark.slow),
        pytest.param("classifier", "fitting.sparse_head.solve_elastic_net", 1, True, marks=pytest.mark.slow),
        pytest.param("language", "trainer.CBTrainer._save_rng_state", 1, True, marks=pytest.mark.slow),
        pytest.param("language", "trainer.CBTrainer.compute_loss", 8, True, marks=pytest.mark.slow),
        ("language", "fitting.calibration.try_strengths", 2, True),
        pytest.param("language", "trainer.merged", 1, True, marks=pytest.mark.slow),
        pytest.param("images", "labeling.captions.Captioner._describe", 2, False, marks=pytest.mark.slow),
        pytest.param("images", "trainer.CBTrainer.compute_loss", 2, False, marks=pytest.mark.slow),
    ],
)
@pytest.mark.usefixtures("short_calibration")
def test_the_same_command_goes_on_after_a_kill_to_the_same_weights(kind, target, call, resumes, commands, tmp_path):
    (command, finished), (path, _, name) = (commands[0][kind], commands[1]), target.rpartition(".")
    targets = [(pkgutil.resolve_name(f"cb_transformers.{path}"), name)]
    assert killed(lambda: run(*command, "--out", tmp_path / "out"), targets, call)
    assert ("Going on" in run(*command, "--out", tmp_path / "out").stderr) == resumes
    assert not list((tmp_path / "out").glob("_cb_*"))
    if kind not in finished:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("cb_transformers.labeling.cache.cached_assets_path", lambda _: tmp_path)
            run(*command, "--out", tmp_path / "whole")
        finished[kind] = load_file(tmp_path / "whole" / "model.safetensors")
    assert_close(load_file(tmp_path / "out" / "model.safetensors"), finished[kind], atol=1e-4, rtol=1e-4)


def test_processes_share_the_work_through_the_cache(monkeypatch):
    done = {"0": [], "1": []}

    def work(rank, then=None):
        def compute(batch):
            done[rank] += batch
            if then and len(done[rank]) == 2:  # the other process has been at work meanwhile
                then()
            if not then and len(done[rank]) > 10:
                del done[rank][10:]
                raise KeyboardInterrupt
            return [item * 2 for item in batch]

        monkeypatch.setenv("RANK", rank)
        monkeypatch.setenv("WORLD_SIZE", "2")
        return cached_map(compute, range(20), identity="double", batch_size=2, task="Doubling")

    def other():
        with pytest.raises(KeyboardInterrupt):
            work("1")

    assert work("0", then=other) == list(range(0, 40, 2))
    assert (len(done["0"]), sorted(done["0"] + done["1"])) == (10, list(range(20)))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop("cb_bottleneck.kept"), "lacks 1.*kept"),
        (lambda tensors: tensors["cb_bottleneck.state_std"].fill_(torch.nan), "state_std' holds NaN"),
        (
            lambda tensors: tensors["backbone.embeddings.LayerNorm.bias"][3:4].fill_(torch.inf),
            "bias' holds NaN or inf",
        ),
        (lambda tensors: tensors.update({"cb_bottleneck.head.bias": torch.zeros(5)}), r"shape \(5,\).*needs \(2,\)"),
        (None, "are damaged"),
    ],
)
def test_a_damaged_checkpoint_is_refused_with_the_cause(damage, message, tmp_path):
    tiny.classifier().save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    if damage is None:
        file.write_bytes(file.read_bytes()[:-100])
    else:
        damage(tensors := {name: tensor.clone() for name, tensor in load_file(file).items()})
        save_file(tensors, file)
    with pytest.raises(ValueError, match=message):
        AutoModel.from_pretrained(tmp_path)


def test_a_pickle_is_never_read(tmp_path, monkeypatch):
    (model := tiny.classifier()).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    shutil.copy(tmp_path / "pytorch_model.bin", tmp_path / "adapter_model.bin")
    monkeypatch.setattr(torch, "load", lambda *args, **kwargs: pytest.fail("unpickled"))
    for settings in ({}, {"use_safetensors": False}):
        with pytest.raises((OSError, ValueError), match="safetensors"):
            AutoModel.from_pretrained(tmp_path, **settings)
    config = json.loads((tmp_path / "config.json").read_text()) | {"transformers_weights": "adapter_model.bin"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="safetensors"):
        AutoModel.from_pretrained(tmp_path)


def test_a_loss_that_turns_nan_stops_training_and_names_its_term(tmp_path):
    trainer = cbt.CBTrainer(tiny.language_model(), tiny.arguments(tmp_path), train_dataset=tiny.topic_data())
    trainer.model.bottleneck.detector.register_forward_hook(
        lambda *call: call[2] * torch.nan if trainer.state.global_step == 2 else None
    )
    with pytest.raises(ValueError, match="stopped: detection_loss became NaN or infinite at step 3"):
        trainer.train()
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())


def test_a_late_check_still_names_the_term_that_went_first():
    watch, good, bad = DivergenceWatch(), torch.tensor(1.0), torch.tensor(torch.inf)
    for step, (task, concept) in enumerate([(good, good), (good, bad), (bad, bad)]):
        watch.add({"task": task, "concept": concept}, step)
    with pytest.raises(ValueError, match="stopped: concept_loss became NaN or infinite at step 1"):
        watch.check()


def test_a_checkpoint_that_was_cut_short_is_refused_by_name(tmp_path):
    (tmp_path / "checkpoint-1").mkdir()
    trainer = cbt.CBTrainer(tiny.classifier(), tiny.arguments(tmp_path), train_dataset=tiny.class_data())
    with pytest.raises(ValueError, match="checkpoint-1 is no complete checkpoint"):
        trainer.train(str(tmp_path / "checkpoint-1"))


ALIASES = "a0: &a0 [x, y]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))
REPEATS = f"a: &a [{', '.join(f'c{n}' for n in range(2000))}]\n" + "".join(f"k{n}: *a\n" for n in range(20_000))
PAST_THE_LIMITS = {
    "large.txt": (lambda: "x\n" * 5_000_000, "8 MiB"),
    "many.txt": (lambda: "\n".join(map(str, range(MAX_CONCEPTS + 1))), "limit of 50,000"),
    "long.txt": (lambda: "x" * 2001, "limit of 2,000 characters"),
    "deep.yaml": (lambda: "[" * 1_000_000, "nesting"),
    "deep.json": (lambda: "[" * 1_000_000, "nesting"),
    "aliases.yaml": (lambda: ALIASES, "A concept is a text"),
    "repeats.yaml": (lambda: REPEATS, "200,000 with repeats"),
    "circle.yaml": (lambda: "&a [*a]", "recursive"),
}


@pytest.mark.parametrize("name", PAST_THE_LIMITS)
def test_a_concepts_file_past_a_limit_is_refused_in_a_short_message(name, tmp_path):
    content, message = PAST_THE_LIMITS[name]
    (tmp_path / name).write_text(content())
    with pytest.raises(ValueError, match=message) as refusal:
        cbt.ConceptSet.load(tmp_path / name)
    assert len(str(refusal.value)) < 2000


def test_endless_concepts_are_refused():
    with pytest.raises(ValueError, match="limit of 50,000"):
        cbt.ConceptSet(map(str, count()))
