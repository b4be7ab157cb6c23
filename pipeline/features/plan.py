"""Which extractors a config asks for."""

from collections.abc import Collection

from pipeline.config import Config
from pipeline.encoders.description import Backbone, Frame
from pipeline.features.dataset import view_extractors
from pipeline.features.graph import Extractor, upstream
from pipeline.features.maps import Depth, ImportedDepth, ImportedMasks, Masks
from pipeline.features.tokens import DepthView, Encoding, ForegroundView, Hidden, Pixels, SmallTokens, Tokens
from pipeline.utils.errors import PipelineError


def make_views(config: Config, frame: Frame, precision: str, format_1: bool = False) -> list[Extractor]:
    """The extractor of each view's pixels. Those after the original need it, and then their map."""
    views: list[Extractor] = [original := Pixels(frame)]
    if "foreground" in config.views:
        masks = ImportedMasks() if config.masks.folder else Masks(config.masks, precision)
        views.append(ForegroundView(original, masks))
    if "depth" in config.views:
        depth = ImportedDepth(config.depth) if config.depth.folder else Depth(config.depth, precision, format_1)
        views.append(DepthView(original, depth))
    return views


def make_plan(config: Config, backbone: Backbone, precision: str, format_1: bool = False) -> dict[str, Extractor]:
    """The extractors whose rows are stored, by name.

    This finds every model's weights, so that none turns out to be lacking once work has begun.
    """
    tokens = config.tokens
    if tokens.grid and tokens.grid > backbone.grid:
        raise PipelineError(f"tokens.grid is {tokens.grid}, but {backbone.name} has {backbone.grid} patches a side.")
    if not all(1 <= blocks <= backbone.blocks for blocks in tokens.tail):
        raise PipelineError(
            f"tokens.tail must count blocks of {backbone.name}, of which {backbone.blocks} can be tuned."
        )
    original, *others = views = make_views(config, backbone.frame, precision, format_1)
    stored = [view.needs[1] for view in others]
    small = tokens.dtype != "float16" or tokens.grid not in (None, backbone.grid)
    for view in views:
        full = Tokens(Encoding(backbone, view, precision))
        stored.append(SmallTokens(full, tokens) if small else full)
    stored += [Hidden(Encoding(backbone, original, precision), blocks) for blocks in tokens.tail]
    return {extractor.name: extractor for extractor in stored}


def views_needed(config: Config, only: Collection[str]) -> list[str]:
    """Those that `only` asks for, and those that need no model of their own."""

    def needed(view: str) -> bool:
        map_name, tokens_name = view_extractors(view)
        return not only or map_name in only or tokens_name in only or bool(getattr(config, map_name).folder)

    return ["original", *filter(needed, config.views[1:])]


def format_1_ids(config: Config, backbone: Backbone, precision: str, plan: dict[str, Extractor]) -> dict[str, str]:
    """For the id of each extractor in or behind `plan`, the id that the first release kept its rows under.

    Its recipes said "auto" for any precision but int8, and resized every depth model's input in the same way.
    """
    earlier = make_plan(config, backbone, "int8" if precision == "int8" else config.precision, format_1=True)
    ids = ([id_ for id_, each in upstream(p.values()).items() if each.row_bytes] for p in (plan, earlier))
    return dict(zip(*ids, strict=True))
