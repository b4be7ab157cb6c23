from pathlib import Path

import numpy as np
from PIL import Image

from pipeline.workflows.preview import GAP
from tests import tiny


def test_each_photo_stands_beside_its_foreground_and_depth(cli):
    photo = tiny.draw(Path("photos/a.png"))
    for folder, values in (("masks", np.arange(48) < 24), ("depth", np.arange(48, dtype=np.uint8))):
        Path(folder).mkdir()
        Image.fromarray(np.repeat(values[None], 40, axis=0)).save(f"{folder}/a.png")
    assert cli("preview", "photos", "--masks", "masks", "--depth-maps", "depth", "--json")["photos"] == 1
    original, foreground, depth = np.split(np.asarray(Image.open("preview.png"))[GAP : GAP + 224, GAP:-GAP], 3, axis=1)
    np.testing.assert_array_equal(original, Image.open(photo).resize((224, 224)))
    assert (foreground[:, :110] == original[:, :110]).all() and (foreground[:, 114:] == 255).all()
    assert (depth[0, 0].argmax(), depth[0, -1].argmax()) == (2, 0)
    assert not Path("cache").exists()


def test_it_runs_the_models_and_replaces_only_its_own_picture(fresh, cli):
    asked = ["preview", fresh.photo(), fresh.photo("green/bar/0.png"), "--config", fresh.config]
    for _ in range(2):
        cli(*asked, "--out", "look.png")
    assert Image.open("look.png").width == 6 * 224 + 3 * GAP
    before = fresh.photo().read_bytes()
    assert "did not write it" in cli(*asked, "--out", fresh.photo(), status=1)
    assert fresh.photo().read_bytes() == before
    assert "must end in .png" in cli(*asked, "--out", "look.jpg", status=2)
    assert "Cannot read" in cli(*asked, fresh.table, status=1)
