"""The workbench of an image classifier."""

import io
import re
from pathlib import Path

from PIL import Image

import cb_transformers as cbt

from ..tasks.test_image_reasons import shown
from .test_workbench import VIEWS, all_read, post, status_when


def test_the_pages_show_images_with_their_maps(serve, photos):
    client = serve(cbt.load_model(photos / "model"), photos / "photos")
    assert all_read(client)["counts"]["wrong"] == 0
    pages = {each: client.get(f"/view/{each}").raise_for_status().text for each in VIEWS}
    assert pages["concepts"].count("Not confirmed") == 2
    assert re.findall("<h3>(.*)</h3>", client.get("/view/classes?side=1").text) == ["green peel"]
    row, concept = re.search(r'src="picture\?row=(\d+)&amp;concept=(\d)"', pages["classes"]).groups()
    plain, drawn = (client.get(f"/picture?row={row}{each}").content for each in ("", f"&concept={concept}"))
    assert (Image.open(io.BytesIO(drawn)).size, plain == drawn) == ((20, 16), False)
    reply = post(client, "/example", row=int(row)).json()
    assert ("cherry" in reply["answer"], "red skin" in reply["marks"]) == (True, True)
    assert [client.get(path).status_code for path in ("/picture?row=42", "/view/grid?concept=6")] == [400, 400]


def test_an_upload_cannot_be_marked(serve, photos):
    client = serve(cbt.load_model(photos / "model"), photos / "photos")
    reply = client.post("/image?name=a.png", content=(photos / "photos/sea/sea0.png").read_bytes()).json()
    assert reply["marks"] is None
    refusal = client.post("/mark", json={"trial": reply["trial"], "concept": "red skin", "value": True})
    assert (refusal.status_code, client.bench.marks.file.exists()) == (400, False)


def test_marks_in_a_grid_confirm_a_concept(serve, photos):
    client = serve(cbt.load_model(photos / "model"), photos / "photos")
    all_read(client)
    grid = "".join(client.get(f"/view/grid?concept=4&page={page}").text for page in (0, 1))
    for row in map(int, re.findall(r'src="picture\?row=(\d+)', grid)):
        post(
            client, "/mark", row=row, concept="white foam", value=Path(client.bench.subject(row)).parent.name == "sea"
        )
    assert client.bench.marks.file.read_text("utf-8-sig").startswith("path,concept,value")
    assert client.get("/status").json()["pending"] == "40 marks to learn."
    post(client, "/retrain")
    assert status_when(client, lambda status: not status["run"])["news"] == "Retrained, and not saved yet."
    assert "white foam" in client.get("/view/changes").text
    post(client, "/save", name="new")
    assert shown(cbt.load_model("new"), "sea") == {"blue water", "white foam"}
