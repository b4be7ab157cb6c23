"""Join a run's encoders and its head into one ONNX graph."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx
import torch
from onnx import compose, helper, numpy_helper
from torch import Tensor, nn

from pipeline.encoders.description import Backbone, Frame
from pipeline.encoders.onnx import encoder_graph, trace
from pipeline.encoders.views import pool_grid
from pipeline.features.crops import cut
from pipeline.features.source import CANVAS, Features, FeatureSpec
from pipeline.methods.base import Context
from pipeline.model.head import Head

HALVED_FROM = 4096
"""In an int8 export, the constants that are left in fp32 are stored in fp16 from this many values."""


def build_graph(head: Head, int8: bool) -> onnx.ModelProto:
    context, frame = head.model.context, head.frame
    parts: list[onnx.ModelProto] = []
    names = {CANVAS: "pixels"}
    examples = {"pixels": torch.zeros(2, frame.size, frame.size, 3, dtype=torch.uint8)}

    def add_encoder(backbone: Backbone, tails: list[int], prefix: str) -> None:
        parts.append(
            compose.add_prefix(onnx.load_from_string(encoder_graph(backbone, tails, int8)), prefix, inplace=True)
        )

    def features_of(arrays: Sequence[Tensor]) -> Features:
        given = dict(zip(examples, arrays))
        return {spec: _feature(spec, given[name], context) for spec, name in names.items()}

    for place in sorted({spec.backbone for spec in head.reads}):
        backbone, specs = context.each[place].text.backbone, [spec for spec in head.reads if spec.backbone == place]
        tails, prefix = [spec.blocks for spec in specs if spec.blocks], f"backbone{place}/"
        parts.append(_reframing(frame, backbone.frame, prefix))
        add_encoder(backbone, tails, prefix)
        for spec in specs:
            names[spec] = f"{prefix}output{1 + tails.index(spec.blocks) if spec.blocks else 0}"
            examples[names[spec]] = _example(backbone, hidden=bool(spec.blocks))
    if cropper := head.cropper:

        def crops(*arrays: Tensor) -> Tensor:
            photos, boxes = cropper.wanted(features := features_of(arrays))
            return cut(features[CANVAS][photos], boxes, cropper.reader.crops.size)

        parts.append(_traced(crops, examples, ["crops/pixels"], "cut/"))
        add_encoder(backbone := cropper.reader.text.backbone, [], "crops/")
        count = len(crops(*examples.values()))
        names[cropper.spec], examples["crops/output0"] = "crops/output0", _example(backbone, count=count)

    def answer(*arrays: Tensor) -> dict[str, Tensor]:
        return head.graph_outputs(head(features_of(arrays)))

    results = answer(*examples.values())  # The classes are encoded on first use, which must not be traced.
    parts.append(_traced(lambda *arrays: tuple(answer(*arrays).values()), examples, list(results), "head/"))
    graph = helper.make_graph(
        [node for part in parts for node in part.graph.node],
        "pipeline",
        [helper.make_tensor_value_info("pixels", onnx.TensorProto.UINT8, ["N", frame.size, frame.size, 3])],
        [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(each.numpy().dtype), ["N", *each.shape[1:]]
            )
            for name, each in results.items()
        ],
        [tensor for part in parts for tensor in part.graph.initializer],
    )
    return helper.make_model(
        _halved(graph) if int8 else graph, opset_imports=parts[-1].opset_import, ir_version=parts[-1].ir_version
    )


def _example(backbone: Backbone, hidden: bool = False, count: int = 2) -> Tensor:
    """In the shape of an encoder's tokens, or of its hidden state."""
    if hidden:
        return torch.randn(count, backbone.grid**2 + (backbone.family != "siglip"), backbone.hidden_width)
    return torch.randn(count, 1 + backbone.grid**2, backbone.width)


def _feature(spec: FeatureSpec, values: Tensor, context: Context) -> Tensor:
    """From an encoder's output, as the cache would give it."""
    if spec.kind in ("pooled", "crops"):
        return values[:, 0]
    grid = context.each[spec.backbone].config.tokens.grid
    return pool_grid(values, grid) if spec.kind == "tokens" and grid else values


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
