"""Steps of gradient descent. Every method that learns by it takes them with the one `Adam` here.

`descend_in_memory` takes a few on tensors that a method already holds. A `Stepper` takes one on each batch of an epoch.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim.adam import adam

from pipeline.config import Schedule
from pipeline.features.source import Features
from pipeline.methods.base import Loss, Method

WARM_UP = 3
RUN_AHEAD = 4
MOMENTS = ("exp_avg", "exp_avg_sq", "step")
GRAPH_FROM = 50
"""Steps from which capturing a CUDA graph repays its start-up."""
SPANS_IN_A_RUN = 5
"""At least. The running average starts from the untrained weights, and five spans leave about 1% of them in it."""


class Adam:
    """torch's Adam, called as a function: making any `torch.optim` class spends seconds importing the compiler."""

    def __init__(self, parameters: Mapping[str, Tensor], rate: float, weight_decay: float = 0.0) -> None:
        self.parameters, self.weight_decay = parameters, weight_decay
        self.rate = torch.tensor(rate, device=next(iter(parameters.values())).device)
        self.moments = {
            f"{kind}/{name}": torch.zeros_like(self.rate if kind == "step" else parameter)
            for name, parameter in parameters.items()
            for kind in MOMENTS
        }

    @torch.no_grad()
    def step(self, gradients: Mapping[str, Tensor]) -> None:
        means, squares, steps = ([self.moments[f"{kind}/{name}"] for name in gradients] for kind in MOMENTS)
        adam(
            [self.parameters[name] for name in gradients],
            list(gradients.values()),
            means,
            squares,
            [],
            steps,
            lr=self.rate,
            weight_decay=self.weight_decay,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
            fused=True,
            capturable=self.rate.is_cuda,
        )


def descend_in_memory(
    parameters: Sequence[Tensor], gradients: Callable[[], Sequence[Tensor]], steps: int, rate: float
) -> None:
    """At a rate that falls to zero. `gradients` draws a batch, and gives the gradient of each parameter."""
    optimizer = Adam({str(place): parameter for place, parameter in enumerate(parameters)}, rate)
    for step in range(steps):
        optimizer.rate.fill_(rate * (1 - step / steps))
        optimizer.step(dict(zip(optimizer.parameters, gradients())))


def minimize(
    parameters: Iterable[Tensor], loss: Callable[[Tensor], Tensor], count: int, steps: int, rate: float, batch: int
) -> None:
    """On random batches of `count` rows, for `steps` or for four passes, whichever is more."""
    tensors = [each.requires_grad_() for each in parameters]

    def gradients() -> Sequence[Tensor]:
        return torch.autograd.grad(loss(torch.randint(count, (batch,)).to(tensors[0].device)), tensors)

    descend_in_memory(tensors, gradients, max(steps, 4 * count // batch) if steps else 0, rate)
    for each in tensors:
        each.requires_grad_(False)


class Stepper:
    """One step on a batch. On a GPU it is replayed as a CUDA graph, since launching it costs more than running it."""

    def __init__(self, method: Method, loss: Loss, schedule: Schedule, epoch_steps: int) -> None:
        self.loss, self.hardware = loss, method.context.hardware
        self.parameters: dict[str, Tensor] = {name: p for name, p in method.named_parameters() if p.requires_grad}
        self.optimizer, gpu = Adam(self.parameters, schedule.lr, schedule.weight_decay), self.hardware.gpu
        self._span = min(schedule.average_epochs, schedule.epochs / SPANS_IN_A_RUN) * epoch_steps
        """About how many steps the running average of the weights covers."""
        self._averages = {name: p.detach().clone() for name, p in self.parameters.items() if self._span}
        self.total = torch.zeros((), device=self.hardware.device)
        """The sum of the losses since it was last zeroed. Reading it waits for the device."""
        when = method.context.config.compute.compile
        self._graphed = gpu and (when == "always" or (when == "auto" and epoch_steps * schedule.epochs >= GRAPH_FROM))
        self._steps = 0
        self._graph: tuple[torch.cuda.CUDAGraph, Features, Tensor] | None = None
        self._stream = torch.cuda.Stream() if gpu else None
        self._queued: list[torch.cuda.Event] = []

    def __call__(self, features: Features, truth: Tensor, full: bool) -> None:
        """`full` says that the batch has the usual size."""
        if not self._stream:
            self._step(features, truth)
        elif self._graphed and full and self._steps >= WARM_UP:
            self._replay(features, truth)
        else:
            # Capture needs the steps before it to have run on the stream that it will use.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._step(features, truth)
            torch.cuda.current_stream().wait_stream(self._stream)
        self._steps += 1
        if self._stream:
            # The host may run a few steps ahead, but not so far that queued batches fill the GPU.
            self._queued.append(torch.cuda.current_stream().record_event())
            if len(self._queued) > RUN_AHEAD:
                self._queued.pop(0).synchronize()

    def _step(self, features: Features, truth: Tensor) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None
        with self.hardware.heads():
            loss = self.loss(features, truth)
        loss.backward()
        self.optimizer.step({name: p.grad for name, p in self.parameters.items() if p.grad is not None})
        for name, average in self._averages.items():
            average.lerp_(self.parameters[name].detach(), 1 / (1 + self._span))
        self.total += loss.detach()

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Meanwhile the method has the running average of its weights, if one is kept."""
        latest = {name: self.parameters[name].detach().clone() for name in self._averages}
        self.put(self._averages)
        yield
        self.put(latest)

    def put(self, weights: Mapping[str, Tensor]) -> None:
        for name, tensor in weights.items():
            self.parameters[name].data.copy_(tensor)

    def _replay(self, features: Features, truth: Tensor) -> None:
        if not self._graph:
            self._graph = (
                torch.cuda.CUDAGraph(),
                {name: value.clone() for name, value in features.items()},
                truth.clone(),
            )
            # Reader threads go on pinning memory meanwhile, which the default mode would take for an error.
            with torch.cuda.graph(self._graph[0], stream=self._stream, capture_error_mode="thread_local"):
                self._step(*self._graph[1:])
        graph, fixed_features, fixed_truth = self._graph
        for name, value in features.items():
            fixed_features[name].copy_(value)
        fixed_truth.copy_(truth)
        graph.replay()

    def state(self) -> dict[str, Tensor]:
        random = torch.cuda.get_rng_state() if self.hardware.gpu else torch.get_rng_state()
        weights = {f"weight/{name}": parameter.detach() for name, parameter in self.parameters.items()}
        weights |= {f"average/{name}": average for name, average in self._averages.items()}
        return self.optimizer.moments | weights | {"total": self.total, f"random/{self.hardware.device.type}": random}

    def restore(self, state: dict[str, Tensor]) -> None:
        self.put({name: state[f"weight/{name}"] for name in self.parameters})
        for name, average in self._averages.items():
            average.copy_(state[f"average/{name}"])
        for key in self.optimizer.moments.keys() & state.keys():
            self.optimizer.moments[key].copy_(state[key])
        self.total.copy_(state["total"])
        if (random := state.get(f"random/{self.hardware.device.type}")) is not None:
            (torch.cuda.set_rng_state if self.hardware.gpu else torch.set_rng_state)(random)
