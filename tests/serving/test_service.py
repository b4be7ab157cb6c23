"""The service, with real HTTP clients."""

import io
import os
import re
import resource
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement
from PIL import Image

from pipeline import api
from pipeline.serving import live
from pipeline.serving.live import LiveExport
from tests import tiny
from tests.conftest import REPOSITORY
from tests.features.test_survival import wait_for
from tests.serving.conftest import light_install
from tests.serving.test_corrections import correct

MULTIPART = {"Content-Type": "multipart/form-data; boundary=x"}


def post(client, content, **options):
    return client.post("/predict", files={"photo": ("lunch.png", content)}, **options)


@contextmanager
def unfinished_upload(client, content):
    """A request that holds its place in the queue until the function that this yields is called."""
    body = b'--x\r\nContent-Disposition: form-data; name="photo"; filename="a"\r\n\r\n' + content + b"\r\n--x--\r\n"
    head = f"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: {MULTIPART['Content-Type']}\r\n"
    head += "Expect: 100-continue\r\n"
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode())
        assert b"100 Continue" in connection.recv(1000)
        yield lambda send=True: connection.sendall(body * send) or connection.recv(1000)


def test_it_answers_as_the_commands_do(service, canteen, soup, cli):
    run = ["--run", canteen.train("best"), "--json"]
    (expected,), found = cli("predict", soup, *run), post(service, soup.read_bytes()).json()
    assert list(found) == [*expected, "id", "model"] and (found["unsure"], found["off_menu"]) == (
        expected["unsure"],
        expected["off_menu"],
    )
    assert found["top"][0] == pytest.approx(expected["top"][0], abs=0.01) and len(found["top"]) == 4
    assert service.get("/menu").json() == cli("menu", "list", *run)
    assert service.get("/healthz").json()["status"] == "ok"
    assert set(service.get("/openapi.json").json()["paths"]) == {
        "/",
        "/healthz",
        "/menu",
        "/predict",
        "/corrections",
        "/corrections/{id}",
        "/corrections/{id}/photo",
    }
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
        (422, service.post("/predict", files=[("photo", soup.read_bytes())] * 2)),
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
        names, health = [], client.get("/healthz").json()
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
        assert set(names) == {"soup", "Borscht"} and client.get("/healthz").json()["menu"] != health["menu"]
        Path("out/model.onnx").write_text("half a copy")
        while "Still serving" not in (line := client.process.stderr.readline()):
            assert "Serving the new export" in line
        assert post(client, soup.read_bytes()).json()["top"][0]["name"] == "Borscht"


def test_a_key_guards_the_model_in_any_alphabet(serving, soup):
    with serving("--corrections", "fixed", PIPELINE_API_KEY="sésame\n") as client:
        keys = [{"Authorization": "Bearer sesame"}, {"Authorization": "Bearer sésame".encode()}]
        tries = [{}, *keys, {"X-API-Key": "sésame".encode("latin-1")}]
        assert [post(client, soup.read_bytes(), headers=each).status_code for each in tries] == [401, 401, 200, 200]
        assert [client.get(path).status_code for path in ("/menu", "/healthz", "/")] == [401, 200, 200]
        assert correct(client, soup, "soup").status_code == 401


def test_the_description_has_the_version_the_key_and_every_error(service, cli):
    about = service.get("/openapi.json").json()
    assert about["info"]["version"] == cli("--version").split()[-1] and service.head("/healthz").status_code == 200
    route = about["paths"]["/predict"]["post"]
    assert len(route["security"]) == 2 and set(route["responses"]) == set("200 400 401 408 413 422 500 503".split())


def test_only_narrows_the_menu(service, soup):
    def ask(only):
        return post(service, soup.read_bytes(), data={"only": only}).json()

    kept, other = ask("SOUP\r\n\r\n红烧肉\n"), ask("Pho Bò\n红烧肉")
    assert [guess["name"] for guess in kept["top"]] == ["soup", "红烧肉"] and len(ask(" ")["top"]) == 4
    assert other["off_menu"] and sum(guess["probability"] for guess in other["top"]) == pytest.approx(1)
    assert "'stew'" in ask("soup\nstew")["error"]


