"""Drawn splits and folds keep each group on one side."""

from itertools import product
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from pipeline.data.splitting import deal_folds
from tests.data.reading import read


@given(st.integers(0, 99))
def test_a_group_stays_on_one_side_of_a_drawn_split(seed):
    rows = [f"{a}{o}{n}.jpg,{a},{o},{a}{o if n else ''}{n // 2}" for a, o, n in product("abc", "xyz", range(12))]
    Path("t.csv").write_text("\n".join(["image,attribute,object,group", *rows]))
    manifest = read("t.csv", seed=seed)
    assert len(set(zip(manifest.groups, manifest.splits))) == len(set(manifest.groups))
    assert set(manifest.splits) == {"train", "val", "test"}
    assert set(read("t.csv", split="none").splits) == {"train"}


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 9)), min_size=1), st.integers(2, 5))
def test_folds_divide_no_group_and_spread_each_class(rows, count):
    labels, groups = [label for label, _ in rows], [f"{label}{group}" for label, group in rows]
    folds = deal_folds(labels, groups, count)
    assert len(set(zip(groups, folds))) == len(set(groups))
    for label in set(labels):
        own = {(group, fold) for group, fold in zip(groups, folds) if group[0] == label}
        assert len({fold for _, fold in own}) == min(count, len(own))


def test_a_column_of_food_groups_does_not_swallow_the_training_photos():
    rows = [f"{a}{o}{n}.jpg,{a},{o},{'sweet' if o == 'x' else 'salty'}" for a, o, n in product("abc", "xyz", range(6))]
    Path("t.csv").write_text("\n".join(["image,attribute,object,group", *rows]))
    Path("u.csv").write_text("\n".join(["image,attribute,object,other", *rows]))
    assert read("t.csv").splits == read("u.csv").splits
