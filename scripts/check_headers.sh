#!/usr/bin/env bash
# Compiles each public header alone, as a user's own code and under strict warnings.
#
#   [CXX=clang++-19] check_headers.sh
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install_packages.sh build test
export CXX=${CXX:-c++}

compile_alone() {
  local source=build/headers/${1//\//_}.cpp
  echo "#include <$1>" >"$source"
  ccache "$CXX" -std=c++20 -Wall -Wextra -Wpedantic -Wconversion -Wsign-conversion -Werror \
    -Iinclude -isystem /usr/include/eigen3 -c "$source" -o "$source.o"
}
export -f compile_alone

mkdir -p build/headers
mapfile -t headers < <(find include -name '*.h' -printf '%P\n' | sort)
printf '%s\n' "${headers[@]}" | xargs -n 1 -P "$(nproc)" bash -c 'compile_alone "$1"' -
echo "Each of the ${#headers[@]} public headers compiles alone."
