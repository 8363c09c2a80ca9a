#!/usr/bin/env bash
# Runs train_gpt over TCP between two network namespaces, and compares its losses with those of one
# process. Needs root, iproute2 and Open MPI. Nothing leaves the two namespaces.
#
#   scripts/two_hosts.sh [BUILD_FOLDER]
set -euo pipefail
program=$(realpath "${1:-build/release}/examples/train_gpt")
work=$(mktemp -d)
a=shardgrad-$$-a b=shardgrad-$$-b
trap 'ip netns delete "$a"; ip netns delete "$b"; rm -rf "$work"' EXIT

ip netns add "$a"
ip netns add "$b"
ip link add wire netns "$a" type veth peer name wire netns "$b"
number=1
for host in "$a" "$b"; do
  ip -n "$host" address add "10.213.0.$((number++))/24" dev wire
  ip -n "$host" link set wire up
  ip -n "$host" link set lo up
done

# Stands in for ssh: the second host has its own network, name and temporary folder.
mkdir "$work/b"
cat >"$work/remote" <<END
#!/bin/sh
shift
TMPDIR=$work/b exec ip netns exec $b unshare --uts sh -c "hostname host-b; \$*"
END
chmod +x "$work/remote"

seq 20000 >"$work/text"
train=("$program" "$work/text" --steps 20 --layers 2 --width 64 --sample 0 --print-losses)
"${train[@]}" >"$work/alone"
ip netns exec "$a" timeout 120 mpirun --allow-run-as-root --host 10.213.0.1,10.213.0.2 \
  --bind-to none --mca plm_rsh_agent "$work/remote" --mca pml ob1 --mca btl self,tcp \
  --mca btl_tcp_if_include wire --mca oob_tcp_if_include wire \
  "${train[@]}" --threads 1 --parallel data >"$work/together"

bytes=$(ip netns exec "$b" cat /sys/class/net/wire/statistics/tx_bytes)
echo "the second host sent $bytes bytes"
((bytes > 5000000))
paste <(sed -n 's/^step loss: //p' "$work/alone") <(sed -n 's/^step loss: //p' "$work/together") |
  awk 'NF != 2 || ($1 / $2 - 1)^2 > 1e-8 { print "differ:", $0; bad = 1 } END { exit bad || NR != 20 }'
echo "all 20 losses are within 1e-4 of one process's"
