#!/usr/bin/env bash
# check_failure.sh PATTERN COMMAND...
# The job must end within ten seconds of printing "mishap", with a non-zero status and the pattern.
set -u
pattern=$1
shift
log=$(mktemp)
trap 'rm -f "$log"' EXIT

timeout 60 "$@" 2>&1 | while IFS= read -r line || [[ -n $line ]]; do
  echo "$EPOCHSECONDS $line"
done >"$log"
status=${PIPESTATUS[0]}
cat "$log"

# The processes' output may be mixed within a line.
mishap=$(awk '/mishap/ { print $1; exit }' "$log")
[[ -n $mishap ]] || exit 1
echo "status $status after about $((EPOCHSECONDS - mishap)) s"
((status != 0 && EPOCHSECONDS - mishap < 10)) && grep -Eq "$pattern" "$log"
