#!/usr/bin/env python3
"""Time one fp32 training step (forward, backward, AdamW) in PyTorch or JAX on the CPU.

    step.py gpt --peer torch --threads 2
    step.py mlp --peer jax --shard tensor

Prints one JSON line. Every peer trains the same initial weights on the same batches, so
`first_loss` and `second_loss` agree between peers up to rounding. `first_step_s` includes
imports and compilation; point TORCHINDUCTOR_CACHE_DIR at an empty directory for a cold
`--peer compile`. With `--shard`, each thread is one device: a gloo process on loopback for
PyTorch (whose memory figure is rank 0's alone), or a host device for JAX. Linux only.

`--save FILE` writes those weights, the batches (`x.0`, `y.0`, ...) and the peer's first ten
`losses` as safetensors instead, so that another program can show that it trains the same model.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import NDArray

Array = Any  # A torch.Tensor or a jax.Array; only the chosen peer is ever imported.
Params = dict[str, Array]
Shapes = dict[str, tuple[int, ...]]
Batch = tuple[NDArray[Any], NDArray[Any]]
Step = Callable[[], SupportsFloat]

LEARNING_RATE, BETA1, BETA2, EPSILON, WEIGHT_DECAY = 1e-3, 0.9, 0.999, 1e-8, 1e-2
LAYERS, HEADS, SEQUENCE, VOCAB = 4, 4, 128, 4096
NORM_EPSILON = 1e-5
BATCH_POOL, WARMUP_STEPS, MIN_TIMED_STEPS = 8, 3, 5

# Megatron-style tensor parallelism: these layers split their outputs, or their inputs.
COLUMN_PARALLEL = {"fc1", "query", "key", "value", "up"}
ROW_PARALLEL = {"fc2", "proj", "down"}


# Workloads


@dataclass(frozen=True)
class Workload:
    """A model's parameters (in PyTorch's layouts), its data and its cost."""

    shapes: Shapes
    batch: Callable[[np.random.Generator], Batch]
    flops: int  # Matrix products and convolutions only; attention counted unmasked.


def layer(name: str, outputs: int, *inputs: int) -> Shapes:
    return {f"{name}.weight": (outputs, *inputs), f"{name}.bias": (outputs,)}


def step_flops(rows: int, first_layer_macs: int, other_macs: int) -> int:
    """Three products per layer, but two for a layer whose input needs no gradient."""
    return 2 * rows * (2 * first_layer_macs + 3 * other_macs)


def normal(rng: np.random.Generator, *shape: int) -> NDArray[np.float32]:
    return rng.standard_normal(shape, dtype=np.float32)


def tiny_workload(batch: int = 32, width: int = 64) -> Workload:
    return Workload(
        layer("fc1", width, 16) | layer("fc2", width, width) | layer("out", 1, width),
        lambda rng: (normal(rng, batch, 16), normal(rng, batch, 1)),
        step_flops(batch, 16 * width, width * width + width),
    )


def mlp_workload(batch: int = 128, width: int = 512) -> Workload:
    half = width // 2
    return Workload(
        layer("fc1", width, 784) | layer("fc2", half, width) | layer("out", 10, half),
        lambda rng: (normal(rng, batch, 784), rng.integers(10, size=batch)),
        step_flops(batch, 784 * width, width * half + half * 10),
    )


def cnn_workload(batch: int = 64, width: int = 32) -> Workload:
    features = 7 * 7 * 2 * width
    return Workload(
        layer("conv1", width, 1, 3, 3)
        | layer("conv2", 2 * width, width, 3, 3)
        | layer("fc1", 128, features)
        | layer("out", 10, 128),
        lambda rng: (normal(rng, batch, 1, 28, 28), rng.integers(10, size=batch)),
        step_flops(batch, 28 * 28 * 9 * width, 14 * 14 * 18 * width**2 + (features + 10) * 128),
    )


def gpt_workload(batch: int = 8, width: int = 256) -> Workload:
    shapes: Shapes = {"tokens.weight": (VOCAB, width), "positions.weight": (SEQUENCE, width)}
    for i in range(LAYERS):
        shapes |= layer(f"{i}.norm1", width) | layer(f"{i}.norm2", width)
        for name in ("query", "key", "value", "proj"):
            shapes |= layer(f"{i}.{name}", width, width)
        shapes |= layer(f"{i}.up", 4 * width, width) | layer(f"{i}.down", width, 4 * width)

    def draw(rng: np.random.Generator) -> Batch:
        tokens = rng.integers(VOCAB, size=(batch, SEQUENCE + 1))
        return tokens[:, :-1].copy(), tokens[:, 1:].copy()

    macs = width * (LAYERS * (12 * width + 2 * SEQUENCE) + VOCAB)
    return Workload(shapes | layer("norm", width), draw, step_flops(batch * SEQUENCE, 0, macs))


WORKLOADS: dict[str, Callable[..., Workload]] = {
    "tiny": tiny_workload,
    "mlp": mlp_workload,
    "cnn": cnn_workload,
    "gpt": gpt_workload,
}


def chosen_workload(args: argparse.Namespace) -> Workload:
    sizes = {key: getattr(args, key) for key in ("batch", "width") if getattr(args, key)}
    return WORKLOADS[args.workload](**sizes)


def make_inputs(workload: Workload) -> tuple[Params, list[Batch]]:
    """Seeded initial weights and a pool of batches, as NumPy arrays."""
    rng = np.random.default_rng(0)
    params: Params = {}
    for name, shape in workload.shapes.items():
        if len(shape) > 1:
            params[name] = normal(rng, *shape) / math.sqrt(3 * math.prod(shape[1:]))
        else:
            is_gain = "norm" in name and name.endswith("weight")
            params[name] = np.full(shape, float(is_gain), dtype=np.float32)
    return params, [workload.batch(rng) for _ in range(BATCH_POOL)]


def split_axis(name: str, shard: str) -> int | None:
    """The axis along which a parameter is split between devices, or None to replicate it."""
    owner, kind = name.split(".")[-2:]
    if shard == "tensor" and owner in COLUMN_PARALLEL:
        return 0
    if shard == "tensor" and owner in ROW_PARALLEL and kind == "weight":
        return 1
    return None


# PyTorch


def torch_loss(workload: str, gather: Callable[[Array], Array]) -> Callable[..., Array]:
    """The loss function; `gather` completes a row-parallel layer's partial sums."""
    import torch.nn.functional as F

    def linear(p: Params, name: str, x: Array) -> Array:
        return F.linear(x, p[f"{name}.weight"], p[f"{name}.bias"])

    def norm(p: Params, name: str, x: Array) -> Array:
        return F.layer_norm(x, x.shape[-1:], p[f"{name}.weight"], p[f"{name}.bias"], NORM_EPSILON)

    def attention(*qkv: Array) -> Array:
        q, k, v = qkv
        if not hasattr(q, "to_local"):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)
        # DTensor has no rule for the CPU kernel; batches and heads are independent.
        local = attention(*(t.to_local() for t in qkv))
        return q.from_local(local, q.device_mesh, q.placements, run_check=False)

    def tiny(p: Params, x: Array, y: Array) -> Array:
        x = gather(linear(p, "fc2", linear(p, "fc1", x).tanh())).tanh()
        return F.mse_loss(linear(p, "out", x), y)

    def mlp(p: Params, x: Array, y: Array) -> Array:
        x = gather(linear(p, "fc2", linear(p, "fc1", x).relu())).relu()
        return F.cross_entropy(linear(p, "out", x), y)

    def cnn(p: Params, x: Array, y: Array) -> Array:
        for name in ("conv1", "conv2"):
            x = F.conv2d(x, p[f"{name}.weight"], p[f"{name}.bias"], padding=1)
            x = F.max_pool2d(x.relu(), 2)
        x = linear(p, "fc1", x.permute(0, 2, 3, 1).flatten(1)).relu()
        return F.cross_entropy(linear(p, "out", x), y)

    def gpt(p: Params, x: Array, y: Array) -> Array:
        x = F.embedding(x, p["tokens.weight"]) + p["positions.weight"]
        for i in range(LAYERS):
            h = norm(p, f"{i}.norm1", x)
            q, k, v = (
                linear(p, f"{i}.{name}", h).unflatten(2, (HEADS, -1)).transpose(1, 2)
                for name in ("query", "key", "value")
            )
            h = attention(q, k, v)
            x = x + gather(linear(p, f"{i}.proj", h.transpose(1, 2).flatten(2)))
            h = F.gelu(linear(p, f"{i}.up", norm(p, f"{i}.norm2", x)), approximate="tanh")
            x = x + gather(linear(p, f"{i}.down", h))
        logits = F.linear(norm(p, "norm", x), p["tokens.weight"])
        return F.cross_entropy(logits.flatten(0, 1), y.flatten())

    return {"tiny": tiny, "mlp": mlp, "cnn": cnn, "gpt": gpt}[workload]


