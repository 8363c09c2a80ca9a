#!/usr/bin/env bash
# Fuzzes the parsers one after another, each for that many seconds of CPU time.
#
#   fuzz.sh BUILD_FOLDER SECONDS [TARGET...]     By default, every target.
#
# BUILD_FOLDER/runs/TARGET keeps the corpus for the next run, the log, and any input that failed.
set -euo pipefail
if (($# < 2)) || [[ ! $2 =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: fuzz.sh BUILD_FOLDER SECONDS [TARGET...]" >&2
  exit 2
fi
program=$1/tests/fuzz/fuzz runs=$1/runs seconds=$2
shift 2

# The targets save files, and flushing each to a disk would take most of their time.
TMPDIR=$(mktemp -d "$([[ -w /dev/shm ]] && echo /dev/shm || echo /tmp)/shardgrad-XXXXXX")
trap 'rm -rf "$TMPDIR"' EXIT
export TMPDIR UBSAN_OPTIONS=print_stacktrace=1 ASAN_OPTIONS=quarantine_size_mb=32:malloc_context_size=8

"$program" --prepare="$runs"
targets=("$@")
((${#targets[@]} > 0)) || mapfile -t targets < <(ls "$runs")

status=0
TIMEFORMAT='  %0U s user and %0S s system time'
for target in "${targets[@]}"; do
  run=$runs/$target
  if [[ ! -d $run ]]; then
    echo "fuzz.sh: there is no target '$target'; choose from" "$(ls -m "$runs")" >&2
    exit 2
  fi
  echo "$target"
  if { time "$program" --target="$target" --cpu-seconds="$seconds" -dict="$run/dictionary" \
    -artifact_prefix="$run/" -max_len=4096 -rss_limit_mb=1024 -malloc_limit_mb=64 -timeout=600 \
    -report_slow_units=600 -print_final_stats=1 -print_funcs=0 "$run/corpus" &>"$run/log"; }; then
    awk '$3 == "cov:" { edges = $4 } /^stat::number_of_executed/ { inputs = $2 }
         /^stat::peak_rss/ { print "  " inputs " inputs, " edges " edges, " $2 " MB at most" }' "$run/log"
  else
    grep -v '^#[0-9]' "$run/log" | tail -n 80
    echo "To run that input again: $program --target=$target FILE"
    status=1
  fi
done
exit $status
