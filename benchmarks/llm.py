#!/usr/bin/env python3
"""Time SmolLM2-135M in shardgrad, PyTorch and llama.cpp, on two cores.

    llm.py
    llm.py --tasks decode --rounds 9 --llama-cpp ~/llama.cpp/build/bin

The tasks are loading with a first forward pass, a whole and a LoRA training step, and decoding. It
fetches the model and the peers if they are missing, runs the programs in alternating rounds, checks
that their answers agree, and prints Markdown tables. The exit status is 1 if a program failed or
the answers differ; a missed target is only reported. Linux only.

conda-forge's llama.cpp is built without AVX. To see that program at its best, build it for your
processor and give --llama-cpp.
"""

import argparse
import contextlib
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import llama_cpp
from compare import REST_SECONDS, ROOT, positive
from programs import SOURCES, Command, Failure, Process, installed, note
from report import table, three_digits, verdict
from results import THREADS, US

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The first computers filled whole rooms, and the people who built them believed that"
TEXT = ROOT / "docs/architecture.md"
TORCH, LLAMA_CPP = "PyTorch", "llama.cpp"
DTYPES = {"float32": 4, "bfloat16": 2}  # With their bytes.
TASKS = {
    "load": "Load and first forward",
    "whole": "Whole step",
    "lora": "LoRA step",
    "decode": "Decode a token",
}
TARGETS = {"load": 1, "whole": 1.5, "lora": 1.5}  # PyTorch's time over ours, at least.
BFLOAT16_TARGET = 1.7  # Our time for a token in float32 over that in bfloat16, at least.
MEMORY_TARGET = 1.2  # Our peak in loading over the weights' size, at most.
LOSS_TOLERANCE = {"float32": 1e-3, "bfloat16": 3e-2}
SAME_TOKENS = 4  # After that many, 16-bit rounding may have led to another text.

Result = dict[str, Any]


@dataclass
class Series:
    """One program's runs of one task. The first run is a warm-up."""

    task: str
    dtype: str
    program: str
    runs: list[Result] = field(default_factory=list)

    @property
    def times(self) -> list[float]:
        return [result["ms"] for result in self.runs[1:]]

    @property
    def peak_mib(self) -> int:
        return max(int(result["peak_rss_mib"]) for result in self.runs)


def output_of(command: Command) -> str:
    result = subprocess.run([str(word) for word in command], stdout=subprocess.PIPE, text=True)
    if result.returncode != 0:
        raise Failure(f"{command[0]} ended with status {result.returncode}")
    return result.stdout.removesuffix("\n")


class Programs:
    """Installs the programs and their inputs, and starts them."""

    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args = args
        self.model = Path(output_of([ROOT / "scripts/fetch_model.sh", MODEL]))
        self.python = Path(output_of([ROOT / "scripts/install_transformers.sh"]))
        self.prompt, self.text = scratch / "prompt", scratch / "text"
        self.prompt.write_text(self.ids_of(PROMPT))
        self.text.write_text(self.ids_of(TEXT.read_text(encoding="utf-8")))

    def ids_of(self, text: str) -> str:
        code = "print(*tokenizers.Tokenizer.from_file(sys.argv[1]).encode(sys.argv[2]).ids)"
        python: Command = [self.python, "-c", f"import sys, tokenizers; {code}"]
        return output_of([*python, self.model / "tokenizer.json", text])

    def start(self, series: Series, stack: contextlib.ExitStack) -> Callable[[], Result]:
        """Gives a function that does one run."""
        if series.program == LLAMA_CPP:
            return self.start_llama_cpp(series)
        args = self.args
        program = (
            [args.program] if series.program == US else [self.python, SOURCES / "torch_llm.py"]
        )
        ids = self.prompt if series.task in ("load", "decode") else self.text
        command = [*program, series.task, self.model, ids, "--dtype", series.dtype]
        command += ["--threads", THREADS]
        for name in ("batch", "sequence", "rank", "tokens"):
            command += [f"--{name}", getattr(args, name)]

        def load() -> Result:
            with Process(command) as process:
                return process.read()

        if series.task == "load":
            return load
        server = stack.enter_context(Process(command))
        return lambda: server.ask() if series.runs else server.read()

    def start_llama_cpp(self, series: Series) -> Callable[[], Result]:
        peers = self.args.peers_dir
        programs = self.args.llama_cpp or installed(peers, "llama.cpp", "llama-bench").parent
        gguf = llama_cpp.gguf_of(self.model, series.dtype, self.python, peers)
        text, instructions = llama_cpp.continuation(programs, gguf, PROMPT, SAME_TOKENS + 1)
        answer = [int(word) for word in self.ids_of(text).split()]
        sizes = len(self.prompt.read_text().split()), self.args.tokens
        known = {"answer": answer, "version": f"built for {instructions}"}
        return lambda: llama_cpp.time_decoding(programs, gguf, *sizes) | known


def check(ours: Series, peer: Series) -> None:
    # Each side draws its own adapters, so only the first of those losses are the same.
    runs = 1 if ours.task == "lora" else 2
    mine, theirs = ([x for run in s.runs[:runs] for x in run["answer"]] for s in (ours, peer))
    if ours.task == "decode":
        same = mine[:SAME_TOKENS] == theirs[:SAME_TOKENS]
    else:
        pairs = zip(mine, theirs, strict=True)
        same = all(math.isclose(a, b, rel_tol=LOSS_TOLERANCE[ours.dtype]) for a, b in pairs)
    if not same:
        raise Failure(f"in {ours.task}, {ours.dtype}, we give {mine}, and {peer.program} {theirs}")


