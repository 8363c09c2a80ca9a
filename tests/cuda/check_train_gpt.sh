#!/usr/bin/env bash
# Checks that `train_gpt --device gpu --bf16` learns a real text, with the CPU's losses.
#
#   check_train_gpt.sh PROGRAM           Alone, and under fsdp,tensor on four devices.
#   check_train_gpt.sh PROGRAM MPIRUN    Under fsdp in two processes, which can share one GPU.
#
# PROGRAM is train_gpt linked with CUDA or with the stand-in. The status is 1 if the losses are
# wrong, and 3 if a run failed.
set -euo pipefail
program=$1 mpirun=${2:-}
text=$(dirname "$0")/../fixtures/prose.txt
steps=30
# Small, since the stand-in is slow. cuDNN's attention needs heads of 8n features and no dropout.
# A longer run or a higher rate meets spikes in the loss, which magnify any rounding.
train=("$program" "$text" --layers 2 --width 64 --heads 4 --sequence 32 --batch 8 --lr 0.002
  --steps "$steps" --sample 0 --threads 1 --print-losses)

# losses COMMAND...
losses() {
  local output
  output=$("$@") || { echo "failed: $*"$'\n'"$output" >&2 && exit 3; }
  sed -n 's/^step loss: //p' <<<"$output"
}

# compare NAME COMMAND...
# Rounding to bfloat16 moves these losses by about 2e-4.
compare() {
  local found
  found=$(losses "${@:2}")
  paste <(echo "$found") <(echo "$expected") | awk -v name="$1" -v steps="$steps" '
    NF != 2 || ($1 $2) !~ /^[0-9.]+$/ { print "Step " NR " lacks a loss: " $0; bad = 1; next }
    NR == 1 { first = $1 }
    NR > steps - 5 { last += $1 / 5 }
    { error = sqrt(($1 / $2 - 1) ^ 2); if (error > worst) worst = error }
    END {
      printf "%s: from %.3f to %.3f in %d steps, at most %.1e from the CPU\n",
        name, first, last, NR, worst
      if (last > first * 2 / 3) { print "The loss must fall by a third."; bad = 1 }
      if (worst > 1e-3) { print "The losses must agree to 1e-3."; bad = 1 }
      exit bad || NR != steps
    }'
}

expected=$(losses "${train[@]}" --bf16)
in_float32=$(losses "${train[@]}")
if [[ $expected == "$in_float32" ]]; then
  echo "--bf16 changes no loss."
  exit 1
fi

train+=(--bf16 --device gpu)
if [[ $mpirun ]]; then
  # NCCL takes one process for each GPU of a host, so each claims a host of its own, and they talk
  # through loopback sockets. NVIDIA does not support this.
  export NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_DEBUG=WARN NCCL_DEBUG_FILE=/dev/stderr
  compare "two processes" "$mpirun" -n 1 env NCCL_HOSTID=first "${train[@]}" --parallel fsdp \
    : -n 1 env NCCL_HOSTID=second "${train[@]}" --parallel fsdp
else
  compare alone "${train[@]}"
  compare fsdp,tensor "${train[@]}" --mesh dp=2,tp=2 --parallel fsdp,tensor
fi
