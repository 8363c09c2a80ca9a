#!/usr/bin/env bash
# Builds, tests and times shardgrad on a machine with a GPU, and writes one report. It needs CMake,
# a C++ compiler and the CUDA toolkit, but no network. The most useful parts run first.
#
#   gpu_check.sh --pack    On Debian or Ubuntu, with a network: copies the dependencies into DEPS.
#   gpu_check.sh           Runs the check, with the dependencies in DEPS if it exists.
#
# DEPS, BUILD, REPORT, CONFORMANCE, PYTHON, JOBS and TIME_LIMIT (in seconds) can be set in the
# environment.
set -euo pipefail
cd "$(dirname "$0")/.."
deps=$(realpath -m "${DEPS:-build/gpu-deps}")
build=$(realpath -m "${BUILD:-build/gpu}")
report=${REPORT:-build/gpu-report.txt}
conformance=$(realpath -m "${CONFORMANCE:-../shared/conformance}")
python=${PYTHON:-python3}
jobs=${JOBS:-$(nproc)}
time_limit=${TIME_LIMIT:-570}
cuda=${CUDA_HOME:-/usr/local/cuda}

if [[ $* == --pack ]]; then
  exec scripts/pack_dependencies.sh "$deps"
elif (($# > 0)); then
  echo "usage: gpu_check.sh [--pack]" >&2
  exit 2
fi

logs=$build/gpu-check-logs
step=$build/benchmarks/step_gpu
train_gpt=$build/examples/train_gpt_gpu
gpu_tests=$build/tests/cuda/test_gpu
peer=("$python" benchmarks/peers/gpu_step.py)
failed=0 incomplete=0 warm_up=

# Running a part, and reporting it

record() { printf '%-32s %s\n' "$1" "$2" | tee -a "$logs/summary"; }

skip() {
  record "$1" "skipped: $2"
  incomplete=1
}

# attempt NAME MOST_SECONDS COMMAND...
# The report gets the last `shown` lines of a part that passes, and more of one that fails.
attempt() {
  local name=$1 seconds=$2 started=$SECONDS status=0
  shift 2
  if ((seconds > time_limit - SECONDS)); then seconds=$((time_limit - SECONDS)); fi
  if ((seconds <= 0)); then
    record "$name" "not run: there was no time left"
    return 124
  fi
  timeout --kill-after=5 "$seconds" "$@" >"$logs/$name" 2>&1 </dev/null || status=$?
  if ((status == 137 && SECONDS - started >= seconds)); then status=124; fi
  case $status in
    0) record "$name" "passed in $((SECONDS - started)) s" ;;
    124) record "$name" "stopped after $seconds s" ;;
    *) record "$name" "FAILED with status $status" ;;
  esac
  grep '^{"workload"' "$logs/$name" >>"$logs/timings" || true
  {
    printf '\n== %s\n$ %s\n' "$name" "$*"
    tail -n $((status == 0 ? ${shown:-3} : 150)) "$logs/$name"
  } >>"$logs/details"
  return $status
}

# Both give the part's status, for the parts that depend on it. A fault of PyTorch's leaves a gap in
# the report, but is no fault of ours.
ours() { attempt "$@" || { failed=1 && return 1; }; }
theirs() { attempt "$@" || { incomplete=1 && return 1; }; }

check() { ours "$@" || true; }
time_ours() {
  check "$1 in shardgrad" 45 "$step" "$1" --device gpu
  check "$1 in shardgrad (compiled)" 60 "$step" "$1" --device gpu --compile
}
# time_peer WORKLOAD PEER MOST_SECONDS FLAG...
time_peer() { theirs "$1 in PyTorch ($2)" "$3" "${peer[@]}" "$1" --peer "$2" "${@:4}" || true; }

linked() {
  ldd "$train_gpt" 2>/dev/null | grep -oE 'lib(cudnn|nccl|mpi)\.so[.0-9]*' | sort -u | xargs
}

finish() {
  if [[ $warm_up ]]; then kill "$warm_up" 2>/dev/null || true; fi
  local verdict=PASSED
  if ((incomplete)); then verdict="INCOMPLETE: nothing of ours failed, but not everything ran"; fi
  if ((failed)); then verdict=FAILED; fi
  {
    echo "gpu-check, $(date -u +'%F %R') UTC, $SECONDS s: $verdict"
    echo "GPU: ${cards:-none}"
    echo "CPU: $(nproc) x$(grep -m 1 'model name' /proc/cpuinfo | cut -d : -f 2)"
    echo "Vector instructions: $(grep -owE 'avx2|avx512f|asimd' /proc/cpuinfo | sort -u | xargs)"
    echo "CUDA: $(nvcc --version 2>&1 | grep release || echo 'no nvcc')"
    echo "Optional libraries: $(linked)"
    printf '\n== Summary\n%s\n\n== Timings\n%s\n' "$(<"$logs/summary")" "$(<"$logs/timings")"
    cat "$logs/details"
  } >"$report"
  echo "$verdict. The report is in $report."
  exit $((failed ? 1 : incomplete ? 3 : 0))
}

