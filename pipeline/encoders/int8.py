"""Trace a model's large linear layers as 8-bit products, with standard ONNX operators alone.

A transformer's activations have outliers in a few channels and in a few tokens, and one scale for a whole tensor
spends most of its 8 bits on those. So each channel is first scaled down, and its weights up to match, as SmoothQuant
does. Then each token gets a scale of its own, which also keeps a photo's result independent of its batch.

The layers are replaced while the model is traced. The exporter holds several copies of all weights that it is given,
so it must never see those of a large model in float32.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

SMALLEST = 1024
"""Matrices with fewer entries stay as they are."""
STEP, ZERO = 1 / 127, 128
ONNX_FLOAT = 1


class _Linears(TorchFunctionMode):
    """Meanwhile `replace` stands in for each large linear layer over tokens.

    It is also told whether the layer before had the same input, as keys and values have that of the queries.
    """

    def __init__(self, replace: Callable[[Tensor, Tensor, Tensor | None, bool], Tensor]) -> None:
        super().__init__()
        self._replace = replace
        self._last: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear or kwargs or args[0].ndim < 3 or args[1].numel() < SMALLEST:
            return func(*args, **kwargs or {})
        tokens, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        same_input, self._last = tokens is self._last, tokens
        return self._replace(tokens, weight, bias, same_input)


@dataclass
class _Group:
    """Linear layers that read the same tokens."""

    peaks: Tensor
    """[D] the largest size of each channel of those tokens."""
    weights: list[Tensor] = field(default_factory=list)


def in_8_bits(call: Callable[..., Any], samples: Iterable[Tensor]) -> Callable[..., Any]:
    """`call`, such that tracing it gives 8-bit products. It is run on each of `samples`, to find the outliers."""
    passes = [_observe(call, sample) for sample in samples]
    layers = [
        layer
        for seen in zip(*passes)
        for layer in _quantized(seen[0].weights, torch.stack([group.peaks for group in seen]).amax(0))
    ]

    def quantized(*inputs: Tensor) -> Any:
        waiting, rounded = iter(layers), list[Tensor]()

        def replace(tokens: Tensor, weight: Tensor, bias: Tensor | None, same_input: bool) -> Tensor:
            shrink, weights, scales = next(waiting)
            if not same_input:
                rounded[:] = _Round.apply(tokens * shrink)
            product = _Product.apply(F.linear(tokens, weight), *rounded, weights, scales)
            return product if bias is None else product + bias

        with _Linears(replace):
            return call(*inputs)

    return quantized


@torch.no_grad()
def _observe(call: Callable[..., Any], sample: Tensor) -> list[_Group]:
    groups: list[_Group] = []

    def note(tokens: Tensor, weight: Tensor, bias: Tensor | None, same_input: bool) -> Tensor:
        if not same_input:
            groups.append(_Group(tokens.abs().flatten(0, -2).amax(0)))
        groups[-1].weights.append(weight.detach())
        return F.linear(tokens, weight, bias)

    with _Linears(note):
        call(sample)
    return groups


def _quantized(weights: list[Tensor], peaks: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each layer of a group: the factor for its input [D], its weights [D, N] in int8, and their scales [N]."""
    largest = torch.stack([weight.abs().amax(0) for weight in weights]).amax(0)
    smoothing = (peaks.clamp(min=0.1 * peaks.quantile(0.5) + 1e-6) / largest.clamp(min=1e-6)).sqrt()
    for weight in weights:
        scales = _weight_scales(smoothed := weight * smoothing)
        yield 1 / smoothing, (smoothed / scales[:, None]).round().to(torch.int8).T.contiguous(), scales


def _weight_scales(weight: Tensor) -> Tensor:
    """A scale for each row, at which every weight fits in 8 bits, and so does the sum of columns 2k and 2k + 1.

    An x86 processor without VNNI adds those two columns' products in 16 bits, and silently clips a sum that is larger.
    """
    sums = weight[:, :-1:2] + weight[:, 1::2]
    return torch.maximum(weight.abs().amax(1), sums.abs().amax(1)).clamp(min=1e-12) * STEP


def _constant(graph: Any, value: Any, dtype: torch.dtype | None = None) -> Any:
    return graph.op("Constant", value_t=torch.tensor(value, dtype=dtype))


class _Round(torch.autograd.Function):
    """Tokens [..., D] as uint8, and the peak of each [..., 1]. Only `symbolic` computes: a trace needs just shapes."""

    @staticmethod
    def forward(context: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
        return tokens.to(torch.uint8), tokens[..., :1].clone()

    @staticmethod
    def symbolic(graph: Any, tokens: Any) -> tuple[Any, Any]:
        """No step writes the tokens out again as floats, which is slow."""
        op, last = graph.op, _constant(graph, [-1])
        peak = op("Max", op("ReduceMax", tokens, last), op("Neg", op("ReduceMin", tokens, last)))
        peak = op("Max", peak, _constant(graph, 1e-12))
        steps = op("Reshape", op("Mul", peak, _constant(graph, STEP)), last)
        zeros = op("Expand", _constant(graph, ZERO, torch.uint8), op("Shape", steps))
        rounded = op("QuantizeLinear", op("Flatten", tokens, axis_i=-1), steps, zeros, axis_i=0)
        return op("Reshape", rounded, op("Shape", tokens)), peak


class _Product(torch.autograd.Function):
    """In a graph, the product of rounded tokens and weights. While it is traced, `exact` stands in for that."""

    @staticmethod
    def forward(context: Any, exact: Tensor, *_: Tensor) -> Tensor:
        return exact.clone()

    @staticmethod
    def symbolic(graph: Any, exact: Any, rounded: Any, peak: Any, weights: Any, scales: Any) -> Any:
        op, step = graph.op, _constant(graph, STEP)
        product = op("MatMulInteger", rounded, weights, _constant(graph, ZERO, torch.uint8))
        # This is `step` again. ONNX Runtime fuses a product with its scales only if they are not all constants.
        same_step = op("Clip", op("ReduceMax", peak, keepdims_i=0), step, step)
        scaled = op("Mul", op("Cast", product, to_i=ONNX_FLOAT), op("Mul", same_step, scales))
        return op("Mul", scaled, peak).setType(exact.type())
