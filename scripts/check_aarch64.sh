#!/usr/bin/env bash
# Cross-compiles the CPU kernels and their tests for AArch64, and runs them under qemu-user.
#
#   check_aarch64.sh [DOCTEST_OPTION...]
set -euo pipefail
cd "$(dirname "$0")/.."
build=build/aarch64

scripts/install_packages.sh build aarch64
cmake --preset aarch64 >/dev/null
cmake --build $build --target test_kernels

# qemu logs each block of code when it first runs it, under the name of its function. qemu 7.2
# fails an assertion of its own when a forked child starts a thread, so that test is left out.
env -u SHARDGRAD_ISA qemu-aarch64 -L /usr/aarch64-linux-gnu -d in_asm -D $build/executed.log \
  $build/tests/kernels/test_kernels '--test-case-exclude=*forked child*' "$@"

# Highway puts the NEON kernels in a namespace of their own.
awk '/^IN:/ { name = $2 } name ~ /shardgrad6detail6N_NEON/ && / v[0-9]+\.4s/ { count++; seen[name] }
     END {
       for (name in seen) functions++
       printf "%d vector instructions ran, in %d NEON functions.\n", count, functions
       exit count == 0
     }' $build/executed.log
