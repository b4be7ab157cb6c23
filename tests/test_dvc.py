"""The real dvc.yaml, with small models."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline.config import merge, read_settings
from tests.conftest import REPOSITORY
from tests.test_survival import running, shards, wait_for

pytest.importorskip("dvc")


def run(*line):
    result = subprocess.run(line, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def stages_run(output):
    return set(re.findall(r"Running stage '(.*?)'", output))


def test_repro_survives_a_kill_and_alpha_reruns_only_training_from_fusion_on(fresh, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("DVC_SITE_CACHE_DIR", str(fresh.folder / "data/dvc"))
    for name in ("dvc.yaml", ".gitignore", ".dvcignore", ".dvc/config", ".dvc/.gitignore", "configs/params.yaml"):
        Path(name).parent.mkdir(exist_ok=True)
        shutil.copy(REPOSITORY / name, name)
    params = Path("configs/params.yaml")
    small = {"dataset": "labels.csv", "compute.shard_size": 2}
    params.write_text(json.dumps(merge(read_settings([params]), fresh.settings, small)))
    run("git", "init")
    for key in ("user.name", "user.email"):
        run("git", "config", key, "test@example.org")
    run("git", "add", ".")
    run("git", "commit", "-m", "Start")

    with running(["dvc", "repro"]) as dvc:
        wait_for(lambda: len(shards(fresh)) >= 4)
        finished = {path: path.stat().st_mtime_ns for path in shards(fresh)}
        dvc.kill()  # The stage outlives dvc, and the rerun meets it.
        dvc.wait()
        first = stages_run(run("dvc", "repro"))
    assert first >= {"masks", "depth", "tokens-original", "tokens-foreground", "tokens-depth", "prompts", "report"}
    assert {path: path.stat().st_mtime_ns for path in finished} == finished
    assert sum(path.stat().st_size for path in Path(".dvc/cache").rglob("*") if path.is_file()) < 10_000

    again = stages_run(run("dvc", "exp", "run", "-S", "configs/params.yaml:fusion.alpha=0.3"))
    assert again == {"dataset", "fusion", "debias", "evaluate@closed", "evaluate@real", "report"}
    assert "alpha: 0.3" in Path("results/runs/debias/config.yaml").read_text()
    assert "auc" in run("dvc", "metrics", "show")
    run("dvc", "plots", "show")
    assert "seen against unseen" in Path("dvc_plots/index.html").read_text()
