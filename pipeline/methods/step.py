"""One step of Adam. On a GPU it is replayed as a CUDA graph, since launching it costs more than running it."""

import torch
from torch import Tensor
from torch.optim.adam import adam

from pipeline.config import Schedule
from pipeline.features.source import Features
from pipeline.methods.base import Loss, Method

WARM_UP = 3
RUN_AHEAD = 4
MOMENTS = ("exp_avg", "exp_avg_sq", "step")


class Stepper:
    """It calls Adam as a function, because making any `torch.optim` class spends seconds importing the compiler."""

    def __init__(self, method: Method, loss: Loss, schedule: Schedule, graphed: bool) -> None:
        self.loss, self.hardware, self.weight_decay = loss, method.context.hardware, schedule.weight_decay
        self.parameters = {name: p for name, p in method.named_parameters() if p.requires_grad}
        gpu = self.hardware.gpu
        self.rate = torch.tensor(schedule.lr, device=self.hardware.device)
        self._moments = {
            f"{kind}/{name}": torch.zeros_like(self.rate if kind == "step" else parameter)
            for name, parameter in self.parameters.items()
            for kind in MOMENTS
        }
        self.total = torch.zeros((), device=self.hardware.device)
        """The sum of the losses since it was last zeroed. Reading it waits for the device."""
        self._graphed, self._steps = graphed and gpu, 0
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
        self._update({name: p.grad for name, p in self.parameters.items() if p.grad is not None})
        self.total += loss.detach()

    @torch.no_grad()
    def _update(self, gradients: dict[str, Tensor]) -> None:
        means, squares, steps = ([self._moments[f"{kind}/{name}"] for name in gradients] for kind in MOMENTS)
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
            capturable=self.hardware.gpu,
        )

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
        return self._moments | weights | {"total": self.total, f"random/{self.hardware.device.type}": random}

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, parameter in self.parameters.items():
            parameter.data.copy_(state[f"weight/{name}"])
        for key in self._moments.keys() & state.keys():
            self._moments[key].copy_(state[key])
        self.total.copy_(state["total"])
        if (random := state.get(f"random/{self.hardware.device.type}")) is not None:
            (torch.cuda.set_rng_state if self.hardware.gpu else torch.set_rng_state)(random)
