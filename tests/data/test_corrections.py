"""Folders and tables after the first: which of them are the service's, and whose word counts."""

import shutil
from pathlib import Path

import pytest

from pipeline.config import build
from pipeline.data.datasets import read_dataset, with_absolute_paths
from pipeline.serving.corrections import CorrectionStore
from tests import tiny


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save_menu(Path("photos"), photos=2)


def read(first, *later):
    manifest = read_dataset(build(with_absolute_paths({"dataset": first, "data.also": list(later)})), Path("cache"))
    corrected = [row for row, flag in enumerate(manifest.corrected or ()) if flag]
    return manifest, [manifest.spelling(manifest.labels[row]) for row in corrected]


def test_the_latest_word_on_a_photo_wins_whichever_till_gave_it():
    content, tills = Path("photos/soup/0.png").read_bytes(), [CorrectionStore(Path(name), 10**6) for name in "ab"]
    for till, dish in zip(tills, ["stew", "unlabeled"]):
        till.store(content, "PNG", [dish])
    Path("more/tofu").mkdir(parents=True)
    shutil.copy("photos/soup/0.png", "more/tofu")
    for order in (["a", "b", "more"], ["more", "b", "a"]):
        manifest, corrected = read("photos", *order)
        assert corrected == ["unlabeled"] and len(manifest) == 8 and manifest.photos_by_name()["soup"] == 1
    assert read("photos", "more")[1] == ["tofu"]


def test_training_photos_that_are_named_like_digests_are_no_corrections():
    for number, path in enumerate(sorted(Path("photos").glob("*/*"))):
        path.rename(path.with_stem(f"{number:032x}"))
    Path("photos/soup").rename("photos/50%25 off")
    manifest, corrected = read("photos")
    assert not corrected and "50%25 off" in manifest.photos_by_name()


def test_the_services_folder_can_be_a_dataset_of_its_own():
    CorrectionStore(Path("fixed"), 10**6).store(Path("photos/soup/0.png").read_bytes(), "PNG", ["a/b"])
    manifest, corrected = read("fixed")
    assert not corrected and manifest.photos_by_name() == {"a/b": 1}
