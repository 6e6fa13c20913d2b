"""Trains one task order in PyTorch or in Avalanche. The other benchmarks run this.

Needs the `peers` extra, and none of this project's code. It takes a `Job` as JSON, reads the tasks
from an .npz file, and prints the seconds and the accuracy as JSON. It uses a GPU if there is one.
"""

import contextlib
import copy
import itertools
import json
import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COMPILED_PEERS = ("compiled", "both")
AUTOCAST_PEERS = ("autocast", "both")
NO_AUTOCAST = contextlib.nullcontext()

Task = tuple[torch.Tensor, torch.Tensor]


class Job(NamedTuple):
    """The settings of one run. `tasks` is the path of the .npz file.

    `peer` is loop, autocast, compiled, both (autocast and compiled), search or avalanche. Only
    avalanche supports a `learner` other than ER.
    """

    peer: str
    tasks: str
    order: Sequence[int]
    learner: str
    model: str
    hidden: Sequence[int]
    epochs: int
    batch_size: int
    buffer: int


class Data(NamedTuple):
    train: list[Task]
    validation: list[Task]
    test: list[Task]


class Memory(NamedTuple):
    """A reservoir: the examples with the largest random priorities so far."""

    x: torch.Tensor
    y: torch.Tensor
    priority: torch.Tensor


class Block(nn.Module):
    """A residual block of our `resnet18`."""

    def __init__(self, in_features: int, out_features: int, stride: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            make_conv_norm(in_features, out_features, 3, stride),
            nn.ReLU(),
            make_conv_norm(out_features, out_features, 3, 1),
        )
        self.skip = (
            make_conv_norm(in_features, out_features, 1, stride) if stride > 1 else nn.Identity()
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.main(x) + self.skip(x))


def make_conv_norm(in_features: int, out_features: int, size: int, stride: int) -> nn.Module:
    conv = nn.Conv2d(in_features, out_features, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_features))


def build_network(name: str, hidden: Sequence[int], shape: Sequence[int]) -> nn.Module:
    """Returns our `mlp`, `convnet` or `resnet18`, initialised with the variance that Flax uses."""
    layers = list[nn.Module]()
    for in_features, out_features in itertools.pairwise([shape[0], *hidden]):
        is_dense = name == "mlp"
        layers += [
            nn.Linear(in_features, out_features)
            if is_dense
            else nn.Conv2d(in_features, out_features, 3, 2, 1)
        ]
        layers += [nn.ReLU()]
    if name == "resnet18":
        layers = [make_conv_norm(shape[0], hidden[0], 3, 1), nn.ReLU()]
        for stage, (in_features, out_features) in enumerate(
            itertools.pairwise([hidden[0], *hidden])
        ):
            layers += [
                Block(in_features, out_features, 2 if stage else 1),
                Block(out_features, out_features, 1),
            ]
        layers += [nn.AdaptiveAvgPool2d(1)]
    body = nn.Sequential(*layers, *[nn.Flatten()] * (name != "mlp"))
    model = body.append(nn.Linear(body(torch.zeros(2, *shape)).shape[1], 2))
    for path, weight in model.named_parameters():
        if weight.ndim > 1:
            nn.init.kaiming_normal_(weight, nonlinearity="linear")
        elif path.endswith("bias"):
            nn.init.zeros_(weight)
    return model


def make_model(job: Job, data: Data) -> nn.Module:
    model = build_network(job.model, job.hidden, data.train[0][0].shape[1:])
    if job.peer in COMPILED_PEERS:
        model.compile(mode="reduce-overhead" if DEVICE == "cuda" else None)
    return model.to(DEVICE)


def make_optimizer(params: Any) -> torch.optim.Optimizer:
    return torch.optim.SGD(params, 0.01, momentum=0.9, weight_decay=1e-4, fused=True)


def make_empty_memory(data: Data) -> Memory:
    x, y = data.train[0]
    return Memory(x[:0], y[:0], torch.empty(0, device=DEVICE))


def learn_task(job: Job, model: nn.Module, memory: Memory, task: Task) -> Memory:
    """Trains `model` on `task` with replay from `memory`, and returns the updated memory."""
    x, y = task
    optimizer = make_optimizer(model.parameters())
    for _ in range(job.epochs):
        for rows in torch.randperm(len(y), device=DEVICE).split(job.batch_size):
            optimizer.zero_grad()
            with (
                torch.autocast(DEVICE, torch.bfloat16)
                if job.peer in AUTOCAST_PEERS
                else NO_AUTOCAST
            ):
                logits = model(torch.cat([x[rows], memory.x]))
                loss = cross_entropy(logits, torch.cat([y[rows], memory.y]))
            loss.backward()
            optimizer.step()
    new_examples = (x, y, torch.rand(len(y), device=DEVICE))
    candidates = [torch.cat(pair) for pair in zip(memory, new_examples, strict=True)]
    top_indices = candidates[2].topk(job.buffer).indices
    return Memory(*(column[top_indices] for column in candidates))


@torch.no_grad()
def compute_accuracy(model: nn.Module, tasks: Sequence[Task]) -> float:
    model.eval()
    accuracies = [(model(x).argmax(1) == y).float().mean().item() for x, y in tasks]
    model.train()
    return 100 * float(np.mean(accuracies))


