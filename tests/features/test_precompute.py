"""What is computed, and what is not computed again."""

import json
import os
import re
import shutil
from collections import namedtuple
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from pipeline.config import build
from pipeline.data import fingerprints
from pipeline.encoders.backbones import find_backbone
from pipeline.features import graph, maps, text
from pipeline.features.cache import Cache
from pipeline.features.catalog import find_dataset
from pipeline.features.shard import Rows
from pipeline.utils import files
from pipeline.utils.errors import PipelineError
from tests import tiny
from tests.conftest import REPOSITORY, Project

ALL = {"masks", "depth", "tokens-original", "tokens-foreground", "tokens-depth", "hidden-2"}


def arrays(project, stage="tokens-original", name="tokens"):
    cache = Cache(project.cache)
    entry = find_dataset(cache, {})[0][0]
    return dict(zip(entry.manifest.images, entry.rows(cache, stage).read(name)))


def work(result):
    return {stage: count for stage, count in result.computed.items() if count}


@pytest.fixture
def warm(fresh, project):
    """A project of the test's own, whose photos are in its cache already."""
    shutil.copytree(project.cache, fresh.cache)
    return fresh


def test_a_second_run_computes_nothing_and_reads_no_photo_or_token(warm, monkeypatch):
    assert work(warm.precompute()) == {}
    for owner, name in ((fingerprints, "read_file"), (graph, "read_file"), (Rows, "read")):
        monkeypatch.setattr(owner, name, lambda *_: pytest.fail("read a file"))
    result = warm.precompute()
    assert (result.images, result.computed) == (88, dict.fromkeys(ALL, 0))


