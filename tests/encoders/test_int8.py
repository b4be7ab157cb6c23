import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper

from pipeline.encoders.int8 import quantize
from pipeline.encoders.onnx import trace


@pytest.mark.parametrize("width", [64, 65])
@pytest.mark.parametrize("least", [-1, 0.9])
def test_products_fit_in_16_bits_so_every_processor_gives_the_same_answer(width, least):
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(width, 32, bias=False), torch.empty(2, 8, width).uniform_(least, 1)
    torch.nn.init.uniform_(layer.weight, least, 1)
    graph = quantize(trace(layer, layer, {"rows": rows}, ["out"]), [{"rows": rows.numpy()}])

    constants = map(numpy_helper.to_array, onnx.load_from_string(graph).graph.initializer)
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
    graph = quantize(trace(layer, layer, {"rows": rows}, ["out"]), [{"rows": rows.numpy()}])
    (found,) = onnxruntime.InferenceSession(graph).run(None, {"rows": rows.numpy()})
    assert torch.cosine_similarity(torch.tensor(found), layer(rows), -1).min() > 0.999