def measure(task: str, programs: Programs, rounds: int) -> list[Series]:
    dtypes = DTYPES if task in ("load", "decode") else ["float32"]
    names = [US, TORCH, LLAMA_CPP] if task == "decode" else [US, TORCH]
    everyone = [Series(task, dtype, name) for dtype in dtypes for name in names]
    with contextlib.ExitStack() as stack:
        note(f"{task}: warming up")
        ready = []
        for series in everyone:
            one_run = programs.start(series, stack)
            series.runs.append(one_run())
            ready.append((series, one_run))
        for number in range(rounds):
            note(f"{task}: round {number + 1} of {rounds}")
            # Every other round runs backwards, so that a drift in speed favours nobody.
            for series, one_run in reversed(ready) if number % 2 else ready:
                time.sleep(REST_SECONDS)
                series.runs.append(one_run())
    ours = {series.dtype: series for series in everyone if series.program == US}
    for series in everyone:
        if series.program != US:
            check(ours[series.dtype], series)
    return everyone


def speed_up(ours: Series, other: Series) -> float:
    return statistics.median(b / a for a, b in zip(ours.times, other.times, strict=True))


def time_cell(series: Series | None) -> str:
    if not series:
        return "-"
    median = statistics.median(series.times)
    spread = (max(series.times) - min(series.times)) / 2 / median
    return three_digits(median) + (f" ±{spread:.0%}" if len(series.times) > 1 else "")


def markdown(everyone: list[Series], args: argparse.Namespace, model: Path) -> str:
    found = {(series.task, series.dtype, series.program): series for series in everyone}
    names = [US, TORCH, LLAMA_CPP]
    speeds, peaks = [], []
    for ours in (series for series in everyone if series.program == US):
        title = f"{TASKS[ours.task]}, {ours.dtype}"
        row = [found.get((ours.task, ours.dtype, name)) for name in names]
        ratio, target = speed_up(ours, found[ours.task, ours.dtype, TORCH]), TARGETS.get(ours.task)
        over_torch = verdict(ratio, target, ratio >= target) if target else [f"{ratio:.2f}x", "-"]
        over_llama_cpp = f"{speed_up(ours, row[2]):.2f}x" if row[2] else "-"
        speeds.append([title, *map(time_cell, row), *over_torch, over_llama_cpp])

        stored_mib = (model / "model.safetensors").stat().st_size / 2**20  # In bfloat16.
        share = ours.peak_mib / (stored_mib * DTYPES[ours.dtype] / DTYPES["bfloat16"])
        of_weights, limit = verdict(share, MEMORY_TARGET, share <= MEMORY_TARGET)
        cells = [str(series.peak_mib) if series else "-" for series in row]
        peaks.append([title, *cells, of_weights, limit if ours.task == "load" else "-"])

    versions = dict.fromkeys(f"{s.program} {s.runs[0]['version']}" for s in everyone)
    notes = [
        f"{MODEL} on {THREADS} cores, with {'; '.join(versions)}.",
        f"A step has {args.batch} x {args.sequence} tokens, clipping and AdamW, and LoRA has rank "
        f"{args.rank}. Decoding is the mean of {args.tokens} tokens after a short prompt.",
        f"Each time is the median of {args.rounds} alternating round(s), ± half their range, and "
        "each ratio is the median of the rounds' ratios. Memory is the process's resident peak.",
    ]
    if "decode" in args.tasks:
        ratio = speed_up(found["decode", "bfloat16", US], found["decode", "float32", US])
        speed, goal = verdict(ratio, BFLOAT16_TARGET, ratio >= BFLOAT16_TARGET)
        notes.insert(0, f"We decode {speed} as fast in bfloat16 as in float32 (target: {goal}).")
    return "\n\n".join(
        [
            table(["Time, ms", *names, f"Over {TORCH}", "Target", f"Over {LLAMA_CPP}"], speeds),
            table(["Peak memory, MiB", *names, "Ours over the weights", "At most"], peaks),
            "\n".join(notes),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "--tasks", nargs="+", choices=TASKS, default=list(TASKS), metavar="TASK", help="%(choices)s"
    )
    add("--rounds", type=positive(int), default=3, help="default: 3")
    add("--batch", type=positive(int), default=4, help="rows in a training step (default: 4)")
    add("--sequence", type=positive(int), default=128, help="tokens in a row (default: 128)")
    add("--rank", type=positive(int), default=8, help="of LoRA's adapters (default: 8)")
    add("--tokens", type=int, default=64, choices=range(4, 4097), metavar="N", help="default: 64")
    add("--llama-cpp", type=Path, metavar="BIN", help="its programs (default: conda-forge's)")
    add("--peers-dir", type=Path, default=os.environ.get("PEERS_DIR") or ROOT / "build/peers")
    add("--program", type=Path, default=ROOT / "build/release/benchmarks/llm_step", help="ours")
    args = parser.parse_args()
    args.program, args.peers_dir = args.program.resolve(), args.peers_dir.resolve()
    if not args.program.is_file():
        raise Failure(f"there is no {args.program}; `make bench` builds it")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])

    with tempfile.TemporaryDirectory() as scratch:
        programs = Programs(args, Path(scratch))
        tasks = dict.fromkeys(args.tasks)
        everyone = [series for task in tasks for series in measure(task, programs, args.rounds)]
    print(markdown(everyone, args, programs.model))


if __name__ == "__main__":
    try:
        main()
    except (Failure, OSError) as error:
        sys.exit(f"error: {error}")
