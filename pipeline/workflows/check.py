"""`pipeline check`."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pipeline.config import Config
from pipeline.data.checks import decode_all, find_problems
from pipeline.data.datasets import read_dataset
from pipeline.data.fingerprints import Fingerprints
from pipeline.data.images import Unreadable, peek, read_file, upright_size
from pipeline.data.manifest import OFF_MENU, SPLITS, Manifest, Problem
from pipeline.data.maps import imported_maps
from pipeline.features.cache import Cache
from pipeline.utils.digests import digest_value
from pipeline.utils.errors import PipelineError


def check(cache: Cache, config: Config, quick: bool = False) -> tuple[dict[str, Any], str, Manifest]:
    """What `pipeline check` reports, a digest of the dataset's labels and files, and its manifest."""
    manifest = read_dataset(config, cache.root, strict=False, prints=(prints := Fingerprints(cache.root)))
    prints.refresh(manifest.images)
    if not quick:
        decode_all(manifest, prints)
    problems, digest = find_problems(manifest, prints), digest_value(manifest.labelling)
    try:
        digest = dataset_digest(cache, config, manifest, prints)
    except PipelineError as error:
        problems.append(Problem("missing-map", str(error)))
    report = {
        "images": len(manifest),
        "attributes": len(manifest.vocabulary.pair_words[0]),
        "objects": len(manifest.vocabulary.pair_words[1]),
        "classes": len(manifest.vocabulary.labels),
        "splits": {split: photos for split in (*SPLITS, OFF_MENU) if (photos := manifest.splits.count(split))},
        "labels": manifest.photos_by_name(),
        "layout": manifest.layout,
        **({"boxes": sum(bool(p.box) for own in manifest.portions for p in own)} if manifest.portions else {}),
        "pairs": {split: len(pairs) for split in SPLITS if (pairs := manifest.labels_in(split)) or split != "real"},
        "problems": [{"kind": p.kind, "message": p.message} for p in problems if not p.note],
        "notes": [{"kind": p.kind, "message": p.message} for p in problems if p.note],
    }
    return report, digest, manifest


def dataset_digest(cache: Cache, config: Config, manifest: Manifest, prints: Fingerprints) -> str:
    """Of its labels, photos and imported maps."""
    prints.refresh(manifest.images)
    readable = [image for image in manifest.images if not prints[image].fault]
    prints.refresh(maps := [path for files in imported_maps(config, readable).values() for path in files.values()])
    if cache.exists():
        with suppress(OSError, PipelineError):  # This only saves time later, and the cache may be read-only.
            prints.save()
    return digest_value(
        [manifest.images, [prints[path].digest for path in (*manifest.images, *maps)], manifest.labelling]
    )


def rows_as_read(manifest: Manifest) -> list[dict[str, Any]]:
    """A box is in the upright photo's pixels. A photo that cannot be opened has none."""

    def items(row: int) -> Iterator[dict[str, Any]]:
        portions, size = manifest.portions_of(row), None
        with suppress(Unreadable):
            size = upright_size(peek(read_file(manifest.images[row]))) if any(box for _, box in portions) else None
        for label, box in portions:
            pixels = [round(side * length) for side, length in zip(box, size * 2)] if box and size else None
            yield {"name": manifest.spelling(label), "box": pixels}

    return [
        {"image": image, "split": split, "items": list(items(row))}
        for row, (image, split) in enumerate(zip(manifest.images, manifest.splits))
    ]
