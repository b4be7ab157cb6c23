"""The real service, started by its command in an install that has only what the docs list."""

import io
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import pytest
from PIL import Image

from pipeline import api
from tests import light, tiny
from tests.conftest import REPOSITORY
from tests.precompute.test_survival import wait_for

MULTIPART = {"Content-Type": "multipart/form-data; boundary=x"}


@pytest.fixture(scope="module")
def serving(canteen, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    api.export(canteen.train("best"), folder / "export")
    listed = re.search(r"pip install (click .*)", (REPOSITORY / "docs/serving.md").read_text())[1].split()
    python = light.python_with(folder / "site", listed)
    (folder / "site/pipeline").symlink_to(REPOSITORY / "pipeline")

    @contextmanager
    def start(*flags, export=folder / "export", **environment):
        line = [*python, "-m", "pipeline", "serve", export, "--port", "0", *flags]
        with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as process:
            try:
                said = process.stderr.readline()
                assert "http://127.0.0.1:" in said, said + process.stderr.read()
                with httpx.Client(base_url=said.split()[-1], trust_env=False, timeout=60) as client:
                    client.process = process
                    yield client
            finally:
                process.kill()

    return start


@pytest.fixture(scope="module")
def service(serving):
    with serving("--max-bytes", "50000", "--max-pixels", "10000") as client:
        yield client


@pytest.fixture
def soup(canteen):
    return canteen.folder / "photos/soup/0.png"


def post(client, content, **options):
    return client.post("/predict", files={"photo": ("lunch.png", content)}, **options)


@contextmanager
def unfinished_upload(client, content):
    """A request that holds its place in the queue until the function that this yields is called."""
    body = b'--x\r\nContent-Disposition: form-data; name="photo"; filename="a"\r\n\r\n' + content + b"\r\n--x--\r\n"
    head = f"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Type: {MULTIPART['Content-Type']}\r\nExpect: 100-continue\r\n"
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode())
        assert b"100 Continue" in connection.recv(1000)
        yield lambda: connection.sendall(body) or connection.recv(1000)


def test_it_answers_as_the_commands_do(service, canteen, soup, cli):
    run = ["--run", canteen.train("best"), "--json"]
    (expected,), found = cli("predict", soup, *run), post(service, soup.read_bytes()).json()
    assert list(found) == list(expected) and (found["unsure"], found["off_menu"]) == (
        expected["unsure"],
        expected["off_menu"],
    )
    assert found["top"][0] == pytest.approx(expected["top"][0], abs=0.01) and len(found["top"]) == 4
    assert service.get("/menu").json() == cli("menu", "list", *run)
    assert service.get("/healthz").json()["status"] == "ok"
    assert set(service.get("/openapi.json").json()["paths"]) == {"/", "/healthz", "/menu", "/predict"}
    assert {c.laddr.ip for c in psutil.Process(service.process.pid).net_connections()} == {"127.0.0.1"}


def test_every_refusal_is_json_with_its_status_and_harms_no_other_request(service, soup):
    Image.new("1", (200, 200)).save(large := io.BytesIO(), "PNG")
    responses = [
        (400, post(service, b"<html>")),
        (400, post(service, soup.read_bytes()[:900])),
        (413, post(service, large.getvalue()[:60])),
        (413, post(service, bytes(60_000))),
        (
            413,
            service.post(
                "/predict",
                headers=MULTIPART,
                content=iter(
                    [b'--x\r\nContent-Disposition: form-data; name="photo"; filename="a"\r\n\r\n', bytes(60_000)]
                ),
            ),
        ),
        (400, service.post("/predict", headers=MULTIPART, content=b"nonsense")),
        (422, service.post("/predict", data={"photo": str(soup)})),
        (422, post(service, soup.read_bytes(), params={"top": 0})),
        (404, service.get("/model.onnx")),
        (405, service.get("/predict")),
    ]
    assert [(response.status_code, list(response.json())) for _, response in responses] == [
        (code, ["error"]) for code, _ in responses
    ]
    assert post(service, soup.read_bytes()).json()["top"][0]["name"] == "soup"


def test_a_full_queue_answers_503_and_sigterm_finishes_what_is_in_hand(serving, soup):
    with serving("--queue", "1") as client, unfinished_upload(client, soup.read_bytes()) as finish:
        assert (post(client, soup.read_bytes()).status_code, client.get("/healthz").status_code) == (503, 200)
        client.process.send_signal(signal.SIGTERM)
        time.sleep(0.3)
        assert b"200 OK" in finish()
        assert (client.process.wait(30), client.process.stderr.read()) == (0, "")


def test_a_new_export_is_taken_up_without_dropping_a_request(serving, canteen, soup):
    run = shutil.copytree(canteen.train("best"), "run")
    api.export(run, "out")
    with serving(export=Path("out").absolute()) as client, ThreadPoolExecutor(1) as pool:
        names = []
        asking = pool.submit(
            wait_for,
            lambda: names.append(post(client, soup.read_bytes()).json()["top"][0]["name"]) or names[-1] == "Borscht",
            60,
        )
        recognizer = api.Recognizer.load(run)
        recognizer.rename("soup", "Borscht")
        recognizer.save()
        api.export(run, "out")
        asking.result()
        assert set(names) == {"soup", "Borscht"}
        Path("out/model.onnx").write_text("half a copy")
        while "Still serving" not in (line := client.process.stderr.readline()):
            assert "Serving the new export" in line
        assert post(client, soup.read_bytes()).json()["top"][0]["name"] == "Borscht"


def test_a_key_guards_the_model_and_the_page_asks_for_it(serving, soup, page):
    with serving(PIPELINE_API_KEY="sesame") as client:
        tries = [{}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer sesame"}, {"X-API-Key": "sesame"}]
        assert [post(client, soup.read_bytes(), headers=headers).status_code for headers in tries] == [
            401,
            401,
            200,
            200,
        ]
        assert [client.get(path).status_code for path in ("/menu", "/healthz", "/")] == [401, 200, 200]
        page.goto(str(client.base_url))
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")
        page.get_by_text("红烧肉").wait_for()


def test_the_page_works_by_keyboard_at_a_phones_width_and_shows_labels_as_text(service, soup, page):
    requests, faults = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(str(service.base_url))
    page.get_by_text("Fish & <Chips>").wait_for()
    page.keyboard.press("Tab")
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Space")
    chooser.value.set_files(soup)
    page.locator("#guesses li").first.wait_for()
    assert page.locator("#guesses li").first.inner_text().split()[0] == "soup"
    assert page.evaluate("document.documentElement.scrollWidth") == 320

    other = list(tiny.draw(Path("other.png"), "deep-blue", "bar").read_bytes())
    dropped = page.evaluate_handle(
        "b => { const t = new DataTransfer(); t.items.add(new File([new Uint8Array(b)], 'x')); return t }", other
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": dropped})
    page.get_by_text("Not on the menu").wait_for()
    assert faults == [] and all(url.removeprefix("blob:").startswith(str(service.base_url)) for url in requests)