# Building

# cuDNN and NCCL are not part of the toolkit, but PyTorch's wheels bring both. They lack only the
# plain name, libNAME.so, that CMake looks for.
borrow_from_pytorch() {
  local name=$1 folder
  c++ -E -x c++ -I"$cuda/include" - <<<"#include <$name.h>" &>/dev/null && return
  folder=$("$python" -c "import nvidia.$name as wheel; print(wheel.__path__[0])" 2>/dev/null) ||
    return 0
  mkdir -p "$build/borrowed"
  cp -rsf "$folder/include" "$folder/lib" "$build/borrowed"
  ln -sf "$(find "$folder/lib" -name "lib$name.so.*" -print -quit)" "$build/borrowed/lib/lib$name.so"
}

# The programs link with the packed MPI, so it is used only if it starts here.
use_packed_mpi() {
  local mpi=$deps/mpi
  local settings=(PATH="$mpi/bin:$PATH" OPAL_PREFIX="$mpi" OMPI_MCA_plm=isolated
    LD_LIBRARY_PATH="$mpi/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
    OMPI_MCA_mca_base_component_path="$mpi/lib/plugins"
    PMIX_MCA_mca_base_component_path="$mpi/lib/pmix")
  env "${settings[@]}" timeout 10 "$mpi/bin/mpirun" -n 1 true &>"$logs/packed MPI" || return 0
  export "${settings[@]}"
  # A compiler wrapper or pkg-config would name the machine's own MPI instead.
  options+=(-DMPI_SKIP_COMPILER_WRAPPER=ON -DCMAKE_DISABLE_FIND_PACKAGE_PkgConfig=ON
    -DMPI_CXX_HEADER_DIR="$mpi/include" -DMPI_CXX_LIB_NAMES=mpi
    -DMPI_mpi_LIBRARY="$mpi/lib/libmpi.so")
}

