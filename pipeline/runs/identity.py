"""A run's identity: a digest of all that shapes it."""

from collections.abc import Sequence

from pipeline.config import Config, Settings
from pipeline.features.entry import Entry
from pipeline.files import digest_file, digest_value
from pipeline.methods.base import Method
from pipeline.methods.registry import method_class
from pipeline.runs.run import Run


def resolved_sections(stage: str, config: Config) -> Settings:
    """The method's settings with every default written out, so that a later default cannot change a saved run."""
    return {section.key: config.section(section).model_dump() for section in method_class(stage).sections}


def run_identity(stage: str, method: Method, config: Config, entries: Sequence[Entry], parent: Run | None) -> str:
    kind, manifest = method_class(stage), entries[0].manifest
    # The seed that is really used stands for the settings that choose it.
    settings = {key: {**values, "seed": None} for key, values in resolved_sections(stage, config).items()}
    features = [
        [
            entry.backbone.identity,
            entry.precision,
            entry.keys[spec.extractor],
            # Pooled vectors are the same whatever form the other tokens take.
            spec.view if spec.kind == "pooled" else entry.header.shelves[spec.extractor],
        ]
        for spec in method.reads
        for entry in [entries[spec.backbone]]
    ]
    labels = [manifest.labels, manifest.splits, manifest.groups, manifest.listed]
    names = [sorted(manifest.names.items()), sorted(manifest.spellings.items())]
    fitting = [settings, kind.seed(config), config.menu.folds, list(map(digest_file, kind.files(config)))]
    return digest_value([stage, kind.version, fitting, parent and parent.record.weights, features, labels, names])