def test_one_new_or_changed_photo_is_one_photo_of_work(warm):
    warm.precompute()
    tiny.draw(warm.folder / "new.png", seed=50)
    warm.table.write_text(warm.table.read_text() + "new.png,red,disc,train\n")
    assert work(warm.precompute()) == dict.fromkeys(ALL, 1)
    before = warm.photo().stat()
    tiny.draw(warm.photo(), seed=51)
    os.utime(warm.photo(), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert work(warm.precompute()) == dict.fromkeys(ALL, 1)


def test_renaming_relabelling_and_resplitting_compute_nothing(warm):
    (warm.folder / "images").rename(warm.folder / "moved")
    text = warm.table.read_text().replace("images/", "moved/").replace(",red,", ",crimson,").replace(",val", ",train")
    warm.table.write_text(text)
    assert work(warm.precompute()) == {}


@pytest.mark.parametrize(
    ("settings", "stages"),
    [
        ({"masks.threshold": 0.5}, {"masks", "tokens-foreground"}),
        ({"masks.foreground": ["soup"]}, {"masks", "tokens-foreground"}),
        ({"depth.resolution": 42}, {"depth", "tokens-depth"}),
        ({"tokens.tail": [1, 2]}, {"hidden-1"}),
        ({"compute.batch_size": 3, "fusion.alpha": 0.1, "seed": 4}, set()),
    ],
)
def test_a_setting_recomputes_exactly_what_depends_on_it(warm, settings, stages):
    assert work(warm.precompute(settings)) == dict.fromkeys(stages, 88)


def test_weights_count_by_content_and_a_new_backbone_reuses_the_maps(warm, models):
    copy = shutil.copytree(models / "clip", warm.folder / "copy")
    assert work(warm.precompute({"backbone": copy})) == {}
    tensors = load_file(copy / "open_clip_model.safetensors")
    save_file(tensors | {"visual.proj": 2 * tensors["visual.proj"]}, copy / "open_clip_model.safetensors")
    assert set(work(warm.precompute({"backbone": copy}))) == ALL - {"masks", "depth"}


def test_small_tokens_come_from_cached_full_ones_and_equal_those_made_directly(plain, monkeypatch):
    small = {"tokens.grid": 2, "tokens.dtype": "int8"}
    plain.precompute(small)
    direct = arrays(plain)
    shutil.rmtree(plain.cache)
    plain.precompute()
    full = np.stack(list(arrays(plain).values())).astype(np.float32)
    monkeypatch.setattr(graph.Photo, "open", lambda _: pytest.fail("opened a photo"))
    plain.precompute(small)
    np.testing.assert_equal(arrays(plain), direct)
    restored = np.stack(list(direct.values())) * np.stack(list(arrays(plain, name="scale").values()))[..., None]
    pooled = full[:, 1:].reshape(88, 2, 2, 2, 2, 32).mean((2, 4)).reshape(88, 4, 32)
    np.testing.assert_allclose(restored, np.concatenate([full[:, :1], pooled], 1), atol=abs(full).max() / 250)


def test_each_photo_is_decoded_once_for_all_stages(fresh, monkeypatch):
    opened, original = [], graph.Photo.open
    monkeypatch.setattr(graph.Photo, "open", lambda photo: opened.append(photo.source.path) or original(photo))
    fresh.table.write_text("\n".join(fresh.table.read_text().splitlines()[:7]))
    assert work(fresh.precompute()) == dict.fromkeys(ALL, 6)
    assert len(opened) == len(set(opened)) == 6


def test_the_words_that_choose_masks_are_encoded_once_a_machine_or_each_time_if_they_cannot_be_kept(
    plain, monkeypatch, tmp_path
):
    loads, load = [], text.load_text_tower
    monkeypatch.setattr(text, "load_text_tower", lambda *given: loads.append(1) or load(*given))

    def masks(user_cache):
        monkeypatch.setenv("XDG_CACHE_HOME", str(user_cache))
        shutil.rmtree(plain.cache, ignore_errors=True)
        plain.precompute({"views": ["original", "foreground"]})
        return arrays(plain, "masks", "mask")

    first = masks(tmp_path / "user")
    np.testing.assert_equal(masks(tmp_path / "user"), first)
    assert len(loads) == 1
    files._for_this_process.cache_clear()  # Another test may have left the words in this process's own folder.
    np.testing.assert_equal(masks(plain.table), first)
    assert len(loads) > 1


def test_the_views_and_maps_of_real_loaders_are_not_blank(project):
    depth = np.stack(list(arrays(project, "depth", "depth").values()))
    assert (depth.min((1, 2)) == 0).all() and (depth.max((1, 2)) == 255).all()
    tokens = [next(iter(arrays(project, f"tokens-{view}").values())) for view in ("original", "depth")]
    assert tokens[0].shape == (17, 32)
    assert abs(tokens[0] - tokens[1]).max() > 0.1


def test_unreadable_photos_are_listed_and_shift_no_row(plain, project):
    names = ["red/disc/1.png", "green/bar/0.png", "green/disc/2.png", "red/ring/3.png"]
    cut, twin, empty, gone = map(plain.photo, names)
    cut.write_bytes(cut.read_bytes()[:2000])
    twin.write_bytes(cut.read_bytes())
    empty.write_bytes(b"")
    gone.unlink()
    for _ in range(2):
        result = plain.precompute()
        reasons = {entry["image"]: entry["reason"] for entry in result.skipped}
        assert (result.images, len(reasons)) == (84, 4)
        assert "truncated" in reasons[str(cut)] and "truncated" in reasons[str(twin)]
        assert (reasons[str(empty)], reasons[str(gone)]) == ("empty file", "no such file")
    expected = arrays(project)
    for image, tokens in arrays(plain).items():
        np.testing.assert_allclose(tokens, expected[image.replace(str(plain.folder), str(project.folder))], atol=0.05)


def save_maps(project, folder, draw):
    for photo in (project.folder / "images").rglob("*.png"):
        path = project.folder / folder / photo.relative_to(project.folder / "images")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(draw()).save(path)
    return project.folder / folder


def test_imported_maps_are_stored_and_keyed_by_their_content(plain):
    left = np.repeat((np.arange(48) < 24)[None].astype(np.uint8), 40, axis=0)
    ramp = np.repeat((1000 * np.arange(48, dtype=np.uint16))[None], 40, axis=0)
    masks, depth = save_maps(plain, "masks", lambda: left), save_maps(plain, "depth", lambda: ramp)
    settings = {"views": ["original", "foreground", "depth"], "masks.folder": masks, "depth.folder": depth}
    settings |= {"masks.model": "/absent", "depth.model": "/absent", "depth.near": "low"}
    assert plain.precompute(settings).kept_whole == 0
    mask = np.unpackbits(arrays(plain, "masks", "mask")[str(plain.photo())], axis=-1)
    assert mask[:, :112].all() and not mask[:, 112:].any()
    assert arrays(plain, "depth", "depth")[str(plain.photo())][0, [0, 112, -1]] == pytest.approx([255, 127, 0], abs=1)

    Image.fromarray(0 * left).save(masks / "red/disc/0.png")
    Image.fromarray(0 * ramp).save(depth / "red/disc/1.png")
    result = plain.precompute(settings)
    assert (work(result), result.kept_whole) == ({"masks": 1, "tokens-foreground": 1}, 1)
    assert "the same depth everywhere" in result.skipped[0]["reason"]
    (masks / "red/disc/2.png").unlink()
    with pytest.raises(PipelineError, match=r"no masks for 1 photos: .*red/disc/2.png"):
        plain.precompute(settings)


@pytest.mark.parametrize(
    ("setting", "way_on"),
    [
        ("backbone", "--backbone siglip-b16"),
        ("masks.model", "--masks DIR"),
        ("masks.scorer", "--views original"),
        ("depth.model", "--depth-maps"),
    ],
)
def test_absent_weights_stop_the_run_before_any_work(fresh, setting, way_on):
    with pytest.raises(PipelineError, match=f"(?s)/no/such/model.*{way_on}"):
        fresh.precompute({setting: "/no/such/model"})
    assert Cache(fresh.cache).shard_sets() == []


def test_a_job_too_large_for_the_disk_is_refused_with_settings_that_fit(plain, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(30_000))
    with pytest.raises(PipelineError, match="needs 103kB more") as refusal:
        plain.precompute()
    assert re.findall(r"tokens.grid=(\d) --set tokens.dtype=(\w+)", str(refusal.value)) == [
        ("2", "int8"),
        ("1", "int8"),
    ]
    assert plain.precompute({"tokens.grid": 2, "tokens.dtype": "int8"}).images == 88


def test_many_small_additions_leave_few_shards(plain):
    lines = plain.table.read_text().splitlines()
    for count in range(2, 20):
        plain.table.write_text("\n".join(lines[:count]))
        plain.precompute()
    (shelf,) = Cache(plain.cache).shard_sets()
    assert (len(shelf.places), len(shelf.paths())) == (18, 4)


def test_tokens_that_overflow_are_not_stored(plain, models):
    copy = shutil.copytree(models / "clip", plain.folder / "copy")
    tensors = load_file(copy / "open_clip_model.safetensors")
    save_file(
        tensors | {"visual.proj": torch.full_like(tensors["visual.proj"], torch.nan)},
        copy / "open_clip_model.safetensors",
    )
    with pytest.raises(PipelineError, match="NaN or infinite"):
        plain.precompute({"backbone": copy})
    assert Cache(plain.cache).shard_sets()[0].paths() == []


def test_the_readme_reads_a_shard_with_h5py_alone(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    scope = {}
    exec(re.search(r"```python\n(.*?)```", (REPOSITORY / "cache/README.md").read_text(), re.DOTALL)[1], scope)
    np.testing.assert_array_equal(scope["tokens"], arrays(project)[scope["photo"]])


@pytest.mark.parametrize("backbone", ["siglip", "vit"])
def test_every_family_of_backbone_fills_the_cache(plain, models, backbone):
    project = Project(plain.folder, plain.settings | {"backbone": str(models / backbone)})
    assert work(project.precompute()) == {"tokens-original": 88}
    assert arrays(project)[str(project.photo())].shape == (17, 32)


@pytest.mark.parametrize(
    ("setting", "model"), [("depth.model", "depth"), ("masks.model", "sam.pth"), ("masks.scorer", "siglip")]
)
def test_a_map_made_from_nan_is_not_stored(fresh, models, setting, model):
    if model == "sam.pth":
        tensors = torch.load(models / model)
        tensors["mask_decoder.iou_prediction_head.layers.2.bias"].fill_(torch.nan)
        torch.save(tensors, model)
    else:
        tensors = load_file(shutil.copytree(models / model, fresh.folder / model) / "model.safetensors")
        tensors["head.conv3.bias" if model == "depth" else "text_model.head.bias"].fill_(torch.inf)
        save_file(tensors, f"{model}/model.safetensors", {"format": "pt"})
    fresh.table.write_text("\n".join(fresh.table.read_text().splitlines()[:3]))
    with pytest.raises(PipelineError, match=f"{setting.split('.')[0]} came out as NaN or infinite"):
        fresh.precompute({setting: model})
    assert not list(fresh.cache.rglob("*.h5"))


def test_several_backbones_share_their_shards_with_each_ones_single_use(plain, models, cli):
    clip, siglip = models / "clip", models / "siglip"
    plain.precompute()
    assert work(plain.precompute({"backbone": f"{clip}+{siglip}"})) == {"tokens-original": 88}
    assert f"{clip}+{siglip}" in cli("train", "--stage", "zero-shot")
    assert work(plain.precompute({"backbone": siglip})) == {}
    assert len(Cache(plain.cache).shard_sets()) == 2


def precisions(project):
    return {
        json.loads(path.read_text())["needs"][0]["precision"] for path in project.cache.glob("shards/*/recipe.json")
    }


@pytest.mark.parametrize("key", ["mean", "std"])
def test_another_mean_or_deviation_is_another_feature(plain, monkeypatch, key):
    """open_clip keeps these apart from a checkpoint, so the weights' digest does not tell."""
    plain.precompute()
    monkeypatch.setattr(
        "pipeline.features.precompute.find_backbone", lambda name: replace(find_backbone(name), **{key: [0.4] * 3})
    )
    assert plain.precompute().computed == {"tokens-original": 88}


@pytest.mark.parametrize(
    ("settings", "scorer", "words"),
    [
        ({}, "dinov2-s14", []),
        ({"foreground": ["a shoe"]}, "siglip-b16", ["a shoe"]),
        ({"scorer": "siglip-b16"}, "siglip-b16", maps.FOOD),
    ],
)
def test_masks_use_words_only_if_asked_to(models, monkeypatch, settings, scorer, words):
    tiny_one = {"dinov2-s14": "vit", "siglip-b16": "siglip"}
    monkeypatch.setattr(maps, "find_backbone", lambda name: find_backbone(str(models / tiny_one[name])))
    masks = maps.Masks(build({"masks": settings | {"model": models / "sam.pth"}}).masks, "int8")
    assert (masks.scorer.family, masks.foreground) == (tiny_one[scorer], words)


def test_masks_are_the_same_with_and_without_bfloat16_for_sam(plain, models, monkeypatch):
    found, select = [], maps.select_subject
    monkeypatch.setattr(maps, "select_subject", lambda logits, *rest: found.append(logits) or select(logits, *rest))
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    plain.table.write_text("\n".join(plain.table.read_text().splitlines()[:3]))
    for precision in ("bfloat16", "float32"):
        asked = {"precision": precision, "masks.scorer": models / "vit", "compute.device": "cpu"}
        plain.precompute(asked | {"views": ["original", "foreground"]})
    assert torch.equal(*found)


def test_the_command_says_how_many_masks_kept_nearly_everything(plain, cli):
    shares = iter([1.0, 0.975, 0.925, *[0.5] * 85])
    masks = save_maps(plain, "masks", lambda: np.repeat(np.arange(40)[:, None] < 40 * next(shares), 48, axis=1))
    asked = ["--config", plain.config, "--dataset", plain.table, "--masks", masks, "--views", "original,foreground"]
    assert "2 of 88 masks kept nearly everything" in cli("precompute", *asked)


def test_each_part_needs_only_its_own_model_and_the_parts_add_up(fresh, models, cli):
    sam, depth = (Path(shutil.copy(models / "sam.pth", ".")), Path(shutil.copytree(models / "depth", "depth")))
    fresh.table.write_text("\n".join(fresh.table.read_text().splitlines()[:7]))
    asked = ["--config", fresh.config, "--dataset", fresh.table, "--json"]
    asked += ["--set", f"masks.model={sam.absolute()}", "--set", f"depth.model={depth.absolute()}"]

    def without(absent, *only, more=()):
        absent.rename("away")
        done = cli("precompute", *asked, *more, *(word for name in only for word in ("--only", name)))["computed"]
        Path("away").rename(absent)
        return done

    assert without(depth, "masks", "tokens-foreground") == {"masks": 6, "tokens-foreground": 6}
    assert without(sam, "depth", "tokens-depth") == {"depth": 6, "tokens-depth": 6}
    without(sam, "tokens-original", "hidden")
    lower = ["--set", "masks.threshold=0.5"]
    assert without(depth, "masks", more=lower) == {"masks": 6}
    assert set(find_dataset(Cache(fresh.cache), {})[0][0].keys) == ALL - {"tokens-foreground"}
