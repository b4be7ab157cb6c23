import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline import api
from pipeline.features.cache import Cache
from pipeline.model.run import Run
from pipeline.scoring.metrics import measure
from pipeline.scoring.score_file import _rows_of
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


def test_scores_come_out_and_go_in_as_a_row_in_any_order(project, cli):
    run = project.train("closed-form")
    figures, val = (project.evaluate(run, split=split, scores=f"{split}.npz") for split in ("test", "val"))
    assert cli("score", "test.npz", "--json")["auc"] == pytest.approx(figures["auc"])
    saved, random = dict(np.load("test.npz")), np.random.default_rng(0)
    rows, columns = (random.permutation(size) for size in saved["scores"].shape)
    images = [str(Path(image).relative_to(project.folder / "images")) for image in saved["images"][rows]]
    np.savez(
        "theirs-0.npz",
        scores=saved["scores"][rows][:, columns],
        pairs=np.char.upper(saved["pairs"][columns]),
        images=images,
    )
    table = {"rows": [{"label": "ours", "stage": "closed-form"}, {"label": "50%_&", "scores": "theirs-{seed}.npz"}]}
    ours, theirs = run_table(cli, project, table | {"against": "ours"})["rows"]
    assert theirs["worlds"]["closed"]["auc"] == ours["worlds"]["closed"]["auc"] and theirs["difference"]["closed"] == [
        0,
        0,
        0,
    ]
    assert ours["validation"]["closed"]["auc"]["mean"] == pytest.approx(val["auc"]) and "validation" not in theirs
    assert "hm_fixed" not in theirs["worlds"]["closed"] and r"50\%\_\& & " in Path("out/t.tex").read_text()
    assert "has no scores for" in run_table(cli, project, table | {"worlds": ["real"]}, status=1)
    project.evaluate(run, scores="test.npz")
    with pytest.raises(api.PipelineError, match="did not write it"):
        project.evaluate(run, scores="theirs-0.npz")


def test_photos_of_one_name_are_told_apart_by_their_folders_or_not_at_all():
    ours = ["/a/red/0.png", "/a/blue/0.png", "/a/blue/1.png"]
    assert _rows_of(ours, ["D:\\x\\blue\\0.png", "red/0.png", "1.png"]).tolist() == [1, 0, 2]
    assert _rows_of(ours, ["0.png", "x/1.png", "y/1.png"]).tolist() == [-1, -1, -1]


def test_latex_has_the_worlds_side_by_side(project, cli):
    table = {"rows": [{"label": "z", "stage": "zero-shot"}, {"label": "c", "stage": "closed-form"}]}
    _, row = run_table(cli, project, table | {"worlds": ["closed", "open"], "columns": ["auc"]})["rows"]
    closed, open_ = (rf"\textbf{{{row['worlds'][world]['auc']['mean']:.1f}}}" for world in ("closed", "open"))
    *lines, last = Path("out/t.tex").read_text().splitlines()
    assert (
        rf"c & {closed} & {open_} \\" in lines and r"\cmidrule(lr){2-2} \cmidrule(lr){3-3}" in lines and last[0] == "%"
    )


def test_a_sweep_chooses_on_validation_and_says_when_it_changes_nothing(project, cli):
    sweep = {"stage": "prompts", "setting": "prompts.lr", "values": [0.0, 0.1, 10.0]}
    found = run_table(cli, project, {"sweep": sweep})
    assert found["chosen"] == max(found["rows"], key=lambda row: row["validation"]["closed"]["auc"]["mean"])["label"]
    assert "validation (%)" in Path("out/t.svg").read_text() and "Validation chooses" in Path("out/t.md").read_text()
    sweep = {"stage": "fusion", "setting": "fusion.alpha", "values": [0.2, 0.8]}
    assert "changes nothing" in run_table(cli, project, {"sweep": sweep, "set": {"views": ["original"]}})["conclusion"]


def test_search_keeps_to_a_split_and_draws_its_photos(project, cli):
    line = ["search", "red disc", "--run", project.train("closed-form"), "--cache", project.cache, "--top", 2]
    found = cli(*line, "--split", "val", "--out", "found.png", "--json")
    assert {Path(match["image"]).relative_to(project.folder).as_posix() for match in found} == {
        f"images/red/disc/{n}.png" for n in (4, 6)
    }
    red, green, _ = Image.open("found.png").getpixel((120, 120))
    assert red > 150 > green


def test_a_researchers_commands_speak_of_pairs(project, cli):
    where = ["--run", project.train("closed-form"), "--cache", project.cache]
    cli("report", *where)
    page = re.sub(r"<style>.*?</style>|<[^>]*>", "", Path("report.html").read_text(), flags=re.DOTALL)
    assert not re.findall(r"\b(?:dish|dishes|food|menu)\b", cli("evaluate", *where) + page)
