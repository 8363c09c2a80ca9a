#!/usr/bin/env bash
# Copies what gpu_check.sh needs from this Debian or Ubuntu machine, for one that has no network.
#
#   pack_dependencies.sh FOLDER
set -euo pipefail
deps=$(realpath -m "$1")
cd "$(dirname "$0")/.."

pack_headers() {
  dpkg --listfiles libeigen3-dev libfmt-dev libhwy-dev nlohmann-json3-dev libprotozero-dev \
    libcli11-dev libstb-dev doctest-dev zlib1g-dev libpcre2-dev libutf8proc-dev |
    grep -E '^/usr/include/|/cmake/(CLI11|doctest)/|/lib(z|pcre2-32|utf8proc)\.a$' |
    while read -r path; do [[ -d $path ]] || printf '%s\0' "$path"; done |
    xargs -0 cp --parents --target-directory="$deps"
  if [[ -d build/cudnn-frontend ]]; then cp -r build/cudnn-frontend/include "$deps/usr"; fi
}

open_mpi_path() { ompi_info --parsable --path "$1" | cut -d : -f 3; }

# Enough of Open MPI 4 for processes on one machine.
pack_mpi() {
  local mpi=$deps/mpi plugins
  plugins=$(open_mpi_path pkglibdir)
  rm -rf "$mpi"
  mkdir -p "$mpi"/{bin,include,lib/plugins,share}
  cp "$(command -v orterun)" "$mpi/bin/mpirun"
  cp "$(open_mpi_path incdir)"/mpi{,_portable_platform}.h "$mpi/include"
  cp -rL "$(open_mpi_path pkgdatadir)" "$mpi/share"
  cp "$(open_mpi_path libdir)/libmpi.so" "$mpi/lib"
  # The plug-ins for networks, batch systems and files would need many more libraries.
  find "$plugins" -name 'mca_*.so' |
    grep -vE 'ucx|uct|ofi|psm|openib|usnic|verbs|slurm|mca_(io|fs|fbtl|fcoll|sharedfp)_|treematch' |
    xargs cp --target-directory="$mpi/lib/plugins"
  cp -r /usr/lib/*/pmix2/lib/pmix "$mpi/lib"
  ldd "$mpi"/bin/* "$mpi"/lib/*.so "$mpi"/lib/plugins/* | awk '$3 ~ /^\// { print $3 }' | sort -u |
    grep -vE '/lib(c|m|z|udev|gcc_s|stdc\+\+)\.so' | xargs cp --target-directory="$mpi/lib"
}

scripts/install_packages.sh build test
scripts/install_cudnn_frontend.sh
mkdir -p "$deps"
pack_headers
if command -v orterun >/dev/null; then pack_mpi; else echo "There is no Open MPI 4 to pack."; fi
echo "The dependencies ($(du -sh --apparent-size "$deps" | cut -f 1)) are in $deps." \
  "Take that folder along with the sources."
