#!/usr/bin/env python3
"""Checks that shardgrad reads what NumPy and safetensors write, and that they read what it writes.

Needs numpy, safetensors and torch, and the program that the target copy_tensor_file builds.
"""

import argparse
import itertools
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

WIDENED = {"int8": "int32", "int16": "int32", "uint16": "int32", "uint32": "int64"}
NUMPY_DTYPES = ["bool", "uint8", "int32", "int64", "float16", "float32", "float64", *WIDENED]
SHAPES: list[tuple[int, ...]] = [(), (0, 3), (7,), (3, 5), (2, 1, 3, 4)]
Tensors = dict[str, torch.Tensor]


def expect(holds: bool, what: str) -> None:
    if not holds:
        sys.exit(f"failed: {what}")


def sample(dtype_name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """The dtype's extremes, then small numbers that tell positions apart."""
    dtype = getattr(torch, dtype_name)
    edges: list[float]
    if dtype == torch.bool:
        edges = [1, 0, 1]
    elif dtype.is_floating_point:
        edges = [torch.finfo(dtype).min, torch.finfo(dtype).tiny, -0.0, math.inf, math.nan, 0.1]
    else:
        edges = [torch.iinfo(dtype).max, torch.iinfo(dtype).min]
    count = math.prod(shape)
    return torch.tensor([*edges, *range(count)][:count], dtype=dtype).reshape(shape)


def describe(name: str, tensor: torch.Tensor) -> list[str]:
    dtype = str(tensor.dtype).removeprefix("torch.")
    spelling = "{:.17g} " if tensor.dtype.is_floating_point else "{:d} "
    values = "".join(spelling.format(value) for value in tensor.flatten().tolist())
    return [name, dtype, str(list(tensor.shape)), values]


def check_copy(program: Path, source: Path, tensors: Tensors) -> None:
    """Compares what shardgrad reads from the source, and then writes, with the tensors."""
    is_npy = source.suffix == ".npy"
    copy = source.with_name("copy.npy" if is_npy else "copy.safetensors")
    run = subprocess.run(
        [program, source, copy], capture_output=True, encoding="utf-8", check=False
    )
    expect(run.returncode == 0, run.stderr)
    expected = sorted(describe(*item) for item in tensors.items())
    for row in expected:
        row[1] = WIDENED.get(row[1], row[1])
    printed = run.stdout.replace("\tboolean\t", "\tbool\t").splitlines()
    expect(sorted(line.split("\t") for line in printed) == expected, f"reading {source.name}")

    copied = {"array": torch.from_numpy(np.load(copy))} if is_npy else load_file(copy)
    expect(sorted(describe(*item) for item in copied.items()) == expected, f"writing {source.name}")
    if not is_npy:
        with safe_open(copy, "pt") as file:  # type: ignore[no-untyped-call, unused-ignore]
            expect(file.metadata() == {"format": "pt", "note": '"é"\n'}, "writing metadata")


def check_refused(program: Path, source: Path, cause: str) -> None:
    run = subprocess.run([program, source], capture_output=True, encoding="utf-8", check=False)
    expect(run.returncode == 1 and cause in run.stderr, f"refusing {cause}: {run.stderr}")


def check_npy(program: Path, folder: Path) -> None:
    forms = list(itertools.product(NUMPY_DTYPES, SHAPES, [(1, 0), (2, 0), (3, 0)], "<>", "CF"))
    for dtype, shape, version, byte_order, order in forms:
        tensor = sample(dtype, shape)
        array = tensor.numpy()
        stored = array.astype(array.dtype.newbyteorder("<" if byte_order == "<" else ">"))
        path = folder / f"{dtype} {shape} {version} {byte_order}{order}.npy"
        with path.open("wb") as file:
            np.lib.format.write_array(file, stored.copy("C" if order == "C" else "F"), version)
        check_copy(program, path, {"array": tensor})
    for dtype in ["complex64", "str", "object", "datetime64"]:
        np.save(folder / "lacking.npy", np.zeros(2, dtype))
        check_refused(program, folder / "lacking.npy", dtype)
    with (folder / "archive.npy").open("wb") as file:
        np.savez(file, x=np.zeros(2))
    check_refused(program, folder / "archive.npy", "it is a NumPy .npz")
    print(f".npy: {len(forms)} files agree in both directions")


def check_safetensors(program: Path, folder: Path) -> None:
    tensors = {
        f'{dtype}.{shape} "重み" 🙂': sample(dtype, shape)
        for dtype, shape in itertools.product([*NUMPY_DTYPES, "bfloat16"], SHAPES)
    }
    path = folder / "model.safetensors"
    for content, metadata in [(tensors, None), (tensors, {"format": "pt"}), ({}, None)]:
        save_file(content, path, metadata)
        check_copy(program, path, content)

    files = {name: f"model-{i % 3}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 0}, "weight_map": files}, indent=2))
    check_copy(program, index, tensors)

    save_file({"x": torch.arange(3).to(torch.uint64)}, path)
    check_copy(program, path, {"x": torch.arange(3)})
    for float8 in [torch.float8_e4m3fn, torch.float8_e5m2]:
        every_value = torch.arange(256, dtype=torch.uint8).view(float8)
        save_file({"x": every_value}, path)
        check_copy(program, path, {"x": every_value.to(torch.bfloat16)})
    torch.save({"x": torch.zeros(2)}, path)
    check_refused(program, path, "it is a PyTorch file")
    print(f"safetensors: {len(tensors)} tensors agree in both directions, in one file and in three")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the path of copy_tensor_file")
    program = parser.parse_args().program.resolve()
    with tempfile.TemporaryDirectory() as folder:
        check_npy(program, Path(folder))
        check_safetensors(program, Path(folder))


if __name__ == "__main__":
    main()
