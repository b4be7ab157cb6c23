"""Score a .npz file without holding its matrix."""

import math
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from pipeline.scoring.metrics import BLOCK_CELLS, Metrics, score, score_blocks
from pipeline.utils.errors import PipelineError, first_line

ARRAYS = ("scores", "truth", "pairs", "seen")
MOST_LABEL_BYTES = 2**28


def score_file(path: Path, exact: bool = False) -> Metrics:
    try:
        with zipfile.ZipFile(path) as archive:
            if absent := [name for name in ARRAYS if f"{name}.npy" not in archive.namelist()]:
                raise PipelineError(f"{path} lacks the arrays {', '.join(absent)}; it needs {', '.join(ARRAYS)}.")
            truth, pairs, seen = (_whole(archive, name) for name in ARRAYS[1:])
            file, shape, by_columns, dtype = _open(archive, "scores")
            if by_columns:
                return score(_whole(archive, "scores"), truth, pairs, seen, exact=exact)
            width = max(1, shape[-1]) if shape else 1
            size = max(1, BLOCK_CELLS // width) * width * dtype.itemsize
            blocks = (np.frombuffer(data, dtype).reshape(-1, width) for data in iter(lambda: file.read(size), b""))
            return score_blocks(blocks, shape, dtype, truth, pairs, seen, exact)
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
