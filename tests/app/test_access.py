"""Who can reach the app, and what they may send. Every server here listens on loopback, and no link is opened."""

import re
import socket
from unittest.mock import patch

import pytest

import cb_transformers as cbt
from cb_transformers.app import guard
from cb_transformers.app.guard import PASSWORD_VARIABLE, USER
from cb_transformers.network import listen


@pytest.mark.parametrize(("host", "share"), [("0.0.0.0", False), ("127.0.0.1", True)])
def test_an_app_that_others_can_reach_asks_for_the_printed_password_on_every_route(host, share, serve, folder, capsys):
    with patch("gradio.networking.setup_tunnel", autospec=True, return_value="http://link.invalid") as tunnel:
        client = serve(cbt.load_model(folder / "model"), folder / "rows.csv", host, share)
    printed = capsys.readouterr().err
    assert (tunnel.call_count, "https://link.invalid" in printed) == (share, share)
    password = re.search(r"with the password (\S{20,})", printed)[1]
    routes = [(method, path) for path, methods in client.app.openapi()["paths"].items() for method in methods]
    assert {("post", "/save"), ("get", "/status"), ("get", "/")} < set(routes)
    for method, path in [*routes, ("get", "/static/app.css")]:
        assert client.request(method, re.sub(r"{.*?}", "wrong", path)).status_code == 401, path
    assert client.get("/", auth=(USER, password[:-1])).status_code == 401

    client.auth = (USER, password)
    assert client.get("/static/app.css").status_code == 200
    assert client.post("/cancel", headers={"Origin": "http://127.0.0.1:1"}).status_code == 403


def test_a_password_from_the_environment_holds_on_loopback_too_and_is_not_printed(serve, capsys, monkeypatch):
    monkeypatch.setenv(PASSWORD_VARIABLE, "sésame: open")
    client = serve()
    assert [client.get("/", auth=auth).status_code for auth in (None, (USER, "sésame: open"))] == [401, 200]
    assert "sésame" not in "".join(capsys.readouterr())


def test_on_loopback_there_is_no_login_but_no_other_name_and_no_large_request(serve, monkeypatch):
    client = serve()
    assert "default-src 'self';" in client.get("/").raise_for_status().headers["content-security-policy"]
    assert client.get("/", headers={"Host": "proxy.invalid"}).status_code == 403
    assert client.post("/image?name=a", content=iter([b"no length"])).status_code == 411
    monkeypatch.setattr(guard, "MAX_MEGABYTES", 0)
    assert client.post("/image?name=a", content=b"1").status_code == 413


def test_a_port_that_is_taken_is_passed_over_unless_it_was_asked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with listen("127.0.0.1", [port, 0]) as listener:
            assert listener.getsockname()[1] != port
        with pytest.raises(OSError, match="Choose another `host` or `port`"):
            listen("127.0.0.1", [port])
