#!/usr/bin/env python3
"""Measures what the library costs a program: its size, the time to compile, and the time to start.

It fails if one of them is over its target.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MOST_MEGABYTES, MOST_SHARE_OF_LIBTORCH, MOST_MILLISECONDS = 10, 0.2, 20
STARTS = 101


def cpu_seconds_to_build(program: Path, *arguments: str | Path) -> float:
    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = used()
    command = ["env", "CCACHE_DISABLE=1", "g++", "-O2", "-std=c++20", "-o", program, *arguments]
    subprocess.run(list(map(str, command)), check=True)
    return used() - before


def is_small(archive: Path, shared: Path) -> bool:
    """Static and shared builds have the same objects, so one makes the other."""
    whole = ["-Wl,--whole-archive", str(archive), "-Wl,--no-whole-archive"]
    cpu_seconds_to_build(shared, "-shared", "-s", *whole)
    megabytes = shared.stat().st_size / 1e6
    print(f"The stripped shared library: {megabytes:.1f} MB")
    return megabytes <= MOST_MEGABYTES


def starts_quickly(library: Path, program: Path) -> bool:
    source = ROOT / "tests/package/first_step.cpp"
    cpu_seconds_to_build(program, source, "-I", ROOT / "include", library)
    times = []
    for _ in range(STARTS):
        start = time.perf_counter()
        subprocess.run([program], check=True)
        times.append(1e3 * (time.perf_counter() - start))
    median = statistics.median(times)
    print(
        f"Start, one step and exit, with {library.name}: {median:.1f} ms, at worst {max(times):.1f}"
    )
    return median <= MOST_MILLISECONDS


def compiles_quickly(archive: Path, torch: Path, program: Path) -> bool:
    source = ROOT / "tests/package/first_program.cpp"
    ours = cpu_seconds_to_build(program, source, "-I", ROOT / "include", archive)
    theirs = cpu_seconds_to_build(
        program,
        ROOT / "benchmarks/peers/libtorch_step.cpp",
        *(f"-I{torch}/include", f"-I{torch}/include/torch/csrc/api/include"),
        *(f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch", "-ltorch_cpu", "-lc10"),
    )
    print(f"Compiling and linking: {ours:.1f} s, libtorch {theirs:.1f} s ({ours / theirs:.2f})")
    return ours <= MOST_SHARE_OF_LIBTORCH * theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path, help="for example, build/release/libshardgrad.a")
    parser.add_argument("--torch", type=Path, help="libtorch's prefix, to compare compile times")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        shared, program = Path(folder, "libshardgrad.so"), Path(folder, "program")
        met = [is_small(arguments.archive, shared)]
        met += [starts_quickly(library, program) for library in (arguments.archive, shared)]
        if arguments.torch:
            met.append(compiles_quickly(arguments.archive, arguments.torch, program))
    if not all(met):
        sys.exit("failed: a figure is over its target")


if __name__ == "__main__":
    main()
