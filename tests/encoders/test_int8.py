import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper

from pipeline.encoders.int8 import in_8_bits
from pipeline.encoders.onnx import trace


@pytest.mark.parametrize("width", [64, 65])
@pytest.mark.parametrize("least", [-1, 0.9])
def test_products_fit_in_16_bits_so_every_processor_gives_the_same_answer(width, least):
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(width, 32, bias=False), torch.empty(2, 8, width).uniform_(least, 1)
    torch.nn.init.uniform_(layer.weight, least, 1)
    graph = trace(layer, in_8_bits(layer, [rows]), {"rows": rows}, ["out"])

    nodes = onnx.load_from_string(graph).graph.node
    constants = [numpy_helper.to_array(node.attribute[0].t) for node in nodes if node.op_type == "Constant"]
    (weights,) = (each.astype(int) for each in constants if each.dtype == np.int8)
    assert 255 * abs(weights[:-1:2] + weights[1::2]).max() < 2**15

    (found,), expected = onnxruntime.InferenceSession(graph).run(None, {"rows": rows.numpy()}), layer(rows).detach()
    np.testing.assert_allclose(found, expected, atol=0.02 * float(expected.abs().max()))


def test_an_outlying_channel_and_an_outlying_token_cost_the_others_no_precision():
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(64, 32, bias=False), torch.randn(2, 8, 64)
    rows[..., 3] *= 300
    rows[:, 0] *= 50
    layer.weight.data[:, 3] /= 300
    graph = trace(layer, in_8_bits(layer, [rows]), {"rows": rows}, ["out"])
    (found,) = onnxruntime.InferenceSession(graph).run(None, {"rows": rows.numpy()})
    assert torch.cosine_similarity(torch.tensor(found), layer(rows), -1).min() > 0.999


def test_layers_that_share_their_input_round_it_once_and_no_float_weight_is_left():
    torch.manual_seed(0)
    layers, rows = torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(3)), torch.randn(2, 8, 64)

    def call(rows):
        return layers[2](layers[0](rows) * layers[1](rows))

    graph = trace(layers, in_8_bits(call, [rows]), {"rows": rows}, ["out"])
    operators = [node.op_type for node in onnx.load_from_string(graph).graph.node]
    assert (operators.count("QuantizeLinear"), operators.count("MatMulInteger"), operators.count("MatMul")) == (2, 3, 0)
    assert len(graph) < 2 * 3 * 64 * 64
    (found,) = onnxruntime.InferenceSession(graph).run(None, {"rows": rows[:1].numpy()})
    assert torch.cosine_similarity(torch.tensor(found), call(rows[:1]), -1).min() > 0.999
