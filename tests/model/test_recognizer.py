import csv
import io
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline import api
from pipeline.api import PipelineError, Recognizer
from pipeline.model.run import Run
from tests import tiny
from tests.conftest import REPOSITORY
from tests.features.test_precompute import arrays, save_maps


@pytest.fixture
def run(project):
    return shutil.copytree(project.train("best"), Path("run"))


def best(prediction):
    return prediction.top[0].attribute, prediction.top[0].object


def test_paths_folders_and_pil_images_agree_and_a_bad_file_stops_nothing(project, run):
    Path("bad.jpg").write_text("<html>")
    photo, recognizer = project.photo(), Recognizer.load(run)
    bad, by_path, gone, by_image, *folder = recognizer.predict(
        ["bad.jpg", photo, "gone.jpg", Image.open(photo), photo.parent]
    )
    assert (bad.top, bad.unsure, gone.error) == ([], True, "no such file") and "not an image" in bad.error
    assert (best(by_path), len(by_path.top), len(folder)) == (("red", "disc"), 5, 8)
    for same in (by_image, folder[0]):
        assert [g.probability for g in same.top] == pytest.approx([g.probability for g in by_path.top], abs=5e-3)


def test_unsure_follows_the_threshold_from_validation(project):
    run = Run.open(project.train("fusion"))
    threshold = run.about.calibrated.plain.threshold
    predictions = Recognizer.load(run.path).predict(project.folder / "images")
    assert [p.unsure for p in predictions] == [p.top[0].probability < threshold for p in predictions]
    assert {p.unsure for p in predictions} == {True, False}


def test_the_three_output_formats(project, run, cli):
    shutil.copy(project.photo(), "=cmd.png")
    line = ["predict", "=cmd.png", "gone.png", "--run", run, "--top", 2]
    good, gone = cli(*line, "--json")
    assert list(good) == ["image", "top", "unsure", "off_menu"] and list(good["top"][0]) == [
        "attribute",
        "object",
        "probability",
        "name",
    ]
    assert gone == {"image": "gone.png", "top": [], "unsure": True, "error": "no such file", "off_menu": False}
    rows = list(csv.DictReader(io.StringIO(cli(*line, "--csv"))))
    assert [(row["image"], row["rank"]) for row in rows] == [("'=cmd.png", "1"), ("'=cmd.png", "2"), ("gone.png", "")]
    assert re.search(r"=cmd.png +\d+\.\d%  disc royale red", cli(*line))
    cli("predict", "gone.png", "--run", run, status=1)


@pytest.mark.parametrize("dish", [("green", "ring"), "grandma's special"])
def test_a_few_photos_teach_a_dish_and_are_saved_with_the_run(project, run, dish):
    *examples, question = sorted(project.photo("green/ring").iterdir())
    pair = dish if isinstance(dish, tuple) else ("", dish)

    def probability(recognizer):
        return next(
            g.probability for g in recognizer.predict(question, top=99)[0].top if (g.attribute, g.object) == pair
        )

    recognizer = Recognizer.load(run)
    if pair != dish:
        recognizer.remove("green ring")
    recognizer.add(dish)
    before = probability(recognizer)
    recognizer.add(dish, examples)
    assert probability(recognizer) > before
    assert best(recognizer.predict(question)[0]) == pair
    assert best(recognizer.predict(project.photo())[0]) == ("red", "disc")
    recognizer.save()
    assert probability(Recognizer.load(run)) == pytest.approx(probability(recognizer))


def test_additions_from_the_command_line(project, run, cli):
    def pairs(*flags):
        return {
            (g["attribute"], g["object"])
            for g in cli("predict", project.photo(), "--run", run, "--top", 99, *flags, "--json")[0]["top"]
        }

    known = pairs()
    assert pairs("--add", "Deep Blue , DISC", "--add", "red disc") == known
    added = pairs(
        "--add", "Braised,tofu", "--add-name", "rice, with clams", "--add-photos", "odd", project.photo(), "--save"
    )
    assert added - known == {("braised", "tofu"), ("", "rice, with clams"), ("", "odd")}
    assert pairs() == added


@pytest.mark.parametrize(("dish", "photos"), [(("red", " "), ()), ("", ()), ("x " * 60, ()), ("soup", ["gone.png"])])
def test_a_bad_addition_changes_nothing(run, dish, photos):
    recognizer = Recognizer.load(run)
    before = recognizer.pairs
    with pytest.raises(PipelineError):
        recognizer.add(dish, photos)
    assert recognizer.pairs == before


def test_transductive_and_named_predictions_differ_from_plain_ones(project, run):
    folder = project.photo().parent
    plain, adapted = (Recognizer.load(run).predict(folder, transductive=flag) for flag in (False, True))
    named = Recognizer.load(run, names=True).predict(folder)
    assert [best(p) for p in adapted] == [("red", "disc")] * 8
    assert len({batch[0].top[1].probability for batch in (plain, adapted, named)}) == 3


