"""Word vectors from GloVe or word2vec text files."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from pipeline.errors import PipelineError, some
from pipeline.frozen.text import spoken


def word_vectors(path: Path, labels: Sequence[str]) -> np.ndarray:
    """[labels, width]. A label that the file lacks as a whole ("stir-fried", "faux_fur") is the mean of its words."""
    parts = {label: spoken(label).split() for label in labels}
    wholes = {label: [joint.join(words) for joint in ("-", "_")] for label, words in parts.items()}
    found = _read(path, {word for label in labels for word in (*parts[label], *wholes[label])})
    chosen = {label: [word for word in wholes[label] if word in found][:1] or parts[label] for label in labels}
    if absent := sorted({word for words in chosen.values() for word in words if word not in found}):
        raise PipelineError(f"{path} has no vector for: {some(absent, 20)}. Add them, or rename those labels.")
    if len({len(vector) for vector in found.values()}) != 1:
        raise PipelineError(f"The vectors in {path} are not all of one length.")
    zero = np.zeros_like(next(iter(found.values())))
    return np.stack(
        [sum((found[word] for word in chosen[label]), zero) / max(1, len(chosen[label])) for label in labels]
    )


def _read(path: Path, wanted: Collection[str]) -> dict[str, np.ndarray]:
    """Streams the file, which may be gigabytes. A word in lower case is preferred to its capitalised forms."""
    found: dict[str, np.ndarray] = {}
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                word, *rest = line.split(maxsplit=1) or [""]
                if word.lower() not in wanted or (word.lower() in found and not word.islower()):
                    continue
                values = rest[0].split() if rest else []
                # GloVe's largest file has a few entries of several words, such as "at name@domain.com".
                if len(values) > 1 and values[0].lstrip("+-.")[:1].isdigit():
                    found[word.lower()] = vector = np.array(values, dtype=np.float32)
                    if not np.isfinite(vector).all():
                        raise PipelineError(f"{path} line {number} holds NaN or infinite values.")
    except UnicodeDecodeError as error:
        raise PipelineError(f"{path} is not UTF-8 text. Save binary word2vec vectors in the text format.") from error
    except ValueError as error:
        raise PipelineError(f"{path} line {number} should be a word and then numbers, parted by spaces.") from error
    return found
