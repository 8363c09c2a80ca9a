#!/usr/bin/env bash
# Installs what check_charts.py needs, if it is missing, and prints the path of mermaid.min.js.
set -euo pipefail

prefix="${XDG_CACHE_HOME:-$HOME/.cache}/shardgrad/quarto"
mermaid="$prefix/share/quarto/formats/html/mermaid/mermaid.min.js"

if ! command -v chromium >/dev/null; then
  as_root=()
  if ((EUID != 0)); then as_root=(sudo); fi
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --no-install-recommends chromium fonts-dejavu-core >&2
fi

# Quarto bundles Mermaid as one file. Nothing else of it is used, so it needs no dependencies.
if [[ ! -f $mermaid ]]; then
  micromamba create --yes --quiet --no-deps --prefix "$prefix" --channel conda-forge quarto >&2
fi

ls "$mermaid"
