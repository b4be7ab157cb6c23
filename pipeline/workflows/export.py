"""`pipeline export`: a run as one ONNX graph, which needs neither torch nor this package to run."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from google.protobuf.message import EncodeError
from onnx import compose, helper, numpy_helper
from torch import Tensor, nn

from pipeline.data.images import Unreadable, load_image
from pipeline.encoders.description import Backbone, Frame
from pipeline.encoders.onnx import encoder_graph, trace
from pipeline.encoders.views import pool_grid
from pipeline.features.cache import Cache, size_text
from pipeline.features.pixels import PhotoEncoder, expand
from pipeline.features.source import FeatureSpec, ShardSource
from pipeline.model.head import Head
from pipeline.model.heads import make_head
from pipeline.model.menu import Menu
from pipeline.model.model import Model
from pipeline.model.run import Run
from pipeline.serving.exported import GRAPH_MARK, KEY, Description, Exported, Resize
from pipeline.utils.checksums import with_digest
from pipeline.utils.digests import digest_file, digest_value
from pipeline.utils.errors import PipelineError
from pipeline.workflows.export_folder import check_export_folder, publish
from pipeline.workflows.results import Export

log = logging.getLogger(__name__)

CHECKED, FEW_CHECKED, LARGEST = 16, 4, 2**31
CLOSE = 0.05
NEAR_TIE, LEAST_SHARE, MOST_SHIFT = 0.2, 0.9, 0.1
"""An export fails if, near ties aside, under nine answers in ten agree, or over a tenth of the probability moves."""

HALVED_FROM = 4096
"""In an int8 export, the constants that are left in fp32 are stored in fp16 from this many values."""


def export(
    run: Run, out: Path, int8: bool, photos: Iterable[Path | str] | None, cache: Path, settings: Mapping[str, Any]
) -> Export:
    check_export_folder(out)
    content, description, result = prepare(run, out, int8, photos, cache, settings, Menu(run))
    publish(out, content, description)
    return result


def menu_digest(changes: Sequence[str]) -> str:
    """From the ids of a menu's changes."""
    return digest_value(list(changes))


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
            f"Train one that does not, and export that: pipeline train --stage {run.record.stage} --views original"
        )
    if (
        size := sum(_graph_bytes(model.context.each[spec.backbone].text.backbone, int8) for spec in model.pooled)
    ) > LARGEST:
        raise PipelineError(
            f"This export would take about {size_text(size)}, and one ONNX file holds at most 2 GB. "
            f"{'Use' if int8 else 'Add --int8, or use'} fewer or smaller backbones."
        )
    head = make_head(model, menu)
    frame, dishes = input_frame(head), head.dishes
    pictures, rows = _check_photos(run, photos)
    description = Description(
        size=frame.size,
        resize=Resize.of(frame),
        labels=[dish.name for dish in dishes],
        attributes=[dish.attribute for dish in dishes],
        objects=[dish.object for dish in dishes],
        photos=[dish.photos for dish in dishes],
        unsure_below=model.calibration.threshold,
        precision="int8" if int8 else "float32",
        run=run.record.id,
        menu=menu_digest([change.id for change in menu.history]),
        trays="regions" in head.outputs,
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


def _graph_bytes(backbone: Backbone, int8: bool) -> int:
    """A transformer's block has about 12 weights for each pair of its channels."""
    return 12 * backbone.blocks * backbone.hidden_width**2 * (1 if int8 else 4)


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
            return np.exp(np.concatenate([logs for logs, *_ in head.stream(source)]))
    encoder = PhotoEncoder(run.dataset, context.configs, context.hardware)
    return np.exp(np.concatenate([logs for logs, *_ in head.stream(encoder.source(pictures))]))


def _compare(head: Head, found: np.ndarray, expected: np.ndarray) -> tuple[float, float]:
    behind = head.disagreement(found, expected)
    agreement, shift = (behind == 0).mean(), (abs(found - expected).sum(1) / expected.sum(1).clip(1)).mean() / 2
    if not ((behind <= NEAR_TIE).mean() >= LEAST_SHARE and shift <= MOST_SHIFT):
        raise PipelineError(
            f"The export agrees poorly with the run, so nothing was written: {agreement:.0%} of {len(found)} answers "
            f"are the same, and {shift:.0%} of the probability moved. Leave out --int8, or train with one --backbone."
        )
    return 100 * float(agreement), 100 * float(shift)


def input_frame(head: Head) -> Frame:
    """The graph has one input. Where backbones differ, it is the frame that shows the most, and then the largest."""
    frames = [head.model.context.each[spec.backbone].backbone.frame for spec in head.model.pooled]
    return max(frames, key=lambda frame: (not frame.crop, frame.size / (frame.short_side or frame.size), frame.size))


def build_graph(head: Head, int8: bool) -> onnx.ModelProto:
    model, frame = head.model, input_frame(head)
    parts: list[onnx.ModelProto] = []
    outputs: dict[FeatureSpec, str] = {}
    examples: dict[str, Tensor] = {}
    for place in (spec.backbone for spec in model.pooled):
        backbone, specs = (
            model.context.each[place].text.backbone,
            [spec for spec in model.reads if spec.backbone == place],
        )
        tails = [spec.blocks for spec in specs if spec.blocks]
        encoder = onnx.load_from_string(encoder_graph(backbone, tails, int8))
        compose.add_prefix(encoder, prefix := f"backbone{place}/", inplace=True)
        parts += [_reframing(frame, backbone.frame, prefix), encoder]
        for spec in specs:
            outputs[spec] = name = f"{prefix}output{1 + tails.index(spec.blocks) if spec.blocks else 0}"
            tokens = 1 + backbone.grid**2
            hidden = backbone.grid**2 + (backbone.family != "siglip")
            examples[name] = (
                torch.randn(2, hidden, backbone.hidden_width) if spec.blocks else torch.randn(2, tokens, backbone.width)
            )

    def from_tokens(*arrays: Tensor) -> tuple[Tensor, ...]:
        given, features = dict(zip(examples, arrays)), {}
        for spec, name in outputs.items():
            values, grid = given[name], model.context.each[spec.backbone].config.tokens.grid
            features[spec] = values[:, 0] if spec.kind == "pooled" else values
            if spec.kind == "tokens" and grid:
                features[spec] = pool_grid(values, grid)
        logs, *rest = head(features)
        return logs.exp(), *rest

    results = from_tokens(*examples.values())  # The classes are encoded on first use, which must not be traced.
    parts.append(_traced(from_tokens, examples, list(head.outputs), "head/"))
    graph = helper.make_graph(
        [node for part in parts for node in part.graph.node],
        "pipeline",
        [helper.make_tensor_value_info("pixels", onnx.TensorProto.UINT8, ["N", frame.size, frame.size, 3])],
        [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(each.numpy().dtype), ["N", *each.shape[1:]]
            )
            for name, each in zip(head.outputs, results)
        ],
        [tensor for part in parts for tensor in part.graph.initializer],
    )
    return helper.make_model(
        _halved(graph) if int8 else graph, opset_imports=parts[-1].opset_import, ir_version=parts[-1].ir_version
    )


