#!/usr/bin/env bash
# Puts the headers of cuDNN's frontend in build/cudnn-frontend, where CMake looks for them, if this
# machine has cuDNN. The library also builds without them, so a failure here is only a notice.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

version=1.35.1
folder=build/cudnn-frontend

has_cudnn() {
  local nvcc prefix
  nvcc=$(readlink -f "$(command -v nvcc)")
  for prefix in "${CUDNN_ROOT:-}" "${CUDAToolkit_ROOT:-}" "${nvcc%/bin/nvcc}" /usr/local/cuda /usr; do
    [[ $prefix ]] || continue
    [[ -f $prefix/include/cudnn.h || -f $prefix/include/$(uname -m)-linux-gnu/cudnn.h ]] && return 0
  done
  return 1
}

# NVIDIA publishes the headers in a Python package. Nothing else of it is kept, and none is run.
install() {
  python3 -m pip download --quiet --disable-pip-version-check --no-deps --only-binary :all: \
    --retries 0 --timeout 10 --dest "$download" "nvidia-cudnn-frontend==$version" &&
    python3 -m zipfile --extract "$download"/*.whl "$download/files" &&
    rm -rf "$folder" && mkdir -p "$folder" &&
    mv "$download"/files/include "$download"/files/*.dist-info/licenses "$folder" &&
    echo "$version" >"$folder/version"
}

if [[ $(cat "$folder/version" 2>/dev/null) == "$version" ]] || ! has_cudnn; then exit 0; fi

download=$(mktemp -d) || exit 0
trap 'rm -rf "$download"' EXIT
echo "Installing cuDNN's frontend $version in $folder"
if ! install; then
  echo "That failed. It needs a network and Python's pip. The build goes on without it." >&2
fi
