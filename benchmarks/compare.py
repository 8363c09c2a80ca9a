#!/usr/bin/env python3
"""Time a training step in shardgrad, PyTorch, torch.compile, libtorch and JAX, on two cores.

Ours runs both eagerly and under `compile`.

    compare.py
    compare.py --rows mlp cnn --peers libtorch --batch 77 --width 130

It installs the peers if they are missing, checks that the losses agree, runs the programs in
alternating rounds, and prints Markdown tables. The exit status is 1 if a program failed; a missed
target is only reported. Linux only.
"""

import argparse
import contextlib
import json
import math
import os
import platform
import re
import struct
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import report
from programs import (
    SOURCES,
    Command,
    Failure,
    Process,
    libtorch_step,
    note,
    python_of,
    result_of,
    run,
)
from results import COMPILED, PEERS, ROWS, SIZES, THREADS, US, Results, Series

ROOT = Path(__file__).resolve().parent.parent
LOSS_TOLERANCE = 3e-4
REST_SECONDS = 0.25  # OpenMP's threads spin for up to 0.2 s after their work, on our cores.

Round = Callable[[], dict[str, Any]]


def series_of(row: str, peers: list[str], compile_sharded: bool = False) -> list[Series]:
    style, own_style = ROWS[row].style, ROWS[row].own_style
    our_styles = dict.fromkeys([style, own_style, ""] if own_style else [style])
    # The libtorch program has no sharded form, and compiling PyTorch's adds minutes to a run.
    one_device_only = ["libtorch"] if compile_sharded else ["libtorch", "compile"]
    others = [COMPILED, *(peer for peer in peers if not (style and peer in one_device_only))]
    return [Series(row, US, ours) for ours in our_styles] + [
        Series(row, program, style) for program in others
    ]


def sizes_of(workload: str, args: argparse.Namespace) -> tuple[int, int]:
    batch, width = SIZES[workload]
    return args.batch or batch, args.width or width


def reference_run(workload: str, args: argparse.Namespace, folder: Path) -> Path:
    """A safetensors file of initial weights, batches and PyTorch's losses on them."""
    path = folder / f"{workload}.safetensors"
    if not path.exists():
        batch, width = sizes_of(workload, args)
        script = [python_of(args.peers_dir, "torch"), SOURCES / "step.py"]
        run([*script, workload, "--batch", batch, "--width", width, "--save", path])
    return path


def check_losses(losses: list[float], reference: Path) -> None:
    with reference.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        file.seek(header["losses"]["data_offsets"][0], os.SEEK_CUR)
        expected = struct.unpack(f"<{len(losses)}f", file.read(4 * len(losses)))
    pairs = zip(losses, expected, strict=True)
    if not all(math.isclose(a, b, rel_tol=LOSS_TOLERANCE) for a, b in pairs):
        raise Failure(f"its first losses are {losses}, but PyTorch's are {list(expected)}")


def prepare(
    series: Series, args: argparse.Namespace, reference: Path | None, stack: contextlib.ExitStack
) -> Round:
    """Installs the program, checks its losses, and gives a function that times one round."""
    workload = ROWS[series.row].workload
    batch, width = sizes_of(workload, args)

    if series.program in (US, COMPILED):
        ours: Command = [args.step, workload, "--threads", THREADS, "--batch", batch]
        ours = [*ours, "--width", width]
        if series.program == COMPILED:
            ours = [*ours, "--compile"]
        if series.style:
            ours = [*ours, "--devices", THREADS, "--parallel", series.style]
        if reference:
            run([*ours, "--check", reference])
        return lambda: result_of([*ours, "--seconds", args.seconds])

    if series.program == "libtorch":  # It draws its own weights, so its losses are its own.
        program = libtorch_step(args.peers_dir)
        return lambda: result_of([program, workload, THREADS, batch, width])

    python = python_of(args.peers_dir, "jax" if series.program == "jax" else "torch")
    settings = {"workload": workload, "peer": series.program, "shard": series.style}
    numbers = {"batch": batch, "width": width, "threads": THREADS, "seconds": args.seconds}
    server = stack.enter_context(
        Process([python, SOURCES / "serve.py", json.dumps(settings | numbers)])
    )
    ready = server.read()
    series.version = ready["version"]
    time.sleep(REST_SECONDS)
    if reference:
        check_losses(ready["losses"], reference)

    def one_round() -> dict[str, Any]:
        result = server.ask()
        time.sleep(REST_SECONDS)
        return result

    return one_round


@contextlib.contextmanager
def noting_failure(series: Series) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        series.failure = str(failure)
        note(f"{series.row}: {series.name} failed: {failure}")


