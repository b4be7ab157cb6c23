"""Files of scores, in .npz form. None is ever held whole."""

import math
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from pipeline.data.manifest import spelling_key
from pipeline.scoring.candidates import EvaluationSet
from pipeline.scoring.curve import TopCandidates
from pipeline.scoring.metrics import BLOCK_CELLS, Metrics, score_blocks
from pipeline.utils.checksums import archive_mark
from pipeline.utils.errors import PipelineError, first_line, some
from pipeline.utils.files import draft, publish

ARRAYS = ("scores", "truth", "pairs", "seen")
MOST_LABEL_BYTES = 2**28


class NotScored(PipelineError):
    """A file lacks some of the photos or pairs that were asked for."""


def write_scores(path: Path, blocks: Iterable[np.ndarray], photos: EvaluationSet, images: Sequence[str]) -> None:
    arrays = {
        "truth": photos.truth,
        "pairs": [each[:2] for each in photos.labels],
        "seen": photos.seen,
        "images": images,
    }
    with draft(path.parent) as file:
        with zipfile.ZipFile(file, "w") as archive:
            with archive.open("scores.npy", "w", force_zip64=True) as scores:
                shape = len(images), len(photos.labels)
                npy.write_array_header_1_0(scores, {"descr": "<f4", "fortran_order": False, "shape": shape})
                for block in blocks:
                    scores.write(block.astype("<f4").tobytes())
            for name, values in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array(member, np.array(values))
            archive.comment = archive_mark(archive)
        publish(file, path)


def score_file(path: Path, exact: bool = False) -> Metrics:
    with _opened(path, ARRAYS) as archive:
        truth, pairs, seen = (_whole(archive, name) for name in ARRAYS[1:])
        return score_blocks(*_blocks(archive), truth, pairs, seen, exact)


def read_candidates(path: Path, photos: EvaluationSet, images: Sequence[str]) -> TopCandidates:
    """Anyone's scores of our photos, among our candidates. The file may have them in any order, and others beside."""
    with _opened(path, ("scores", "pairs", "images")) as archive:
        pairs, theirs, (blocks, shape, _) = _whole(archive, "pairs"), _whole(archive, "images"), _blocks(archive)
        if pairs.dtype.kind not in "SU" or shape != (theirs.size, len(pairs)) or pairs.shape[1:] != (2,):
            raise PipelineError(f"{path} needs scores [N, P], images [N], and pairs [P, 2] as words.")
        column = {tuple(map(spelling_key, pair)): place for place, pair in enumerate(pairs.astype(str).tolist())}
        columns = [column.get(tuple(map(spelling_key, label[:2])), -1) for label in photos.labels]
        rows = _rows_of(images, theirs.astype(str).tolist())
        for kind, wanted, places in (("pairs", photos.labels, columns), ("photos", images, rows)):
            if absent := [each for each, place in zip(wanted, places) if place < 0]:
                raise NotScored(
                    f"{path} has no scores for {len(absent)} of the {len(places)} {kind}: {some(absent, 3)}."
                )
        parts, order, start = [], [], 0
        for block in blocks:
            order.append(own := np.flatnonzero((rows >= start) & (rows < start + len(block))))
            if np.isnan(scores := block[rows[own] - start][:, columns]).any():
                raise PipelineError(f"The scores of {path} hold NaN.")
            parts += [TopCandidates.of(scores, photos.truth[own], photos.seen)] if len(own) else []
            start += len(block)
    return TopCandidates.join(parts)[np.concatenate(order).argsort()]


def _rows_of(ours: Sequence[str], theirs: Sequence[str]) -> np.ndarray:
    """For each of our paths, the one of theirs that has the longest ending in common with it, or -1."""

    def endings(path: str) -> list[str]:
        parts = path.replace("\\", "/").split("/")
        return ["/".join(parts[start:]) for start in range(len(parts))]

    found, uses = defaultdict[str, list[int]](list), Counter(ending for path in set(ours) for ending in endings(path))
    for row, path in enumerate(theirs):
        for ending in endings(path):
            found[ending].append(row)
    longest = (next((ending for ending in endings(path) if ending in found), "") for path in ours)
    return np.array(
        [found[end][0] if uses[end] == 1 == len({theirs[row] for row in found[end]}) else -1 for end in longest]
    )


def _blocks(archive: zipfile.ZipFile) -> tuple[Iterable[np.ndarray], tuple[int, ...], np.dtype]:
    """The scores, a few rows at a time, with the shape and type of the whole."""
    file, shape, by_columns, dtype = _open(archive, "scores")
    width = max(1, shape[-1]) if shape else 1
    rows = max(1, BLOCK_CELLS // width)
    if by_columns:
        return np.split(_whole(archive, "scores"), range(rows, shape[0], rows)), shape, dtype
    pieces = iter(lambda: file.read(rows * width * dtype.itemsize), b"")
    return (np.frombuffer(piece, dtype).reshape(-1, width) for piece in pieces), shape, dtype


@contextmanager
def _opened(path: Path, arrays: Sequence[str]) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            if absent := [name for name in arrays if f"{name}.npy" not in archive.namelist()]:
                raise PipelineError(f"{path} lacks the arrays {', '.join(absent)}; it needs {', '.join(arrays)}.")
            yield archive
    except (
        zipfile.BadZipFile,
        zlib.error,
        ValueError,
        EOFError,
        NotImplementedError,
        RuntimeError,
        TokenError,
    ) as error:
        raise PipelineError(f"{path} is not a .npz file of plain arrays: {first_line(error)}") from error


def _open(archive: zipfile.ZipFile, name: str) -> tuple[IO[bytes], tuple[int, ...], bool, np.dtype]:
    """An array's file just after its header, which is checked against the file's size before it is believed."""
    file, size = archive.open(f"{name}.npy"), archive.getinfo(f"{name}.npy").file_size
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, by_columns, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError(f"{name} holds Python objects")
    if math.prod(shape) * max(1, dtype.itemsize) > size - file.tell():
        raise ValueError(f"{name} claims the shape {list(shape)} but holds only {size:,} bytes")
    if name != "scores" and size > MOST_LABEL_BYTES:
        raise ValueError(f"{name} is past the limit of {MOST_LABEL_BYTES:,} bytes")
    return file, shape, by_columns, dtype


def _whole(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    _open(archive, name)
    return npy.read_array(archive.open(f"{name}.npy"), allow_pickle=False)
