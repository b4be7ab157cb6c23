"""Put the frozen encoders and a classifier together as one graph."""

from collections.abc import Callable

import numpy as np
import onnx
import torch
from onnx import compose, helper, numpy_helper
from torch import Tensor, nn

from pipeline.encoders.compact import pool_grid
from pipeline.encoders.frame import Frame
from pipeline.encoders.onnx import encoder_graph, trace
from pipeline.features.source import FeatureSpec
from pipeline.model.answerer import Answerer

HALVED_FROM = 4096
"""In an int8 export, the constants that are left in fp32 are stored in fp16 from this many values."""


def input_frame(classifier: Answerer) -> Frame:
    """The graph has one input. Where backbones differ, it is the frame that shows the most, and then the largest."""
    frames = [classifier.model.contexts[spec.backbone].backbone.frame for spec in classifier.model.pooled]
    return max(frames, key=lambda frame: (not frame.crop, frame.size / (frame.short_side or frame.size), frame.size))


def build_graph(classifier: Answerer, int8: bool) -> onnx.ModelProto:
    model, frame = classifier.model, input_frame(classifier)
    parts: list[onnx.ModelProto] = []
    outputs: dict[FeatureSpec, str] = {}
    examples: dict[str, Tensor] = {}
    for place in (spec.backbone for spec in model.pooled):
        backbone, specs = model.contexts[place].text.backbone, [spec for spec in model.reads if spec.backbone == place]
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

    def head(*arrays: Tensor) -> tuple[Tensor, ...]:
        given, features = dict(zip(examples, arrays)), {}
        for spec, name in outputs.items():
            values, grid = given[name], model.contexts[spec.backbone].config.tokens.grid
            features[spec] = values[:, 0] if spec.kind == "pooled" else values
            if spec.kind == "tokens" and grid:
                features[spec] = pool_grid(values, grid)
        logs, *rest = classifier(features)
        return logs.exp(), *rest

    results = head(*examples.values())  # The classes are encoded on first use, which must not be traced.
    parts.append(_traced(head, examples, list(classifier.outputs), "head/"))
    graph = helper.make_graph(
        [node for part in parts for node in part.graph.node],
        "pipeline",
        [helper.make_tensor_value_info("pixels", onnx.TensorProto.UINT8, ["N", frame.size, frame.size, 3])],
        [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(each.numpy().dtype), ["N", *each.shape[1:]]
            )
            for name, each in zip(classifier.outputs, results)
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