def torch_step(args: argparse.Namespace) -> Step:
    import torch

    torch.set_num_threads(1 if args.shard else args.threads)
    if args.shard:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        mesh = init_device_mesh("cpu", (args.threads,))

    def place(array: NDArray[Any], axis: int | None) -> Array:
        layout = torch.channels_last if array.ndim == 4 else torch.contiguous_format
        tensor = torch.from_numpy(array).clone(memory_format=layout)
        if not args.shard:
            return tensor
        return distribute_tensor(tensor, mesh, [Replicate() if axis is None else Shard(axis)])

    def gather(x: Array) -> Array:
        return x.redistribute(mesh, [Replicate()]) if args.shard == "tensor" else x

    weights, pool = make_inputs(chosen_workload(args))
    params = {k: place(w, split_axis(k, args.shard)).requires_grad_() for k, w in weights.items()}
    batch_axis = 0 if args.shard == "data" else None
    batches = itertools.cycle([(place(x, batch_axis), place(y, batch_axis)) for x, y in pool])
    loss_fn = torch_loss(args.workload, gather)
    if args.peer == "compile":
        loss_fn = torch.compile(loss_fn, fullgraph=True)
    optimizer = torch.optim.AdamW(
        params.values(), LEARNING_RATE, (BETA1, BETA2), EPSILON, WEIGHT_DECAY, fused=True
    )

    def step() -> Array:
        optimizer.zero_grad()
        loss = loss_fn(params, *next(batches))
        loss.backward()
        if args.shard:
            for p in params.values():
                p.grad = p.grad.redistribute(mesh, p.placements)
        optimizer.step()
        return loss.detach().full_tensor() if args.shard else loss.detach()

    return step