def test_trays_get_items(serving, trays):
    api.export(trays.run, "out", cache=trays.cache)
    photo = tiny.draw_tray(Path("a.png"), ["Pho Bò", None, None, "红烧肉"])
    with serving(export=Path("out").absolute()) as client:
        found, one = (post(client, photo.read_bytes(), data={"only": only}).json()["items"] for only in ("", "红烧肉"))
        assert post(client, tiny.draw_tray(Path("b.png"), []).read_bytes()).json()["items"] == []
    assert len(found) == 2 and [(each["name"], each["box"]) for each in one] == [
        ("红烧肉", pytest.approx([32, 24, 64, 48], abs=6))
    ]


def test_only_the_named_origins_may_call_it(serving, service, soup):
    def allowed(client, origin):
        asked = {
            "Origin": origin,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "x-api-key",
        }
        replies = client.options("/predict", headers=asked), post(client, b"", headers={"Origin": origin})
        return [reply.headers.get("access-control-allow-origin") for reply in replies]

    with serving("--allow-origin", "https://Till.example/", PIPELINE_API_KEY="k") as client:
        assert allowed(client, "https://till.example") == ["https://till.example"] * 2
        assert allowed(client, "https://other.example") == allowed(service, "https://till.example") == [None] * 2


def test_silent_connections_are_closed_with_one_line_of_log(serving, soup):
    with serving(before=["sh", "-c", 'ulimit -n 1024; exec "$@"', "sh"]) as client, ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        address = ("127.0.0.1", client.base_url.port)
        with unfinished_upload(client, b"") as stalled:
            silent = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(1020)]
            silent[-1].sendall(b"GET / HT")
            assert post(client, soup.read_bytes()).status_code == 200
            assert [each.recv(1) for each in silent[-2:]] == [b"", b""] and b" 408 " in stalled(send=False)
        client.process.terminate()
        assert len(client.process.stderr.readlines()) == 1


def test_sigterm_does_not_wait_for_a_stalled_upload(serving):
    with serving() as client, unfinished_upload(client, b"") as stalled:
        client.process.terminate()
        # It hangs up, where waiting out the upload's own limit would end in a 408.
        assert (stalled(send=False), client.process.wait(30), client.process.stderr.read()) == (b"", 0, "")


@pytest.mark.parametrize(
    ("name", "with_hole"), [("pillow", "12.3.0"), ("pillow-heif", "1.6.0"), ("python-multipart", "0.0.26")]
)
def test_neither_install_admits_a_decoder_with_a_known_hole(name, with_hole):
    full = Requirement(re.search(rf"^ +({name}>.*)", (REPOSITORY / "setup.cfg").read_text(), re.MULTILINE)[1])
    (light,) = (each for each in light_install() if each.name == name)
    assert full.specifier == light.specifier and with_hole not in full.specifier


def test_what_the_service_does_not_know_is_refused(service, soup):
    photo = {"photo": soup.read_bytes()}
    assert "form fields" in service.post("/predict?only=soup", files=photo).json()["error"]
    replies = service.post("/predict", files=photo, data={"top": 1}), service.get("/menu?limit=1")
    assert {reply.status_code for reply in replies} == {422}
    assert service.put("/corrections").headers["Allow"] == "GET, POST"


def test_a_name_that_is_not_utf_8_is_refused(serving, soup, cli):
    with serving("--corrections", "fixed") as client:
        for encoding, status in (("cp1251", 422), ("utf-8", 200)):
            assert not list(Path("fixed").glob("*/*"))
            fields = {"photo": soup.read_bytes(), "dish": (None, "Борщ".encode(encoding))}
            assert client.post("/corrections", files=fields).status_code == status


def test_an_export_that_could_not_be_read_is_tried_again(serving, canteen, monkeypatch):
    api.export(canteen.train("best"), "out", cache=canteen.cache)
    export, first = LiveExport(Path("out"), 10**6), []
    before = export.exported
    os.utime("out/model.onnx", (0, 0))
    monkeypatch.setattr(live, "RETRY_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", lambda path: first.append(path) or os.stat("absent"))
        export.refresh()
    assert first and export.exported is before
    export.refresh()
    assert export.exported is not before
