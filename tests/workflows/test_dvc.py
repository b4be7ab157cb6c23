"""The real DVC pipelines, with small models."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import pytest

from pipeline import api
from pipeline.config import merge, read_settings
from tests.conftest import REPOSITORY
from tests.features.test_survival import running, shards, wait_for

Repo = pytest.importorskip("dvc.repo").Repo


def run(*line):
    result = subprocess.run(line, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def stages_run(output):
    return set(re.findall(r"Running stage '(.*?)'", output))


def test_a_kill_an_experiment_and_a_colleague(fresh, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("DVC_SITE_CACHE_DIR", str(fresh.folder / "data/dvc"))
    Path(".dvc").mkdir()
    for name in ("dvc.yaml", "Makefile", ".gitignore", ".dvcignore", ".dvc/config", ".dvc/.gitignore"):
        shutil.copy(REPOSITORY / name, name)
    for folder in ("configs", "stages"):
        shutil.copytree(REPOSITORY / folder, folder)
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
    assert not any(map(h5py.is_hdf5, Path(".dvc/cache").rglob("*")))
    run("git", "add", ".")
    run("git", "commit", "-m", "First")
    weights = Path("results/runs/debias/model.safetensors")
    first_weights = weights.read_bytes()

    evaluations = {f"evaluate@{split}-{world}" for split in ("val", "test") for world in ("closed", "real")}
    again = stages_run(run("dvc", "exp", "run", "--temp", "-n", "low", "-S", "configs/params.yaml:fusion.alpha=0.3"))
    assert again == {"dataset", "fusion", "debias", "report", *evaluations}
    assert len(list(Path("runs").glob("labels/fusion-*"))) == 2
    run("dvc", "exp", "apply", "low")
    assert "alpha: 0.3" in Path("results/runs/debias/config.yaml").read_text() and weights.read_bytes() != first_weights
    assert all(f"{split}-closed.json" in run("dvc", "metrics", "show") for split in ("val", "test"))
    said = subprocess.run(["dvc", "plots", "diff", "HEAD", "low"], capture_output=True, text=True)
    assert "failed" not in said.stderr.lower() and "seen against unseen" in Path("dvc_plots/index.html").read_text()

    run("make", "share")
    kept = {path.stat().st_ino for path in Path(".dvc/cache").rglob("*")}
    assert all(path.stat().st_ino in kept for path in shards(fresh)), "DVC holds no second copy."
    run("dvc", "remote", "add", "--default", "shared", str(fresh.folder / "data/remote"))
    run("git", "add", ".")
    run("git", "commit", "-m", "Share")
    run("dvc", "push", "cache/shared.dvc")
    home = Path.cwd()
    run("git", "clone", ".", "data/colleague")
    shutil.move("images", "data/away")
    monkeypatch.chdir("data/colleague")
    run("dvc", "pull", "cache/shared.dvc")
    theirs = api.train("closed-form", cache="cache/shared")
    monkeypatch.chdir(home)
    ours = api.evaluate(api.train("closed-form"))
    assert api.evaluate("data/colleague" / theirs, cache="data/colleague/cache/shared") == ours


@pytest.mark.parametrize("paper", ["salientfusion", "hdaoe", "benchmark"])
def test_a_papers_pipeline_fills_every_row_of_every_table(paper, fresh, cli, monkeypatch):
    """dvc expands the commands; they run in this process, which saves starting torch for each."""
    monkeypatch.setenv("DVC_SITE_CACHE_DIR", str(fresh.folder / "data/dvc"))
    for folder in ("configs", f"stages/{paper}"):
        shutil.copytree(REPOSITORY / folder, folder)
    for name, changes in {
        "configs/params.yaml": merge(fresh.settings, {"dataset": "labels.csv"}),
        "configs/benchmark.yaml": merge(fresh.settings, {"dataset": "labels.csv", "tokens.tail": []}),
        "configs/experiments.yaml": {"tokens.grid": 2, "hdaoe.epochs": 1},
        f"stages/{paper}/tables.yaml": {"seeds": [0]},
    }.items():
        Path(name).write_text(json.dumps(merge(read_settings([Path(name)]), changes)))
    with Repo.init(no_scm=True) as repo:
        for stage in repo.index.stages:
            for command in [stage.cmd] if isinstance(stage.cmd, str) else stage.cmd:
                cli(*shlex.split(command)[1:])
            assert all(out.exists for out in stage.outs)
    for table in read_settings([Path(f"stages/{paper}/tables.yaml")])["tables"]:
        assert all(row["worlds"] for row in json.loads(Path(f"results/{paper}/{table}.json").read_text())["rows"])
