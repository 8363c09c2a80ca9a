#!/usr/bin/env python3
"""Runs clang-tidy on each source that has not yet passed with its present headers and flags."""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from passed import ROOT, Check

TIDY, SCAN = "clang-tidy-19", "clang-scan-deps-19"


def flags_by_source(build: Path) -> dict[Path, list[str]]:
    """The compiler and its flags. A source that several targets compile gets the first one's."""
    flags: dict[Path, list[str]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if entry["file"].endswith(".cpp"):
            words = shlex.split(entry["command"])
            flags.setdefault(Path(entry["file"]).resolve(), words[: words.index("-o")])
    return flags


def nearest(source: Path, compiled: list[Path]) -> Path:
    """A source that this build leaves out, such as no_cuda.cpp, borrows a neighbour's flags."""
    return max(compiled, key=lambda other: len(Path(os.path.commonpath([source, other])).parts))


def files_read(database: Path) -> dict[Path, list[str]]:
    """Each source, with itself and all that it includes."""
    command = [SCAN, f"-compilation-database={database}", "-format=experimental-full"]
    scan = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if scan.returncode != 0:
        sys.exit("clang-tidy did not run, since a source cannot be preprocessed")
    units = json.loads(scan.stdout)["translation-units"]
    return {Path(job["input-file"]): job["file-deps"] for unit in units for job in unit["commands"]}


def settings_of(source: Path) -> list[Path]:
    files = [folder / ".clang-tidy" for folder in source.parents if folder.is_relative_to(ROOT)]
    return [file for file in files if file.exists()]


def is_clean(source: Path, database: Path) -> bool:
    command: list[str | Path] = [TIDY, "-p", database.parent, "--quiet", source]
    tidy = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    print(re.sub(r"(?m)^\d+ warnings? generated\.\n", "", tidy.stdout), end="", flush=True)
    return tidy.returncode == 0


def lint(sources: list[Path], build: Path, database: Path, everything: bool) -> list[Path]:
    """Gives the sources that fail."""
    known = flags_by_source(build)
    compiled = sorted(known)
    flags = {source: known.get(source) or known[nearest(source, compiled)] for source in sources}
    entries = [
        {"directory": str(build), "file": str(source), "arguments": [*words, "-c", str(source)]}
        for source, words in flags.items()
    ]
    database.write_text(json.dumps(entries))

    version = re.sub("Host CPU.*", "", subprocess.check_output([TIDY, "--version"], text=True))
    files = files_read(database)
    checks = {
        source: Check([version, *flags[source]], [__file__, *settings_of(source), *files[source]])
        for source in sources
    }
    due = [source for source in sources if everything or not checks[source].has_passed()]
    print(f"clang-tidy: {len(due)} of {len(sources)} sources are to be linted", flush=True)

    # The largest first, so that no core is left to finish a long one alone.
    due.sort(key=lambda source: sum(map(os.path.getsize, checks[source].files)), reverse=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = pool.map(lambda each: checks[each].run(lambda: is_clean(each, database)), due)
        return [source for source, clean in zip(due, passed, strict=True) if not clean]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="lint those that have passed, too")
    parser.add_argument("build", type=Path, help="a folder that holds compile_commands.json")
    parser.add_argument("sources", type=Path, nargs="+")
    arguments = parser.parse_args()
    sources = [source.resolve() for source in arguments.sources]
    with tempfile.TemporaryDirectory() as folder:
        database = Path(folder, "compile_commands.json")
        failed = lint(sources, arguments.build.resolve(), database, arguments.all)
    for source in failed:
        print(f"clang-tidy failed: {os.path.relpath(source)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
