#!/usr/bin/env python3
"""Checks what nvcc makes of the common case's kernels, for an H100.

Each must load 16 bytes at a time, store so too if it writes rows, and use no local memory.

    check_kernels.py BUILD_DIRECTORY
"""

import json
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ["map_aligned.cu", "normalization_aligned.cu", "sum_aligned.cu", "lines.cu", "adam.cu"]
TUNED = re.compile(r"map_rows|held_rows|Aligned")
WRITES_NO_ROWS = re.compile(r"sum_rows|summarize_lines")
SIXTEEN_BYTES = r"\.global(\.nc)?\.(v4\.[a-z]32|v2\.[a-z]64)"

FORMULAS = re.findall(r"^FORMULA\((\w+)", (ROOT / "backends/api/formulas.inc").read_text(), re.M)
# CUDA's sine and cosine reduce a huge angle in an array.
MAY_USE_STACK = re.compile("|".join(f"FormulaE{FORMULAS.index(name)}E" for name in ("sin", "cos")))


def faults_of(entry: dict[str, str]) -> dict[str, list[str]]:
    """Compiles one source as the build does. Gives the faults of each of its tuned kernels."""
    words = shlex.split(entry["command"])
    flags = [
        word for word in words[1 : words.index("-c")] if not word.startswith("--generate-code")
    ]
    with tempfile.TemporaryDirectory() as folder:
        ptx = Path(folder, "kernels.ptx")
        compile_to_ptx = [words[0], *flags, "-arch=sm_90", "-ptx", entry["file"], "-o", str(ptx)]
        subprocess.run(compile_to_ptx, cwd=entry["directory"], check=True)
        assemble = [str(Path(words[0]).with_name("ptxas")), "-v", "-arch=sm_90", str(ptx)]
        report = subprocess.run(assemble, cwd=folder, check=True, capture_output=True, text=True)
        kernels = ptx.read_text().split(".entry ")[1:]
    stacks = dict(re.findall(r"properties for (\w+)\s+(\d+) bytes stack frame", report.stderr))

    faults = {}
    for code in kernels:
        name = code[: code.index("(")]
        if not TUNED.search(name):
            continue
        checks = {
            "no 16-byte load": re.search("ld" + SIXTEEN_BYTES, code),
            "no 16-byte store": WRITES_NO_ROWS.search(name)
            or re.search("st" + SIXTEEN_BYTES, code),
            "local memory": MAY_USE_STACK.search(name) or stacks[name] == "0",
        }
        faults[name] = [fault for fault, passed in checks.items() if not passed]
    return faults or {entry["file"]: ["no kernel of the common case"]}


def main() -> int:
    entries = json.loads(Path(sys.argv[1], "compile_commands.json").read_text())
    by_nvcc = {Path(entry["file"]).name: entry for entry in entries if "nvcc" in entry["command"]}
    with ThreadPoolExecutor() as pool:
        results = pool.map(faults_of, [by_nvcc[source] for source in SOURCES])
    faults = {name: found for result in results for name, found in result.items()}
    for name, found in faults.items():
        if found:
            print(f"{name}: {', '.join(found)}")
    failures = sum(map(bool, faults.values()))
    print(f"{failures} of {len(faults)} kernels have a fault")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
