#!/usr/bin/env python3
"""Shares memory with NumPy and PyTorch by DLPack, in both directions and both forms.

Needs a recent NumPy and PyTorch, and a built library.
"""

import argparse
import ctypes
import gc
import itertools
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

ROOT = Path(__file__).resolve().parent.parent
DTYPES = ["bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
VIEWS: list[Callable[[Any], Any]] = [
    lambda a: a,
    lambda a: a.T,
    lambda a: a[1:, 1::2],
    lambda a: a[2, 1, ...],
    lambda a: a[:0],
    lambda a: a[None, :, 3:],
]
# A consumer renames the capsule, which keeps only a pointer to its name.
CAPSULE = {False: b"dltensor", True: b"dltensor_versioned"}
USED_CAPSULE = {False: b"used_dltensor", True: b"used_dltensor_versioned"}


def python_api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


new_capsule = python_api(
    "PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)
pointer_in = python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
rename = python_api("PyCapsule_SetName", ctypes.c_int, ctypes.py_object, ctypes.c_char_p)


class Refused(Exception):
    pass


def expect(holds: object, what: str) -> None:
    if not holds:
        sys.exit(f"failed: {what}")


def expect_refusal(words: str, function: Callable[..., object], *arguments: object) -> None:
    try:
        function(*arguments)
    except Refused as error:
        expect(words in str(error), f"'{error}' should say '{words}'")
    else:
        sys.exit(f"failed: no error that says '{words}'")


class Bridge:
    """tests/interop/dlpack_bridge.cpp. A tensor is its address."""

    def __init__(self, library: Path, header: Path, folder: Path) -> None:
        (folder / "dlpack").mkdir()
        (folder / "dlpack/dlpack.h").write_bytes(header.read_bytes())
        flags = ["-std=c++20", "-shared", "-fPIC", "-Wall", "-Wextra", "-Wconversion", "-Werror"]
        paths = ["-I", ROOT / "include", "-I", folder, "-o", folder / "bridge.so"]
        source = ROOT / "tests/interop/dlpack_bridge.cpp"
        subprocess.run(["c++", *flags, *map(str, paths), source, library], check=True)
        self.library = ctypes.PyDLL(str(folder / "bridge.so"))
        self.library.bridge_error.restype = ctypes.c_char_p

    def call(self, name: str, *arguments: int, result: Any = ctypes.c_int64) -> Any:
        function = self.library[f"bridge_{name}"]
        function.restype = result
        answer = function(*map(ctypes.c_int64, arguments))
        if error := self.library.bridge_error():
            raise Refused(error.decode())
        return answer

    def describe(self, tensor: int) -> str:
        return str(self.call("describe", tensor, result=ctypes.c_char_p).decode())

    def take(self, array: Any, versioned: bool) -> int:
        capsule = array.__dlpack__(max_version=(1, 0) if versioned else None)
        address = pointer_in(capsule, CAPSULE[versioned])
        tensor = self.call("import_versioned" if versioned else "import", address)
        rename(capsule, USED_CAPSULE[versioned])
        return int(tensor)

    def give(self, tensor: int, peer: Any, versioned: bool) -> Any:
        address = self.call("export_versioned" if versioned else "export", tensor)

        class Producer:
            def __dlpack__(self, **_: object) -> object:
                return new_capsule(address, CAPSULE[versioned], None)

            def __dlpack_device__(self) -> tuple[int, int]:
                return 1, 0

        return peer.from_dlpack(Producer())


def sample(peer: Any, dtype: str) -> Any:
    values = torch.arange(12).reshape(3, 4).to(getattr(torch, dtype))
    return values.numpy().copy() if peer is np else values


def describe(array: Any) -> str:
    dtype = str(array.dtype).removeprefix("torch.").replace("bool", "boolean")
    values = "".join(f" {value:f}" for value in array.flatten().tolist())
    return f"{dtype} {list(array.shape)}:{values}"


def check_import(bridge: Bridge, peer: Any, dtype: str, versioned: bool) -> None:
    for view in VIEWS:
        array = view(sample(peer, dtype))
        tensor = bridge.take(array, versioned)
        expect(bridge.describe(tensor) == describe(array), f"importing {describe(array)}")
        bridge.call("fill", tensor, 1)
        expect((array == 1).all(), "the producer sees our write")
        array[...] = 0
        expect(bridge.describe(tensor) == describe(array), "we see the producer's write")
        bridge.call("free", tensor)


def check_export(bridge: Bridge, peer: Any, dtype: str, versioned: bool) -> None:
    tensor = bridge.call("make_view", DTYPES.index(dtype))
    array = bridge.give(tensor, peer, versioned)
    expect(describe(array) == describe(sample(peer, dtype)[1:].T), f"exporting {dtype}")
    if peer is torch or versioned:  # NumPy makes the old form read-only.
        array[2] = 0
        expect(bridge.describe(tensor) == describe(array), "we see the consumer's write")
    bridge.call("fill", tensor, 1)
    bridge.call("free", tensor)
    expect(bridge.call("live_bytes") > 0, "the memory outlives the tensor")
    expect((array == 1).all(), "the consumer sees our write")
    del array
    expect(bridge.call("live_bytes") == 0, "the memory dies with the consumer's array")


def check_lifetime(bridge: Bridge, peer: Any, versioned: bool) -> None:
    memory = np.ones(5)
    alive = weakref.ref(memory)
    tensor = bridge.take(memory if peer is np else torch.from_numpy(memory), versioned)
    del memory
    gc.collect()
    expect(alive() is not None, "the tensor keeps the array alive")
    bridge.call("free", tensor)
    expect(alive() is None, "the array dies with the tensor")


def check_read_only(bridge: Bridge) -> None:
    tensor = bridge.take(np.broadcast_to(np.arange(3.0), (1, 3)), versioned=True)
    expect_refusal("read-only", bridge.call, "fill", tensor, 1)
    expect_refusal("read-only", bridge.give, tensor, np, False)
    expect(not bridge.give(tensor, np, versioned=True).flags.writeable, "it stays read-only")
    bridge.call("free", tensor)

    whole = bridge.call("make_view", DTYPES.index("float32"))
    piece = bridge.call("read_only", whole)
    expect(not bridge.give(piece, np, versioned=True).flags.writeable, "local() is read-only")
    for tensor in (whole, piece):
        bridge.call("free", tensor)


def check_refusals(bridge: Bridge, versioned: bool) -> None:
    for words, make in [
        ("stride", lambda: np.arange(4.0)[::-1]),
        ("no dtype", lambda: np.zeros(2, np.complex64)),
        ("no dtype", lambda: np.zeros(2, np.int16)),
        ("aligned", lambda: np.zeros(17, np.uint8)[1:].view(np.float32)),
        ("dimensions", lambda: np.zeros((1,) * 64)),
    ]:
        array = make()  # type: ignore[no-untyped-call]
        alive = weakref.ref(array)
        expect_refusal(words, bridge.take, array, versioned)
        del array
        gc.collect()
        expect(alive() is None, "a refused array is still its producer's to free")


def check_future_version(bridge: Bridge) -> None:
    capsule = np.ones(2).__dlpack__(max_version=(1, 0))
    address = pointer_in(capsule, CAPSULE[True])
    ctypes.c_uint32.from_address(address).value = 2
    expect_refusal("major version is 2", bridge.call, "import_versioned", address)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="for example, build/release/libshardgrad.a")
    parser.add_argument("header", type=Path, help="of DLPack 1.x, as PyTorch's ATen/dlpack.h is")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bridge = Bridge(arguments.library.resolve(), arguments.header, Path(folder))
    for peer, versioned in itertools.product((np, torch), (False, True)):
        for dtype in DTYPES:
            if peer is torch or dtype != "bfloat16":
                check_import(bridge, peer, dtype, versioned)
                check_export(bridge, peer, dtype, versioned)
        check_lifetime(bridge, peer, versioned)
    check_read_only(bridge)
    for versioned in (False, True):
        check_refusals(bridge, versioned)
    check_future_version(bridge)
    print(f"DLPack works with NumPy {np.__version__} and PyTorch {torch.__version__}.")


if __name__ == "__main__":
    main()
