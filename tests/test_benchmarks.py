"""Every script in `benchmarks/`, on small models and a few photos."""

import importlib
import json
import re
import runpy
import sys
from pathlib import Path

import pytest

from benchmarks import support
from pipeline import api
from tests import tiny
from tests.conftest import REPOSITORY

FOLDER, SPLITS = REPOSITORY / "benchmarks", ("train", "val", "test")
SMALL = {
    "menu": {"OLD": 3, "NEW": 1, "KNOWN": 8},
    "gate": {"DAYS": 1, "BAD_NIGHTS": 1},
    "bowls": {"DISHES": 2, "LEAST_PHOTOS": 20, "TRAYS": dict.fromkeys(SPLITS, 8), "OTHER_TRAYS": 2, "PORTIONS": {2: 1}},
}
MASKS = "masks.model={models}/sam.pth masks.scorer={models}/siglip masks.resolution=64 masks.points=2"
DEPTH = "depth.model={models}/depth depth.resolution=56"
LINES = {
    "trials.py closed-form seed=1 --cache {project} --twins [a-z0-9] --worlds closed": "seed=1",
    "menu.py --cache {food}/cache --draws 1": "top-1",
    "doubt.py --cache {food}/cache --draws 1": "8 photos a dish ",
    "gate.py --cache {food}/cache --draws 1 --part creep": "draw 0",
    "sameness.py {food}/photos --count 4": "other plates",
    f"masks.py {{food}}/photos {{food}}/photos --count 1 --precisions float32 --set {MASKS}": "bowls, float32",
    "commands.py {food}/photos --counts 40 --backbone {models}/siglip": "POST /predict",
    "whole.py learn {food}/photos --count 30 --set backbone={models}/siglip": "times as fast",
    f"gpu.py --photos 10 --training 64 --stages best --set backbone={{models}}/clip {MASKS} {DEPTH}": "train, best, s",
}


@pytest.fixture(scope="module")
def food(tmp_path_factory, models):
    folder, lines = tmp_path_factory.mktemp("food"), ["image,name"]
    for number, look in enumerate([*tiny.MENU.values(), ("green", "ring")]):
        for seed in range(21):
            tiny.draw(folder / (image := f"photos/dish {number}/{seed}.jpg"), *look, seed=seed)
            lines.append(f"{image},dish {number}")
    (folder / "food.csv").write_text("\n".join(lines))
    api.precompute(folder / "photos", backbone=models / "siglip", views=["original"], cache=folder / "cache")
    return folder


@pytest.fixture
def run(monkeypatch, capsys, caplog, cli):
    """The commands that a script times run in this process, which saves starting torch for each."""
    caplog.set_level("INFO", "pipeline")  # So that the level which a script sets is undone.
    monkeypatch.syspath_prepend(FOLDER)
    for name, constants in SMALL.items():
        for key, value in constants.items():
            monkeypatch.setattr(importlib.import_module(name), key, value)

    def command(*arguments, python=None):
        if python:
            monkeypatch.setattr("sys.argv", list(map(str, [*python, *arguments])))
            runpy.run_path(sys.argv[0], run_name="__main__")
        else:
            cli(*arguments)
        return 1.0, 1.0

    def script(name, *words):
        monkeypatch.setattr("sys.argv", [name, *map(str, words)])
        importlib.import_module(Path(name).stem).main()
        return capsys.readouterr().out

    monkeypatch.setattr("support.command", command)
    return script


def test_a_killed_command_is_no_result():
    with pytest.raises(RuntimeError, match="status -9"):
        support.command(python=["-c", "import os; os.kill(os.getpid(), 9)"])


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.split()[0])
def test_each_script_gives_its_figure(line, run, project, food, models):
    said = run(*line.format(project=project.cache, food=food, models=models).split(), "--json")
    assert re.search(r"\d\.\d", str(json.loads(said)[LINES[line]]))


def test_bowls_are_composed_and_billed(run, food, models):
    run("bowls.py", food / "food.csv", "bowls")
    quick = [f"locate.{key}={value}" for key, value in tiny.LOCATE.items()]
    said = run("trays.py", "bowls", "--seeds", 1, "--backbone", models / "vit", "--json", "--set", *quick)
    assert 0 <= json.loads(said)["bill"][0] <= 100


def test_no_script_is_left_out():
    run = {line.split()[0] for line in LINES} | {"bowls.py", "trays.py", "peers.py", "support.py"}
    assert {path.name for path in FOLDER.glob("*.py")} == run
