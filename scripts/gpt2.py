#!/usr/bin/env python3
"""Fetch a GPT-2 for examples/gpt2, turn text into token ids and back, and check its answers.

    gpt2.py fetch distilbert/distilgpt2 FOLDER
    gpt2.py encode FOLDER ids.npy < text
    gpt2.py decode FOLDER ids.npy
    gpt2.py compare FOLDER build/release/examples/gpt2 [its flags...]

Needs `pip install numpy huggingface_hub tokenizers`, and for `compare` also torch and transformers.
"""

from __future__ import annotations

import argparse
import io
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

FILES = ["config.json", "tokenizer.json", "model*.safetensors", "model.safetensors.index.json"]
TOLERANCE, NEW_TOKENS = 1e-3, 30
PROMPT = "The keeper of the lighthouse wrote in her log that"
STORY = (
    "The keeper of the lighthouse wrote in her log that the fog had stayed for nine days. "
    "No ship had passed, and the gulls walked about on the gallery like clerks with nothing to do. "
    "Each evening she climbed the hundred and twelve steps, trimmed the wick, wiped the salt from "
    "the glass, and wound the clock that turned the lens. On the tenth morning a wind came from "
    "the north, and she saw that a second island had risen beside her own."
)


def tokenizer(folder: Path) -> Any:
    from tokenizers import Tokenizer

    path = folder / "tokenizer.json"
    saved = path.read_bytes()
    try:
        return Tokenizer.from_str(saved.decode("utf-8-sig"))
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"{path} is not a tokenizer in UTF-8: {str(error)!r}") from error


def fetch(args: argparse.Namespace) -> None:
    from huggingface_hub import snapshot_download

    snapshot_download(args.model, local_dir=args.folder, allow_patterns=FILES)


def encode(args: argparse.Namespace) -> None:
    text = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig").read()
    ids = np.array(tokenizer(args.folder).encode(text).ids, np.int32)
    with args.ids.open("wb") as file:
        np.save(file, ids)


def decode(args: argparse.Namespace) -> None:
    text = tokenizer(args.folder).decode(np.load(args.ids).ravel().tolist())
    print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text))


def reference(folder: Path, prompt: list[int]) -> tuple[Any, list[int]]:
    """The logits of the prompt, and the prompt with its greedy continuation, by transformers."""
    import torch
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(folder)
    ids = list(prompt)
    with torch.no_grad():
        logits = model(torch.tensor([prompt])).logits[0].numpy()
        for _ in range(NEW_TOKENS):
            ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    return logits, ids


def compare(args: argparse.Namespace) -> None:
    words = tokenizer(args.folder)
    prompt = words.encode(PROMPT).ids
    with tempfile.TemporaryDirectory() as directory:
        work = Path(directory)
        np.save(work / "prompt.npy", prompt)
        np.save(work / "story.npy", words.encode(STORY).ids)

        def run(*flags: str) -> str:
            command = [args.program.resolve(), args.folder.resolve(), *args.flags, *flags]
            command += ["--prompt=prompt.npy", "--logits=logits.npy", "--output=ids.npy"]
            command += [f"--tokens={NEW_TOKENS}"]
            return subprocess.check_output(command, cwd=work, text=True)

        def agrees_with(folder: Path) -> bool:
            logits, ids = reference(folder, prompt)
            error = float(np.abs(np.load(work / "logits.npy") - logits).max())
            same = bool(np.load(work / "ids.npy").tolist() == ids)
            print(f"largest difference in logits: {error:.1e}; greedy tokens equal: {same}")
            return error <= TOLERANCE and same

        run()
        passed = agrees_with(args.folder)
        report = run("--finetune=story.npy", "--steps=10", "--sequence=32", "--save=tuned")
        before, after = map(float, re.findall(r"(?:before|after): (\S+)", report))
        print(f"fine-tuning took the loss from {before} to {after}; the model that it saved:")
        passed &= agrees_with(work / "tuned") and after < before
    sys.exit(0 if passed else "the comparison failed")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for function in (fetch, encode, decode, compare):
        command = commands.add_parser(function.__name__)
        command.set_defaults(function=function)
        if function is fetch:
            command.add_argument("model", help="its name on Hugging Face")
        command.add_argument("folder", type=Path, help="the model's folder")
        if function in (encode, decode):
            command.add_argument("ids", type=Path, help="a .npy file of token ids")
        if function is compare:
            command.add_argument("program", type=Path, help="the built examples/gpt2")
            command.add_argument("flags", nargs=argparse.REMAINDER, help="passed on to it")
    args = parser.parse_args()
    try:
        args.function(args)
    except UnicodeDecodeError as error:
        sys.exit(f"error: the text must be UTF-8: {error}")
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
