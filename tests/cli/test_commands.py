import re
import shutil
import subprocess
import sys
import zipfile
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.cli import common
from pipeline.config import build, read_settings
from pipeline.methods.registry import STAGES, check_settings
from pipeline.methods.settings import FusionSettings
from pipeline.utils.errors import PipelineError
from pipeline.workflows.experiment import read_experiments
from tests.conftest import REPOSITORY
from tests.mutate import mutations


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--stage", "nonsense"], ["predict"], ["cache", "-h"]])
def test_help_and_usage_errors_import_nothing_heavy(arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "pipeline", *arguments], capture_output=True, text=True
    )
    assert "Usage:" in result.stdout + result.stderr
    assert not re.search(r"\| +(torch|numpy|dask|h5py)$", result.stderr, re.MULTILINE)


def test_training_on_a_cpu_does_not_import_the_compiler(canteen, tmp_path):
    canteen.train("debias", runs=tmp_path)  # It stores the texts. Some versions of transformers import the compiler.
    where = ["--cache", canteen.cache, "--runs", tmp_path, "--seed", "1", "--set", "compute.device=cpu"]
    line = [sys.executable, "-X", "importtime", "-m", "pipeline", "train", "--stage", "debias", *where]
    result = subprocess.run(line, capture_output=True, text=True)
    assert result.returncode == 0 and "pipeline.methods.loop" in result.stderr
    assert "torch._dynamo" not in result.stderr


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
    fusion = config.section(FusionSettings)
    assert (config.seed, config.backbone, fusion.lr, fusion.alpha) == (3, "${b}", 1e-5, 0.2)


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
        "hdaoe.width=1000000000",
        "hdaoe.lr=1e300",
        "best.templates=[plain]",
        "closed_form.ridge=1",
        "nonsense.key=1",
    ],
)
def test_a_bad_setting_is_refused(assignment):
    with pytest.raises(PipelineError):
        check_settings(read_settings(assignments=[assignment]))


@pytest.mark.parametrize(
    "text",
    [
        "a: &a [x, x, x, x, x, x, x, x, x]\n"
        + "".join(f"{b}: &{b} [{f'*{a}, ' * 9}]\n" for a, b in pairwise("abcdefghi")),
        "a: &a {b: *a}",
        "a: " + "[" * 40_000 + "]" * 40_000,
        "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(50)),
        "a" + ".a" * 400 + ": 1",
        "seed: 1\nseed: 2",
    ],
    ids=["nested aliases", "recursive alias", "deep", "deep through aliases", "deep key", "key twice"],
)
def test_a_settings_file_that_would_explode_or_mislead_is_refused(text):
    Path("a.yaml").write_text(text)
    with pytest.raises(PipelineError, match=r"limit|no such key|twice"):
        read_settings([Path("a.yaml")])


def test_ordinary_aliases_still_work():
    Path("a.yaml").write_text("fusion: &quick {epochs: 1}\ndebias: {<<: *quick, heads: 2}\ndataset: 2026-03-01\n")
    expected = {"fusion": {"epochs": 1}, "debias": {"epochs": 1, "heads": 2}, "dataset": "2026-03-01"}
    assert read_settings([Path("a.yaml")]) == expected


@given(st.data())
def test_a_mutated_config_is_read_or_refused_clearly(data):
    Path("a.yaml").write_bytes(data.draw(mutations((REPOSITORY / "configs/params.yaml").read_bytes())))
    try:
        settings = read_settings([Path("a.yaml")])
        check_settings(settings)
    except PipelineError as error:
        assert str(error).startswith(("a.yaml", "Bad setting"))
    else:
        assert 0 <= build(settings).section(FusionSettings).alpha <= 1


@pytest.mark.parametrize(
    "arguments", [["search", "word " * 20_000], ["train", "--stage", "hdaoe", "--set", "hdaoe.width=1000000000"]]
)
def test_input_past_a_limit_is_refused_before_torch_is_imported(arguments):
    line = [sys.executable, "-X", "importtime", "-m", "pipeline", *arguments]
    result = subprocess.run(line, capture_output=True, text=True)
    assert result.returncode == 1 and re.search(r"Error: .*(limit of|less than or equal)", result.stderr)
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)


def test_the_shipped_configs_and_tables_are_valid():
    for path in (REPOSITORY / "configs").glob("*.yaml"):
        check_settings(read_settings([path]))
    files = list(REPOSITORY.glob("stages/*/tables.yaml"))
    assert len(files) == 3
    for path in files:
        for name, table in read_experiments(path).tables.items():
            assert name in (path.parent / "dvc.yaml").read_text()
            assert table.all_rows and {row.stage for row in table.all_rows} <= set(STAGES)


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
