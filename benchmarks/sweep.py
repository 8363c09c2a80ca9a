#!/usr/bin/env python3
"""Time many single ops, and a few models, in shardgrad and in PyTorch, on two cores.

    sweep.py
    sweep.py --only "depthwise|LSTM" --rounds 9

The two programs take turns to go through all the rows, and each row keeps its least time. The exit
status is 1 if a program failed or their results differ; a slow row is only reported. Linux only.
"""

import argparse
import math
import os
import re
import statistics
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from programs import SOURCES, Failure, Process, note, python_of
from results import THREADS
from sweep_rows import ROWS, Row

ROOT = Path(__file__).resolve().parent.parent
SLOWEST_RATIO, MEAN_RATIO = 1.3, 0.7
CHECKSUM_TOLERANCE = 2e-3


@dataclass
class Timing:
    ms: float = math.inf
    checksum: float = math.nan


def run_pass(program: list[str | Path], rows: list[tuple[Row, Timing]], seconds: float) -> None:
    with tempfile.NamedTemporaryFile("w") as file:
        file.write("".join(row.line() + "\n" for row, _ in rows))
        file.flush()
        with Process([*program, file.name, seconds, THREADS]) as process:
            for _, timing in rows:
                result = process.read()
                timing.ms, timing.checksum = min(timing.ms, result["ms"]), result["checksum"]
            process.finish()


def with_other_orders(rows: list[tuple[Row, Timing]]) -> list[tuple[Row, Timing]]:
    return rows + [
        (replace(row, inputs=[row.inputs[0].channels_last()]), timing)
        for row, timing in rows
        if row.either_order
    ]


def report(rows: list[Row], ours: list[Timing], theirs: list[Timing]) -> bool:
    """Prints the table, and tells whether all the results agree."""
    print("| Row | Pass | shardgrad, ms | PyTorch, ms | Ratio |\n|---|---|--:|--:|--:|")
    ratios, agree = [], True
    for row, us, peer in zip(rows, ours, theirs, strict=True):
        ratios.append(us.ms / peer.ms)
        same = row.is_random or math.isclose(us.checksum, peer.checksum, rel_tol=CHECKSUM_TOLERANCE)
        agree &= same
        remark = "" if same else f" (results differ: {us.checksum:.6g}, {peer.checksum:.6g})"
        kind = "forward and backward" if row.trains else "forward"
        print(f"| {row.name}{remark} | {kind} | {us.ms:.3g} | {peer.ms:.3g} | {ratios[-1]:.2f} |")
    slow = sum(ratio > SLOWEST_RATIO for ratio in ratios)
    print(
        f"\nOur time over PyTorch's, in {len(rows)} rows: the geometric mean is "
        f"{statistics.geometric_mean(ratios):.2f} (target: under {MEAN_RATIO}), and the largest is "
        f"{max(ratios):.2f}, with {slow} over the target of {SLOWEST_RATIO}."
    )
    return agree


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", default="", type=re.compile, metavar="PATTERN", help="of the rows' names")
    add("--rounds", type=int, default=3, choices=range(1, 100), metavar="N", help="default: 3")
    add("--seconds", type=float, default=0.05, help="for each row in a round (default: 0.05)")
    add("--peers-dir", type=Path, default=os.environ.get("PEERS_DIR") or ROOT / "build/peers")
    add("--program", type=Path, default=ROOT / "build/release/benchmarks/sweep", help="ours")
    args = parser.parse_args()
    rows = [row for row in ROWS if args.only.search(row.name)]
    if not rows:
        raise Failure(f"no row's name matches {args.only.pattern}")
    if not args.program.is_file():
        raise Failure(f"there is no {args.program}; `make bench` builds it")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])

    peer: list[str | Path] = [
        python_of(args.peers_dir.resolve(), "torch"),
        SOURCES / "torch_sweep.py",
    ]
    ours, theirs = [Timing() for _ in rows], [Timing() for _ in rows]
    for number in range(args.rounds):
        note(f"sweep: round {number + 1} of {args.rounds}")
        run_pass([args.program.resolve()], list(zip(rows, ours, strict=True)), args.seconds)
        run_pass(peer, with_other_orders(list(zip(rows, theirs, strict=True))), args.seconds)
    return int(not report(rows, ours, theirs))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (Failure, OSError) as error:
        sys.exit(f"error: {error}")
