import ast
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from pipeline import api
from pipeline.api import PipelineError, Recognizer
from pipeline.encoders.description import Frame
from pipeline.serving.exported import Exported
from pipeline.serving.live import LiveExport
from pipeline.workflows import export as write
from pipeline.workflows import export_folder as folder
from tests import light, tiny
from tests.cli.test_outputs import contents, files_of_at_most
from tests.conftest import REPOSITORY
from tests.methods.test_contract import ONE_DISH


def compare(run, photos, tolerance, out=Path("out")):
    """The export against `predict`, for a whole batch and for one photo."""
    exported, predictions = Exported.open(out), Recognizer.load(run).predict(photos, top=99)
    about = exported.description
    pixels = np.stack([about.frame.cut(Image.open(prediction.image))[0] for prediction in predictions])
    expected = [[{g.name: g.probability for g in p.top}[name] for name in about.labels] for p in predictions]
    probabilities, off_menu, _ = exported.run(pixels)
    assert abs(probabilities - expected).max() < tolerance
    np.testing.assert_allclose(exported.run(pixels[:1])[0], probabilities[:1], atol=1e-3)
    return np.mean(off_menu == [prediction.off_menu for prediction in predictions])


@pytest.mark.parametrize("stage", ONE_DISH)
def test_every_stage_on_the_original_view_exports_with_its_menu(project, stage):
    run = shutil.copytree(project.train(stage, {"views": ["original"]}), "run")
    recognizer = Recognizer.load(run)
    recognizer.add("Paella", project.photo("green/ring"))
    recognizer.add(("braised", "tofu"))
    recognizer.remove("red bar")
    recognizer.save()
    assert api.export(run, "out", cache=project.cache).shift < 1
    assert compare(run, sorted(project.folder.glob("images/*/*/0.png")), 0.03) > 0.9
    onnx.checker.check_model(graph := onnx.load("out/model.onnx"))
    assert {node.domain for node in graph.graph.node} == {""}
    assert json.loads(Path("out/model.json").read_text())["labels"][-2:] == ["Paella", "braised tofu"]


def test_the_nearest_photo_exports(project):
    run = project.train("best", {"views": ["original"], "best.ingredients": ["neighbours"]})
    api.export(run, "out", cache=project.cache)
    assert compare(run, sorted(project.folder.glob("images/*/*/0.png")), 0.03) > 0.9
    assert {(node.domain, node.op_type == "If") for node in onnx.load("out/model.onnx").graph.node} == {("", False)}


def test_several_backbones_and_smaller_tokens_export(plain, models):
    both = {"backbone": f"{models / 'siglip'}+{models / 'siglip2'}", "tokens.grid": 3}
    plain.precompute(both)
    api.export(run := plain.train("debias", both), "out")
    assert compare(run, plain.photo().parent, 0.03) > 0.8


def test_backbones_with_different_frames_share_one_input(plain, models):
    tiny.save_clip(Path("small"), tiny.CLIP | {"vision_cfg": tiny.CLIP["vision_cfg"] | {"image_size": 24}})
    for path in Path("images").rglob("*.png"):
        Image.open(path).resize((32, 32)).save(path)
    plain.precompute(both := {"backbone": f"small+{models / 'siglip'}"})
    assert api.export(plain.train("zero-shot", both), "out").shift < 5
    assert Exported.open(Path("out")).description.size == 32


def test_int8_is_smaller_and_agrees(canteen):
    run = canteen.train("best")
    sizes = [api.export(run, "out", int8=int8).bytes for int8 in (False, True)]
    assert sizes[1] < sizes[0] and "MatMulInteger" in {node.op_type for node in onnx.load("out/model.onnx").graph.node}
    compare(run, canteen.folder / "photos", 0.15)


def test_an_int8_export_holds_the_graph_that_filled_the_cache(plain, monkeypatch):
    plain.precompute({"precision": "int8"})
    run = plain.train("closed-form")
    monkeypatch.setattr("pipeline.encoders.onnx.in_8_bits", None)
    assert api.export(run, "out", int8=True).shift < 1


def test_a_graph_resizes_as_pillow_does():
    pixels = np.random.default_rng(0).integers(100, 150, (32, 32), dtype=np.uint8)
    weights = (frame := Frame(24)).from_square(32, 2)
    np.testing.assert_allclose(
        weights.T @ pixels @ weights, frame.cut(Image.fromarray(pixels[2:30, 2:30]))[0], atol=1.1
    )


def test_exporting_again_loads_no_encoder(canteen, monkeypatch):
    api.export(run := canteen.train("best"), "out", cache=canteen.cache)
    monkeypatch.setattr("pipeline.encoders.siglip.Images", None)
    assert api.export(run, "out", cache=canteen.cache).agreement == 100


def test_a_run_that_reads_masks_is_refused_with_the_way_on(project):
    with pytest.raises(PipelineError, match="--stage fusion --views original"):
        api.export(project.train("fusion"), "out")
    assert not Path("out").exists()


def test_a_poor_or_failed_export_leaves_the_earlier_one(canteen, monkeypatch):
    api.export(run := canteen.train("best"), "out")
    before = contents("out")
    with files_of_at_most(20_000), pytest.raises(PipelineError, match="disk is full"):
        api.export(run, "out")
    monkeypatch.setattr("pipeline.model.head.Head.frame", Frame(32, crop=True, short_side=320))
    with pytest.raises(PipelineError, match="agrees poorly"):
        api.export(run, "out")
    assert contents("out") == before


