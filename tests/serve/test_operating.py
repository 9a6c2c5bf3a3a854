"""The key, the routes for operators, and the command. Every server here listens on loopback."""

import signal
import subprocess
import sys
from contextlib import contextmanager

import openai
import pytest

from cb_transformers.serve.gate import KEY_VARIABLE

from .. import tiny
from ..cli.test_commands import run
from .test_completions import chat_model, generated


def test_with_a_key_every_route_but_health_needs_it(serve):
    client = serve(chat_model(), key="open sesame")
    for path in ("/v1/models", "/v1/completions", "/concepts", "/metrics", "/other"):
        for headers in ({}, {"Authorization": "Bearer open sesam"}, {"Authorization": "open sesame"}):
            assert client.get(path, headers=headers).status_code == 401
    assert client.get("/health").json() == {"status": "ok"}
    assert client.openai.models.retrieve("model").id == "model"


def test_without_a_key_no_page_no_other_name_and_no_other_address_is_served(serve, monkeypatch):
    client = serve(tiny.classifier())
    for headers in ({"Origin": "http://127.0.0.1:1"}, {"Host": "proxy.invalid"}):
        assert client.post("/predict", json={"inputs": "a"}, headers=headers).status_code == 403
    monkeypatch.setenv(KEY_VARIABLE, " ")
    monkeypatch.setattr("cb_transformers.serve.server.listen", None)
    assert KEY_VARIABLE in run("serve", "nowhere", "--host", "0.0.0.0", code=1).stderr


def test_the_concepts_are_listed_and_the_metrics_count_without_what_a_client_wrote(serve):
    (model := chat_model()).remove_concepts("food")
    client = serve(model)
    assert [each["name"] for each in client.get("/concepts").json()] == ["sport", "sky"]
    client.openai.completions.create(model="model", prompt="soup", max_tokens=3, logit_bias={"2": -100})
    client.get("/soup")
    metrics = client.get("/metrics").text
    for line in (
        '{route="/v1/completions",status="200"} 1.0',
        '{route="other",status="404"} 1.0',
        '"completion"} 3.0',
    ):
        assert line in metrics
    assert "soup" not in metrics


@contextmanager
def command(folder, *launcher):
    arguments = [sys.executable, *launcher, "-m", "cb_transformers", "serve", folder, "--port", "0"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            printed = []
            assert any(printed.append(line) or line.startswith("Serving") for line in process.stdout), printed
            yield process, openai.OpenAI(base_url=f"{printed[-1].split()[-1]}/v1", api_key="none", max_retries=0)
        finally:
            process.terminate()


@pytest.mark.slow
def test_sigterm_lets_a_stream_finish_and_nothing_of_a_text_is_logged(tmp_path):
    chat_model().save_pretrained(tmp_path)
    with command(tmp_path) as (process, client):
        settings = {"model": tmp_path.name, "prompt": "secret", "max_tokens": 60, "logit_bias": {"2": -100}}
        with pytest.raises(openai.BadRequestError):
            client.completions.create(**settings, extra_body={"intervene": "secret"})
        streams = [client.completions.create(**settings, n=16, stream=True) for _ in range(6)]
        process.send_signal(signal.SIGTERM)
        for stream in streams:
            assert [chunk.choices[0].finish_reason for chunk in stream].count("length") == 16
        assert (process.wait(60), "secret" in process.stdout.read()) == (0, False)


@pytest.mark.slow
def test_two_processes_share_a_model_by_tensor_parallelism(tmp_path):
    (model := chat_model()).save_pretrained(tmp_path)
    launcher = ("-m", "torch.distributed.run", "--nproc_per_node", "2", "--standalone", "--local-addr", "127.0.0.1")
    with command(tmp_path, *launcher) as (process, client):
        for rule in ("sky", {"food": 2}, None):
            settings = {"max_tokens": 12, "temperature": 0, "extra_body": {"intervene": rule, "repetition_penalty": 2}}
            [choice] = client.completions.create(model=tmp_path.name, prompt="the ball", **settings).choices
            assert choice.text.strip() == generated(model, "the ball", intervene=rule, repetition_penalty=2.0)
        process.terminate()
        assert "SIGKILL" not in process.communicate(timeout=120)[0]
