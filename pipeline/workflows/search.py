"""Find the cached photos that match a text."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from pipeline.data.images import Unreadable, load_image
from pipeline.data.manifest import SPLITS, Label, Vocabulary, check_query, spelling_key
from pipeline.encoders.views import MAP_SIZE
from pipeline.features.cache import Cache
from pipeline.features.catalog import find_dataset
from pipeline.features.source import ShardSource
from pipeline.methods.base import Context
from pipeline.methods.parts import cosine
from pipeline.methods.scorer import Scorer
from pipeline.model.model import Model
from pipeline.model.run import Run
from pipeline.utils.errors import PipelineError, choose
from pipeline.workflows.preview import write_sheet
from pipeline.workflows.results import Match

log = logging.getLogger(__name__)


def search(
    text: str, root: Path, run: Run | None, settings: Mapping[str, Any], top: int, split: str | None = None
) -> list[Match]:
    """A text that is an attribute and an object of the run is ranked by the run; any other by the frozen backbone."""
    check_query(text, top)
    cache = Cache(root)
    with cache.reading():
        if run:
            dataset, model = run.dataset, Model.load(run, settings, keep_texts=True)
            context, label = model.context, None if model.method.locates else _as_pair(text, run.about.vocabulary)
        else:
            dataset, config = find_dataset(cache, settings)
            context, label = Context.of(config, dataset), None
        manifest = dataset.manifest
        if not (
            rows := manifest.rows(choose("split", split, {each: each for each in SPLITS}))
            if split
            else range(len(manifest))
        ):
            raise PipelineError(f"{manifest.name} has no {split} photos. `pipeline check` says what its splits hold.")
        source = ShardSource(cache, dataset, rows, context.hardware)
        if run and label:
            log.info("Ranking by the %s run's log-odds for '%s'", run.about.stage, label)
            scores = _log_odds(model, source, label)
        else:
            context = next((each for each in context.each if each.backbone.has_text), context)
            log.info("Ranking by the cosine between %s's image and text features", context.backbone.name)
            context.text.refuse_long(prompt := f"a photo of {text}")
            query, spec = context.text.embed([prompt]), context.spec()
            scores = np.concatenate([cosine(batch[spec], query)[:, 0].cpu() for batch in source.stream([spec], 4096)])
    best = np.argsort(-scores, kind="stable")[:top]
    found = zip(source.rows[best], scores[best].tolist())
    return [Match(manifest.images[row], score, *manifest.labels[row][:2]) for row, score in found]


def draw(matches: Sequence[Match], out: Path) -> None:
    """Each photo above its rank and its label."""

    def picture(path: str) -> Image.Image:
        try:
            return ImageOps.pad(load_image(path), (MAP_SIZE, MAP_SIZE), color="white")
        except Unreadable as fault:
            raise PipelineError(f"Cannot draw {path}: {fault}.") from fault

    captions = (f"{rank}. {match.attribute} {match.object}" for rank, match in enumerate(matches, 1))
    write_sheet(out, [(caption, [picture(match.image)]) for caption, match in zip(captions, matches)])


def _as_pair(text: str, vocabulary: Vocabulary) -> Label | None:
    attributes, objects = ({spelling_key(w): w for w in side} for side in (vocabulary.attributes, vocabulary.objects))
    words = spelling_key(text.replace(",", " ")).split()
    halves = [(" ".join(words[:cut]), " ".join(words[cut:])) for cut in range(1, len(words))]
    return next((Label(attributes[a], objects[o]) for a, o in halves if a in attributes and o in objects), None)


def _log_odds(model: Model, source: ShardSource, label: Label) -> np.ndarray:
    labels, training = list(dict.fromkeys([label, *model.vocabulary.labels])), set(model.vocabulary.seen)
    scorer, seen = Scorer(model.method, labels), np.array([each in training for each in labels])
    batches = (scorer(features).cpu().numpy() for features in source.stream(model.method.reads))
    logs = (model.calibration.log_probabilities(scores, seen) for scores in batches)
    return np.concatenate([part[:, 0] - np.logaddexp.reduce(part[:, 1:], axis=1) for part in logs])
