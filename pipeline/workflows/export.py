"""`pipeline export`: a run as one ONNX graph, which needs neither torch nor this package to run."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import EncodeError
from onnx import helper

from pipeline.data.images import Unreadable, load_image
from pipeline.encoders.description import LARGEST_GRAPH
from pipeline.features.cache import Cache, size_text
from pipeline.features.pixels import PhotoEncoder, expand
from pipeline.features.source import FeatureSource, ShardSource
from pipeline.model.editor import Editor
from pipeline.model.head import Head
from pipeline.model.heads import make_head
from pipeline.model.menu import Menu
from pipeline.model.model import Model
from pipeline.model.run import Run
from pipeline.scoring.prediction import Answers
from pipeline.serving.exported import GRAPH_MARK, KEY, Description, Exported, Resize
from pipeline.utils.checksums import with_digest
from pipeline.utils.digests import digest_file
from pipeline.utils.errors import PipelineError
from pipeline.workflows.export_folder import check_export_folder, menu_digest, publish
from pipeline.workflows.export_graph import build_graph
from pipeline.workflows.results import Export

log = logging.getLogger(__name__)

CHECKED, FEW_CHECKED = 16, 4
CLOSE = 0.05
NEAR_TIE, LEAST_SHARE, MOST_SHIFT = 0.2, 0.9, 0.1
"""An export fails if, near ties aside, under nine answers in ten agree, or over a tenth of the probability moves."""


def export(
    run: Run, out: Path, int8: bool, photos: Iterable[Path | str] | None, cache: Path, settings: Mapping[str, Any]
) -> Export:
    check_export_folder(out)
    content, description, result = prepare(run, out, int8, photos, cache, settings, Menu(run))
    publish(out, content, description)
    return result


def prepare(
    run: Run,
    out: Path,
    int8: bool,
    photos: Iterable[Path | str] | None,
    cache: Path,
    settings: Mapping[str, Any],
    menu: Menu,
) -> tuple[bytes, Description, Export]:
    """The graph, once it has been checked against the run."""
    model = Model.load(run, {**settings, "compute.device": "cpu", "precision": "float32"})
    if views := sorted({spec.view for spec in model.reads} - {"original"}):
        raise PipelineError(
            f"This run reads the {' and '.join(views)} view, whose models an export cannot hold. "
            f"Train one that does not, and export that: pipeline train --stage {run.about.stage} --views original"
        )
    head = make_head(model, Editor(run, model, menu).menu)
    places = [*{spec.backbone for spec in head.reads}, *([head.cropper.spec.backbone] if head.cropper else [])]
    weights = sum(model.context.each[place].backbone.block_weights for place in places)
    if (size := weights * (1 if int8 else 4)) > LARGEST_GRAPH:
        raise PipelineError(
            f"This export would take about {size_text(size)}, and one ONNX file holds at most 2 GB. "
            f"{'Use' if int8 else 'Add --int8, or use'} fewer or smaller backbones."
        )
    frame, dishes, calibration = head.frame, head.dishes, model.calibration
    pictures, rows = _check_photos(run, photos)
    description = Description(
        size=frame.size,
        resize=Resize.of(frame),
        labels=[dish.name for dish in dishes],
        attributes=[dish.attribute for dish in dishes],
        objects=[dish.object for dish in dishes],
        photos=[dish.photos for dish in dishes],
        unsure_below=calibration.threshold,
        precision="int8" if int8 else "float32",
        run=run.about.id,
        menu=menu_digest(list(menu.changes)),
        ids=[menu.dishes.ids[item.label] for item in menu],
        removed=menu.removed_names,
        trays=model.method.locates,
        scaling=(calibration.bias, calibration.temperature) if model.method.locates else None,
    )
    graph = build_graph(head, int8)
    helper.set_model_props(graph, {KEY: description.model_dump_json()})
    try:
        content = with_digest(graph.SerializeToString(), GRAPH_MARK)
    except (ValueError, EncodeError) as error:
        raise PipelineError(
            "This export is past the 2 GB that one ONNX file holds. Use --int8 or fewer dishes."
        ) from error
    del graph
    exported = Exported(content)

    def both(count: int) -> tuple[np.ndarray, np.ndarray]:
        pixels = np.stack([frame.cut(load_image(picture))[0] for picture in pictures[:count]])
        return exported.run(pixels)[0], _expected(run, head, pictures[:count], rows[:count], cache)

    # If the cache's features came from the very encoder that is exported, a few photos that agree closely are enough.
    same_encoder = bool(rows) and int8 and all(run.dataset[spec.backbone].precision == "int8" for spec in model.pooled)
    found, expected = both(FEW_CHECKED if same_encoder else len(pictures))
    if len(found) < len(pictures) and (len(model.pooled) > 1 or abs(found - expected).max() > CLOSE):
        found, expected = both(len(pictures))
    return content, description, Export(str(out), len(content), len(found), *_compare(head, found, expected))


def _check_photos(run: Run, given: Iterable[Path | str] | None) -> tuple[list[str], list[int]]:
    """Readable photos to check on. If they are the dataset's own, also their rows."""
    images = run.dataset.manifest.images if given is None else list(map(str, expand(given)))
    rows: list[int] = []
    for row in np.random.default_rng(0).permutation(len(images)).tolist():
        with suppress(Unreadable):
            load_image(images[row])
            rows.append(row)
        if given is None and len(rows) == CHECKED:
            break
    if not rows:
        raise PipelineError("An export is checked on real photos, and none could be read. Give some with --photos DIR.")
    return [images[row] for row in rows], rows if given is None else []


def _expected(run: Run, head: Head, pictures: Sequence[str], rows: list[int], root: Path) -> np.ndarray:
    """The run's own probabilities. Cached features save loading its encoders, if the photos are unchanged."""
    context, keys = head.model.context, run.dataset.digests
    if rows and [keys[row] for row in rows] == list(map(digest_file, pictures)):
        with suppress(PipelineError), (cache := Cache(root)).reading():
            source = ShardSource(cache, run.dataset, rows, context.hardware)
            return _probabilities(head, source)
    encoder = PhotoEncoder(run.dataset, context.configs, context.hardware)
    return _probabilities(head, encoder.source(pictures))


def _probabilities(head: Head, source: FeatureSource) -> np.ndarray:
    """[N, dishes] as `predict` gives them."""
    answers = Answers.join([head.answers(batch, len(head.items)) for batch in head.stream(source)])
    return np.take_along_axis(answers.probabilities, answers.choices.argsort(1), 1)


def _compare(head: Head, found: np.ndarray, expected: np.ndarray) -> tuple[float, float]:
    behind = head.disagreement(found, expected)
    agreement, shift = (behind == 0).mean(), (abs(found - expected).sum(1) / expected.sum(1).clip(1)).mean() / 2
    if not ((behind <= NEAR_TIE).mean() >= LEAST_SHARE and shift <= MOST_SHIFT):
        raise PipelineError(
            f"The export agrees poorly with the run, so nothing was written: {agreement:.0%} of {len(found)} answers "
            f"are the same, and {shift:.0%} of the probability moved. Leave out --int8, or train with one --backbone."
        )
    return 100 * float(agreement), 100 * float(shift)
