"""Caches and runs that earlier releases stored, opened in another place."""

import json
import tarfile

import pytest

from pipeline import api
from tests.formats.make import ARCHIVE, STAGES, inputs, outcome


@pytest.mark.parametrize("archive", sorted({ARCHIVE, *ARCHIVE.parent.glob("*.tar.xz")}), ids=lambda path: path.name)
def test_a_stored_cache_and_its_runs_open_whole(archive, tmp_path, cli):
    with tarfile.open(archive) as stored:
        stored.extractall(tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_text())
    assert len(expected) == len(STAGES)
    cli("cache", "verify")
    for run, figures in expected.items():
        assert outcome(tmp_path, tmp_path / run) == pytest.approx(figures, abs=1e-3)
    again = api.precompute(settings=inputs(tmp_path))
    assert (again.images, set(again.computed.values())) == (32, {0})
