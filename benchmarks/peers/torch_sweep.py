"""PyTorch's side of ../sweep.py: times each row of a file, as ../sweep.cpp does.

torch_sweep.py ROWS SECONDS THREADS
"""

import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Op = Callable[[list[Tensor], list[int]], Tensor]
Function = Callable[[list[Tensor]], Tensor]


def pattern(shape: list[int], salt: int, high: int = 0) -> Tensor:
    prime = 1000003
    i = torch.arange(math.prod(shape)) + salt * 1009
    mixed = ((i * i % prime * 7919 + i * 104729) % prime).reshape(shape)
    return mixed % high if high > 0 else mixed.double() * 2 / prime - 1


def read_list(words: Iterator[str]) -> list[int]:
    return [int(next(words)) for _ in range(int(next(words)))]


def read_input(words: Iterator[str], salt: int) -> Tensor:
    dtype, high = getattr(torch, next(words)), int(next(words))
    values = pattern(read_list(words), salt, high).to(dtype)
    order = read_list(words)
    return values.permute(order).contiguous().permute([order.index(i) for i in sorted(order)])


def sum_of_slices(x: Tensor) -> Tensor:
    total = x[:, 0]
    for i in range(1, x.size(1)):
        total = total + x[:, i]
    return total


def unary(function: Callable[[Tensor], Tensor]) -> Op:
    return lambda x, a: function(x[0])


MODES = ["nearest", "bilinear", "bicubic"]
OPS: dict[str, Op] = {
    "conv1d": lambda x, a: F.conv1d(*x, *a),
    "conv2d": lambda x, a: F.conv2d(*x, *a),
    "conv3d": lambda x, a: F.conv3d(*x, *a),
    "conv_transpose2d": lambda x, a: F.conv_transpose2d(*x, a[0], a[1], 0, a[3], a[2]),
    "max_pool1d": lambda x, a: F.max_pool1d(x[0], *a),
    "max_pool2d": lambda x, a: F.max_pool2d(x[0], *a),
    "avg_pool2d": lambda x, a: F.avg_pool2d(x[0], *a),
    "adaptive_avg_pool2d": lambda x, a: F.adaptive_avg_pool2d(x[0], a[0]),
    "batch_norm": lambda x, a: F.batch_norm(x[0], None, None, x[1], x[2], True),
    "frozen_batch_norm": lambda x, a: F.batch_norm(
        x[0], x[2].detach(), x[1].detach().abs(), x[1], x[2]
    ),
    "group_norm": lambda x, a: F.group_norm(x[0], a[0], x[1], x[2]),
    "instance_norm": lambda x, a: F.instance_norm(x[0], weight=x[1], bias=x[2]),
    "layer_norm": lambda x, a: F.layer_norm(x[0], x[1].shape, x[1], x[2]),
    "rms_norm": lambda x, a: F.rms_norm(x[0], x[1].shape, x[1], 1e-6),
    "softmax": lambda x, a: x[0].softmax(a[0]),
    "log_softmax": lambda x, a: x[0].log_softmax(a[0]),
    "argmax": lambda x, a: x[0].argmax(a[0]),
    "max_along": lambda x, a: x[0].max(a[0]).values,
    "cross_entropy": lambda x, a: F.cross_entropy(*x),
    "interpolate": lambda x, a: F.interpolate(x[0], a[:2], mode=MODES[a[2]], antialias=bool(a[3])),
    "pad_reflect": lambda x, a: F.pad(x[0], a, "reflect"),
    "pixel_shuffle": lambda x, a: F.pixel_shuffle(x[0], a[0]),
    "cat": lambda x, a: torch.cat(x, a[0]),
    **{name: unary(getattr(torch, name)) for name in ["exp", "tanh", "sin", "sigmoid", "atan"]},
    **{
        name: unary(getattr(F, name))
        for name in ["gelu", "relu6", "hardswish", "mish", "leaky_relu"]
    },
    "log": lambda x, a: x[0].abs().log(),
    "pow": lambda x, a: x[0].abs() ** 2.2,
    "add": lambda x, a: x[0] + x[1],
    "mul": lambda x, a: x[0] * x[1],
    "sum": lambda x, a: x[0].sum(a),
    "norm": lambda x, a: torch.linalg.vector_norm(x[0], 2, a),
    "normalize": lambda x, a: F.normalize(x[0], dim=a[0]),
    "cross": lambda x, a: torch.linalg.cross(*x),
    "cumsum": lambda x, a: x[0].cumsum(a[0]),
    "matmul": lambda x, a: x[0] @ x[1],
    "gather": lambda x, a: x[0].gather(a[0], x[1]),
    "index_select": lambda x, a: x[0].index_select(a[0], x[1]),
    "index_add": lambda x, a: x[0].index_add(a[0], x[1], x[2]),
    "take_at": lambda x, a: x[0][x[1]],
    "topk": lambda x, a: x[0].topk(*a).values,
    "sort": lambda x, a: x[0].sort(dim=a[0], stable=True).values,
    "multinomial": lambda x, a: torch.multinomial(x[0].abs(), a[0], bool(a[1])),
    "randn": unary(torch.randn_like),
    "from_bytes": lambda x, a: (x[0].permute(0, 3, 1, 2).float() / 255).contiguous(),
    "standardize_bytes": lambda x, a: (x[0].float() - x[1]) * x[2],
    "slices": unary(sum_of_slices),
}


