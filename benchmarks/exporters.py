"""torch's two ONNX exporters on SigLIP: the CPU time to export it, and to run its int8 graph. It needs `onnxscript`."""

import time
from collections.abc import Callable

import numpy as np
import support
import torch

from pipeline.encoders.backbones import find_backbone, load_image_encoder
from pipeline.encoders.int8 import quantize
from pipeline.encoders.onnx import OPSET, _Traced, sample_pixels, trace
from pipeline.encoders.runtime import start_session


def timed(work: Callable[[], object]) -> tuple[float, object]:
    started, result = time.process_time(), work()
    return time.process_time() - started, result


def current(model: torch.nn.Module, call: Callable, inputs: dict, outputs: list[str]) -> bytes:
    names = {"input_names": list(inputs), "output_names": outputs, "dynamic_shapes": [({0: "N"},)]}
    program = torch.onnx.export(
        _Traced(model, call).eval(), (*inputs.values(),), opset_version=OPSET, verbose=False, **names
    )
    return program.model_proto.SerializeToString()


def main() -> None:
    options, result = support.parser(__doc__).parse_args(), {}
    model, pixels, head = (
        load_image_encoder(find_backbone("siglip-b16")),
        sample_pixels(224, 2),
        torch.nn.Linear(768, 24),
    )
    for name, export in {"older": trace, "current": current}.items():
        result[f"{name}: a small head, s"] = timed(lambda e=export: e(head, head, {"x": torch.zeros(2, 768)}, ["y"]))[0]
        result[f"{name}: the encoder, s"], graph = timed(
            lambda e=export: e(model, lambda p: model(p, [], True), {"pixels": pixels}, ["y"])
        )
        session = start_session(quantize(graph, [photo := {"pixels": pixels[:1].numpy()}]), threads=1)
        result[f"{name}: a photo, ms"] = 1000 * np.median(
            [timed(lambda s=session, p=photo: s.run(None, p))[0] for _ in range(15)]
        )
    support.show(result, options.json)


if __name__ == "__main__":
    main()
