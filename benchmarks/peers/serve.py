"""Keep one peer of step.py warm between the rounds of compare.py, so that it compiles only once.

    serve.py '{"workload": "gpt", "peer": "jax", "shard": "", "threads": 2, "seconds": 1,
               "batch": null, "width": null}'

It prints a JSON line when it is ready. Then, for each byte on its input, it times steps for about
`seconds` and prints another.
"""

import argparse
import json
import os
import resource
import statistics
import sys
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import step as peer


def serve(args: argparse.Namespace, rank: int = 0, agree: Callable[[int], int] = int) -> None:
    """Rank 0 does the talking, and `agree` gives its number to every rank."""

    def say(**values: object) -> None:
        if rank == 0:
            print(json.dumps(values), flush=True)

    step = peer.jax_step(args) if args.peer == "jax" else peer.torch_step(args)
    losses = [float(step()), float(step())]
    estimate = min(peer.timed(step) for _ in range(peer.WARMUP_STEPS))
    count = agree(max(peer.MIN_TIMED_STEPS, round(args.seconds / estimate)))
    say(losses=losses, version=version("jax" if args.peer == "jax" else "torch"))

    while agree(len(os.read(0, 1)) if rank == 0 else 0):
        step()  # Wakes the threads and refills the caches.
        times = [peer.timed(step) for _ in range(count)]
        say(
            steps=count,
            ms_per_step=1e3 * statistics.median(times),
            min_ms=1e3 * min(times),
            peak_rss_mib=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        )


def serve_rank(rank: int, args: argparse.Namespace, store: str) -> None:
    import torch
    import torch.distributed as dist

    def agree(number: int) -> int:
        shared = torch.tensor(number)
        dist.broadcast(shared, src=0)
        return int(shared)

    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=args.threads)
    serve(args, rank, agree)
    dist.destroy_process_group()


def main() -> None:
    args = argparse.Namespace(**json.loads(sys.argv[1]))
    if not args.shard or args.peer == "jax":
        serve(args)
        return

    from torch.multiprocessing.spawn import start_processes

    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as directory:
        store = Path(directory, "store").as_uri()
        start_processes(serve_rank, (args, store), args.threads, start_method="fork")


if __name__ == "__main__":
    main()
