"""Frozen models as ONNX graphs. `precision=int8` and `pipeline export` share them."""

import io
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.encoders.backbones import load_image_encoder
from pipeline.encoders.description import Backbone
from pipeline.encoders.int8 import in_8_bits
from pipeline.encoders.runtime import start_session
from pipeline.utils.checksums import DIGEST_BYTES, has_right_digest, with_digest
from pipeline.utils.digests import digest_value
from pipeline.utils.errors import PipelineError, first_line
from pipeline.utils.files import user_cache, write_bytes
from pipeline.utils.process import cores

log = logging.getLogger(__name__)

OPSET = 20
VERSION = 4
"""Of the graphs that are kept in the user's cache folder."""


class _Traced(nn.Module):
    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: Tensor) -> Any:
        return self.call(*inputs)


def trace(model: nn.Module, call: Callable[..., Any], inputs: Mapping[str, Tensor], outputs: Sequence[str]) -> bytes:
    """The graph of `call`, which runs `model`, for any number of rows.

    This is torch's older exporter. The current one's graph is a tenth slower, and it adds three seconds to an export.
    """
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(
                _Traced(model, call).eval(),
                tuple(inputs.values()),
                out := io.BytesIO(),  # type: ignore[arg-type]
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_axes={name: {0: "N"} for name in (*inputs, *outputs)},
                opset_version=OPSET,
                dynamo=False,
            )
    except RuntimeError as error:
        raise PipelineError(f"This model cannot be written as one ONNX graph: {first_line(error)}") from error
    return _valid_onnx(out.getvalue())


def _valid_onnx(graph: bytes) -> bytes:
    """The exporter keeps a `permute` that counts axes from the end, which ONNX does not allow.

    It also wraps `scatter_reduce` in tests for a scalar, which ours never is, and which warn at every load.
    """
    import onnx

    model = onnx.load_from_string(graph)
    for order in (each.ints for node in model.graph.node for each in node.attribute if each.name == "perm"):
        order[:] = [axis % len(order) for axis in order]
    scatters = (node for node in model.graph.node if node.op_type == "ScatterElements")
    scattered = {name for node in scatters for name in (*node.input, *node.output)}
    for place, node in reversed(list(enumerate(model.graph.node))):
        otherwise = next((each.g.node for each in node.attribute if each.name == "else_branch"), ())
        if otherwise and scattered & {*node.output, *otherwise[0].input}:
            passed = [
                onnx.helper.make_node("Identity", each.input, [name]) for each, name in zip(otherwise, node.output)
            ]
            del model.graph.node[place]
            for each in passed:
                model.graph.node.insert(place, each)
    return model.SerializeToString()


def sample_pixels(size: int, count: int = 4) -> Tensor:
    """Seeded pictures with detail at every scale. Calibrating on them keeps a graph independent of any dataset."""
    generator = torch.Generator().manual_seed(0)
    layers = (torch.randn(count, 3, side, side, generator=generator) for side in (2, 4, 8, 16, 32, 64))
    total = sum(F.interpolate(0.6 * layer + layer[:, :1], size, mode="bicubic") for layer in layers)
    return (128 + 22 * torch.as_tensor(total)).clamp(0, 255).permute(0, 2, 3, 1).to(torch.uint8)


@torch.autocast("cpu", enabled=False)  # A caller's bfloat16 would be traced into the graph.
def kept_graph(identity: Any, load: Callable[[], Any], size: int, int8: bool, *arguments: Any) -> bytes:
    """The graph of `load()(pixels, *arguments)`, from `pixels` to `output0` and so on. It is made once a machine."""
    path = user_cache() / "graphs" / digest_value([VERSION, identity, size, int8, arguments])
    with suppress(OSError):
        if has_right_digest(content := path.read_bytes()):
            return content[:-DIGEST_BYTES]
    log.info("Converting a model to ONNX%s; later commands reuse it", " in int8" if int8 else "")
    model, pixels = load().eval().requires_grad_(False), sample_pixels(size)

    def call(pixels: Tensor) -> Any:
        return model(pixels, *arguments)

    names = [f"output{index}" for index in range(len(call(pixels[:1])))]
    graph = trace(model, in_8_bits(call, pixels.split(1)) if int8 else call, {"pixels": pixels[:1]}, names)
    with suppress(OSError, PipelineError):  # Keeping it only saves time.
        write_bytes(path, with_digest(graph))
    return graph


def encoder_graph(backbone: Backbone, tails: Sequence[int], int8: bool) -> bytes:
    """`ImageEncoder.forward` as a graph. In int8 it is the very one that `precompute` runs."""

    def load() -> nn.Module:
        return load_image_encoder(backbone)

    return kept_graph(backbone.identity, load, backbone.frame.size, int8, list(tails), True)


class Session:
    """A graph from `kept_graph`, run on the CPU by ONNX Runtime."""

    def __init__(self, graph: bytes) -> None:
        self._session = start_session(graph, threads=1)

    def __call__(self, pixels: Tensor) -> list[Tensor]:
        # A photo for each core stays in its cache, waits for no other, and suits a trace that fixed the batch size.
        photos = np.ascontiguousarray(pixels.cpu().numpy())[:, None]
        with ThreadPoolExecutor(min(cores(), torch.get_num_threads())) as pool:
            outputs = zip(*pool.map(lambda photo: self._session.run(None, {"pixels": photo}), photos))
        return [torch.from_numpy(np.concatenate(column)).to(pixels.device) for column in outputs]
