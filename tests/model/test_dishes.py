import pytest

from pipeline.data.manifest import Label
from pipeline.model.dishes import renamed_labels


def photos(letters):
    """One letter a photo, for its dish. A dot is a photo that is not there."""
    return {str(place): [Label("", letter)] for place, letter in enumerate(letters) if letter != "."}


@pytest.mark.parametrize(
    "before, now, renamed",
    [
        ("aaaabbbb", "ccccbbbb", {"a": "c"}),
        ("aaaabbbb....", "ccccbbbbaaaa", {"a": "c"}),  # A new dish has the old name.
        ("aaaabbbb", "bbbbcccc", {"a": "b", "b": "c"}),
        ("aaaabbbb", "cccabbbb", {"a": "c"}),
        ("aaaabbbb", "ccaabbbb", {}),  # It was split in two.
        ("aaaabbbb", "bbbbaaaa", {}),
        ("aaaabbbb", "bbbbbbbb", {}),
        ("aaaabbbb..", "....bbbbcc", {}),
    ],
)
def test_a_dish_is_renamed_if_most_of_its_photos_have_a_label_that_is_free(before, now, renamed):
    found = renamed_labels(photos(before), photos(now))
    assert {old.object: new.object for old, new in found.items()} == renamed
