import shutil
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from pipeline import api
from pipeline.workflows import review
from pipeline.workflows.review import near_duplicates
from tests import tiny


def test_review_finds_a_resaved_copy_and_a_wrong_label(plain, cli, tmp_path):
    tiny.save_menu(tmp_path / "menu/train")
    tiny.save_menu(tmp_path / "menu/test", photos=2, start=20)
    Image.open("menu/train/soup/0.png").save("menu/test/soup/copy.jpg", quality=98, subsampling=0)
    shutil.move("menu/train/soup/1.png", "menu/train/红烧肉/misfiled.png")
    plain.precompute(dataset="menu")
    found = cli("review", "--json")
    # One dish's drawings differ only by noise, so they may be copies too. Those of two dishes never are.
    groups = [{Path(image).relative_to(tmp_path / "menu") for image in group} for group in found["duplicates"]]
    assert any({Path("test/soup/copy.jpg"), Path("train/soup/0.png")} <= group for group in groups)
    assert all(len({"soup" if p.stem == "misfiled" else p.parent.name for p in group}) == 1 for group in groups)
    assert found["doubtful"] == [
        {"image": str(tmp_path / "menu/train/红烧肉/misfiled.png"), "label": "红烧肉", "suggested": "soup"}
    ]
    assert api.review("menu").duplicates == found["duplicates"] and "across splits" in cli("review")


def test_clusters_do_not_depend_on_the_size_of_the_blocks(monkeypatch):
    vectors = F.normalize(torch.randn(50, 16, generator=torch.manual_seed(0)))
    vectors[[7, 31, 49]], vectors[20] = vectors[3].clone(), vectors[19]
    monkeypatch.setattr(review, "SCORES_AT_ONCE", 50 * 6)
    clusters = review.near_duplicates(vectors, lambda rows: vectors[rows, None].expand(-1, 2, -1))
    assert np.flatnonzero(np.bincount(clusters)[clusters] > 1).tolist() == [3, 7, 19, 20, 31, 49]
    assert len(set(clusters)) == 46


def test_similar_photos_are_duplicates_only_if_their_layouts_agree():
    tokens = torch.randn(50, 17, 16, generator=torch.manual_seed(0))
    tokens[[10, 20], 0] = F.normalize(tokens[[1, 2], 0]) + 0.12 * tokens[[10, 20], 0]
    tokens[10, 1:] = tokens[1, 1:] + 0.5 * tokens[10, 1:]
    clusters = review.near_duplicates(F.normalize(tokens[:, 0]), lambda rows: tokens[rows])
    assert clusters[1] == clusters[10] and len(set(clusters)) == 49


def test_two_copies_that_are_linked_only_by_a_later_one_are_one_group():
    generator = torch.Generator().manual_seed(0)
    vectors, step = (
        F.normalize(torch.randn(40, 64, generator=generator)),
        0.28 * F.normalize(torch.randn(1, 64, generator=generator)),
    )
    vectors[:3] = F.normalize(vectors[0] + torch.tensor([[-1], [1], [0]]) * step)
    clusters = near_duplicates(vectors, lambda rows: vectors[rows][:, None].expand(-1, 2, -1))
    assert len(set(clusters[:3])) == 1 and len(set(clusters)) == 38
