#!/usr/bin/env python3
"""Time one training step (forward, backward, AdamW) in PyTorch on a GPU.

    gpu_step.py gpt2 --peer compile
    gpu_step.py mlp --kernels
    gpu_step.py gpt2 --save FILE

The twin of `step WORKLOAD --device gpu`, with the models of step.py in fp32 and TF32 off. `gpt2`
is step.py's GPT at the size of GPT-2 124M, on sequences of 1,024 tokens under bf16 autocast.
Every step ends by reading its loss. Prints one JSON line.

`--kernels` then lists the kernels of one more step by time, as kernel_times.cpp does for ours.
`--save FILE` writes the weights, the batches and the first 20 losses instead, for `step --check`.
"""

from __future__ import annotations

import argparse
import itertools
import json
import re
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import step as models
import torch

GPT2_LAYERS, GPT2_HEADS, GPT2_SEQUENCE, GPT2_VOCAB = 12, 12, 1024, 50257
GPT2_BATCH, GPT2_WIDTH = 8, 768
SAVED_LOSSES, NAME_WIDTH = 20, 110


def choose_workload(args: argparse.Namespace) -> models.Workload:
    if args.workload != "gpt2":
        return models.chosen_workload(args)
    # step.py's GPT takes its sizes from these constants.
    models.LAYERS, models.HEADS = GPT2_LAYERS, GPT2_HEADS
    models.SEQUENCE, models.VOCAB = GPT2_SEQUENCE, GPT2_VOCAB
    return models.gpt_workload(args.batch or GPT2_BATCH, args.width or GPT2_WIDTH)


def make_step(
    args: argparse.Namespace, weights: models.Params, pool: list[models.Batch]
) -> Callable[[], float]:
    def place(array: Any) -> Any:
        layout = torch.channels_last if array.ndim == 4 else torch.contiguous_format
        return torch.from_numpy(array).clone(memory_format=layout).to(args.device)

    params = {name: place(weight).requires_grad_() for name, weight in weights.items()}
    batches = itertools.cycle([(place(x), place(y)) for x, y in pool])
    is_gpt2 = args.workload == "gpt2"
    loss_fn = models.torch_loss("gpt" if is_gpt2 else args.workload, gather=lambda x: x)
    if args.peer == "compile":
        loss_fn = torch.compile(loss_fn, fullgraph=True)
    optimizer = torch.optim.AdamW(
        params.values(),
        models.LEARNING_RATE,
        (models.BETA1, models.BETA2),
        models.EPSILON,
        models.WEIGHT_DECAY,
        fused=True,
    )

    def step() -> float:
        optimizer.zero_grad()
        with torch.autocast(args.device, torch.bfloat16, enabled=is_gpt2):
            loss = loss_fn(params, *next(batches))
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    return step


def measure(
    args: argparse.Namespace, workload: models.Workload, step: Callable[[], float], started: float
) -> dict[str, Any]:
    first_loss = step()
    first_step_s = time.monotonic() - started
    second_loss = step()
    estimate = min(models.timed(step) for _ in range(models.WARMUP_STEPS))
    count = max(models.MIN_TIMED_STEPS, round(args.seconds / estimate))
    times = [models.timed(step) for _ in range(count)]
    median = statistics.median(times)
    result = {
        "workload": args.workload,
        "peer": args.peer,
        "version": torch.__version__,
        "device": "gpu" if args.device == "cuda" else "cpu",
        "steps": count,
        "ms_per_step": round(1e3 * median, 4),
        "min_ms": round(1e3 * min(times), 4),
        "flops_per_step": workload.flops,
        "gflops": round(workload.flops / median / 1e9, 2),
        "first_step_s": round(first_step_s, 2),
        "first_loss": round(first_loss, 5),
        "second_loss": round(second_loss, 5),
    }
    if args.workload == "gpt2":
        result["tokens_per_second"] = round((args.batch or GPT2_BATCH) * GPT2_SEQUENCE / median)
    if args.device == "cuda":
        result["peak_gpu_mib"] = torch.cuda.max_memory_allocated() >> 20
    return result


def list_kernels(step: Callable[[], float], device: str) -> None:
    """On the CPU, operators stand in for kernels."""
    kind = device.upper()
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as run:
        step()
    rows = [
        (event.self_device_time_total or event.self_cpu_time_total, event.count, event.key)
        for event in run.key_averages()
        if event.device_type.name == kind and not event.is_user_annotation
    ]
    print(f"{sum(row[1] for row in rows)} launches, busy for {sum(row[0] for row in rows):.0f} us")
    for microseconds, count, name in sorted(rows, reverse=True):
        short = re.sub(r"void |at::native::|\(anonymous namespace\)::", "", name)
        print(f"{microseconds:9.0f} us {count:5}  {short[:NAME_WIDTH]}")


def save(
    path: str, weights: models.Params, pool: list[models.Batch], step: Callable[[], float]
) -> None:
    from safetensors.numpy import save_file

    arrays = weights | {"losses": np.array([step() for _ in range(SAVED_LOSSES)], np.float32)}
    for i, (x, y) in enumerate(pool):
        arrays |= {f"x.{i}": x, f"y.{i}": y}
    save_file(arrays, path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload", choices=[*models.WORKLOADS, "gpt2"])
    parser.add_argument("--peer", choices=("torch", "compile"), default="torch")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--seconds", type=float, default=2.0, help="time to measure (default: 2)")
    parser.add_argument("--batch", type=int, help="batch size (default: the workload's own)")
    parser.add_argument("--width", type=int, help="hidden width (default: the workload's own)")
    parser.add_argument("--kernels", action="store_true", help="also list a step's kernels by time")
    parser.add_argument("--save", metavar="FILE", help="record a reference run; do not time")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")

    torch.backends.cudnn.allow_tf32 = False  # It is already off for matrix products.
    torch.backends.cudnn.benchmark = True
    started = time.monotonic()
    workload = choose_workload(args)
    weights, pool = models.make_inputs(workload)
    step = make_step(args, weights, pool)
    if args.save:
        save(args.save, weights, pool, step)
        return
    print(json.dumps(measure(args, workload, step, started)), flush=True)
    if args.kernels:
        list_kernels(step, args.device)


if __name__ == "__main__":
    main()