def _traced(call: Callable[..., object], inputs: dict[str, Tensor], outputs: list[str], prefix: str) -> onnx.ModelProto:
    """A part of the graph. Only its inputs and outputs keep their names."""
    part = onnx.load_from_string(trace(nn.Module(), call, inputs, outputs))
    compose.add_prefix(part, prefix, inplace=True)
    for node in part.graph.node:
        for names in (node.input, node.output):
            names[:] = [
                name.removeprefix(prefix) if name.removeprefix(prefix) in (*inputs, *outputs) else name
                for name in names
            ]
    return part


def _reframing(given: Frame, wanted: Frame, prefix: str) -> onnx.ModelProto:
    """From the graph's `pixels` to a backbone's own. A photo's shape is not known here, so it is taken as square."""
    shown, needed = (frame.size / (frame.short_side or frame.size) for frame in (given, wanted))
    margin = round(given.size * (1 - min(1, needed / shown)) / 2)
    weights = torch.from_numpy(wanted.from_square(given.size, margin))

    def reframe(pixels: Tensor) -> Tensor:
        if not margin and given.size == wanted.size:
            return pixels.clone()
        resized = weights.T @ pixels.permute(0, 3, 1, 2).float() @ weights
        return resized.round().clamp(0, 255).permute(0, 2, 3, 1).to(torch.uint8)

    example = torch.zeros(2, given.size, given.size, 3, dtype=torch.uint8)
    return _traced(reframe, {"pixels": example}, [f"{prefix}pixels"], f"{prefix}frame/")


def _halved(graph: onnx.GraphProto) -> onnx.GraphProto:
    """Store large fp32 constants in fp16, and equal ones once. Loading casts them back, so only the file shrinks."""
    constants = [(tensor.name, tensor) for tensor in graph.initializer]
    constants += [(node.output[0], node.attribute[0].t) for node in graph.node if node.op_type == "Constant"]
    halves: dict[str, onnx.TensorProto] = {}
    shared: dict[tuple[object, ...], onnx.TensorProto] = {}
    for name, tensor in constants:
        large = tensor.data_type == onnx.TensorProto.FLOAT and np.prod(tensor.dims) >= HALVED_FROM
        if large and len(tensor.dims) > 1 and abs(values := numpy_helper.to_array(tensor)).max() < 60_000:
            half = numpy_helper.from_array(values.astype(np.float16), f"{name}/half")
            halves[name] = shared.setdefault((half.raw_data, *half.dims), half)
    casts = [helper.make_node("Cast", [half.name], [name], to=onnx.TensorProto.FLOAT) for name, half in halves.items()]
    nodes = [*casts, *(node for node in graph.node if node.output[0] not in halves)]
    kept = [*shared.values(), *(tensor for tensor in graph.initializer if tensor.name not in halves)]
    return helper.make_graph(nodes, graph.name, graph.input, graph.output, kept)