def run_loop(job: Job, data: Data) -> float:
    model, memory = make_model(job, data), make_empty_memory(data)
    for task in job.order:
        memory = learn_task(job, model, memory, data.train[task])
        result = compute_accuracy(model, data.test)
    return result


def run_loop_with_search(job: Job, data: Data) -> float:
    """Runs HTCL's search over each pair's orderings. Omitting the merge favours PyTorch."""
    model, memory = make_model(job, data), make_empty_memory(data)
    for start in range(0, len(job.order), 2):
        group = job.order[start : start + 2]
        scoring_tasks = [data.validation[task] for task in group] + [memory[:2]] * (start > 0)
        candidates = []
        for ordering in itertools.permutations(group):
            local_model, local_memory = copy.deepcopy(model), memory
            for task in ordering:
                local_memory = learn_task(job, local_model, local_memory, data.train[task])
            candidates.append(
                (compute_accuracy(local_model, scoring_tasks), local_model, local_memory)
            )
        _, model, memory = max(candidates, key=lambda candidate: candidate[0])
        result = compute_accuracy(model, data.test)
    return result


def make_avalanche_runner(job: Job, data: Data) -> Callable[[Job, Data], float]:
    """Returns a function that runs Avalanche's strategy for `job.learner`, with our defaults."""
    from avalanche import training
    from avalanche.benchmarks import benchmark_from_datasets, utils
    from avalanche.benchmarks.utils.classification_dataset import TaskAwareClassificationDataset
    from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin

    def make_dataset(x: torch.Tensor, y: torch.Tensor) -> Any:
        x, y = x.cpu(), y.cpu()
        columns = {"targets": y, "targets_task_labels": torch.zeros_like(y)}
        attributes = [
            utils.DataAttribute(column.tolist(), name) for name, column in columns.items()
        ]
        rows = torch.utils.data.TensorDataset(x, *columns.values())
        # Only LwF needs the richer class.
        kind = TaskAwareClassificationDataset if job.learner == "lwf" else utils.AvalancheDataset
        return kind([rows], data_attributes=attributes)

    buffer_size, patterns_per_task = job.buffer, math.ceil(job.buffer / len(job.order))
    reservoir = training.ReservoirSamplingBuffer(buffer_size)
    replay = ReplayPlugin(buffer_size, job.batch_size, buffer_size, False, reservoir)
    der_options = {"mem_size": buffer_size, "batch_size_mem": buffer_size, "alpha": 0.2}
    strategies: dict[str, tuple[Any, dict[str, Any]]] = {
        "finetune": (training.Naive, {}),
        "joint": (training.JointTraining, {}),
        "er": (training.Naive, {"plugins": [replay]}),
        "der": (training.DER, der_options | {"beta": 0.0}),
        "derpp": (training.DER, der_options | {"beta": 1.0}),
        "gem": (training.GEM, {"patterns_per_exp": patterns_per_task, "memory_strength": 0.5}),
        "agem": (
            training.AGEM,
            {"patterns_per_exp": patterns_per_task, "sample_size": buffer_size},
        ),
        "ewc": (training.EWC, {"ewc_lambda": 50.0, "mode": "online", "decay_factor": 1.0}),
        "si": (training.SynapticIntelligence, {"si_lambda": 10.0, "eps": 0.1}),
        "lwf": (training.LwF, {"alpha": 1.0, "temperature": 2.0}),
    }
    kind, options = strategies[job.learner]
    benchmark = benchmark_from_datasets(
        train=[make_dataset(*data.train[task]) for task in job.order]
    )
    stream = benchmark.train_stream

    def run(job: Job, data: Data) -> float:
        model = make_model(job, data)
        strategy = kind(
            model=model,
            optimizer=make_optimizer(model.parameters()),
            criterion=nn.CrossEntropyLoss(),
            train_mb_size=job.batch_size,
            train_epochs=job.epochs,
            evaluator=EvaluationPlugin(loggers=[]),
            device=DEVICE,
            **options,
        )
        for experience in [stream] if job.learner == "joint" else stream:
            strategy.train(experience, pin_memory=False)
            result = compute_accuracy(model, data.test)
        return result

    return run


def load_tasks(job: Job) -> Data:
    arrays = {name: torch.from_numpy(a).to(DEVICE) for name, a in np.load(job.tasks).items()}

    def get_task(name: str) -> Task:
        x = arrays[f"{name}x"]
        x = x.flatten(1) if job.model == "mlp" else x.permute(0, 3, 1, 2)
        return x, arrays[f"{name}y"].long()

    return Data(*([get_task(f"{part}{t}") for t in sorted(job.order)] for part in Data._fields))


def main(job: Job) -> None:
    torch.set_num_threads(1)  # The least CPU time; a user would run one order on each core.
    data, loops = load_tasks(job), {"search": run_loop_with_search}
    run = (
        make_avalanche_runner(job, data)
        if job.peer == "avalanche"
        else loops.get(job.peer, run_loop)
    )
    torch.manual_seed(int("".join(map(str, job.order))))
    # Warm up first: imports and start-up take seconds, and the caller scales the timing.
    learn_task(job._replace(epochs=1), make_model(job, data), make_empty_memory(data), data.test[0])
    if job.peer in COMPILED_PEERS:
        run(job._replace(epochs=1), data)
    wall, cpu = time.perf_counter(), time.process_time()
    result = run(job, data)
    seconds = {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}
    print(json.dumps({"accuracy": result, "device": DEVICE, **seconds}))


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])))
