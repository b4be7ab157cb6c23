"""The real service, started by its command in an install that has only what the docs list."""

import os
import re
import shlex
import subprocess
from contextlib import contextmanager

import httpx
import pytest
from packaging.requirements import Requirement

from pipeline import api
from tests import light
from tests.conftest import REPOSITORY


def light_install():
    line = re.search(r"pip install (click .*)", (REPOSITORY / "docs/serving.md").read_text())[1]
    return list(map(Requirement, shlex.split(line)))


@pytest.fixture(scope="session")
def serving(canteen, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    api.export(canteen.train("best"), folder / "export")
    python = light.python_with(folder / "site", [each.name for each in light_install()])
    (folder / "site/pipeline").symlink_to(REPOSITORY / "pipeline")

    @contextmanager
    def start(*flags, export=folder / "export", before=(), **environment):
        line = [*before, *python, "-m", "pipeline", "serve", export, "--port", "0", *flags]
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
