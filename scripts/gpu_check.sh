#!/usr/bin/env bash
# Builds, tests and times shardgrad on a machine with a GPU, and writes one report. It needs CMake,
# a C++ compiler and the CUDA toolkit, but no network, MPI or NCCL.
#
#   gpu_check.sh --pack    On Debian or Ubuntu, with a network: copies the dependencies into DEPS.
#   gpu_check.sh           Runs the check, with the dependencies in DEPS if it exists.
#
# DEPS, BUILD, REPORT, PYTHON, JOBS and TIME_LIMIT (in seconds) can be set in the environment.
set -euo pipefail
cd "$(dirname "$0")/.."
deps=$(realpath -m "${DEPS:-build/gpu-deps}")
build=${BUILD:-build/gpu}
report=${REPORT:-build/gpu-report.txt}
python=${PYTHON:-python3}
jobs=${JOBS:-$(nproc)}
time_limit=${TIME_LIMIT:-570}

pack() {
  scripts/install_packages.sh build
  mkdir -p "$deps"
  dpkg --listfiles libeigen3-dev libfmt-dev libhwy-dev nlohmann-json3-dev libprotozero-dev \
    libcli11-dev doctest-dev zlib1g-dev |
    grep -E '^/usr/include/|/cmake/(CLI11|doctest)/|/libz\.a$' |
    while read -r path; do [[ -d $path ]] || printf '%s\0' "$path"; done |
    xargs -0 cp --parents --target-directory="$deps"
  echo "The dependencies are in $deps. Take that folder along with the sources."
}

if [[ $* == --pack ]]; then
  pack
  exit
elif (($# > 0)); then
  echo "usage: gpu_check.sh [--pack]" >&2
  exit 2
fi

logs=$build/gpu-check-logs
mkdir -p "$logs" "$(dirname "$report")"
: >"$logs/summary"
: >"$logs/details"
: >"$logs/timings"
failed=0 incomplete=0

record() { printf '%-28s %s\n' "$1" "$2" | tee -a "$logs/summary"; }

skip() {
  record "$1" "skipped: $2"
  incomplete=1
}

# attempt NAME MOST_SECONDS COMMAND...
attempt() {
  local name=$1 seconds=$2 started=$SECONDS status=0
  shift 2
  if ((seconds > time_limit - SECONDS)); then seconds=$((time_limit - SECONDS)); fi
  if ((seconds <= 0)); then
    record "$name" "not run: there was no time left"
    return 1
  fi
  timeout --kill-after=5 "$seconds" "$@" >"$logs/$name" 2>&1 || status=$?
  case $status in
    0) record "$name" "passed in $((SECONDS - started)) s" ;;
    124) record "$name" "stopped after $seconds s" ;;
    *) record "$name" "FAILED with status $status" ;;
  esac
  grep '^{"workload"' "$logs/$name" >>"$logs/timings" || true
  {
    printf '\n== %s\n$ %s\n' "$name" "$*"
    tail -n $((status == 0 ? 3 : 150)) "$logs/$name"
  } >>"$logs/details"
  return $status
}

check() { attempt "$@" || failed=1; }
# A fault of PyTorch's leaves a gap in the report, but is no fault of ours.
time_peer() {
  attempt "$1 in PyTorch ($2)" "$3" "$python" benchmarks/peers/gpu_step.py "$1" --peer "$2" ||
    incomplete=1
}

finish() {
  local verdict=PASSED
  if ((incomplete)); then verdict="INCOMPLETE: nothing of ours failed, but not everything ran"; fi
  if ((failed)); then verdict=FAILED; fi
  {
    echo "gpu-check, $(date -u +'%F %R') UTC, $SECONDS s: $verdict"
    echo "GPU: ${cards:-none}"
    echo "CPU: $(nproc) x$(grep -m 1 'model name' /proc/cpuinfo | cut -d : -f 2)"
    echo "Vector instructions: $(grep -owE 'avx2|avx512f|asimd' /proc/cpuinfo | sort -u | xargs)"
    echo "CUDA: $(nvcc --version 2>&1 | grep release || echo 'no nvcc')"
    printf '\n== Summary\n%s\n\n== Timings\n%s\n' "$(<"$logs/summary")" "$(<"$logs/timings")"
    cat "$logs/details"
  } >"$report"
  echo "$verdict. The report is in $report."
  exit $((failed ? 1 : incomplete ? 3 : 0))
}

PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
cards=$(nvidia-smi --query-gpu=name,driver_version,compute_cap --format=csv,noheader 2>&1) || cards=
capability=${cards:+${cards##*, }}
capability=${capability:-9.0}

check configure 60 cmake -S . -B "$build" -DCMAKE_BUILD_TYPE=Release -DSHARDGRAD_CUDA=ON \
  -DCMAKE_CUDA_ARCHITECTURES="${capability/./}" -DCMAKE_PREFIX_PATH="$deps/usr"
((failed)) || check build "$time_limit" cmake --build "$build" --parallel "$jobs" \
  --target test_gpu test_backends step_gpu
((!failed)) || finish

check "CPU kernel tests" 60 "$build/tests/test_backends"
gpu_tests=$build/tests/cuda/test_gpu
# The program asks CUDA itself, and ends with another status than 0 if there is no GPU.
if ! "$gpu_tests" --version >"$logs/probe" 2>&1; then
  skip "everything on a GPU" "$(sed 's/^Skipped. //' "$logs/probe")"
  finish
fi

# Each suite has a process, so that one broken context does not hide the others' results.
for suite in ops memory training; do
  check "GPU tests ($suite)" 90 "$gpu_tests" --test-suite=$suite
done

workloads=(gpt2 gpt cnn mlp tiny)
for workload in "${workloads[@]}"; do
  check "$workload in shardgrad" 45 "$build/benchmarks/step_gpu" "$workload" --device gpu
done

if command -v compute-sanitizer >/dev/null; then
  for tool in memcheck racecheck; do
    check "$tool" 75 compute-sanitizer --tool $tool --error-exitcode 1 "$gpu_tests" \
      '--test-case=sizes that cross*,empty tensors*,a bad index*,AdamW*'
  done
else
  skip "memcheck and racecheck" "there is no compute-sanitizer"
fi

# Last, because compiling takes PyTorch the longest.
if "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' 2>/dev/null; then
  for workload in "${workloads[@]}"; do time_peer "$workload" torch 45; done
  for workload in "${workloads[@]}"; do time_peer "$workload" compile 150; done
else
  skip PyTorch "$python has no PyTorch that can use the GPU"
fi
finish
