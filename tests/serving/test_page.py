"""The served page, in a real browser."""

import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from PIL import Image

from pipeline import api
from tests import tiny
from tests.conftest import REPOSITORY
from tests.features.test_survival import wait_for

LONG = "Donaudampfschifffahrtsgesellschaftskapitänsmittagsmenü" * 3
POST_FROM_ELSEWHERE = """([url, bytes]) => {
    const body = new FormData();
    body.append("photo", new Blob([new Uint8Array(bytes)]));
    body.append("dish", "soup");
    fetch(url + "/corrections", {method: "POST", mode: "no-cors", body});
}"""


def give(page, photo):
    page.locator("#photo").set_input_files(photo)


def test_it_works_by_keyboard_and_shows_labels_as_text(service, soup, page):
    requests, faults = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("filechooser", lambda chooser: chooser.set_files(soup))  # Listening any later races with the key.
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.goto(str(service.base_url))
    page.get_by_text("Fish & <Chips>").wait_for()
    page.keyboard.press("Tab")
    page.keyboard.press("Space")
    assert page.locator("#guesses li").first.inner_text().split()[0] == "soup"
    assert page.locator("#correct").is_hidden()

    other = list(tiny.draw(Path("other.png"), "deep-blue", "bar").read_bytes())
    dropped = page.evaluate_handle(
        "b => { const t = new DataTransfer(); t.items.add(new File([new Uint8Array(b)], 'x')); return t }", other
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": dropped})
    page.get_by_text("Probably not on the menu").wait_for()
    assert "%" not in page.locator("main").inner_text()
    page.get_by_text("Show the guess").click()
    assert "%" in page.locator("#guesses").inner_text()
    assert faults == [] and all(url.startswith(str(service.base_url)) for url in requests)


def test_it_follows_the_menu_and_fits_a_phone_either_way_up(serving, canteen, soup, page, cli):
    api.export(run := shutil.copytree(canteen.train("best"), "run"), "out")
    with serving(export=Path("out").absolute(), PIPELINE_API_KEY="芝麻 é") as client:
        page.goto(str(client.base_url))
        page.get_by_label("API key").fill("芝麻 é")
        page.keyboard.press("Enter")
        page.get_by_text("红烧肉").wait_for()
        cli("menu", "rename", "soup", LONG, "--run", run)
        api.export(run, "out")
        page.get_by_text(LONG).wait_for()
        give(page, soup)
        page.locator("#guesses li").first.wait_for()
        for width, height in ((390, 844), (844, 390), (320, 568)):
            page.set_viewport_size({"width": width, "height": height})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.locator("#verdict").bounding_box()["y"] < height - 60


def test_a_failing_network_gets_plain_words_and_another_try(service, soup, page):
    page.clock.install()
    page.goto(str(service.base_url))
    failures = {
        "cannot be reached": lambda route: route.abort(),
        "not available (status 502)": lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"),
        "took too long": lambda route: page.clock.fast_forward(21_000),
    }
    for words, fail in failures.items():
        page.route("**/predict", fail, times=1)
        give(page, soup)
        page.get_by_text(words).wait_for()
    page.route("**/healthz", lambda route: route.abort())
    with page.expect_event("requestfailed", lambda request: request.url.endswith("healthz")):
        page.get_by_text("Try again").click()
    assert "soup" in page.locator("#guesses").inner_text() and not page.locator("#notice").inner_text()


def test_a_phones_photo_is_shrunk_upright_and_can_be_corrected(serving, soup, page):
    (exif := Image.Exif())[0x0112] = 6
    Image.open(soup).resize((4000, 3000)).save("phone.jpg", exif=exif, quality=95)
    with serving("--corrections", "fixed", "--max-bytes", "400000") as client:
        page.goto(str(client.base_url))
        give(page, "phone.jpg")
        page.get_by_role("button", name="红烧肉").click()
        page.get_by_text("Saved as").wait_for()
    (stored,) = Path("fixed").glob("*/*.jpg")
    assert (stored.parent.name, Image.open(stored).size) == ("红烧肉", (768, 1024))


def test_the_docs_recipe_works_behind_a_proxy_under_a_prefix(serving, soup, page):
    if not (nginx := shutil.which("nginx") or shutil.which("/usr/sbin/nginx")):
        pytest.skip("needs nginx")
    docs = (REPOSITORY / "docs/serving.md").read_text()
    flags = re.search(r"ExecStart=\S+ serve model (.*)", docs)[1].replace("--port 8000", "").split()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with serving(*flags) as client:
        place = re.search(r"```nginx\n(.*?)```", docs, re.DOTALL)[1].replace(":8000", f":{client.base_url.port}")
        folders = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        server = f"http {{ access_log off; {folders} server {{ listen 127.0.0.1:{port}; {place} }} }}"
        Path("nginx.conf").write_text(f"daemon off; master_process off; pid pid; events {{}} {server}")
        with subprocess.Popen([nginx, "-p", Path.cwd(), "-c", "nginx.conf", "-e", "stderr"]) as proxy:
            try:
                wait_for(Path("pid").exists, 30)
                # Under a name that is not loopback's, as on a LAN, a browser sends no `Sec-Fetch-Site`.
                page.goto(f"http://other.test:{port}/")
                with page.expect_response("**/corrections") as foreign:
                    page.evaluate(POST_FROM_ELSEWHERE, [f"http://canteen.test:{port}/dishes", list(soup.read_bytes())])
                assert foreign.value.status == 403
                page.goto(f"http://canteen.test:{port}/dishes")
                give(page, soup)
                page.get_by_role("button", name="红烧肉").click()
                page.get_by_text("Saved as").wait_for()
            finally:
                proxy.terminate()
    assert len(list(Path("corrections/红烧肉").iterdir())) == 1