configure() {
  local capability=${cards:+${cards##*, }}
  capability=${capability:-9.0}
  local options=(-DCMAKE_BUILD_TYPE=Release -DSHARDGRAD_CUDA=ON
    -DCMAKE_CUDA_ARCHITECTURES="${capability/./}" -DCMAKE_PREFIX_PATH="$deps/usr;$build/borrowed")
  # Make builds a list of targets one at a time, which leaves cores idle.
  if command -v ninja >/dev/null; then export CMAKE_GENERATOR=Ninja; fi
  borrow_from_pytorch cudnn
  borrow_from_pytorch nccl
  use_packed_mpi
  ours configure 60 cmake -S . -B "$build" "${options[@]}"
}

# compile NAME MOST_SECONDS FOLDER TARGET...
compile() { ours "$1" "$2" cmake --build "$3" --parallel "$jobs" --target "${@:4}"; }

# The parts

compare_gpt2_losses() {
  local file=$build/gpt2.safetensors
  if theirs "gpt2's losses in PyTorch" 60 "${peer[@]}" gpt2 --save "$file"; then
    shown=20 check "gpt2's losses in shardgrad" 45 "$step" gpt2 --device gpu --check "$file"
    shown=20 check "gpt2's losses in shardgrad (compiled)" 45 \
      "$step" gpt2 --device gpu --check "$file" --compile
  fi
  rm -f "$file"
}

list_our_kernels() {
  local name="gpt2's kernels in shardgrad"
  if ! grep -q '^SHARDGRAD_CUPTI_LIBRARY.*\.so' "$build/CMakeCache.txt"; then
    skip "$name" "there is no CUPTI of CUDA 13"
  elif compile "build kernel_times" 60 "$build" kernel_times; then
    # Tracing slows the step, so its line of timings is dropped. No list at all is a failure.
    shown=150 check "$name" 45 bash -o pipefail -c '"$@" | grep -A 149 " launches, busy "' - \
      env CUDA_INJECTION64_PATH="$build/benchmarks/libkernel_times.so" \
      "$step" gpt2 --device gpu --seconds 0
  fi
}

# The runners are built as a user's programs are, with the installed package.
run_conformance() {
  local package=$build/package
  if [[ ! -f $conformance/ops.jsonl ]]; then
    skip conformance "there are no suites in $conformance"
    return
  fi
  ours install 30 cmake --install "$build" --prefix "$build/installed" &&
    ours "configure conformance" 30 cmake -S tests/package -B "$package" \
      -DCMAKE_PREFIX_PATH="$build/installed" -DCONFORMANCE_DIR="$conformance" \
      -DCMAKE_CXX_STANDARD_INCLUDE_DIRECTORIES="$deps/usr/include" &&
    compile "build conformance" 90 "$package" conformance_ops conformance_op_sharding || return 0
  check "conformance (ops)" 45 "$package/conformance_ops" "$conformance/ops.jsonl" --cuda
  check "conformance (sharded ops)" 60 "$package/conformance_ops" "$conformance/ops.jsonl" --cuda \
    --sharded
  check "conformance (OpSharding)" 15 "$package/conformance_op_sharding" \
    "$conformance/op_sharding.jsonl"
}

# NCCL does not promise that processes can share a GPU, so only wrong losses count against us.
try_two_processes() {
  local name="two NCCL processes" status=0
  if [[ $(linked) != *libmpi*libnccl* ]] || ! command -v mpirun >/dev/null; then
    skip "$name" "it needs MPI and NCCL"
    return
  fi
  attempt "$name" 45 tests/cuda/check_train_gpt.sh "$train_gpt" mpirun || status=$?
  if ((status == 1)); then failed=1; elif ((status != 0)); then incomplete=1; fi
}

run_sanitizer() {
  if ! command -v compute-sanitizer >/dev/null; then
    skip "memcheck and racecheck" "there is no compute-sanitizer"
    return
  fi
  for tool in memcheck racecheck; do
    check "$tool" 75 compute-sanitizer --tool $tool --error-exitcode 1 "$gpu_tests" \
      '--test-case=sizes that cross*,empty tensors*,a bad index*,AdamW*'
  done
}

test_cpu_kernels() {
  compile "build CPU kernel tests" 120 "$build" test_backends || return 0
  check "CPU kernel tests" 60 "$build/tests/test_backends"
}

# The check

rm -rf "$logs"
mkdir -p "$logs" "$(dirname "$report")"
touch "$logs"/{summary,details,timings}
PATH=$PATH:$cuda/bin
# Open MPI's settings for running as root, on this machine alone.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_oob_tcp_if_include=lo \
  OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_hwloc_base_binding_policy=none OMPI_MCA_pml=ob1 \
  OMPI_MCA_btl=self,vader
cards=$(timeout 20 nvidia-smi --query-gpu=name,driver_version,compute_cap --format=csv,noheader \
  2>&1) || cards=

has_pytorch=0
if timeout 60 "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' \
  2>/dev/null; then
  has_pytorch=1
  # The GPU is idle while we build, so torch.compile fills its cache meanwhile.
  timeout --kill-after=5 $((time_limit / 3 + 1)) "${peer[@]}" gpt2 --peer compile --seconds 0 \
    &>"$logs/warm-up" &
  warm_up=$!
else
  skip PyTorch "$python has no PyTorch that can use the GPU"
fi

configure || finish
compile build "$time_limit" "$build" step_gpu train_gpt_gpu test_gpu || finish

# The program asks CUDA itself, and ends with another status than 0 if there is no GPU.
if ! timeout 20 "$gpu_tests" --version >"$logs/probe" 2>&1; then
  skip "everything on a GPU" "$(sed 's/^Skipped. //' "$logs/probe")"
  test_cpu_kernels
  finish
fi
if [[ $(linked) != *libcudnn* ]]; then skip cuDNN "it or its frontend is missing or too old"; fi
wait  # Nothing else may use the GPU while it is timed.
warm_up=

time_ours gpt2
if ((has_pytorch)); then compare_gpt2_losses; fi
list_our_kernels
if ((has_pytorch)); then
  shown=150 time_peer gpt2 compile 90 --kernels
  shown=150 time_peer gpt2 torch 45 --kernels
fi

# Each suite has a process, so that one broken context does not hide the others' results.
for suite in ops tuned cudnn memory training fused compiled; do
  check "GPU tests ($suite)" 90 "$gpu_tests" --test-suite=$suite
done
check train_gpt 60 tests/cuda/check_train_gpt.sh "$train_gpt"
run_conformance
try_two_processes

small_workloads=(gpt cnn mlp tiny)
for workload in "${small_workloads[@]}"; do time_ours "$workload"; done
test_cpu_kernels
run_sanitizer
if ((has_pytorch)); then
  for workload in "${small_workloads[@]}"; do time_peer "$workload" torch 45; done
  for workload in "${small_workloads[@]}"; do time_peer "$workload" compile 90; done
fi
finish
