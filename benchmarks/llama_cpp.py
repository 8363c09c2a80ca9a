"""Installs and runs llama.cpp for llm.py."""

import re
import subprocess
from pathlib import Path
from typing import Any

from programs import SOURCES, Command, Failure, Process, note, run
from results import THREADS

GGUF_VERSION = "0.19.0"


def gguf_of(model: Path, dtype: str, python: Path, peers: Path) -> Path:
    """The model in llama.cpp's format, which is written if it is missing."""
    path = peers / f"{model.name}-{dtype}.gguf"
    if not path.exists():
        note(f"Writing {path}")
        package, unfinished = peers / f"gguf-{GGUF_VERSION}", path.with_suffix(".part")
        if not package.exists():
            install: Command = [python, "-m", "pip", "install", "--no-deps", "--target", package]
            run([*install, f"gguf=={GGUF_VERSION}"])
        script = SOURCES / "write_gguf.py"
        run(["env", f"PYTHONPATH={package}", python, script, model, dtype, unfinished])
        unfinished.rename(path)
    return path


def continuation(programs: Path, gguf: Path, prompt: str, tokens: int) -> tuple[str, str]:
    """The likeliest text after the prompt, and the vector instructions that the build uses."""
    command: Command = [programs / "llama-completion", "-m", gguf, "-p", prompt, "-n", tokens]
    flags = ["--temp", 0, "-t", THREADS, "-ngl", 0, "-c", 512, "-no-cnv", "--no-display-prompt"]
    result = subprocess.run(
        [str(word) for word in [*command, *flags]],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if result.returncode != 0:
        raise Failure(f"llama-completion failed: {result.stderr[-1000:]}")
    used = re.findall(r"\b(SSE3|AVX|AVX2|AVX512|NEON) = 1", result.stderr)
    return result.stdout, ", ".join(dict.fromkeys(used)) or "neither AVX nor NEON"


def time_decoding(programs: Path, gguf: Path, prompt_tokens: int, tokens: int) -> dict[str, Any]:
    """With or without its flash attention, whichever is faster. It samples nothing, and its cache
    is float16."""
    command: Command = [programs / "llama-bench", "-m", gguf, "-t", THREADS, "-ngl", 0, "-r", 1]
    sizes: Command = ["-p", 0, "-d", prompt_tokens, "-n", tokens]
    with Process([*command, *sizes, "-fa", "0,1", "-o", "jsonl"]) as process:
        best = min(process.read(), process.read(), key=lambda result: result["avg_ns"])
        peak = process.finish()
    return {"ms": best["avg_ns"] / 1e6 / tokens, "peak_rss_mib": peak}
