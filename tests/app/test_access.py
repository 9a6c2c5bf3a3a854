"""Who can reach the app, and what it keeps. Every server here listens on loopback, and no link is opened."""

import re
from pathlib import Path

import pytest

from cb_transformers.app.guard import PASSWORD_VARIABLE, USER


def upload(client):
    [path] = client.post("/gradio_api/upload", files={"files": ("sea.png", b"an image")}).json()
    return Path(path)


@pytest.mark.parametrize(("host", "share"), [("0.0.0.0", False), ("127.0.0.1", True)])
def test_an_app_that_others_can_reach_asks_for_the_printed_password_on_every_route(host, share, serve, capsys):
    app, client = serve(host, share)
    password = re.search(r"with the password (\S{20,})", capsys.readouterr().err)[1]
    routes = [(method, path) for path, methods in app.openapi()["paths"].items() for method in methods]
    assert {("post", "/gradio_api/cancel"), ("get", "/gradio_api/startup-events"), ("get", "/")} < set(routes)
    for method, path in routes:
        assert client.request(method, re.sub(r"{.*?}", "1", path)).status_code == 401, path
    assert client.get("/config", auth=(USER, password[:-1])).status_code == 401

    client.auth = (USER, password)
    file = f"/gradio_api/file={upload(client)}"
    assert (client.get(file).content, client.get(file, auth=None).status_code) == (b"an image", 401)
    assert client.get(file, headers={"Origin": "http://127.0.0.1:1"}).status_code == 403


def test_a_password_from_the_environment_holds_on_loopback_too_and_is_not_printed(serve, capsys):
    _, client = serve(**{PASSWORD_VARIABLE: "sésame: open"})
    assert [client.get("/", auth=auth).status_code for auth in (None, (USER, "sésame: open"))] == [401, 200]
    assert "sésame" not in "".join(capsys.readouterr())


def test_on_loopback_there_is_no_login_and_gradios_variables_share_nothing(serve, tmp_path):
    (private := tmp_path / "private.txt").write_text("private")
    switches = ["SHARE", "RUN_HISTORY", "MCP_SERVER", "ANALYTICS_ENABLED", "VIBE_MODE"]
    variables = {f"GRADIO_{name}": "True" for name in switches}
    app, client = serve(**variables, GRADIO_ALLOWED_PATHS=str(tmp_path), GRADIO_TEMP_DIR=str(tmp_path))
    page = app.get_blocks()
    assert not any([page.share, page.run_history, page.mcp_server, page.analytics_enabled, page.vibe_mode])
    assert client.get("/").status_code == 200
    assert client.get("/", headers={"Host": "proxy.invalid"}).status_code == 403
    assert client.get(f"/gradio_api/file={private}").status_code == 403
    for route in ("runs", "deep_link?session_hash=1", f"file={client.base_url}"):
        assert client.get(f"/gradio_api/{route}").status_code == 404, route
    assert client.get("/monitoring").status_code == 403
    assert upload(client).parents[1].stat().st_mode & 0o077 == 0
