"""A run's identity: a digest of all that shapes it."""

from collections.abc import Sequence

from pipeline.config import Config, Settings
from pipeline.features.cache import Cache
from pipeline.features.entry import Entry
from pipeline.features.source import FeatureSpec
from pipeline.methods.base import Method
from pipeline.methods.registry import method_class
from pipeline.model.record import FORMAT_VERSION
from pipeline.model.run import Run
from pipeline.utils.digests import digest_file, digest_value


def resolved_sections(stage: str, config: Config) -> Settings:
    """The method's settings with every default written out, so that a later default cannot change a saved run."""
    return {section.key: config.section(section).model_dump() for section in method_class(stage).sections}


def run_identity(
    stage: str, method: Method, config: Config, cache: Cache, entries: Sequence[Entry], parent: Run | None
) -> str:
    def made_by(spec: FeatureSpec) -> object:
        """A feature's recipe, and the photos and maps that went into it."""
        entry = entries[spec.backbone]
        recipe = cache.shard_set(entry.header.shelves[spec.extractor]).recipe
        while spec.kind == "pooled" and recipe["stage"] == spec.extractor:  # The tokens' form does not touch it.
            (recipe,) = recipe["needs"]
        return recipe, entry.keys[spec.extractor]

    kind = method_class(stage)
    # The seed that is really used stands for the settings that choose it.
    settings = {key: {**values, "seed": None} for key, values in resolved_sections(stage, config).items()}
    fitting = [settings, kind.seed(config), config.menu.model_dump(), list(map(digest_file, kind.files(config)))]
    data = [list(map(made_by, method.reads)), entries[0].manifest.labelling]
    return digest_value([FORMAT_VERSION, stage, kind.version, fitting, parent and parent.record.weights, data])
