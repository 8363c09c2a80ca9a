#!/usr/bin/env bash
# Prints the path of a Python that has PyTorch, transformers, tokenizers and peft, which the
# comparisons of `llm` need. It makes one in the cache if there is none.
set -euo pipefail
cd "$(dirname "$0")/.."
cache=${XDG_CACHE_HOME:-$HOME/.cache}/shardgrad
transformers=5.27.1 tokenizers=0.23.3 peft=0.22.0
environment=$cache/transformers-$transformers-tokenizers-$tokenizers-peft-$peft

if [[ ! -e $environment/installed || ! -x $environment/bin/python ]]; then
  python=python3
  # PyPI's PyTorch brings gigabytes of CUDA, so the benchmarks' own is used where it can be had.
  if [[ -x $cache/peers/torch/bin/python ]] || command -v micromamba >/dev/null; then
    python=$(PYTHONPATH=benchmarks python3 -c 'import pathlib, programs, sys
print(programs.python_of(pathlib.Path(sys.argv[1]), "torch"))' "$cache/peers")
  fi
  echo "Installing transformers in $environment" >&2
  "$python" -m venv --clear --system-site-packages "$environment"
  "$environment/bin/pip" install --quiet --disable-pip-version-check torch \
    "transformers==$transformers" "tokenizers==$tokenizers" "peft==$peft" >&2
  touch "$environment/installed"
fi
echo "$environment/bin/python"
