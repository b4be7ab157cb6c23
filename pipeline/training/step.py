"""One step of Adam. On a GPU it is replayed as a CUDA graph, since launching it costs more than running it."""

import torch
from torch import Tensor

from pipeline.config import Schedule
from pipeline.features.source import Features
from pipeline.methods.base import Loss, Method

WARM_UP = 3
RUN_AHEAD = 4


class Stepper:
    def __init__(self, method: Method, loss: Loss, schedule: Schedule, graphed: bool) -> None:
        self.loss, self.hardware = loss, method.context.hardware
        self.parameters = {name: p for name, p in method.named_parameters() if p.requires_grad}
        gpu = self.hardware.gpu
        self.rate = torch.tensor(schedule.lr, device=self.hardware.device)
        self.optimizer = torch.optim.Adam(
            self.parameters.values(), self.rate, weight_decay=schedule.weight_decay, fused=True, capturable=gpu
        )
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
        self.optimizer.zero_grad()
        with self.hardware.heads():
            loss = self.loss(features, truth)
        loss.backward()
        self.optimizer.step()
        self.total += loss.detach()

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
        moments = {
            f"{kind}/{name}": value
            for name, parameter in self.parameters.items()
            for kind, value in self.optimizer.state.get(parameter, {}).items()
        }
        random = torch.cuda.get_rng_state() if self.hardware.gpu else torch.get_rng_state()
        weights = {f"weight/{name}": parameter.detach() for name, parameter in self.parameters.items()}
        return moments | weights | {"total": self.total, f"random/{self.hardware.device.type}": random}

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, parameter in self.parameters.items():
            parameter.data.copy_(state[f"weight/{name}"])
            if f"step/{name}" in state:
                kinds = ("step", "exp_avg", "exp_avg_sq")
                self.optimizer.state[parameter] = {kind: state[f"{kind}/{name}"].to(parameter.device) for kind in kinds}
        self.total.copy_(state["total"])
        if (random := state.get(f"random/{self.hardware.device.type}")) is not None:
            (torch.cuda.set_rng_state if self.hardware.gpu else torch.set_rng_state)(random)
