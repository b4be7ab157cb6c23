import json
from pathlib import Path

import numpy as np
import pytest

from pipeline.features.cache import Cache
from pipeline.model.run import Run
from pipeline.scoring.metrics import measure
from pipeline.workflows.evaluator import Evaluator


def test_an_experiment_table_gives_the_mean_of_its_runs(project, cli):
    rows = [
        {"label": "a|b", "stage": "fusion", "set": {"fusion.residual": False}},
        {"label": "z", "stage": "zero-shot"},
    ]
    sweep = {"stage": "hdaoe", "setting": "hdaoe.tau", "values": [0.05, 1.0], "log": True}
    tables = {"t": {"title": "T", "rows": rows}, "s": {"title": "S", "worlds": ["open"], "sweep": sweep}}
    Path("e.yaml").write_text(json.dumps({"seeds": [0, 1], "tables": tables}))
    line = ["--out", "out", "--config", project.config, "--cache", project.cache, "--runs", project.runs, "--json"]
    trained, fixed = cli("experiment", "e.yaml", "t", *line)["rows"]
    values = [project.evaluate(run, world="real")["auc"] for run in trained["runs"]]
    summary = trained["worlds"]["real"]["auc"]
    assert (summary["mean"], summary["std"]) == pytest.approx((np.mean(values), abs(values[0] - values[1]) / 2**0.5))
    assert fixed["worlds"]["real"]["auc"]["std"] is None
    assert "| a\\|b | real |" in Path("out/t.md").read_text()
    cli("experiment", "e.yaml", "s", *line)
    assert "hdaoe.tau" in Path("out/s.svg").read_text()


def run_table(cli, project, table, status=0):
    Path("e.yaml").write_text(
        json.dumps({"seeds": [0], "tables": {"t": {"title": "T", "worlds": ["closed"], **table}}})
    )
    line = ["--out", "out", "--config", project.config, "--cache", project.cache, "--runs", project.runs]
    return cli("experiment", "e.yaml", "t", *line, *["--json"] * (not status), status=status)


def test_rows_are_compared_in_pairs_and_stand_beside_the_printed_figures(project, cli):
    printed = {"labels": {"closed": {"auc": 38.4}}, "cgqa": {"closed": {"auc": 6.8}}}
    rows = [
        {"label": "z", "stage": "zero-shot"},
        {"label": "same", "stage": "zero-shot"},
        {"label": "b", "stage": "best", "printed": printed, "encoder": "tuned"},
    ]
    zero_shot, same, best = run_table(cli, project, {"rows": rows, "against": "z"})["rows"]
    gain, low, high = best["difference"]["closed"]
    assert gain == pytest.approx(best["worlds"]["closed"]["auc"]["mean"] - zero_shot["worlds"]["closed"]["auc"]["mean"])
    assert 0 < low <= gain <= high and same["difference"]["closed"] == [0, 0, 0]
    assert "| b, as printed (encoder tuned) | closed | – | – | – | – | 38.4 |" in Path("out/t.md").read_text()


def test_twins_are_left_out_of_a_second_auc(plain, cli):
    rows = [line.split(",") for line in plain.table.read_text().splitlines()[1:]]
    plain.precompute()
    table = {"rows": [{"label": "b", "stage": "closed-form"}], "twins": {"labels": r"^\d+"}}
    (found,) = run_table(cli, plain, table)["rows"]
    assert "| AUC without twins |" in Path("out/t.md").read_text()

    # Training has the files 0.png to 3.png of each seen pair, so an unseen pair's first four are twins.
    evaluator = Evaluator(Run.open(found["runs"][0]), Cache(plain.cache))
    photos, candidates = evaluator.top_candidates("test")
    alone = np.array([int(Path(rows[row][0]).stem) > 3 for row in photos.rows])
    assert 0 < alone.sum() < len(alone)
    assert found["without_twins"]["closed"]["mean"] == pytest.approx(measure(candidates[alone], photos.words)["auc"])
    assert found["without_twins"]["closed"]["interval"] != found["worlds"]["closed"]["auc"]["interval"]
    assert "finds nothing in the name of" in run_table(cli, plain, table | {"twins": {"labels": "x"}}, status=1)


def test_an_integer_setting_can_be_swept(project, cli):
    rows = run_table(cli, project, {"sweep": {"stage": "hdaoe", "setting": "hdaoe.width", "values": [4, 8]}})["rows"]
    assert [
        f"width: {width}" in Path(row["runs"][0], "config.yaml").read_text() for width, row in zip((4, 8), rows)
    ] == [True] * 2


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"protocol": {"nmes": True}}, "protocol.nmes: there is no such key"),
        ({"stage": "bets"}, "Unknown stage 'bets'"),
        ({"set": {"fusion.alpha": 3}}, "fusion.alpha"),
        ({"worlds": ["opne"]}, "worlds.0"),
    ],
)
def test_a_mistake_in_a_table_is_named(project, cli, row, cause):
    assert cause in run_table(cli, project, {"rows": [{"label": "x", "stage": "best", **row}]}, status=1)
