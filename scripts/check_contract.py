#!/usr/bin/env python3
"""Checks that the library declares and defines everything that a header of declarations promises.

From clang's syntax tree of that header, it writes a program that names every type and member, and
calls every function with and without each default argument. It compiles the program against the
contract, to show that it asks for no more than that, and then against the library, and links it.
"""

import argparse
import itertools
import json
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Werror"]
# What templates are tried with, by the name of the parameter, or of the template and the parameter.
TEMPLATE_ARGUMENTS = {"T": "float", "I": "int64_t", "M": "nn::Linear", "Drawable T": "Tensor"}
FUNCTIONS = ("FunctionDecl", "CXXMethodDecl", "CXXConstructorDecl")
PROLOGUE = """#include <shardgrad/shardgrad.h>
#include <sstream>
#define USED [[gnu::used]] static
#define SAME(...) static_assert(std::is_same_v<__VA_ARGS__>)
int main() {}
"""

Node = dict[str, Any]
numbers = itertools.count()


@dataclass(frozen=True)
class Scope:
    """Checks go in a struct that derives from the class, to see its nested and protected names."""

    type: str = ""  # Empty in a namespace.
    probe: str = ""
    protected: bool = False


def children(node: Node, *kinds: str) -> list[Node]:
    written = [child for child in node.get("inner", []) if not child.get("isImplicit")]
    return [child for child in written if not kinds or child["kind"] in kinds]


def type_of(node: Node) -> str:
    written = str(node["type"]["qualType"]).removesuffix("...")
    return "M" if written.endswith("auto") else written


def signature(types: list[str]) -> tuple[list[str], str]:
    """Parameters of these types, and the arguments that pass them on."""
    parameters = [f"{type} a{i}" for i, type in enumerate(types)]
    return parameters, ", ".join(f"std::forward<{type}>(a{i})" for i, type in enumerate(types))


def check_construction(node: Node, scope: Scope, types: list[str]) -> Iterator[str]:
    parameters, arguments = signature(types)
    listed = ", ".join(parameters)
    if node.get("explicitlyDeleted"):
        yield f"static_assert(!std::is_constructible_v<{', '.join([scope.type, *types])}>);"
    elif scope.protected:
        yield f"[[gnu::used]] {scope.probe}({listed}) : {scope.type}({arguments}) {{}}"
    else:
        yield f"USED void use{next(numbers)}({listed}) {{ (void){scope.type}({arguments}); }}"
        if len(types) == 1 and not node["isExplicit"]:
            yield f"static_assert(std::is_convertible_v<{types[0]}, {scope.type}>);"


def check_call(node: Node, scope: Scope, types: list[str], name: str) -> Iterator[str]:
    parts = re.fullmatch(r"(.*?)\(.*\)(.*?)( noexcept)?", type_of(node))
    assert parts is not None
    result, qualifiers = parts[1], parts[2]
    parameters, arguments = signature(types)
    call = f"{name}({arguments})"
    if node.get("storageClass") == "static":
        call = f"{scope.type}::{call}"
    elif scope.type:
        owner = scope.probe if scope.protected else scope.type
        owner += qualifiers if "&" in qualifiers else f"{qualifiers}&"
        if node.get("explicitlyDeleted"):
            listed, refused = ", ".join(["S self", *parameters]), f"refused{next(numbers)}"
            yield f"template <class S> static constexpr bool {refused} ="
            yield f"  !requires({listed}) {{ std::forward<S>(self).{call}; }};"
            yield f"static_assert({refused}<{owner}>);"
            return
        parameters.insert(0, f"{owner} self")
        # A comparison may as well be a free function.
        call = "self == a0" if name == "operator==" else f"std::forward<{owner}>(self).{call}"
    yield f"USED {result} use{next(numbers)}({', '.join(parameters)}) {{"
    yield f"  SAME(std::remove_cvref_t<decltype({call})>, std::remove_cvref_t<{result}>);"
    yield f"  return {call};\n}}"


def check_function(node: Node, scope: Scope, template: Node | None = None) -> Iterator[str]:
    parameters = children(node, "ParmVarDecl")
    name, types = node["name"], [type_of(parameter) for parameter in parameters]
    for parameter in children(template or {}, "TemplateTypeParmDecl"):
        letter = parameter["name"]
        argument = TEMPLATE_ARGUMENTS.get(f"{node['name']} {letter}", TEMPLATE_ARGUMENTS[letter])
        pattern = re.compile(rf"\b{letter}\b")
        if not any(map(pattern.search, types)):
            name += f"<{argument}>"
        types = [pattern.sub(argument, type) for type in types]
        node = node | {"type": {"qualType": pattern.sub(argument, type_of(node))}}
    required = sum("init" not in parameter for parameter in parameters)
    for count in range(required, len(types) + 1):
        if node["kind"] == "CXXConstructorDecl":
            yield from check_construction(node, scope, types[:count])
        else:
            yield from check_call(node, scope, types[:count], name)


