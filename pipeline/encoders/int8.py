"""Turn a graph's large matrix products into 8-bit ones, with standard ONNX operators alone.

A transformer's activations have outliers in a few channels and in a few tokens, and one scale for a whole tensor
spends most of its 8 bits on those. So each channel is first scaled down, and its weights up to match, as SmoothQuant
does. Then each token gets a scale of its own, which also keeps a photo's result independent of its batch.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from pipeline.encoders.runtime import start_session
from pipeline.utils.process import cores

SMALLEST = 1024
"""Matrices with fewer entries stay as they are."""


def quantize(graph: bytes, samples: Sequence[Mapping[str, np.ndarray]]) -> bytes:
    model = onnx.load_from_string(graph)
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    users: dict[str, list[onnx.NodeProto]] = {}
    for node in model.graph.node:
        weight = constants.get(node.input[1]) if node.op_type == "MatMul" else None
        if weight and len(weight.dims) == 2 and np.prod(weight.dims) >= SMALLEST:
            users.setdefault(node.input[0], []).append(node)
    peaks = _channel_peaks(model, list(users), samples)
    nodes: list[onnx.NodeProto] = []

    def constant(value: np.ndarray | np.generic) -> str:
        name = f"int8/constant{len(constants)}"
        constants[name] = numpy_helper.from_array(np.asarray(value), name)
        return name

    def emit(operator: str, *inputs: str, output: str = "", **attributes: int) -> str:
        nodes.append(helper.make_node(operator, inputs, [output or f"int8/{len(nodes)}"], **attributes))  # type: ignore[arg-type]
        return nodes[-1].output[0]

    last, tiny = constant(np.array([-1])), constant(np.float32(1e-12))
    step, zero = constant(np.float32(1 / 127)), constant(np.uint8(128))

    def in_8_bits(tokens: str) -> tuple[str, str]:
        """The tokens as uint8, and the peak of each. No step writes them out again as floats, which is slow."""
        peak = emit("Max", emit("ReduceMax", tokens, last), emit("Neg", emit("ReduceMin", tokens, last)), tiny)
        steps = emit("Reshape", emit("Mul", peak, step), last)
        zeros = emit("Expand", zero, emit("Shape", steps))
        rounded = emit("QuantizeLinear", emit("Flatten", tokens, axis=-1), steps, zeros, axis=0)
        return emit("Reshape", rounded, emit("Shape", tokens)), peak

    prepared: dict[str, tuple[np.ndarray, str, str]] = {}
    for node in model.graph.node:
        if not node.input or node not in users.get(source := node.input[0], ()):
            nodes.append(node)
            continue
        if source not in prepared:
            rows = np.max([abs(numpy_helper.to_array(constants[user.input[1]])).max(1) for user in users[source]], 0)
            smoothing = np.sqrt(peaks[source].clip(0.1 * np.median(peaks[source]) + 1e-6) / rows.clip(1e-6))
            prepared[source] = smoothing, *in_8_bits(emit("Mul", source, constant(1 / smoothing)))
        smoothing, activations, peak = prepared[source]
        weights = numpy_helper.to_array(constants[node.input[1]]) * smoothing[:, None]
        scales = _weight_scales(weights)
        product = emit("MatMulInteger", activations, constant((weights / scales).round().astype(np.int8)), zero)
        # This is `step` again. ONNX Runtime fuses a product with its scales only if they are not all constants.
        same_step = emit("Clip", emit("ReduceMax", peak, keepdims=0), step, step)
        scaled = emit("Mul", emit("Cast", product, to=onnx.TensorProto.FLOAT), emit("Mul", same_step, constant(scales)))
        emit("Mul", scaled, peak, output=node.output[0])
    used = {name for node in nodes for name in node.input}
    kept = [tensor for name, tensor in constants.items() if name in used]
    rewritten = helper.make_graph(nodes, model.graph.name, model.graph.input, model.graph.output, kept)
    return helper.make_model(
        rewritten, opset_imports=model.opset_import, ir_version=model.ir_version
    ).SerializeToString()


def _weight_scales(weights: np.ndarray) -> np.ndarray:
    """A scale for each column, at which every weight fits in 8 bits, and so does the sum of rows 2k and 2k + 1.

    An x86 processor without VNNI adds those two rows' products in 16 bits, and silently clips a sum that is larger.
    """
    sums = np.add.reduceat(weights, range(0, len(weights), 2))
    return abs(np.concatenate([weights, sums])).max(0).clip(1e-12) / 127


def _channel_peaks(
    model: onnx.ModelProto, names: list[str], samples: Sequence[Mapping[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    count = len(model.graph.output)
    model.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in names)
    session = start_session(model.SerializeToString(), cores())
    del model.graph.output[count:]
    peaks = [
        [abs(v).reshape(-1, v.shape[-1]).max(0) for v in session.run(names, sample)] for sample in samples if names
    ]
    return {name: np.max(column, 0) for name, column in zip(names, zip(*peaks))}
