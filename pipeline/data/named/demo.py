"""A small dataset that the package draws itself, with true depth maps, so that everything runs without a download."""

import io
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter, shift

from pipeline.config import Config, Settings
from pipeline.data.manifest import Label, Manifest
from pipeline.utils.files import write_bytes

DEPTH_MAPS = "depth"
SETTINGS: Settings = {
    "backbone": "siglip-b16",
    "prompts": {"batch_size": 8},
    "fusion": {"batch_size": 16},
    "debias": {"batch_size": 16},
    "hdaoe": {"batch_size": 8},
}
UNSEEN = {(0, 1): "val", (1, 0): "val", (2, 2): "val", (0, 3): "test", (1, 1): "test", (3, 2): "test"}
SEEN_PHOTOS = ("train", "train", "train", "val", "test")
UNSEEN_PHOTOS = 3

SIZE = 224
ATTRIBUTES = ("glazed", "grilled", "powdered", "sprinkled")
COLOURS = {"doughnut": (214, 158, 88), "egg": (240, 226, 196), "sausage": (178, 88, 58), "waffle": (226, 176, 92)}
OBJECTS = tuple(COLOURS)


def read(config: Config, root: Path, cache: Path) -> Manifest:
    """Draws the files that `root` lacks."""
    images, pairs, splits = [], [], []
    for a, attribute in enumerate(ATTRIBUTES):
        for o, object_ in enumerate(OBJECTS):
            for number, split in enumerate([UNSEEN[a, o]] * UNSEEN_PHOTOS if (a, o) in UNSEEN else SEEN_PHOTOS):
                paths = [root / folder / attribute / object_ / f"{number}.png" for folder in ("images", DEPTH_MAPS)]
                if not all(path.exists() for path in paths):
                    for path, picture in zip(paths, draw(attribute, object_, np.random.default_rng([a, o, number]))):
                        picture.save(content := io.BytesIO(), "PNG")
                        if not path.exists():
                            write_bytes(path, content.getvalue())
                images.append(str(paths[0]))
                pairs.append(Label(attribute, object_))
                splits.append(split)
    return Manifest("demo", images, pairs, splits)


def _dome(distance: np.ndarray, radius: float) -> np.ndarray:
    return np.sqrt(np.clip(radius**2 - distance**2, 0, None))


def _shape(name: str, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """The height of an object over its own coordinates; 0 outside it."""
    if name == "doughnut":
        return _dome(np.hypot(u, v) - 0.62, 0.36)
    if name == "egg":
        return _dome(np.hypot(u * 0.72, v * (1 + 0.16 * u)), 0.62)
    if name == "sausage":
        return _dome(np.hypot(np.clip(abs(u) - 0.85, 0, None), v + 0.25 * u**2 - 0.12), 0.28)
    ridges = np.maximum(np.cos(u * 5 * np.pi), np.cos(v * 5 * np.pi))
    return (np.hypot(u**4, v**4) < 0.86**4) * (0.16 + 0.07 * np.tanh(5 * (ridges - 0.45)))


def draw(attribute: str, object_: str, generator: np.random.Generator) -> tuple[Image.Image, Image.Image]:
    """A photo, and its 16-bit depth map in which near is high."""
    uniform = generator.uniform
    y, x = np.mgrid[-1 : 1 : SIZE * 1j, -1 : 1 : SIZE * 1j]

    def axes(centre: np.ndarray, size: float) -> tuple[np.ndarray, np.ndarray]:
        turned = ((x - centre[0]) + 1j * (y - centre[1])) * np.exp(1j * uniform(0, 2 * np.pi)) / size
        return turned.real, turned.imag

    def noise(grain: float | tuple[float, float]) -> np.ndarray:
        field = gaussian_filter(generator.normal(size=x.shape), grain)
        return field / field.std()

    colour = np.array([150, 104, 66]) * uniform(0.6, 1.25) * (1 + 0.07 * noise((1, 30)))[..., None]
    height = np.zeros_like(x)

    def lay(relief: np.ndarray, paint: np.ndarray | tuple[int, int, int], base: float = 0) -> None:
        covered = relief > 0
        colour[covered] = np.broadcast_to(paint, colour.shape)[covered]
        height[covered] = base + relief[covered]

    corners = generator.permutation([(-1, -1), (-1, 1), (1, -1), (1, 1)]) * 0.82
    u, v = axes(corners[0], 0.5)
    lay(0.01 * (np.maximum(abs(u), abs(v)) < 1), uniform(70, 230, 3) * (1 - 0.15 * (np.sin(14 * u) > 0))[..., None])
    rim = np.hypot(*axes(corners[1], 0.24))
    lay(
        (rim < 1) * (0.08 + _dome(rim - 0.88, 0.12) / 4),
        np.where(rim[..., None] < 0.76, (58, 34, 20), uniform(120, 240, 3)),
    )
    u, v = axes(corners[2], 0.5)
    lay(
        0.02 * ((abs(v) < np.where(u > 0.4, 0.13, 0.045)) & (abs(u) < 1) & ((u < 0.6) | (np.cos(v * 62) > 0))),
        (188, 192, 198),
    )
    centre = uniform(-0.13, 0.13, 2)
    rim = np.hypot(*axes(centre, uniform(0.74, 0.86)))
    lay((rim < 1) * (0.03 + 0.2 * np.clip(rim - 0.76, 0, None)), uniform(205, 245) + uniform(-12, 8, 3))
    for angle in uniform(0, 2 * np.pi, 5):
        lay(
            _dome(np.hypot(*axes(centre + 0.62 * np.array([np.cos(angle), np.sin(angle)]), 1)), 0.045),
            (96, 160, 58),
            0.03,
        )

    size = uniform(0.44, 0.55)
    u, v = axes(centre + uniform(-0.05, 0.05, 2), size)
    relief = _shape(object_, u, v)
    top = gaussian_filter((relief > 0) * 1.0, 5) + 0.04 * noise(4) > 0.85
    paint = np.array(COLOURS[object_]) * (1 + 0.035 * noise(1.2))[..., None]
    if attribute == "glazed":
        paint[top] = (84, 44, 26)
    elif attribute == "grilled":
        paint *= 1 - 0.75 * (np.clip(4 * np.sin(15 * (u + 0.5 * v)) - 1.5, 0, 1) * top)[..., None]
    elif attribute == "powdered":
        paint += (255 - paint) * (np.clip(0.65 + 0.3 * noise(0.6) + 0.2 * noise(6), 0, 1) * top)[..., None]
    else:
        for sprinkle in ((240, 60, 110), (60, 150, 240), (250, 220, 50), (70, 200, 110)):
            paint[top & (noise(1.5) > 1.8)] = sprinkle
    lay(relief * size, paint, 0.03)

    rise_y, rise_x = np.gradient(gaussian_filter(height, 0.8), 2 / SIZE)
    facing = (0.35 * rise_x + 0.45 * rise_y + 0.82) / np.sqrt(rise_x**2 + rise_y**2 + 1)
    shadow = np.clip(3 * (gaussian_filter(shift(height, (7, 5), order=0, mode="nearest"), 4) - height), 0, 0.4)
    gloss = (150 if attribute == "glazed" else 20) * (relief > 0) * np.clip(facing, 0, 1) ** 40
    lit = colour * ((0.5 + 0.6 * np.clip(facing, 0, 1)) * (1 - shadow))[..., None] + gloss[..., None]
    depth = (65535 * height / height.max()).astype(np.uint16)
    return Image.fromarray(lit.clip(0, 255).astype(np.uint8)), Image.fromarray(depth)
