import re
import shutil
import subprocess
import sys
import zipfile
from dataclasses import asdict
from pathlib import Path

import pytest

from pipeline.cli import common, main
from pipeline.config import Config, build, read_settings
from pipeline.errors import PipelineError
from pipeline.experiments.tables import read_experiments
from pipeline.methods.stages import STAGES
from tests.conftest import REPOSITORY


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--stage", "nonsense"], ["predict"], ["cache", "-h"]])
def test_help_and_usage_errors_import_nothing_heavy(arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "pipeline", *arguments], capture_output=True, text=True
    )
    assert "Usage:" in result.stdout + result.stderr
    assert not re.search(r"\| +(torch|numpy|dask|h5py)$", result.stderr, re.MULTILINE)


def test_the_main_job_from_the_command_line(fresh, cli):
    computed = cli(
        "precompute", "--dataset", "labels.csv", "--views", "Original, foreground", "--config", fresh.config, "--json"
    )
    assert (computed["images"], computed["skipped"], computed["computed"]["masks"]) == (88, [], 88)
    assert "Using the last dataset" in cli("precompute")
    trained = cli("train", "--stage", "fusion", "--out", "exported", "--json")
    assert cli("evaluate", "--split", "val", "--json") == trained["val"]
    assert cli("evaluate", "--run", "exported", "--json") == cli("evaluate", "--stage", "fusion", "--json")
    assert "already trained" in cli("train", "--stage", "fusion")
    assert "Training fusion" in cli("train", "--stage", "fusion", "--force")
    assert "holds other files" in cli("train", "--stage", "fusion", "--out", "images", status=1)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["train", "--stage", "fusion"], "pipeline precompute"),
        (["evaluate"], "pipeline train"),
        (["precompute"], "--dataset"),
        (["precompute", "--dataset", "nope"], "vireo172"),
        (["precompute", "--dataset", "demo", "--views", "depth"], "views must be original"),
        (["precompute", "--dataset", "demo", "--set", "fusion.alpah=1"], "alpha, residual"),
        (["cache", "prune"], "no cache"),
        (["score", __file__], "not a .npz"),
    ],
)
def test_a_mistake_gets_advice_and_no_traceback(cli, arguments, advice):
    assert advice in cli(*arguments, status=1)


def test_set_beats_flags_which_beat_files():
    Path("a.yaml").write_text("seed: 1\nbackbone: a\nfusion: {lr: 1e-05, alpha: 0.1}\n")
    config = build(common.gather([Path("a.yaml")], ["seed=3", "fusion.alpha=0.2"], seed=2, backbone="${b}"))
    assert (config.seed, config.backbone, config.fusion.lr, config.fusion.alpha) == (3, "${b}", 1e-5, 0.2)


@pytest.mark.parametrize(
    "assignment",
    [
        "fusion.alpha=2",
        "fusion.lr=nan",
        "fusion=3",
        "seed=x",
        "tokens.dtype=int4",
        "views=original",
        "views=[a",
        "seed",
        "tokens.tail={a: 1}",
    ],
)
def test_a_bad_setting_is_refused(assignment):
    with pytest.raises(PipelineError):
        build(read_settings(assignments=[assignment]))


def test_the_shipped_configs_and_tables_are_valid():
    base = read_settings(sorted((REPOSITORY / "configs").glob("*.yaml")))
    files = list(REPOSITORY.glob("stages/*/tables.yaml"))
    assert len(files) == 2
    for path in files:
        for name, table in read_experiments(path).tables.items():
            assert name in (path.parent / "dvc.yaml").read_text()
            rows = [(table.sweep.stage, {table.sweep.setting: v}) for v in table.sweep.values] if table.sweep else []
            for stage, settings in rows + [(row.stage, row.set) for row in table.rows]:
                assert stage in STAGES
                build(base, table.set, settings)


def test_every_setting_and_flag_is_documented():
    docs = "".join(path.read_text() for path in (REPOSITORY / "docs").glob("*.md"))
    keys = {key for name, value in asdict(Config()).items() for key in (value if isinstance(value, dict) else [name])}
    flags = {
        flag for command in main.commands.values() for option in command.params for flag in option.opts if "--" in flag
    }
    assert [key for key in keys if not re.search(rf"[`.]{key}`", docs)] + [
        flag for flag in flags if flag not in docs
    ] == []


def test_a_built_wheel_holds_the_whole_package_and_nothing_else(tmp_path):
    source = tmp_path / "source"
    for name in ("pipeline", "stages", "tests"):
        shutil.copytree(REPOSITORY / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, source)
    expected = {str(path.relative_to(source)) for path in (source / "pipeline").rglob("*") if path.is_file()}
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
