"""From a box as a file gives it, to shares of the upright photo."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from PIL import Image

from pipeline.data.images import SIDEWAYS, Unreadable, peek, read_file, turn_of, upright_size
from pipeline.data.manifest import Box
from pipeline.data.readers.box_forms import Drawn
from pipeline.data.readers.labels import Listing
from pipeline.utils.errors import some

A_LITTLE, ROUNDING = 0.1, 0.01
"""A box that passes its photo's edge by up to the first share of a side is clipped. Tools' rounding does the second."""
UNKNOWN_SIZE = (1e9, 1e9)


class BoxFault(Exception):
    """Why a box cannot be used."""


class NoSize(BoxFault):
    """It was a stray click, and marks no portion."""


class DrawnOn(NamedTuple):
    """The picture that a photo's boxes were drawn on."""

    size: Sequence[float]
    turn: Image.Transpose | None = None
    """What makes it upright."""

    def shares(self, box: Sequence[float]) -> Box:
        """A box may have been drawn from any of its corners."""
        if not all(map(math.isfinite, box)):
            raise BoxFault("has a box that is not four numbers")
        (left, right), (top, bottom) = (sorted(side / self.size[axis] for side in box[axis::2]) for axis in (0, 1))
        if left == right or top == bottom:
            raise NoSize("has a box of no size")
        if _overshoot((left, top, right, bottom)) > A_LITTLE + 1e-6 or max(left, top) >= 1 or min(right, bottom) <= 0:
            pixels = tuple(self.size) == (1, 1) and max(box) > 3
            raise BoxFault("has a box in pixels, where YOLO takes shares" if pixels else "has a box outside its photo")
        left, top, right, bottom = (min(1.0, max(0.0, round(value, 5))) for value in (left, top, right, bottom))
        if self.turn is not None:
            left, top, right, bottom = top, left, bottom, right
        if self.turn in (Image.Transpose.ROTATE_270, Image.Transpose.TRANSVERSE):
            left, right = 1 - right, 1 - left
        if self.turn in (Image.Transpose.ROTATE_90, Image.Transpose.TRANSVERSE):
            top, bottom = 1 - bottom, 1 - top
        return left, top, right, bottom


def _overshoot(shares: Sequence[float]) -> float:
    return max(-min(shares), max(shares) - 1)


def _boxes(drawn: Drawn) -> list[Sequence[float]]:
    return [mark.box for mark in drawn.marks if mark.box and all(map(math.isfinite, mark.box))]


def _fit(drawn: Drawn, size: Sequence[float]) -> bool:
    return all(_overshoot([side / size[i % 2] for i, side in enumerate(box)]) <= ROUNDING for box in _boxes(drawn))


def drawn_on(photos: Sequence[tuple[str, Drawn]], listing: Listing) -> list[DrawnOn]:
    """For each photo and its marks.

    A stated size may lie on its side. Then the boxes were drawn on the photo as it is stored, or only the size was
    taken from that. One tool does the same for all its photos, so boxes that fit only one way decide for all.
    """
    frames, sideways, evidence = [], defaultdict(list), Counter[tuple[str, bool]]()
    for place, (image, drawn) in enumerate(photos):
        size, turn = (drawn.size, None) if drawn.form == "YOLO" else _upright(image, drawn)
        in_shares = bool(_boxes(drawn)) and _fit(drawn, (1 + A_LITTLE, 1 + A_LITTLE))
        frames.append(DrawnOn((1, 1) if in_shares else size))
        if turn in SIDEWAYS and not in_shares:
            sideways[drawn.form].append((place, turn))
            if _fit(drawn, size) != _fit(drawn, drawn.size):
                evidence[drawn.form, _fit(drawn, size)] += 1
    for form, own in sideways.items():
        upright, stored = evidence[form, True], evidence[form, False]
        if stored > upright or (stored == upright and not photos[own[0][0]][1].upright):
            for place, turn in own:
                frames[place] = DrawnOn(photos[place][1].size, turn)
            names = some((photos[place][0] for place, _ in own), 3)
            message = f"{len(own)} photos have an EXIF turn, and their boxes were drawn before it, so are turned too"
            listing.note("turned", f"{message}: {names}. `pipeline check --rows` shows them.")
    return frames


def _upright(image: str, drawn: Drawn) -> tuple[Sequence[float], Image.Transpose | None]:
    """The size that upright boxes run to. If the stated one lies on its side, also the photo's turn."""
    with suppress(Unreadable):  # That is reported as for any photo.
        width, height = upright_size(picture := peek(read_file(image)))
        if not all(drawn.size):
            return (width, height), None
        on_its_side = (drawn.size[0] - drawn.size[1]) * (width - height) < 0
        if on_its_side and (turn_of(picture) in SIDEWAYS or tuple(drawn.size) == (height, width)):
            return drawn.size[::-1], turn_of(picture)
    return drawn.size if all(drawn.size) else UNKNOWN_SIZE, None
