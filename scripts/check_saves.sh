#!/usr/bin/env bash
# Checks that a path holds a whole checkpoint however a save ends.
#
#   scripts/check_saves.sh kill [PROGRAM]   kill -9 at 50 random moments of saving
#   scripts/check_saves.sh full [PROGRAM]   a full disk: a small tmpfs in a mount namespace of its own
set -euo pipefail
mode=${1:?kill or full}
program=$(realpath "${2:-build/release/tests/mpi/mpi_scenario}")

if [[ $mode == full ]]; then
  unshare --map-root-user --mount true || { echo "cannot make a mount namespace" && exit 77; }
  exec unshare --map-root-user --mount "$0" full-inside "$program"
fi

folder=$(mktemp -d)
file=$folder/checkpoint
count_files() { find "$folder" -type f "$@" | wc -l; }

if [[ $mode == full-inside ]]; then
  # Room for one checkpoint of 2 MB, so the second save fails.
  mount -t tmpfs -o size=3m tmpfs "$folder" || { rmdir "$folder" && exit 77; }
  trap 'umount "$folder" && rmdir "$folder"' EXIT
  { "$program" save "$file" 2>&1 || true; } | grep 'No space left'
  "$program" check "$file"
  (($(count_files) == 1))
  echo "the old checkpoint is whole, and no temporary file is left"
  exit
fi

saver=
trap '[[ -z $saver ]] || kill -9 "$saver"; rm -rf "$folder"' EXIT
RANDOM=1
interrupted=0
for _ in {1..50}; do
  touch -c -d @0 "$file"
  "$program" save "$file" &
  saver=$!
  # From its first save on, the program does little else.
  while [[ ! -e $file || $(stat -c %Y "$file") == 0 ]]; do
    kill -0 "$saver"
    sleep 0.005
  done
  sleep "$(printf '0.%03d' $((RANDOM % 30)))"
  kill -9 "$saver"
  wait "$saver" 2>/dev/null || true
  saver=
  "$program" check "$file"
  files=$(count_files -not -name '*.owner') # A temporary file has one that names its writer.
  ((files <= 2))
  interrupted=$((interrupted + files - 1))
done
echo "50 kills left a whole checkpoint; $interrupted left a temporary file, which the next save removed"
((interrupted > 0))
