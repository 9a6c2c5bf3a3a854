"""Two processes on the CPU, under DDP and under FSDP2, give what one process does."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from ..processes import forked, python
from . import launched


def assert_same_model(*folders):
    one, two = (load_file(folder / "model.safetensors") for folder in folders)
    for weights in (one, two):
        # The eraser is their product, and its two factors are fixed only up to a rotation.
        for name in [name for name in weights if name.endswith("eraser.probes")]:
            weights[name] = weights.pop(name.replace("probes", "directions")).T @ weights[name]
            assert weights[name].any()
    assert_close(two, one, atol=2e-3, rtol=1e-3)
    assert all((two[name] == 0).equal(one[name] == 0) for name in one if name.endswith("bottleneck.head.weight"))


def test_ddp_and_fsdp_train_the_model_that_one_process_does(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        launch = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    launch |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    script = "import sys; from tests.trainer.launched import train_briefly; train_briefly(sys.argv[1])"
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda rank: forked("-c", script, tmp_path, RANK=rank, LOCAL_RANK=rank, **launch), "01"))
    launched.train_briefly(tmp_path)
    for mode, case in (("ddp", "classifier-full"), ("fsdp", "language_model-lora")):
        assert_same_model(tmp_path / f"one-{case}", tmp_path / f"{mode}-{case}")


@pytest.fixture(scope="module")
def root(tmp_path_factory, encoder):
    root = tmp_path_factory.mktemp("distributed")
    for processes in (2, 1):
        launch = ("-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", processes)
        python(*launch, "-m", launched.__name__, root, encoder, HF_ASSETS_CACHE=str(root / f"cache-{processes}"))
    return root


@pytest.mark.slow
@pytest.mark.parametrize("run", ["ddp-{}", "fsdp-{}", "fsdp-{}-resumed", "stream-{}"])
@pytest.mark.parametrize("case", ["classifier-full", "classifier-lora", "language_model-full", "language_model-lora"])
def test_two_processes_train_the_model_that_one_does_with_its_fits(root, case, run):
    assert_same_model(root / f"one-{case}", root / run.format(case))


@pytest.mark.slow
def test_two_processes_train_the_image_classifier_that_one_does(root):
    one, two = (load_file(root / f"{mode}-images-full" / "model.safetensors") for mode in ("one", "ddp"))
    assert_close(two, one, atol=1e-4, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scores", "embeds"])
def test_each_process_scores_and_embeds_a_share_and_gets_the_whole(root, name):
    one = load_file(root / "work-0-of-1")
    for rank in (0, 1):
        two = load_file(root / f"work-{rank}-of-2")
        assert_close(two[name], one[name])
        assert two[f"{name} share"] < 0.85 < one[f"{name} share"]
