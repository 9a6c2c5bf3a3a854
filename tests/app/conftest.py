from contextlib import ExitStack

import httpx
import pytest

import cb_transformers as cbt
from cb_transformers.app import Workbench, build_app, launch, serving

from .. import tiny
from .. import tiny_vision as vision
from ..tasks.test_corrections import folder  # noqa: F401
from ..tasks.test_image_reasons import photos  # noqa: F401


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Starts the app and returns a client, which knows the `app` and any `bench`. It listens on loopback alone."""
    listen = serving.listen
    monkeypatch.setattr(serving, "listen", lambda host, ports: listen("127.0.0.1", [0]))
    monkeypatch.chdir(tmp_path)

    def serve(model=None, data=None, host="127.0.0.1", share=False, **options):
        model = model or vision.classifier()
        bench = data and stack.enter_context(Workbench(model, str(data), **options))
        url = stack.enter_context(launch(app := build_app(model, bench), host, None, share))
        client = httpx.Client(base_url=url.replace(host, "127.0.0.1"), trust_env=False, timeout=60)
        client.app, client.bench = app, bench
        return stack.enter_context(client)

    with ExitStack() as stack:
        yield serve


@pytest.fixture(scope="session")
def writer_folder(pretrained, tmp_path_factory):
    model = cbt.CBLLMForCausalLM.from_backbone(pretrained, tiny.CONCEPTS)
    out = tmp_path_factory.mktemp("writer")
    cbt.CBTrainer(model, tiny.arguments(out), train_dataset=tiny.topic_data(320)).train()
    model.bottleneck.strength.fill_(9)
    model.save_pretrained(out)
    return out


@pytest.fixture
def writer(writer_folder):
    return cbt.load_model(writer_folder)
