#!/usr/bin/env bash
# Fetches what `llm` needs of a model on Hugging Face, once, and prints the folder that holds it.
#
#   fetch_model.sh HuggingFaceTB/SmolLM2-135M-Instruct
#
# Given a folder, it prints that. HF_TOKEN opens a gated model, and HF_ENDPOINT names a mirror.
set -euo pipefail
model=${1:-}
if [[ -d $model ]]; then
  printf '%s\n' "$model"
  exit
fi
name='[A-Za-z0-9_][A-Za-z0-9_.-]*'
if [[ ! $model =~ ^$name/$name$ ]]; then
  echo "fetch_model.sh: needs a folder, or a name such as distilbert/distilgpt2" >&2
  exit 2
fi

folder=${XDG_CACHE_HOME:-$HOME/.cache}/shardgrad/models/$model
# Files gather here, so that the folder is whole if it exists.
partial=$folder.partial

# Fails if the model has no such file, and ends the script for any other cause.
fetch() {
  local url=${HF_ENDPOINT:-https://huggingface.co}/$model/resolve/main/$1 status quiet=-sS
  [[ -f $partial/$1 ]] && return
  [[ -t 2 && $1 == *.safetensors ]] && quiet=--progress-bar
  # The token goes through a pipe, since any user can read a command line.
  status=$(curl $quiet --location --retry 3 --connect-timeout 30 --speed-limit 1 --speed-time 300 \
    --header @- --write-out '%{http_code}' --output "$partial/download" "$url" \
    <<<"${HF_TOKEN:+Authorization: Bearer $HF_TOKEN}") || status="a failed transfer"
  [[ $status == 404 ]] && return 1
  if [[ $status != 200 ]]; then
    echo "fetch_model.sh: $url gave $status; check the name, and set HF_TOKEN if it is gated" >&2
    exit 1
  fi
  mv "$partial/download" "$partial/$1"
}

need() { fetch "$1" || { echo "fetch_model.sh: $model has no $1" >&2 && exit 1; }; }

if [[ ! -d $folder ]]; then
  mkdir -p "$(dirname "$folder")"
  exec 9>"$folder.lock"
  flock 9
fi
if [[ ! -d $folder ]]; then
  echo "Fetching $model into $folder" >&2
  mkdir -p "$partial"
  need config.json
  need tokenizer.json
  for file in generation_config.json tokenizer_config.json special_tokens_map.json \
    chat_template.jinja; do
    fetch $file || true
  done
  if ! fetch model.safetensors; then
    need model.safetensors.index.json
    for file in $(grep -o "\"$name\.safetensors\"" "$partial"/*.index.json | tr -d '"' | sort -u); do
      need "$file"
    done
  fi
  rm -f "$partial/download"
  mv "$partial" "$folder"
fi
printf '%s\n' "$folder"
