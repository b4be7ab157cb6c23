"""Which stages a config asks for, and which photos still lack them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pipeline.config import Config
from pipeline.errors import PipelineError
from pipeline.frozen.description import Backbone
from pipeline.precompute.depth import Depth, ImportedDepth
from pipeline.precompute.graph import Photo, Stage, upstream
from pipeline.precompute.masks import ImportedMasks, Masks
from pipeline.precompute.tokens import DepthView, Encoding, ForegroundView, Hidden, Pixels, SmallTokens, Tokens
from pipeline.store.cache import Cache
from pipeline.store.rows import Rows


@dataclass(frozen=True)
class Plan:
    views: dict[str, Stage]
    stages: dict[str, Stage]
    """What is stored, by name."""


def make_plan(config: Config, backbone: Backbone) -> Plan:
    """Finds every model's weights, so that none turns out to be lacking once work has begun."""
    tokens = config.tokens
    if tokens.grid and tokens.grid > backbone.grid:
        raise PipelineError(f"tokens.grid is {tokens.grid}, but {backbone.name} has {backbone.grid} patches a side.")
    if not all(1 <= blocks <= backbone.blocks for blocks in tokens.tail):
        raise PipelineError(
            f"tokens.tail must hold numbers from 1 to {backbone.blocks}, the blocks of {backbone.name}."
        )
    original = Pixels(backbone.frame)
    views: dict[str, Stage] = {"original": original}
    stages: list[Stage] = []
    if "foreground" in config.views:
        stages.append(ImportedMasks() if config.masks.folder else Masks(config.masks, config.precision))
        views["foreground"] = ForegroundView(original, stages[-1])
    if "depth" in config.views:
        stages.append(ImportedDepth(config.depth) if config.depth.folder else Depth(config.depth, config.precision))
        views["depth"] = DepthView(original, stages[-1])
    small = tokens.dtype != "float16" or tokens.grid not in (None, backbone.grid)
    for view in views.values():
        full = Tokens(Encoding(backbone, view, config.precision))
        stages.append(SmallTokens(full, tokens) if small else full)
    stages += [Hidden(Encoding(backbone, original, config.precision), blocks) for blocks in tokens.tail]
    return Plan(views, {stage.name: stage for stage in stages})


@dataclass(frozen=True)
class Task:
    """One shard's worth of photos that lack the same stages."""

    photos: list[Photo]
    stages: list[Stage]
    stored: dict[str, Rows]
    """Rows of other stages that the cache holds for these photos, by stage id."""


def make_tasks(cache: Cache, stages: Sequence[Stage], photos: Sequence[Photo], shard_size: int) -> Iterator[Task]:
    """The work that is left. Photos with the same content are computed once."""
    storable = [stage for stage in upstream(stages).values() if stage.row_bytes]
    shelves = {stage.id: cache.shelf(stage.id) for stage in storable}
    claimed: dict[str, set[str]] = {stage.id: set() for stage in stages}
    groups: dict[tuple[tuple[str, ...], tuple[str, ...]], list[Photo]] = {}
    for photo in photos:
        lacking = []
        for stage in stages:
            if (key := stage.key(photo)) not in shelves[stage.id] and key not in claimed[stage.id]:
                claimed[stage.id].add(key)
                lacking.append(stage.id)
        if lacking:
            held = tuple(stage.id for stage in storable if stage.key(photo) in shelves[stage.id])
            groups.setdefault((tuple(lacking), held), []).append(photo)
    for (lacking_ids, held), members in groups.items():
        wanted = [stage for stage in stages if stage.id in lacking_ids]
        useful = [stage for stage in upstream(wanted, stop=held).values() if stage.id in held]
        rows = {stage.id: shelves[stage.id].rows([stage.key(photo) for photo in members]) for stage in useful}
        for start in range(0, len(members), shard_size):
            part = slice(start, start + shard_size)
            yield Task(members[part], wanted, {stage: stored[part] for stage, stored in rows.items()})