def measure_row(row: str, args: argparse.Namespace, scratch: Path) -> list[Series]:
    note(f"{row}: warming up")
    reference = None if args.no_check else reference_run(ROWS[row].workload, args, scratch)
    everyone = series_of(row, args.peers, args.compile_sharded)
    with contextlib.ExitStack() as stack:
        ready: list[tuple[Series, Round]] = []
        for series in everyone:
            with noting_failure(series):
                ready.append((series, prepare(series, args, reference, stack)))
        for number in range(args.rounds):
            note(f"{row}: round {number + 1} of {args.rounds}")
            # Every other round runs backwards, so that a drift in speed favours nobody.
            for series, one_round in reversed(ready) if number % 2 else ready:
                if not series.failure:
                    with noting_failure(series):
                        series.rounds.append(one_round())
                        series.version = series.rounds[-1].get("version", series.version)
    return everyone


def measure(args: argparse.Namespace) -> Results:
    if not args.step.is_file():
        raise Failure(f"there is no {args.step}; `make bench` builds it")
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < THREADS:
        raise Failure(f"this needs {THREADS} cores, but may use only {len(cores)}")
    os.sched_setaffinity(0, cores[:THREADS])  # Every program inherits the same ones.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(args.peers_dir / "compile-cache")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # No compile workers beside timed steps.

    # Installing comes first, so that a fault in it is met once, and at once.
    if set(args.peers) - {"jax"} or not args.no_check:
        python_of(args.peers_dir, "torch")
    if "jax" in args.peers:
        python_of(args.peers_dir, "jax")

    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    processor = model[1] if model else platform.machine()
    results = Results(
        processor, args.rounds, args.seconds, args.batch, args.width, not args.no_check
    )
    with tempfile.TemporaryDirectory() as scratch:
        for row in args.rows:
            try:
                results.series += measure_row(row, args, Path(scratch))
            except Failure as failure:
                cause = f"PyTorch gave no losses to check against: {failure}"
                results.series.append(Series(row, "torch", ROWS[row].style, failure=cause))
            results.save(args.json)
    return results


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise ValueError(text)
        return kind(text)

    return positive_number


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW", help="%(choices)s")
    add(
        "--peers", nargs="*", choices=PEERS, default=list(PEERS), metavar="PEER", help="%(choices)s"
    )
    add("--rounds", type=positive(int), default=3, help="default: 3")
    add("--seconds", type=positive(float), default=0.5, help="for one round (default: 0.5)")
    add("--batch", type=positive(int), help="default: each workload's own")
    add("--width", type=positive(int), help="default: each workload's own")
    add("--compile-sharded", action="store_true", help="run torch.compile on two devices too")
    add("--no-check", action="store_true", help="do not compare the losses")
    add(
        "--peers-dir",
        type=Path,
        default=os.environ.get("PEERS_DIR") or ROOT / "build/peers",
        help="where the peers are installed (default: $PEERS_DIR, or build/peers)",
    )
    add("--step", type=Path, default=ROOT / "build/release/benchmarks/step", help="our program")
    add("--json", type=Path, default=ROOT / "build/bench.json", help="default: build/bench.json")
    add("--load", type=Path, metavar="JSON", help="report on an earlier run instead of measuring")
    add(
        "--plot",
        type=Path,
        help="default: docs/pictures/speed.svg after a full, checked run; else beside the JSON",
    )
    args = parser.parse_args()
    args.rows, args.peers = list(dict.fromkeys(args.rows)), list(dict.fromkeys(args.peers))
    args.peers_dir, args.step = args.peers_dir.resolve(), args.step.resolve()
    return args


def is_fit_for_readme(results: Results) -> bool:
    wanted = [series for row in ROWS for series in series_of(row, list(PEERS))]
    return (
        results.losses_checked
        and results.rounds >= 3
        and all(results.has_usual_sizes(row) for row in ROWS)
        and all(results.finished(s.row, s.program, s.style) for s in wanted)
    )


def load(path: Path) -> Results:
    try:
        return Results.load(path)
    except (ValueError, KeyError, TypeError) as error:
        raise Failure(f"{path} is not a result of this script: {error!r}") from None


def main() -> int:
    args = parse_arguments()
    results = load(args.load) if args.load else measure(args)
    print(report.markdown(results))

    raw = args.load or args.json
    fit = is_fit_for_readme(results)
    plot = args.plot or (ROOT / "docs/pictures/speed.svg" if fit else raw.with_suffix(".svg"))
    plot.write_text(report.svg(results), encoding="utf-8")
    note(f"\nThe raw results are in {raw}, and the plot is {plot}")
    return int(any(series.failure for series in results.series))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (Failure, OSError) as error:
        sys.exit(f"error: {error}")
