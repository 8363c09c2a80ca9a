#!/usr/bin/env bash
# Checks the format of all C++ and Python, and lints it.
#
#   lint.sh BUILD_FOLDER [--all]
#
# The folder is a configured one, for its compile_commands.json. Without --all, clang-tidy skips the
# sources that have passed as they are.
set -euo pipefail
cd "$(dirname "$0")/.."
build=$1

git ls-files -z '*.h' '*.cpp' '*.inc' '*.cu' '*.cuh' | xargs -0 clang-format-19 --dry-run --Werror

ruff=0.17.8 mypy=2.5.0
tools=${XDG_CACHE_HOME:-$HOME/.cache}/shardgrad/ruff-$ruff-mypy-$mypy
if ! "$tools/bin/mypy" --version &>/dev/null || [[ ! -x $tools/bin/ruff ]]; then
  python3 -m venv --clear "$tools"
  "$tools/bin/pip" install --quiet --disable-pip-version-check "ruff==$ruff" "mypy==$mypy"
fi
git ls-files -z '*.py' | xargs -0 "$tools/bin/ruff" format --check
git ls-files -z '*.py' | xargs -0 "$tools/bin/ruff" check
git ls-files -z '*.py' ':!tests' | xargs -0 "$tools/bin/mypy"

# The libtorch peer needs libtorch's headers, which only the benchmarks fetch.
left_out=(':!benchmarks/peers')
# The build leaves out the sources whose headers, CUDA's, NCCL's or MPI's, it does not find.
optional=({backends,tests}/{cuda,mpi}/'*.cpp' benchmarks/kernel_times.cpp)
for file in $(git ls-files "${optional[@]}" ':!*/no_*'); do
  grep -qF "/$file\"" "$build/compile_commands.json" && continue
  echo "Not linted, since this build does not compile it: $file"
  left_out+=(":!$file")
done
git ls-files -z '*.cpp' "${left_out[@]}" | xargs -0 scripts/tidy.py "${@:2}" "$build"
