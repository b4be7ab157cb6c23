"""Word vectors from GloVe and word2vec files."""

import mmap
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from pipeline.encoders.text import as_prompt
from pipeline.utils.errors import PipelineError


def word_vectors(path: Path, labels: Sequence[str], aliases: Mapping[str, str]) -> np.ndarray:
    """[labels, width]. A label that the file lacks as a whole ("stir-fried", "faux_fur") is the mean of its words.

    `aliases` says what to look up in place of a label, or of one of its words.
    """
    instead = {as_prompt(word): as_prompt(alias) for word, alias in aliases.items()}
    texts = {
        label: instead.get(as_prompt(label)) or " ".join(instead.get(w, w) for w in as_prompt(label).split())
        for label in labels
    }
    parts = {label: text.split() for label, text in texts.items()}
    wholes = {label: [joint.join(words) for joint in ("-", "_")] for label, words in parts.items()}
    found = _read(path, {word for label in labels for word in (*parts[label], *wholes[label]) if word})
    chosen = {label: [word for word in wholes[label] if word in found][:1] or parts[label] for label in labels}
    if absent := sorted({word for words in chosen.values() for word in words if word not in found}):
        raise PipelineError(
            f"{path} has no vector for: {', '.join(absent)}. Name a word to use in place of each, "
            f"as in --set hdaoe.aliases.{absent[0]}=WORD."
        )
    if len({len(vector) for vector in found.values()}) != 1:
        raise PipelineError(f"The vectors in {path} are not all of one length.")
    zero = np.zeros_like(next(iter(found.values())))
    return np.stack(
        [sum((found[word] for word in chosen[label]), zero) / max(1, len(chosen[label])) for label in labels]
    )


def _read(path: Path, wanted: Collection[str]) -> dict[str, np.ndarray]:
    """Streams the file, which may be gigabytes. A word in lower case is preferred to its capitalised forms."""
    found: dict[str, np.ndarray] = {}
    for word, vector in (_binary if path.suffix.lower() == ".bin" else _text)(path, wanted):
        if not np.isfinite(vector).all():
            raise PipelineError(f"{path} holds NaN or infinite values for {word!r}.")
        if word.lower() not in found or word.islower():
            found[word.lower()] = vector
    return found


def _text(path: Path, wanted: Collection[str]) -> Iterator[tuple[str, np.ndarray]]:
    number = 0
    try:
        with path.open(encoding="utf-8-sig") as file:
            for line in file:
                number += 1
                word, *rest = line.split(maxsplit=1) or [""]
                values = rest[0].split() if rest and word.lower() in wanted else []
                # GloVe's largest file has a few entries of several words, such as "at name@domain.com".
                if len(values) > 1 and values[0].lstrip("+-.")[:1].isdigit():
                    yield word, np.array(values, dtype=np.float32)
    except UnicodeDecodeError as error:
        raise PipelineError(
            f"{path} is not UTF-8 text. Unpack it, or if it is binary word2vec, name it *.bin."
        ) from error
    except ValueError as error:
        raise PipelineError(f"{path} line {number} should be a word and then numbers, parted by spaces.") from error


def _binary(path: Path, wanted: Collection[str]) -> Iterator[tuple[str, np.ndarray]]:
    """word2vec's own format: a line with the count and the width, then each word, a space and its fp32 values."""
    with path.open("rb") as file:
        if not (header := re.fullmatch(rb"(\d+) (\d+)\s+", file.readline(100))):
            raise PipelineError(f"{path} is not binary word2vec: its first line should be the count and the width.")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            end, size = file.tell(), 4 * int(header[2])
            for _ in range(int(header[1])):
                start, space = end, content.find(b" ", end)
                if space < 0 or (end := space + 1 + size) > len(content):
                    raise PipelineError(f"{path} ends before its {int(header[1]):,} words do. Download it again.")
                if (word := content[start:space].decode(errors="replace").strip()).lower() in wanted:
                    yield word, np.frombuffer(content[space + 1 : end], "<f4")
