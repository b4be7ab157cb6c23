"""The user's own photos, in folders named <attribute>/<object>/."""

from pathlib import Path

from pipeline.data.images import list_images
from pipeline.data.manifest import Manifest, Problem, unify_pairs
from pipeline.data.splitting import with_split
from pipeline.errors import PipelineError


def read_folder(root: Path, seed: int) -> Manifest:
    images, labels, problems = [], [], []
    for image in list_images(root):
        parts = Path(image).relative_to(root).parts
        if len(parts) < 3:
            problems.append(
                Problem("unlabelled", f"{image} is not in an <attribute>/<object>/ folder, so is left out.")
            )
        else:
            images.append(image)
            labels.append((parts[0], parts[1]))
    if not images:
        raise PipelineError(
            f"{root} holds no photo in folders named <attribute>/<object>/, such as braised/chicken/1.jpg, and no "
            "compositional-split-natural/ folder. For a label table, name the file itself."
        )
    manifest = Manifest(root.name, images, unify_pairs(labels), ["train"] * len(images), problems=problems)
    manifest.vocabulary.check_size()
    return with_split(manifest, str(root), seed)
