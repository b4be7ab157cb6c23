"""Downloads, from a small hub of our own that has no folder listing."""

import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
from huggingface_hub import constants

from pipeline.config import Depth
from pipeline.encoders.backbones import find_backbone
from pipeline.encoders.depth import find_depth_model
from pipeline.utils.errors import PipelineError

MAIN, OLD = "a" * 40, "b" * 40
REFUSALS = {"gated": (403, "GatedRepo"), "barred": (403, ""), "missing": (404, "RepoNotFound")}


@pytest.fixture
def hub(models, monkeypatch, tmp_path):
    commits, asked = {MAIN: shutil.copytree(models / "siglip", tmp_path / "main"), OLD: models / "vit"}, []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            _, _, name, _, revision, file = [*self.path.split("/", 5), "", "", "", ""][:6]
            commit = {"main": MAIN, "old": OLD}.get(revision, revision)
            status, code = REFUSALS.get(name, (200, "") if commit in commits else (404, "RevisionNotFound"))
            if status == 200 and not (commits[commit] / file).is_file():
                status, code = 404, "EntryNotFound" * (commit == OLD)  # The hub gives that code, and some mirrors none.
            content = (commits[commit] / file).read_bytes() if status == 200 else b""
            self.send_response(status)
            headers = {"X-Error-Code": code, "X-Repo-Commit": commit, "Content-Length": len(content)}
            for key, value in (headers | {"ETag": hashlib.sha1(content).hexdigest()}).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(content * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield SimpleNamespace(asked=asked, main=commits[MAIN])
        server.shutdown()


def test_a_model_is_fetched_by_name_finished_if_half_there_and_then_needs_no_network(hub, models):
    found = find_backbone("some/model")
    assert found.identity == find_backbone(str(models / "siglip")).identity
    assert hub.asked and not any("/tree/" in path for path in hub.asked)
    Path(found.weights.path, "spiece.model").unlink()
    assert find_backbone("some/model").identity == found.identity
    hub.asked.clear()
    assert find_backbone("some/model").identity == found.identity and not hub.asked


def test_weights_in_several_files_are_all_fetched(hub):
    model = transformers.SiglipModel.from_pretrained(hub.main)
    (hub.main / "model.safetensors").unlink()
    model.save_pretrained(hub.main, max_shard_size="50KB")
    assert len(list(hub.main.glob("*.safetensors"))) > 1
    assert find_backbone("some/model").identity == find_backbone(str(hub.main)).identity


def test_a_revision_can_be_pinned(hub):
    assert [find_backbone(f"siglip-b16{revision}").family for revision in ("", "@old", f"@{OLD}")] == [
        "siglip",
        "vit",
        "vit",
    ]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("some/gated", "it is gated"),
        ("some/missing", "no such model"),
        ("some/barred", "status 403"),
        ("some/model@v9", "no revision v9"),
        ("clip-l14@v9", "no revision v9"),
    ],
)
def test_each_refusal_has_its_own_message(hub, name, message):
    with pytest.raises(PipelineError, match=message):
        find_backbone(name)


def test_without_a_network_the_advice_is_never_the_model_that_failed(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for failed, advised in (("siglip-b16", "clip-l14"), ("clip-l14", "siglip-b16")):
        with pytest.raises(PipelineError, match=rf"(?s)cannot be reached.*--backbone {advised}"):
            find_backbone(failed)
    with pytest.raises(PipelineError, match=r"depth\.model=Intel/dpt-large"):
        find_depth_model(Depth())


def test_a_folder_with_only_the_whole_processors_file_loads(models):
    folder = shutil.copytree(models / "siglip", Path("saved").absolute())
    processor = transformers.SiglipImageProcessor(image_mean=[0.1, 0.2, 0.3])
    (folder / "preprocessor_config.json").unlink()
    transformers.SiglipProcessor(processor, transformers.AutoTokenizer.from_pretrained(folder)).save_pretrained(folder)
    assert not (folder / "preprocessor_config.json").exists()
    assert find_backbone(str(folder)).mean == [0.1, 0.2, 0.3]