def convolution(inputs: int, outputs: int, kernel: int, stride: int) -> Any:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = convolution(inputs, outputs, 3, stride)
        self.second = convolution(outputs, outputs, 3, 1)
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:  # In place, as torchvision's is.
        return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()


def resnet18() -> Any:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)]
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)


def with_parameters(module: Any, inputs: list[Tensor]) -> Any:
    for parameter in module.parameters():
        fan = parameter.numel() / parameter.size(0)
        parameter.detach().copy_(pattern(parameter.shape, parameter.numel() % 97) / math.sqrt(fan))
        inputs.append(parameter)
    return module


def function_of(op: str, a: list[int], inputs: list[Tensor], trains: bool) -> Function:
    if op in ("lstm", "gru"):
        layer = with_parameters(getattr(nn, op.upper())(*a, batch_first=True), inputs)
        return lambda x: layer(x[0])[0]
    if op == "resnet18":
        model = resnet18().train(trains)
        if not inputs[0].is_contiguous():
            model.to(memory_format=torch.channels_last)
        with_parameters(model, inputs)
        return lambda x: model(x[0])
    if op.startswith("conv+"):
        return lambda x: OPS[op[5:]]([F.conv2d(x[0], x[-1]), *x[1:-1]], a)
    return lambda x: OPS[op](x, a)


def time_of(call: Callable[[], object], seconds: float) -> float:
    times: list[float] = []
    total = 0.0
    while len(times) < 3 or total < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        total += times[-1]
    return 1e3 * min(times)


def run_row(line: str, seconds: float) -> None:
    words = iter(line.split())
    op, trains, constants = next(words), next(words) == "1", int(next(words))
    arguments = read_list(words)
    inputs = [read_input(words, salt) for salt in range(int(next(words)))]
    function = function_of(op, arguments, inputs, trains)
    torch.set_grad_enabled(trains)
    leaves = [x.requires_grad_(trains) for x in inputs[constants:] if x.is_floating_point()]
    if trains:
        output = function(inputs).detach()
        weights = output * 0 + pattern(output.shape, 99).to(output.dtype)

    def call() -> Any:
        output = function(inputs)
        return torch.autograd.grad(output, leaves, weights) if trains else [output]

    checksum = sum(result.double().abs().sum().item() for result in call())
    print(json.dumps({"ms": time_of(call, seconds), "checksum": checksum}), flush=True)


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[3]))
    for row in Path(sys.argv[1]).read_text().splitlines():
        run_row(row, float(sys.argv[2]))
