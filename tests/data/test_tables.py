"""The user's own data: tables, folders, splits and `pipeline check`."""

import shutil
from collections import Counter
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.config import build
from pipeline.data.datasets import read_dataset, with_absolute_paths
from pipeline.data.manifest import Draw, Label, Manifest
from pipeline.data.readers.sheet import as_csv
from pipeline.data.splitting import units, with_split
from pipeline.utils.errors import PipelineError
from tests import tiny
from tests.mutate import mutations

ROWS = [
    f"红烧/{attribute}/{object_}{number}.png,{attribute},{object_}"
    for attribute, object_, number in product(("stir fry", "boiled"), ("pork", "tofu", "egg"), range(2))
]
CLEAN = "\n".join(["image,attribute,object", *ROWS]) + "\n"
VARIANTS = {
    "BOM": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "header": CLEAN.replace("image,attribute,object", " Image , ATTRIBUTE ,Object "),
    "title": "My dishes, an image each; 2024\n\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,\n"),
    "extra columns": "\n".join(f"{i},{line},note" for i, line in enumerate(CLEAN.splitlines())),
    "quotes": "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in CLEAN.splitlines()),
    "backslashes": CLEAN.replace("/", "\\"),
    "spelling": CLEAN.replace(",stir fry,", ",Stir fry ,", 2).replace(",stir fry,", ",stir-fry,", 1),
    "invisible": CLEAN.replace(",pork\n", ",pork\u200b\n", 1).replace(",tofu\n", ",tofu\x00\n", 1),
    "reversed": "\n".join(["image,attribute,object", *ROWS[::-1]]),
    "repeated header": "\n".join(["image,attribute,object", *ROWS[:5], "image,attribute,object", *ROWS[5:]]),
}


