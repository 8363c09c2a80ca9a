#!/usr/bin/env bash
# Installs the missing packages of the named groups on Debian or Ubuntu, and lists them elsewhere.
#
#   install_packages.sh GROUP...
set -euo pipefail

packages=()
for group in "$@"; do
  case $group in
    build) packages+=(g++ cmake ninja-build ccache libeigen3-dev libfmt-dev libhwy-dev
      nlohmann-json3-dev libprotozero-dev libcli11-dev zlib1g-dev libstb-dev doctest-dev
      libpcre2-dev libutf8proc-dev) ;;
    demo) packages+=(dataset-fashion-mnist) ;;
    fetch) packages+=(curl ca-certificates) ;;
    test) packages+=(libbenchmark-dev libdlpack-dev libopenmpi-dev openmpi-bin) ;;
    sanitize) packages+=(clang-19 libclang-rt-19-dev llvm-19 lld) ;;
    lint) packages+=(clang-format-19 clang-tidy-19 clang-tools-19 python3 python3-venv) ;;
    fuzz) packages+=(clang-19 libclang-rt-19-dev llvm-19) ;;
    bench) packages+=(libbenchmark-dev python3) ;;
    clang) packages+=(clang-19 python3) ;;
    packaging) packages+=(dpkg-dev file) ;;
    aarch64) packages+=(g++-aarch64-linux-gnu qemu-user) ;;
    *)
      echo "install_packages.sh: there is no group '$group'" >&2
      exit 2
      ;;
  esac
done

if ! command -v apt-get >/dev/null; then
  echo "This is not Debian or Ubuntu. If the build fails, install your system's equivalents of:"
  echo "  ${packages[*]}"
  exit 0
fi

missing=()
for package in "${packages[@]}"; do
  status=$(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null || true)
  [[ $status == installed ]] || missing+=("$package")
done
((${#missing[@]} > 0)) || exit 0

echo "Installing ${missing[*]}"
as_root=()
if ((EUID != 0)); then as_root=(sudo); fi
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
  apt-get install -qq --no-install-recommends "${missing[@]}"