# JAX


def jax_loss(workload: str) -> Callable[..., Array]:
    import jax
    import jax.numpy as jnp

    def linear(p: Params, name: str, x: Array) -> Array:
        return x @ p[f"{name}.weight"] + p[f"{name}.bias"]

    def norm(p: Params, name: str, x: Array) -> Array:
        return jax.nn.standardize(x, epsilon=NORM_EPSILON) * p[f"{name}.weight"] + p[f"{name}.bias"]

    def cross_entropy(logits: Array, y: Array) -> Array:
        picked = jnp.take_along_axis(logits, y[..., None], axis=-1)[..., 0]
        return (jax.nn.logsumexp(logits, axis=-1) - picked).mean()

    def tiny(p: Params, x: Array, y: Array) -> Array:
        x = jnp.tanh(linear(p, "fc2", jnp.tanh(linear(p, "fc1", x))))
        return jnp.square(linear(p, "out", x) - y).mean()

    def mlp(p: Params, x: Array, y: Array) -> Array:
        x = jax.nn.relu(linear(p, "fc2", jax.nn.relu(linear(p, "fc1", x))))
        return cross_entropy(linear(p, "out", x), y)

    def cnn(p: Params, x: Array, y: Array) -> Array:
        x = x.transpose(0, 2, 3, 1)
        for name in ("conv1", "conv2"):
            x = jax.lax.conv_general_dilated(
                x, p[f"{name}.weight"], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            x = jax.nn.relu(x + p[f"{name}.bias"])
            n, height, width, channels = x.shape
            x = x.reshape(n, height // 2, 2, width // 2, 2, channels).max((2, 4))
        x = jax.nn.relu(linear(p, "fc1", x.reshape(len(x), -1)))
        return cross_entropy(linear(p, "out", x), y)

    def gpt(p: Params, x: Array, y: Array) -> Array:
        x = (p["tokens.weight"][x] + p["positions.weight"]).reshape(x.size, -1)
        for i in range(LAYERS):
            h = norm(p, f"{i}.norm1", x)
            q, k, v = (
                linear(p, f"{i}.{name}", h).reshape(len(y), SEQUENCE, HEADS, -1)
                for name in ("query", "key", "value")
            )
            h = jax.nn.dot_product_attention(q, k, v, is_causal=True)
            x = x + linear(p, f"{i}.proj", h.reshape(x.shape))
            h = jax.nn.gelu(linear(p, f"{i}.up", norm(p, f"{i}.norm2", x)), approximate=True)
            x = x + linear(p, f"{i}.down", h)
        return cross_entropy(norm(p, "norm", x) @ p["tokens.weight"].T, y.reshape(-1))

    return {"tiny": tiny, "mlp": mlp, "cnn": cnn, "gpt": gpt}[workload]


def jax_step(args: argparse.Namespace) -> Step:
    import jax
    import jax.numpy as jnp
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", args.threads if args.shard else 1)
    # Every step is waited for, so handing it to another thread would only add latency.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    mesh = Mesh(np.array(jax.devices()), ("devices",))

    def place(array: NDArray[Any], axis: int | None) -> Array:
        spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, "devices")
        return jax.device_put(array, NamedSharding(mesh, spec) if args.shard else None)

    def place_param(name: str, weight: NDArray[Any]) -> Array:
        """Convert to JAX's usual layouts: (inputs, outputs) and HWIO."""
        axis = split_axis(name, args.shard)
        if weight.ndim == 4:
            weight = weight.transpose(2, 3, 1, 0)
        elif weight.ndim == 2 and not name.startswith(("tokens", "positions")):
            weight, axis = weight.T, None if axis is None else 1 - axis
        return place(weight.copy(), axis)

    weights, pool = make_inputs(chosen_workload(args))
    params, means, variances = (
        {k: place_param(k, scale * w) for k, w in weights.items()} for scale in (1, 0, 0)
    )
    state = (params, means, variances, place(np.zeros((), np.float32), None))
    batch_axis = 0 if args.shard == "data" else None
    batches = itertools.cycle([(place(x, batch_axis), place(y, batch_axis)) for x, y in pool])
    loss_and_grads = jax.value_and_grad(jax_loss(args.workload))

    def update(state: tuple[Params, Params, Params, Array], x: Array, y: Array) -> Any:
        p, m, v, t = state
        loss, grads = loss_and_grads(p, x, y)
        t = t + 1
        m = {k: BETA1 * m[k] + (1 - BETA1) * g for k, g in grads.items()}
        v = {k: BETA2 * v[k] + (1 - BETA2) * g * g for k, g in grads.items()}
        rate, unbias = LEARNING_RATE / (1 - BETA1**t), 1 / (1 - BETA2**t)
        decay = 1 - LEARNING_RATE * WEIGHT_DECAY
        p = {k: decay * p[k] - rate * m[k] / (jnp.sqrt(unbias * v[k]) + EPSILON) for k in p}
        return (p, m, v, t), loss

    shardings = (jax.tree.map(lambda a: a.sharding, state), None) if args.shard else None
    compiled = jax.jit(update, donate_argnums=0, out_shardings=shardings)

    def step() -> Array:
        nonlocal state
        state, loss = compiled(state, *next(batches))
        return loss.block_until_ready()

    return step


# Measurement


def timed(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def measure(
    args: argparse.Namespace, started: float, agree: Callable[[int], int] = int
) -> dict[str, Any]:
    """Train for about `args.seconds`; `agree` gives every rank the same step count."""
    step = jax_step(args) if args.peer == "jax" else torch_step(args)
    first_loss = float(step())
    first_step_s = time.monotonic() - started
    second_loss = float(step())
    estimate = min(timed(step) for _ in range(WARMUP_STEPS))
    count = agree(max(MIN_TIMED_STEPS, round(args.seconds / estimate)))
    times = [timed(step) for _ in range(count)]
    median, flops = statistics.median(times), chosen_workload(args).flops
    return {
        "workload": args.workload,
        "peer": args.peer,
        "version": version("jax" if args.peer == "jax" else "torch"),
        "threads": args.threads,
        "shard": args.shard or None,
        "steps": count,
        "ms_per_step": round(1e3 * median, 4),
        "min_ms": round(1e3 * min(times), 4),
        "flops_per_step": flops,
        "gflops": round(flops / median / 1e9, 2),
        "peak_rss_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        "first_step_s": round(first_step_s, 2),
        "first_loss": round(first_loss, 5),
        "second_loss": round(second_loss, 5),
    }


def save(args: argparse.Namespace) -> None:
    from safetensors.numpy import save_file

    arrays, pool = make_inputs(chosen_workload(args))
    for i, (x, y) in enumerate(pool):
        arrays |= {f"x.{i}": x, f"y.{i}": y}
    step = jax_step(args) if args.peer == "jax" else torch_step(args)
    arrays["losses"] = np.array([float(step()) for _ in range(10)], np.float32)
    save_file(arrays, args.save)


def run_rank(rank: int, args: argparse.Namespace, started: float, store: str) -> None:
    import torch
    import torch.distributed as dist

    def agree(count: int) -> int:
        shared = torch.tensor(count)
        dist.broadcast(shared, src=0)
        return int(shared)

    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=args.threads)
    result = measure(args, started, agree)
    if rank == 0:
        print(json.dumps(result), flush=True)
    dist.destroy_process_group()


def run_ranks(args: argparse.Namespace, started: float) -> None:
    from torch.multiprocessing.spawn import start_processes

    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as directory:
        store = Path(directory, "store").as_uri()
        start_processes(run_rank, (args, started, store), args.threads, start_method="fork")


def main() -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--peer", choices=("torch", "compile", "jax"), default="torch")
    parser.add_argument("--threads", type=int, default=2, help="cores to use (default: 2)")
    parser.add_argument("--shard", choices=("data", "tensor"), default="", help="parallel style")
    parser.add_argument("--seconds", type=float, default=2.0, help="time to measure (default: 2)")
    parser.add_argument("--batch", type=int, help="batch size (default: the workload's own)")
    parser.add_argument("--width", type=int, help="hidden width (default: the workload's own)")
    parser.add_argument("--save", metavar="FILE", help="record a reference run; do not time")
    args = parser.parse_args()

    cores = sorted(os.sched_getaffinity(0))
    if not 1 <= args.threads <= len(cores):
        parser.error(f"--threads must be between 1 and {len(cores)}")
    if args.shard and args.workload == "cnn":
        parser.error("--shard does not support the cnn workload")
    os.sched_setaffinity(0, cores[: args.threads])  # XLA sizes its thread pool from this.

    if args.save:
        args.shard = ""
        save(args)
    elif args.shard and args.peer != "jax":
        run_ranks(args, started)
    else:
        print(json.dumps(measure(args, started)))


if __name__ == "__main__":
    main()