def check_printing(type: str) -> Iterator[str]:
    yield "#ifndef THE_CONTRACT  // It promises these in words."
    yield f"USED void use{next(numbers)}(std::ostream& out, const {type}& x) {{"
    yield "  out << x << to_string(x);\n}\n#endif"


def check_class(node: Node, type: str) -> Iterator[str]:
    probe = f"Probe{next(numbers)}"
    yield f"struct {probe} : {type} {{"
    for base in node.get("bases", []):
        yield f"static_assert(std::is_convertible_v<{type}*, {type_of(base)}*>);"
    protected = False
    for member in children(node):
        if member["kind"] == "AccessSpecDecl":
            protected = member["access"] == "protected"
        else:
            yield from check(member, Scope(type, probe, protected))
    fields = children(node, "FieldDecl")
    if fields and node["definitionData"].get("isAggregate"):
        named = ", ".join(f".{field['name']} = x.{field['name']}" for field in fields)
        yield f"USED {type} in_order(const {type}& x) {{ return {{{named}}}; }}"
    yield "};"
    if node["name"] != "iterator" and "operator==" in [m.get("name") for m in children(node)]:
        yield from check_printing(type)


def check(node: Node, scope: Scope) -> Iterator[str]:
    kind, name = node["kind"], node.get("name", "")
    qualified = f"{scope.type}::{name}" if scope.type else name
    if kind == "NamespaceDecl":
        yield f"namespace {name} {{"
        for member in children(node):
            yield from check(member, Scope())
        yield "}"
    elif kind == "CXXRecordDecl":
        yield from check_class(node, qualified)
    elif kind == "ClassTemplateDecl":
        letter = children(node, "TemplateTypeParmDecl")[0]["name"]
        yield f"using {letter} = {TEMPLATE_ARGUMENTS[letter]};"
        yield from check_class(children(node, "CXXRecordDecl")[0], f"{name}<{letter}>")
    elif kind in FUNCTIONS:
        yield from check_function(node, scope)
    elif kind == "FunctionTemplateDecl":
        yield from check_function(children(node, *FUNCTIONS)[0], scope, node)
    elif kind == "EnumDecl":
        for value in children(node, "EnumConstantDecl"):
            yield f"SAME(decltype({qualified}::{value['name']}), {qualified});"
        yield from check_printing(qualified)
    elif kind == "FieldDecl":
        yield f"SAME(decltype({qualified}), {type_of(node)});"
    elif kind == "TypeAliasDecl":
        yield f"SAME({qualified}, {type_of(node)});"
    elif kind == "UsingDecl":  # The constructors of an exception.
        yield from check_construction({"isExplicit": True}, scope, ["const std::string&"])
    elif kind != "CXXDestructorDecl":  # Each construction above is followed by a destruction.
        sys.exit(f"{qualified} is a {kind}, which this script cannot check")


def read_contract(header: Path) -> Any:
    text = header.read_bytes()

    def note_explicit(node: Node) -> Node:
        """The tree does not say it, so it is read from the source."""
        if node.get("kind") == "CXXConstructorDecl" and "offset" in node.get("range", {}).get(
            "begin", {}
        ):
            node["isExplicit"] = text.startswith(b"explicit", node["range"]["begin"]["offset"])
        return node

    dump = ["-Xclang", "-ast-dump=json", "-Xclang", "-ast-dump-filter=shardgrad"]
    tree = subprocess.check_output(
        ["clang++-19", "-std=c++20", "-fsyntax-only", "-xc++-header", *dump, header]
    )
    return json.loads(tree, object_hook=note_explicit)


def run(*command: str | Path) -> None:
    if subprocess.run(command, check=False).returncode != 0:
        sys.exit(f"failed: {shlex.join(map(str, command))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contract", type=Path, help="a folder that holds shardgrad/shardgrad.h")
    parser.add_argument("build", type=Path, help="a static build with MPI, as build/release is")
    arguments = parser.parse_args()
    contract, build = arguments.contract, arguments.build

    lines = list(check(read_contract(contract / "shardgrad/shardgrad.h"), Scope()))
    program = build / "contract.cpp"
    program.write_text(PROLOGUE + "\n".join(lines) + "\n")
    compiler = ["c++", "-std=c++20", *WARNINGS]
    run(*compiler, "-fsyntax-only", "-DTHE_CONTRACT", "-I", contract, program)
    run("ccache", *compiler, "-I", ROOT / "include", "-c", program, "-o", build / "contract.o")

    cache = (build / "CMakeCache.txt").read_text()
    names = "CUDA_(?:cublas|cublasLt|cudart|nvrtc)|SHARDGRAD_(?:NCCL|CUDNN)|MPI_mpi"
    needed = re.findall(rf"^(?:{names})_LIBRARY:FILEPATH=(/.*)", cache, re.M)
    libraries = [build / f"libshardgrad{part}.a" for part in ("_cuda", "_mpi", "")]
    run("c++", build / "contract.o", *libraries, *needed, "-o", build / "contract")
    calls = sum(line.startswith("USED") for line in lines)
    print(f"The library has all of the contract: {calls} calls compile and link.")


if __name__ == "__main__":
    main()
