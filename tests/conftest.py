import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis

from pipeline import api
from pipeline.cli import main
from pipeline.config import merge
from tests import tiny

REPOSITORY = Path(__file__).parent.parent
SHARED = REPOSITORY.parent / "shared" / "data"

# The models are tiny, and the tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
hypothesis.register_profile(
    "seeded", derandomize=True, max_examples=30, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
hypothesis.load_profile("seeded")


@pytest.fixture
def tmp_path(tmp_path):
    """One level down, since a table whose photos are missing is looked for in the neighbouring folders."""
    (folder := tmp_path / "own").mkdir()
    return folder


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session", autouse=True)
def user_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("user-cache"))


@pytest.fixture
def page():
    """A page in a real browser: Chromium, or the Firefox whose path is in FIREFOX. Names in `.test` lead here."""
    firefox, chromium = os.environ.get("FIREFOX"), shutil.which("chromium") or shutil.which("google-chrome")
    if not (firefox or chromium):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        if firefox:
            names = {"network.dns.localDomains": "canteen.test,other.test"}
            browser = playwright.firefox.launch(
                channel="moz-firefox", executable_path=firefox, firefox_user_prefs=names
            )
        else:
            flags = [
                "--disable-background-networking",
                "--no-proxy-server",
                "--host-resolver-rules=MAP *.test 127.0.0.1",
            ]
            browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        yield browser.new_page(color_scheme="null", reduced_motion="null", forced_colors="null", contrast="null")
        browser.close()


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the reference data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny.save_models(folder)
    return folder


@dataclass
class Project:
    """A dataset, its cache and its runs."""

    folder: Path
    settings: dict

    def __post_init__(self):
        self.table, self.cache, self.runs = self.folder / "labels.csv", self.folder / "cache", self.folder / "runs"
        self.config = self.folder / "settings.yaml"
        self.config.write_text(json.dumps(self.settings))

    def precompute(self, settings=None, dataset=None):
        return api.precompute(dataset or self.table, cache=self.cache, settings=merge(self.settings, settings or {}))

    def train(self, stage, settings=None, runs=None):
        return api.train(stage, cache=self.cache, runs=runs or self.runs, settings=merge(self.settings, settings or {}))

    def evaluate(self, run, **options):
        return api.evaluate(run, cache=self.cache, **options)

    def photo(self, name="red/disc/0.png"):
        return self.folder / "images" / name


@pytest.fixture
def fresh(tmp_path, models):
    """A project of the test's own, with nothing computed."""
    tiny.save_dataset(tmp_path)
    return Project(tmp_path, tiny.settings(models))


@pytest.fixture
def plain(tmp_path, models):
    """As `fresh`, with only the original view, in shards of 16."""
    tiny.save_dataset(tmp_path)
    smaller = {"views": ["original"], "tokens.tail": [], "compute.shard_size": 16}
    return Project(tmp_path, merge(tiny.settings(models), smaller))


@pytest.fixture(scope="session")
def project(tmp_path_factory, models):
    """A precomputed project that tests share. They may add runs, and change nothing else."""
    folder = tmp_path_factory.mktemp("project")
    tiny.save_dataset(folder)
    project = Project(folder, tiny.settings(models))
    project.precompute()
    return project


@pytest.fixture(scope="session")
def canteen(tmp_path_factory, models):
    """A precomputed menu of plain dishes in `photos/`, with no split. Tests may add runs, and change nothing else."""
    folder = tmp_path_factory.mktemp("canteen")
    canteen = Project(folder, merge(tiny.settings(models), {"views": ["original"], "backbone": str(models / "siglip")}))
    canteen.precompute(dataset=tiny.save_menu(folder / "photos"))
    return canteen


@pytest.fixture(scope="session")
def trays(tmp_path_factory, models):
    """As `canteen`, for trays with boxes. `run` is its run of `locate`."""
    tiny.save_trays(folder := tmp_path_factory.mktemp("trays"))
    quick = {"backbone": str(models / "vit"), "views": ["original"], "locate": tiny.LOCATE}
    trays = Project(folder, quick | {"dataset": str(folder / "yolo")})
    trays.precompute(dataset=folder / "yolo")
    trays.run = trays.train("locate")
    return trays


@pytest.fixture
def cli():
    def run(*arguments, status=0):
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
        assert result.exit_code == status, result.output
        if "--csv" in arguments:
            return result.stdout
        return json.loads(result.stdout) if "--json" in arguments and result.stdout else result.output

    return run
