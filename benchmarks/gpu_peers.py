"""Times one PyTorch training step, with default or tuned settings. `accelerator.py` runs this.

It takes a `StepJob` as JSON, and prints the seconds of one step of one model. The step has no
buffer update, augmentation or shuffling, which favours PyTorch.
"""

import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from peers import DEVICE, build_network, make_optimizer
from torch import nn
from torch.nn.functional import cross_entropy

_EXAMPLE_COUNT = 12_000
_WARMUP_STEPS = 3


class StepJob(NamedTuple):
    """The model, and how it is tuned.

    Attributes:
      model, hidden: as for `htcl run`.
      input_shape: of one example, channels first.
      row_count: the examples in a step, replayed ones included.
      step_count: how many steps are timed.
      autocast: whether to use bfloat16, channels last and cuDNN's autotuner.
      tf32: whether float32 matrix products use the tensor cores. Convolutions do by default.
      graph: whether to capture the step in a CUDA graph.
      compiled: whether to apply `torch.compile`.
      stream_count: how many models train at once, each on a CUDA stream.
      lane_count: how many MLPs train at once, as batched products.
    """

    model: str
    hidden: Sequence[int]
    input_shape: Sequence[int]
    row_count: int
    step_count: int
    autocast: bool = False
    tf32: bool = False
    graph: bool = False
    compiled: bool = False
    stream_count: int = 1
    lane_count: int = 1


class StackedMLP(nn.Module):
    """`lane_count` MLPs with these layer `sizes`, each on a separate slice of the rows."""

    def __init__(self, lane_count: int, sizes: Sequence[int]) -> None:
        super().__init__()
        shapes = [(lane_count, *pair) for pair in itertools.pairwise(sizes)]
        self.kernels = nn.ParameterList([torch.randn(shape) / shape[1] ** 0.5 for shape in shapes])
        self.biases = nn.ParameterList([torch.zeros(lane_count, 1, size) for size in sizes[1:]])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.unflatten(0, (len(self.kernels[0]), -1))
        x = torch.baddbmm(self.biases[0], x, self.kernels[0])
        for kernel, bias in list(zip(self.kernels, self.biases, strict=True))[1:]:
            x = torch.baddbmm(bias, torch.relu(x), kernel)
        return x.flatten(0, 1)


def make_step(job: StepJob) -> Callable[[], None]:
    """Returns a function that takes one step of a new model, on random rows."""
    is_image = len(job.input_shape) == 3
    layout = torch.channels_last if job.autocast and is_image else torch.contiguous_format
    x = torch.randn(_EXAMPLE_COUNT, *job.input_shape, device=DEVICE).to(memory_format=layout)
    y = torch.randint(2, (_EXAMPLE_COUNT,), device=DEVICE)
    model: nn.Module = build_network(job.model, job.hidden, job.input_shape)
    if job.lane_count > 1:
        model = StackedMLP(job.lane_count, [*job.input_shape, *job.hidden, 2])
    model = model.to(DEVICE, memory_format=layout) if is_image else model.to(DEVICE)
    optimizer, forward = make_optimizer(model.parameters()), model
    if job.compiled:
        forward = torch.compile(model)

    def take_step() -> None:
        rows = torch.randint(_EXAMPLE_COUNT, (job.row_count * job.lane_count,), device=DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16, job.autocast, cache_enabled=False):
            loss = cross_entropy(forward(x[rows].contiguous(memory_format=layout)), y[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return take_step


def capture_graph(take_step: Callable[[], None]) -> Callable[[], None]:
    """Returns a function that replays `take_step` as a CUDA graph, on a dedicated stream."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(_WARMUP_STEPS):
            take_step()
    stream.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        take_step()

    def replay_graph(_owner: object = take_step) -> None:  # The graph uses that function's tensors.
        with torch.cuda.stream(stream):
            graph.replay()

    return replay_graph


def time_step(job: StepJob) -> float:
    """Returns the seconds per step and model: the median of three rounds after a warm-up."""
    torch.backends.cudnn.benchmark = job.autocast
    torch.backends.cuda.matmul.allow_tf32 = job.tf32
    steps = [make_step(job) for _ in range(job.stream_count)]
    if job.graph and DEVICE == "cuda":
        steps = list(map(capture_graph, steps))
    durations = []
    for _ in range(4):
        start = time.perf_counter()
        for take_step in steps * job.step_count:
            take_step()
        torch.get_device_module(DEVICE).synchronize()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations[1:]) / (job.step_count * job.stream_count * job.lane_count)


if __name__ == "__main__":
    print(time_step(StepJob(**json.loads(sys.argv[1]))))
