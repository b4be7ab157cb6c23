import shutil
from pathlib import Path

from PIL import Image

from pipeline import api
from tests import tiny


def test_review_finds_a_resaved_copy_and_a_wrong_label(plain, cli, tmp_path):
    tiny.save_menu(tmp_path / "menu/train")
    tiny.save_menu(tmp_path / "menu/test", photos=2, start=20)
    Image.open("menu/train/soup/0.png").save("menu/test/soup/copy.jpg", quality=98, subsampling=0)
    shutil.move("menu/train/soup/1.png", "menu/train/红烧肉/misfiled.png")
    plain.precompute(dataset="menu")
    found = cli("review", "--json")
    groups = [{Path(image).relative_to(tmp_path / "menu") for image in group} for group in found["duplicates"]]
    assert groups == [{Path("test/soup/copy.jpg"), Path("train/soup/0.png")}]
    assert found["doubtful"] == [
        {"image": str(tmp_path / "menu/train/红烧肉/misfiled.png"), "label": "红烧肉", "suggested": "soup"}
    ]
    assert api.review("menu").duplicates == found["duplicates"] and "across splits" in cli("review")


def test_a_photo_that_is_filed_as_ours_and_as_not_ours_is_listed(plain):
    tiny.save_menu(Path("menu"))
    Path("menu/off-menu").mkdir()
    Image.open("menu/soup/0.png").save("menu/off-menu/copy.bmp")
    plain.precompute(dataset="menu")
    ((*group,),) = api.review("menu").duplicates
    assert {Path(image).name for image in group} == {"0.png", "copy.bmp"}
