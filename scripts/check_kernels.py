#!/usr/bin/env python3
"""Checks what nvcc makes of the common case's kernels, for an H100.

Each must load 16 bytes at a time, store so too if it writes rows, and use no local memory.
A source that has passed with its present headers and flags is not compiled again.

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

from passed import ROOT, Check

SOURCES = ["map_aligned.cu", "normalization_aligned.cu", "sum_aligned.cu", "lines.cu", "adam.cu"]
TUNED = re.compile(r"map_rows|held_rows|Aligned")
WRITES_NO_ROWS = re.compile(r"sum_rows|summarize_lines")
SIXTEEN_BYTES = r"\.global(\.nc)?\.(v4\.[a-z]32|v2\.[a-z]64)"

FORMULA_LIST = ROOT / "backends/api/formulas.inc"
FORMULAS = re.findall(r"^FORMULA\((\w+)", FORMULA_LIST.read_text(), re.M)
# CUDA's sine and cosine reduce a huge angle in an array.
MAY_USE_STACK = re.compile("|".join(f"FormulaE{FORMULAS.index(name)}E" for name in ("sin", "cos")))


def faults_of(command: list[str], directory: str) -> dict[str, list[str]]:
    """Compiles one source. Gives the faults of each of its tuned kernels."""
    with tempfile.TemporaryDirectory() as folder:
        ptx = Path(folder, "kernels.ptx")
        subprocess.run([*command, "-ptx", "-o", str(ptx)], cwd=directory, check=True)
        assemble = [str(Path(command[0]).with_name("ptxas")), "-v", "-arch=sm_90", str(ptx)]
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
    return faults or {command[-1]: ["no kernel of the common case"]}


def has_no_fault(command: list[str], directory: str) -> bool:
    faults = faults_of(command, directory)
    failures = [f"{name}: {', '.join(found)}" for name, found in faults.items() if found]
    total = f"{Path(command[-1]).name}: {len(failures)} of {len(faults)} kernels have a fault"
    print("\n".join([*failures, total]))
    return not failures


def passes(entry: dict[str, str]) -> bool:
    """Checks one source, with the flags that the build gives it."""
    words, directory = shlex.split(entry["command"]), entry["directory"]
    command = [
        word for word in words[: words.index("-c")] if not word.startswith("--generate-code")
    ]
    command += ["-arch=sm_90", entry["file"]]

    version = subprocess.check_output([command[0], "--version"], text=True)
    rule = subprocess.check_output([*command, "-M"], cwd=directory, text=True)
    included = shlex.split(rule.partition(" : ")[2].replace("\\\n", ""))
    files = [__file__, str(FORMULA_LIST), entry["file"], *included]
    check = Check([version, *command], [Path(directory, file) for file in files])
    if check.has_passed():
        print(f"{Path(entry['file']).name}: unchanged since it passed")
        return True
    return check.run(lambda: has_no_fault(command, directory))


def main() -> int:
    entries = json.loads(Path(sys.argv[1], "compile_commands.json").read_text())
    by_nvcc = {Path(entry["file"]).name: entry for entry in entries if "nvcc" in entry["command"]}
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(passes, [by_nvcc[source] for source in SOURCES]))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