def read(text, **data):
    Path("labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    manifest = read_dataset(build({"dataset": str(Path("labels.csv").absolute()), "data": data}), Path("cache"))
    return sorted(zip(manifest.images, manifest.labels, manifest.splits))


def test_a_clean_table(tmp_path):
    rows = read(CLEAN)
    assert rows[0][:2] == (str(tmp_path / "红烧/boiled/egg0.png"), Label("boiled", "egg"))
    assert Counter(split for *_, split in rows) == {"train": 4, "val": 4, "test": 4}
    assert rows != read(CLEAN, seed=1)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_table_as_people_save_it_reads_like_the_clean_one(variant):
    assert read(VARIANTS[variant]) == read(CLEAN)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("", "no header"),
        ("image,attribute,object\n", "no rows"),
        ("image,attribute,object,Object\n", "two columns"),
        (CLEAN + "a.png,,pork\nb.png,raw,\n", "(?s)row 14 has no attribute.*row 15 has no object"),
        (CLEAN + "a.png,sweet, sour,pork\n", "row 14 has more cells"),
        (CLEAN + 'a.png,"raw,pork\nb.png,raw,egg\n', "row 14 .* never closed"),
        ("image,attribute,object,split\na.png,raw,egg,holdout\n", "row 2 has the split 'holdout'"),
        ("image,attribute,object\n" + "".join(f"{i}.png,a{i},o{i}\n" for i in range(1001)), "limit of 1,000,000 pairs"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_an_ambiguous_table_is_refused_with_its_cause(text, cause):
    with pytest.raises(PipelineError, match=cause):
        read(text)


@given(
    st.sets(st.tuples(st.sampled_from("abcd"), st.sampled_from("uvwxyz")), min_size=1),
    st.integers(1, 9),
    st.integers(0, 99),
)
def test_a_split_holds_out_only_pairs_whose_words_are_trained(labels, photos, seed):
    pairs = [Label(*label) for label in sorted(labels) for _ in range(photos)]
    split = with_split(
        Manifest("x", [f"/{i}" for i in range(len(pairs))], pairs, ["train"] * len(pairs)), Draw(""), seed
    )
    seen = split.vocabulary.seen
    attributes, objects = (Counter(side) for side in zip(*labels))
    possible = any(attributes[a] > 1 and objects[o] > 1 for a, o in labels)
    assert [problem.kind for problem in split.problems] == ([] if possible else ["no-split"])
    assert bool(set(split.labels_in("test")) - set(seen)) == possible
    assert set(split.labels_in("val")) & set(split.labels_in("test")) <= set(seen)
    assert [set(side) for side in zip(*seen)][:2] == [set(attributes), set(objects)]


@pytest.mark.parametrize(("shapes", "photos"), [(2, 3), (3, 2)])
def test_twelve_photos_in_folders_reach_a_prediction(plain, cli, shapes, photos):
    for attribute, object_, number in product(("red", "green"), tiny.SHAPES[:shapes], range(photos)):
        tiny.draw(Path("own", attribute, object_, f"{number}.PNG"), attribute, object_, number)
    Path("own/red/disc/._0.PNG").write_text("litter")
    assert cli("precompute", "--dataset", "own", "--config", plain.config, "--json")["images"] == 12
    cli("train", "--stage", "fusion")
    assert cli("evaluate", "--json")["auc"] is not None
    assert len(cli("predict", "own/red/disc", "--json")) == photos


def test_one_photo_a_pair_still_trains_and_says_what_it_cannot_measure(plain, cli):
    lines = [f"images/{a}/{o}/0.png,{a},{o}" for a, o in product(tiny.COLOURS, tiny.SHAPES)]
    plain.table.write_text("\n".join(["image,attribute,object", *lines]))
    assert plain.precompute().images == 12
    for stage in ("fusion", "best"):
        metrics = plain.evaluate(plain.train(stage))
        assert (metrics["seen"], metrics["auc"]) == (None, None) and metrics["unseen"] is not None


def test_compositions_that_cannot_be_split_are_all_trained_on(plain, cli):
    rows = [f"images/red/{shape}/{number}.png,red,{shape}" for shape in ("disc", "bar") for number in range(4)]
    plain.table.write_text("\n".join(["image,attribute,object", *rows]))
    assert "No compositional split is possible" in cli("check", "--dataset", plain.table)
    plain.precompute()
    assert plain.evaluate(plain.train("best"))["top1"] == 100


@given(st.data())
def test_a_mutated_table_keeps_its_other_rows_or_is_refused(data):
    clean = "\n".join(["image,attribute,object,split", *(f"{row},train" for row in ROWS)]).encode()
    mutated = data.draw(mutations(clean))
    untouched = {line.split(b",")[0].decode() for line in set(clean.split(b"\n")[1:]) & set(mutated.split(b"\n"))}
    expected = {row[0] for row in read(clean) if row[0].endswith(tuple(untouched))}
    try:
        assert expected <= {row[0] for row in read(mutated)}
    except PipelineError as error:
        assert "labels.csv" in str(error)


def test_check_reports_every_problem_at_once_by_row(plain, cli):
    clean = cli("check", "--dataset", plain.table, "--json")
    assert (clean["images"], clean["attributes"], clean["objects"]) == (88, 3, 4)
    assert clean["pairs"] == {"train": 8, "val": 9, "test": 10, "real": 1}
    shutil.copy(plain.photo(), "copy.png")
    Path("cut.png").write_bytes(plain.photo().read_bytes()[:2000])
    extra = ["copy.png,red,disc,test", "images/red/disc/1.png,green,disc,train", "cut.png,red,disc,train"]
    extra += ["gone.png,mauve,disc,test", "x.png,,disc,train"]
    plain.table.write_text(plain.table.read_text().replace("red,bar,val", "red,bar,test") + "\n".join(extra))
    problems = {p["kind"]: p["message"] for p in cli("check", "--dataset", plain.table, "--json", status=1)["problems"]}
    rows = {"leak": 90, "conflict": 91, "unreadable": 92, "missing": 93, "bad-row": 94}
    assert set(problems) == {*rows, "empty-pair", "untrained-attribute", "no-unseen"}
    assert all(f"labels.csv row {row}" in problems[kind] for kind, row in rows.items())


def test_written_text_cannot_become_a_formula():
    assert as_csv([["=1+1", "-x", "a,b", -1]]) == "'=1+1,'-x,\"a,b\",-1\n"


@pytest.mark.parametrize("seed", range(3))
def test_copies_of_a_photo_stay_on_one_side_of_a_drawn_split(seed):
    for pair in product(tiny.COLOURS, tiny.SHAPES):
        for number in range(8):
            tiny.draw(Path("photos", *pair, f"{number}.png"), *pair, seed=number // 2)
    manifest = read_dataset(build({"dataset": Path("photos").absolute(), "data.seed": seed}), Path("cache"))
    sides = {(Path(image).read_bytes(), split) for image, split in zip(manifest.images, manifest.splits)}
    assert len(sides) == 48 and set(manifest.splits) == {"train", "val", "test"}


def test_groups_and_copies_link_rows_through_one_another():
    assert units(list("edcbaf"), ["g", "g", "", "h", "h", ""], list("123325")) == list("aaaaaf")


def test_columns_can_be_named(tmp_path):
    for name in ("1", "2"):
        tiny.draw(tmp_path / f"images/{name}.jpg")
    Path("styles.csv").write_text("id,category,baseColour,articleType\n1,Footwear,Red,Shoes\n2,Apparel,Blue,Shirts\n")

    def labels(dataset, **columns):
        config = build(with_absolute_paths({"dataset": dataset, "data": {"columns": columns, "split": "none"}}))
        return [label[:2] for label in read_dataset(config, Path("cache")).labels]

    for dataset in ("styles.csv", "."):
        assert labels(dataset, image="id", attribute="basecolour", object="articleType") == [
            ("red", "shoes"),
            ("blue", "shirts"),
        ]
    assert labels("styles.csv", image="id", label="articleType") == [("", "shoes"), ("", "shirts")]
    with pytest.raises(PipelineError, match="names colour, and the columns"):
        labels("styles.csv", image="id", attribute="colour", object="articleType")
