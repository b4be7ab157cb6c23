"""New photos to a method's inputs, through the very stages that filled its cache."""

import os
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from PIL import Image

from pipeline.config import VIEWS, Config
from pipeline.data.images import Unreadable
from pipeline.data.maps import match_maps
from pipeline.errors import PipelineError
from pipeline.frozen.backbones import find_again
from pipeline.hardware import Hardware, cores
from pipeline.methods.base import Inputs
from pipeline.precompute.graph import Batch, File, Models, Photo, Prepared, Source, prepare, upstream
from pipeline.precompute.plan import make_plan
from pipeline.precompute.worker import default_batch_size
from pipeline.training.features import as_inputs, source_of
from pipeline.training.runs import Run

Picture = str | os.PathLike[str] | Image.Image
IMPORTED = {"masks": ("masks", "--masks"), "depth": ("depth maps", "--depth-maps")}


class Encoder:
    """Loads only the models that the method's inputs depend on."""

    def __init__(self, run: Run, config: Config, reads: Collection[str], hardware: Hardware) -> None:
        self.run, self.config, self.reads, self.models = run, config, reads, Models(hardware)
        views = [view for view in VIEWS if view == "original" or view in reads]
        plan = make_plan(replace(config, views=views), find_again(run.backbone, config.backbone))
        self.stages = [plan.stages[name] for name in dict(map(source_of, reads))]
        if changed := [stage.name for stage in self.stages if stage.id != run.entry.shelves[stage.name]]:
            raise PipelineError(
                f"{', '.join(changed)} would not be made as in training: the weights or settings behind them differ. "
                f"The run's own are in {run.path / 'config.yaml'}."
            )
        self.sources = [stage for stage in upstream(self.stages).values() if isinstance(stage, Source)]

    def encode(
        self, pictures: Sequence[Picture], folders: dict[str, Path | str | None]
    ) -> Iterator[tuple[dict[int, Unreadable], Inputs | None]]:
        """For each batch: the faults by place in `pictures`, and the inputs of the others.

        `folders` holds the user's own maps by stage, for a run that was trained on such maps.
        """
        photos = self._photos(pictures, folders)
        size = self.config.compute.batch_size or default_batch_size(self.models.hardware)

        def ready(photo: Photo | Unreadable) -> Prepared | Unreadable:
            return photo if isinstance(photo, Unreadable) else prepare(photo, self.sources)

        with ThreadPoolExecutor(min(cores(), 8)) as pool:
            for start in range(0, len(photos), size):
                # PIL images are decoded lazily, which two threads must not do to one image at once.
                part = photos[start : start + size]
                in_memory = any(isinstance(picture, Image.Image) for picture in pictures[start : start + size])
                results = list(map(ready, part) if in_memory else pool.map(ready, part))
                faults = {start + i: result for i, result in enumerate(results) if isinstance(result, Unreadable)}
                prepared = [result for result in results if not isinstance(result, Unreadable)]
                yield faults, self._inputs(prepared) if prepared else None

    def _inputs(self, prepared: Sequence[Prepared]) -> Inputs:
        batch = Batch(self.models, self.stages, prepared)
        stored = {(stage.name, name): array for stage in self.stages for name, array in batch[stage].items()}
        return as_inputs(stored, self.reads, self.models.hardware)

    def _photos(self, pictures: Sequence[Picture], folders: dict[str, Path | str | None]) -> list[Photo | Unreadable]:
        sources = [p if isinstance(p, Image.Image) else File(os.path.abspath(p)) for p in pictures]
        photos: list[Photo | Unreadable] = [Photo(source) for source in sources]
        imported = {name for stage in self.stages for name in stage.imports}
        for stage, (kind, flag) in IMPORTED.items():
            if stage not in imported:
                if folders.get(stage):
                    raise PipelineError(f"This run does not read {kind} of your own. Leave {flag} out.")
                continue
            paths, folder = [source.path for source in sources if isinstance(source, File)], folders.get(stage)
            if not folder:
                # The training folder serves only the training photos: a new 1.jpg must not get the old one's map.
                folder, paths = (
                    getattr(self.config, stage).folder,
                    sorted(set(paths) & set(self.run.entry.manifest.images)),
                )
            found = match_maps(str(folder), paths, kind) if paths else {}
            for index, (source, photo) in enumerate(zip(sources, photos)):
                if not isinstance(source, File) or source.path not in found:
                    photos[index] = Unreadable(f"the run was trained on imported {kind}; give this file's with {flag}")
                elif isinstance(photo, Photo):
                    photo.maps[stage] = File(found[source.path])
        return photos
