"""PyTorch's side of llm.py, with transformers and peft. It takes the arguments of llm_step.cpp,
and prints the same lines. Imports are not timed."""

import argparse
import itertools
import json
import os
import resource
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaForCausalLM

Runs = Iterator[tuple[float, list[float]]]  # Seconds, and an answer to check.


def load_model(args: argparse.Namespace) -> Any:
    return LlamaForCausalLM.from_pretrained(args.folder, dtype=getattr(torch, args.dtype))


def loss_of(model: Any, ids: torch.Tensor, rows: int) -> torch.Tensor:
    logits = model(ids[:-1].view(rows, -1), use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), ids[1:])


def load(args: argparse.Namespace, ids: torch.Tensor) -> Runs:
    start = time.perf_counter()
    model = load_model(args)
    with torch.inference_mode():
        loss = loss_of(model, ids, 1).item()
    yield time.perf_counter() - start, [loss]


def train(args: argparse.Namespace, ids: torch.Tensor) -> Runs:
    model = load_model(args)
    if args.task == "lora":
        import peft  # Only here, so that it adds nothing to the other tasks' memory.

        config = peft.LoraConfig(r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    model.train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=5e-5, weight_decay=0, fused=True)
    length = args.batch * args.sequence
    for batch in itertools.cycle(ids.unfold(0, length + 1, length)):
        start = time.perf_counter()
        loss = loss_of(model, batch, args.batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()
        optimizer.zero_grad()
        yield time.perf_counter() - start, [loss.item()]


def decode(args: argparse.Namespace, prompt: torch.Tensor) -> Runs:
    """A bare loop, which has less overhead than `generate`."""
    model = load_model(args)
    while True:
        unread, cache, ids, times = prompt[None], None, [], []
        with torch.inference_mode():
            for _ in range(args.tokens + 1):
                output = model(unread, past_key_values=cache, logits_to_keep=1)
                unread, cache = output.logits.argmax(-1), output.past_key_values
                ids.append(unread.item())
                times.append(time.perf_counter())
        yield (times[-1] - times[0]) / args.tokens, ids


def main() -> None:
    tasks = {"load": load, "whole": train, "lora": train, "decode": decode}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("folder")
    parser.add_argument("ids", type=Path)
    parser.add_argument("--dtype", required=True)
    for name in ("threads", "batch", "sequence", "rank", "tokens"):
        parser.add_argument(f"--{name}", type=int, required=True)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    ids = torch.tensor([int(word) for word in args.ids.read_text().split()])
    versions = f"{version('torch')} with transformers {version('transformers')}"
    for seconds, answer in tasks[args.task](args, ids):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        result = {"ms": 1e3 * seconds, "answer": answer, "peak_rss_mib": peak, "version": versions}
        print(json.dumps(result), flush=True)
        if not os.read(0, 1):
            return


if __name__ == "__main__":
    main()
