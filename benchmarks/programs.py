"""Installs and runs the programs that compare.py, sweep.py and llm.py time."""

import contextlib
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

SOURCES = Path(__file__).resolve().parent / "peers"
PACKAGES = {
    "torch": ["python=3.13", "pytorch=2.14.1=cpu_mkl*", "numpy", "safetensors"],
    "jax": ["python=3.12", "jax=0.10.2"],
    "llama.cpp": ["llama.cpp=9222=cpu_*"],
}

Command = Sequence[str | int | float | Path]


class Failure(Exception):
    """A program could not be installed, did not finish, or gave a wrong answer."""


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Process:
    """A program that prints JSON lines. Leaving its `with` block ends it and its children."""

    def __init__(self, command: Command) -> None:
        self.errors = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        # Linux starts a program's peak memory at its parent's, so a small shell stands between.
        self.child = subprocess.Popen(
            ["sh", "-c", '"$@"; exit', "sh", *map(str, command)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            bufsize=0,
            process_group=0,
        )

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self.close_input()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.child.wait(timeout=5)
        if self.child.returncode is None:
            os.killpg(self.child.pid, signal.SIGKILL)
            self.child.wait()
        self.errors.close()

    def close_input(self) -> None:
        assert self.child.stdin
        self.child.stdin.close()

    def ask(self) -> dict[str, Any]:
        assert self.child.stdin
        with contextlib.suppress(BrokenPipeError):  # Reading then gives the cause.
            self.child.stdin.write(b"\n")
        return self.read()

    def read(self) -> dict[str, Any]:
        for line in self.child.stdout or ():
            if line.startswith(b"{"):
                try:
                    return dict(json.loads(line))
                except ValueError:
                    raise Failure(f"it printed {line!r}, which is not JSON") from None
        self.finish()
        raise Failure("it ended without a result")

    def finish(self) -> int:
        """Waits for the program to succeed, and gives its peak memory in MiB."""
        for _ in self.child.stdout or ():
            pass
        _, status, usage = os.wait4(self.child.pid, 0)
        self.child.returncode = os.waitstatus_to_exitcode(status)
        if self.child.returncode != 0:
            self.errors.seek(0)
            last_lines = "\n".join(self.errors.read().strip().splitlines()[-12:])
            raise Failure(f"exit status {self.child.returncode}\n{last_lines}")
        return usage.ru_maxrss // 1024


def run(command: Command) -> None:
    with Process(command) as process:
        process.finish()


def result_of(command: Command) -> dict[str, Any]:
    with Process(command) as process:
        result = process.read()
        return {"peak_rss_mib": process.finish()} | result


def installed(folder: Path, environment: str, name: str) -> Path:
    """A program in one of the environments of PACKAGES, which is made if it is missing."""
    prefix = folder / environment
    program = prefix / "bin" / name
    if program.exists():
        return program
    if not shutil.which("micromamba"):
        raise Failure(
            f"there is no {program}, and no micromamba on the PATH to install it. Install "
            f"micromamba, or make an environment at {prefix} with these packages of conda-forge: "
            + " ".join(PACKAGES[environment])
        )
    note(f"Installing {' '.join(PACKAGES[environment])} in {prefix}")
    is_new = not prefix.exists()
    try:
        channel = ["--override-channels", "-c", "conda-forge"]
        run(["micromamba", "create", "-y", "-p", prefix, *channel, *PACKAGES[environment]])
    except BaseException:
        if is_new:  # Half an environment would pass for a whole one next time.
            shutil.rmtree(prefix, ignore_errors=True)
        raise
    return program


def python_of(folder: Path, environment: str) -> Path:
    return installed(folder, environment, "python")


def libtorch_step(folder: Path) -> Path:
    """The libtorch peer, which is built once for each version of its source."""
    source, torch = SOURCES / "libtorch_step.cpp", folder / "torch"
    program = folder / f"libtorch_step-{hashlib.sha256(source.read_bytes()).hexdigest()[:8]}"
    if not program.exists():
        python_of(folder, "torch")
        note(f"Building {program}")
        unfinished = program.with_suffix(".part")
        headers = [f"-I{torch}/include", f"-I{torch}/include/torch/csrc/api/include"]
        linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch", "-ltorch_cpu", "-lc10"]
        run(["g++", "-O2", "-std=c++20", source, "-o", unfinished, *headers, *linking])
        unfinished.rename(program)
    return program
