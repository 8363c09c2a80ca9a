#!/usr/bin/env bash
# Builds and runs tests/package, a user's project, by each route to the library, static and shared.
#
#   check_embedding.sh                   A moved installed tree and FetchContent, with g++. After a
#                                        release build, ccache has every object.
#   check_embedding.sh --full [SOURCES]  Also CPack's packages, CUDA if there is a toolkit, and clang.
#
# With SOURCES, clang's builds take the library's dependencies from that folder, in which this ran:
#   apt-get source eigen3 fmtlib highway nlohmann-json3 protozero
set -euo pipefail
full=false dependencies=
if [[ ${1-} == --full && $# -le 2 ]]; then
  full=true dependencies=${2:+$(realpath -e "$2")}
elif (($# > 0)); then
  echo "usage: check_embedding.sh [--full [SOURCES]]" >&2
  exit 2
fi
cd "$(dirname "$0")/.."
export CCACHE_BASEDIR=${CCACHE_BASEDIR:-$PWD} CCACHE_NOHASHDIR=1
export CMAKE_GENERATOR=Ninja CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache
export CUDAARCHS=80
work=$PWD/build/embedding
# Libraries are built two folders below their sources, as build/release is, so that ccache sees the
# same relative paths.
sources=$work/first/_deps/shardgrad-src
fetch=(-DGIT_URL="file://$work/repository" -DGIT_TAG=checked)

fail() {
  echo "failed: $1" >&2
  exit 1
}

# Shows a command's output only if it fails or warns.
quietly() {
  if ! "$@" >"$work/log" 2>&1 || grep -qE 'warning:|CMake Warning' "$work/log"; then
    cat "$work/log"
    fail "$*"
  fi
}

passed() { printf 'ok  %s (at %d s)\n' "$1" "$SECONDS"; }

# A repository of the working tree as it is, and the clone of it that FetchContent makes. The parent
# has no build type, which is when a subproject is most tempted to set one.
fetch_working_tree() {
  local git=(git --git-dir="$work/repository" --work-tree=.)
  git init --quiet --bare "$work/repository"
  "${git[@]}" add --all
  "${git[@]}" -c user.name=check -c user.email=check -c commit.gpgSign=false \
    commit --quiet --no-verify --message "The working tree"
  "${git[@]}" update-ref refs/tags/checked HEAD
  quietly cmake -S tests/package -B "$work/first" "${fetch[@]}"
  passed "FetchContent clones it, and changes no setting of the parent"
}

# run_project FOLDER CMAKE_ARGUMENT...
run_project() {
  quietly cmake -S tests/package -B "$@" -DCMAKE_BUILD_TYPE=Release
  quietly cmake --build "$1"
  quietly ctest --test-dir "$1" --output-on-failure --no-tests=error
}

# use_package PREFIX NAME
use_package() {
  local config
  config=$(find "$1" -name shardgrad-config.cmake)
  [[ $config ]] || fail "$1 has no CMake package"
  if grep -rF "$work" "$(dirname "$config")"; then fail "the package names where it was built"; fi
  run_project "$work/user-$CXX" -DCMAKE_PREFIX_PATH="$1" -Dshardgrad_DIR=NOTFOUND
  grep -qxF "shardgrad_DIR:PATH=$(dirname "$config")" "$work/user-$CXX/CMakeCache.txt" ||
    fail "find_package found another shardgrad than $1"
  passed "$2"
}

# check_installed NAME CMAKE_ARGUMENT...
check_installed() {
  local name=$1 build=$sources/build/library-$CXX out=$work/$1
  shift
  quietly cmake -S "$sources" -B "$build" -DBUILD_TESTING=OFF -DSHARDGRAD_BUILD_PROGRAMS=OFF \
    -DSHARDGRAD_CUDA="$cuda" "$@"
  quietly cmake --build "$build"
  quietly cmake --install "$build" --prefix "$out/installed"
  if $full; then quietly cpack --config "$build/CPackConfig.cmake" -G "TGZ;DEB" -B "$out"; fi

  mv "$out/installed" "$out/moved here"
  mv "$build" "$build.hidden"
  use_package "$out/moved here" "$name: find_package, on a moved tree"
  if $full; then
    tar --extract --file "$out"/shardgrad-*.tar.gz --one-top-level="$out/tgz"
    use_package "$out"/tgz/shardgrad-* "$name: CPack's TGZ"
    dpkg-deb --extract "$out"/shardgrad_*.deb "$out/deb"
    use_package "$out/deb/usr" "$name: CPack's DEB"
  fi
  mv "$build.hidden" "$build"
}

# check_fetched NAME CMAKE_ARGUMENT...
check_fetched() {
  local name=$1 build=$sources/build/parent-$CXX prefix=$work/$1/parent
  shift
  run_project "$build" "${fetch[@]}" -DFETCHCONTENT_SOURCE_DIR_SHARDGRAD="$sources" \
    -DENABLE_CUDA="$cuda" "$@"
  quietly cmake --install "$build" --prefix "$prefix"
  [[ $(find "$prefix" -not -type d) == "$prefix/bin/first_program" ]] ||
    fail "the subproject adds to what the parent installs"
  [[ -z $(find "$build" -name 'CPack*') ]] || fail "the subproject configures CPack"
  passed "$name: FetchContent"
}

check_size() {
  local bytes
  strip -o "$work/stripped.so" "$sources/build/library-$CXX/libshardgrad.so"
  bytes=$(stat --format=%s "$work/stripped.so")
  ((bytes <= 10000000)) || fail "the stripped library has $bytes bytes, over 10 MB"
  passed "$CXX: the stripped library has $bytes bytes"
}

# check_compiler CMAKE_ARGUMENT...
check_compiler() {
  check_installed "$CXX-static" -DBUILD_SHARED_LIBS=OFF "$@"
  check_installed "$CXX-shared" -DBUILD_SHARED_LIBS=ON "$@"
  check_size
  check_fetched "$CXX-static" -DBUILD_SHARED_LIBS=OFF "$@"
  check_fetched "$CXX-shared" -DBUILD_SHARED_LIBS=ON "$@"
}

check_clang_with_sources() {
  local arguments=() pair folder
  for pair in EIGEN:eigen3 FMT:fmtlib HIGHWAY:highway JSON:nlohmann-json3 PROTOZERO:protozero; do
    folder=$(find "$dependencies" -maxdepth 1 -type d -name "${pair#*:}-*")
    [[ -d $folder ]] || fail "$dependencies needs one folder ${pair#*:}-VERSION"
    arguments+=("-DFETCHCONTENT_SOURCE_DIR_SHARDGRAD_${pair%:*}=$folder")
  done
  check_compiler "${arguments[@]}"
  ninja -C "$sources/build/parent-$CXX" -t deps >"$work/headers"
  if grep -Em1 '/usr/include/(eigen3|fmt|hwy|nlohmann|protozero)/' "$work/headers"; then
    fail "an installed header was used"
  fi
  passed "$CXX: every dependency came from FETCHCONTENT_SOURCE_DIR_*"
}

scripts/install_packages.sh build
if $full; then scripts/install_packages.sh clang packaging; fi
rm -rf "$work"
mkdir -p "$work"

export CXX=c++ # The name by which the release build knows g++.
cuda=OFF
if $full && command -v nvcc >/dev/null; then cuda=ON; fi
fetch_working_tree
check_compiler
$full || exit 0

CXX=clang++-19 cuda=OFF
if [[ $dependencies ]]; then check_clang_with_sources; else check_compiler; fi