@pytest.mark.parametrize("name", ["model.onnx", "model.json"])
def test_a_users_own_model_is_never_replaced(canteen, name):
    api.export(run := canteen.train("best"), "out")
    Path("out", name).write_text("mine")
    with pytest.raises(PipelineError, match="did not write it"):
        api.export(run, "out")
    assert Path("out", name).read_text() == "mine"


@pytest.mark.parametrize("damage", [lambda graph: graph[:5000], lambda graph: bytes(999) + graph[999:], lambda _: b""])
def test_exporting_again_mends_a_damaged_graph(canteen, damage):
    api.export(run := canteen.train("best"), "out", cache=canteen.cache)
    before = contents("out")
    Path("out/model.onnx").write_bytes(damage(before[Path("out/model.onnx")]))
    api.export(run, "out", cache=canteen.cache)
    assert Exported.open(Path("out")).description.labels == json.loads(Path("out/model.json").read_text())["labels"]


def test_a_kill_at_any_step_leaves_a_whole_graph_and_never_another_graphs_labels(canteen, monkeypatch):
    run, graphs = shutil.copytree(canteen.train("best"), "run"), []
    for name in ("soup", "红烧肉"):
        (recognizer := Recognizer.load(run)).remove(name)
        recognizer.save()
        api.export(run, "out", cache=canteen.cache)
        graphs.append(Path("out/model.onnx").read_bytes())
    replace, seen = os.replace, []

    def copy_as_if_killed(*paths):
        replace(*paths)
        seen.append(shutil.copytree("out", f"killed/{len(seen)}", symlinks=True))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_as_if_killed)
        folder.publish(Path("out"), graphs[0], folder.describe(graphs[0]))
    counts = []
    for out in map(Path, seen):
        counts.append(len(labels := Exported.open(out).description.labels))
        assert [json.loads(path.read_text())["labels"] for path in out.glob("model.json")] in ([], [labels])
        folder.check_export_folder(out)
        folder.publish(out, graphs[1], folder.describe(graphs[1]))
        assert {path.name for path in out.iterdir()} == {"model.json", "model.onnx"}
    assert counts == [3, 3]


def test_an_export_that_one_file_cannot_hold_is_refused_before_the_work(canteen, monkeypatch):
    monkeypatch.setattr(write, "LARGEST_GRAPH", 50_000)
    monkeypatch.setattr(write, "build_graph", None)
    with pytest.raises(PipelineError, match="Add --int8"):
        api.export(canteen.train("best"), "out")


def test_a_damaged_graph_is_not_served(canteen):
    api.export(canteen.train("best"), "out")
    content = bytearray(Path("out/model.onnx").read_bytes())
    content[len(content) // 2] ^= 1
    Path("out/model.onnx").write_bytes(content)
    with pytest.raises(PipelineError, match="damaged"):
        Exported.open(Path("out"))


@pytest.mark.parametrize("crop", [False, True])
def test_the_docs_example_needs_only_onnxruntime_numpy_and_pillow(trays, canteen, project, crop, tmp_path):
    run = project.train("best", {"views": ["original"]}) if crop else canteen.train("best")
    api.export(run, "model")
    example = re.search(r"```python\n(.*?)```", (REPOSITORY / "docs/serving.md").read_text(), re.DOTALL)[1]
    python = light.python_with(tmp_path / "site", ["onnxruntime", "numpy", "pillow"], needs=False)
    (expected,) = Recognizer.load(run).predict(tiny.draw(Path("lunch.jpg"), seed=70))
    assert subprocess.check_output([*python, "-c", example], text=True).startswith(f"{expected.top[0].name} ")
    api.export(trays.run, "model", cache=trays.cache)
    (expected,) = Recognizer.load(trays.run).predict(tiny.draw_tray(Path("lunch.jpg"), ["Pho Bò", None, "红烧肉"]))
    printed = subprocess.check_output([*python, "-c", example], text=True)
    assert sorted(ast.literal_eval(printed)) == sorted(expected.counts) == ["Pho Bò", "红烧肉"]


def test_the_service_and_predict_decide_alike_on_any_part_of_the_menu(plain, models):
    plain.precompute({"precision": "float32", "backbone": models / "siglip"}, tiny.save_menu(Path("photos")))
    run, settings = api.train("best"), {"menu.sure": 0.5}
    api.export(run, "out", settings=settings)
    live, recognizer = LiveExport(Path("out"), 10**6), Recognizer.load(run, settings=settings)
    photos, verdicts = sorted(tiny.save_menu(Path("new"), 3, 70).glob("*/*")), set()
    for only in (["soup"], ["soup", "Pho Bò"], list(tiny.MENU)[:3]):
        for photo, expected in zip(photos, recognizer.predict(photos, only=only)):
            found = live.predict(photo.read_bytes(), "", 5, only)
            assert (found.unsure, found.off_menu) == (expected.unsure, expected.off_menu)
            assert found.top[0].probability == pytest.approx(expected.top[0].probability, abs=0.05)
            verdicts.add((found.unsure, found.off_menu))
    assert verdicts == {(False, False), (True, False), (True, True)}