def test_other_weights_are_refused_and_moved_ones_can_be_named(project, models):
    run = project.train("fusion")
    moved = shutil.copytree(models / "clip", Path("moved"))
    assert Recognizer.load(run, settings={"backbone": moved}).predict(project.photo())[0].top
    for settings in ({"backbone": models / "siglip"}, {"masks.threshold": 0.1}):
        with pytest.raises(PipelineError, match="weights"):
            Recognizer.load(run, settings=settings).predict(project.photo())


def test_a_reused_run_still_predicts_after_the_tokens_change_form(plain):
    plain.precompute()
    first = plain.train("best")
    plain.precompute({"tokens.grid": 2})
    assert plain.train("best") == first
    assert best(Recognizer.load(first).predict(plain.photo())[0]) == ("red", "disc")


def test_a_run_on_imported_depth_needs_a_map_for_a_new_photo(plain):
    ramp = np.tile(np.arange(48, dtype=np.uint8), (40, 1))
    settings = {"views": ["original", "depth"], "depth.folder": save_maps(plain, "depth", lambda: ramp)}
    plain.precompute(settings)
    recognizer, new = Recognizer.load(plain.train("fusion", settings)), tiny.draw(Path("new/red/disc/0.png"), seed=40)
    old, lacking = recognizer.predict([plain.photo(), new])
    assert old.top and "--depth-maps" in lacking.error
    assert recognizer.predict(new, depth_maps="depth")[0].top


def test_search_ranks_by_the_run_for_its_pairs_and_by_the_backbone_otherwise(project, run, cli):
    matches = api.search("Deep-Blue bar", run=run, top=8, cache=project.cache)
    assert {(match.attribute, match.object) for match in matches} == {("deep-blue", "bar")}
    free = cli("search", "a quick fox", "--cache", project.cache, "--top", 88, "--json")
    scores = [match["score"] for match in free]
    assert len(free) == 88 and scores == sorted(scores, reverse=True) and 1 >= scores[0] > scores[-1] >= -1


def test_the_examples_in_the_docs_run(fresh, monkeypatch):
    from pipeline.data import datasets

    # The examples name no models, so they get the small ones in place of the defaults.
    monkeypatch.setattr(
        "pipeline.features.catalog.dataset_defaults", lambda *_: datasets.with_absolute_paths(fresh.settings)
    )
    for name in ("lunch.jpg", "mapo/1.jpg", "mapo/2.jpg"):
        tiny.draw(Path(name), seed=len(name))
    scope, examples = {}, re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/reference.md").read_text(), re.DOTALL)
    for example in examples:
        exec(example, scope)
    assert len(examples) == 2
    assert ("braised", "tofu") in Recognizer.load(scope["run"]).pairs


def test_bytes_and_files_predict_and_embed_as_paths_do(project, run):
    recognizer, photo = Recognizer.load(run), project.photo()
    with photo.open("rb") as file:
        by_path, *others = recognizer.predict([photo, photo.read_bytes(), io.BytesIO(photo.read_bytes()), file])
    assert [other.image for other in others] == ["image 1", "image 2", str(photo)]
    for other in (*others, *recognizer.predict(photo.read_bytes())):
        assert other.top[0].probability == pytest.approx(by_path.top[0].probability, abs=1e-3)
    assert "not an image" in recognizer.predict(b"<html>")[0].error
    cached = arrays(project, name="pooled")[str(photo)]
    np.testing.assert_allclose(recognizer.embed(photo.read_bytes()), [cached], atol=0.02)


def test_predictions_come_before_all_photos_are_read(project, run):
    endless = iter(project.photo, None)
    assert best(next(Recognizer.load(run).stream(endless))) == ("red", "disc")


def test_predicting_imports_neither_the_trainer_nor_dask_nor_a_text_tower(canteen):
    script = "import sys, pipeline; (found,) = pipeline.Recognizer.load(sys.argv[1]).predict(sys.argv[2])\n"
    script += "print(found.top[0].name, *sys.modules)"
    line = [sys.executable, "-c", script, canteen.train("best"), canteen.folder / "photos/soup/0.png"]
    name, *modules = subprocess.check_output(line, text=True).split()
    assert name == "soup"
    assert not {"pipeline.workflows.train", "dask", "transformers", "onnx"} & set(modules)


def test_the_library_leaves_the_process_as_it_was(canteen):
    script = """if True:
        import ctypes, sys, warnings, torch
        library = ctypes.CDLL
        ctypes.CDLL = lambda name, *rest, **options: library(name, *rest, **options) if name else sys.exit("libc")
        import pipeline
        pipeline.Recognizer.load(sys.argv[1]).predict(sys.argv[2])
        print([each for each in warnings.filters if "PIL" in str(each)])"""
    line = [sys.executable, "-c", script, canteen.train("best"), canteen.folder / "photos/soup/0.png"]
    assert subprocess.check_output(line, text=True) == "[]\n"
