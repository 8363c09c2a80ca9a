#!/usr/bin/env bash
# check_gpu_example.sh TRAIN_GPT MPIRUN
# With --device gpu, the processes form one job: it prints the CPU's losses once, and can resume.
set -euo pipefail
mpirun=$2
gpt=("$1" text --layers 1 --width 16 --sequence 8 --batch 4 --steps 4 --sample 4 --print-losses)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
seq 999 >text

"${gpt[@]}" >alone
on_gpus=("$mpirun" -n 2 "${gpt[@]}" --device gpu --mesh "dp=2,tp=2" --checkpoint gpt)
"${on_gpus[@]}" >together
paste <(sed -n 's/^step loss: //p' alone) <(sed -n 's/^step loss: //p' together) |
  awk 'NF != 2 || ($1 / $2 - 1)^2 > 1e-8 { print "differ:", $0; bad = 1 } END { exit bad || NR != 4 }'
"${on_gpus[@]}" >resumed
grep 'resuming from gpt after step 4' resumed
