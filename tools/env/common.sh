# shellcheck shell=bash
# The scripts that find and install things share this file, which says where the cache is and how to fail.

fail() {
  echo "ampguard: $*" >&2
  exit 2
}

cache=${AMPGUARD_CACHE:-${XDG_CACHE_HOME:-${HOME:?set HOME or AMPGUARD_CACHE}/.cache}/ampguard}
[[ $cache == /* ]] || fail "the cache folder must be an absolute path, not '$cache'; set AMPGUARD_CACHE"
[[ $cache != *[[:space:]]* ]] || fail "conda packages cannot live in '$cache', which holds a space; set AMPGUARD_CACHE"

# Saves standard input under a name made from its content and prints that name. Concurrent callers never see
# half a file, and a changed file has a new name, which is what makes Bazel notice.
store_in_cache() {
  local suffix=$1 content path
  content=$(cat)
  path="$cache/generated/$(sha256sum <<<"$content" | cut -c1-12)-$suffix"
  if [[ ! -e $path ]]; then
    mkdir -p "$cache/generated"
    printf '%s\n' "$content" >"$path.$$"
    chmod +x "$path.$$"
    mv "$path.$$" "$path"
  fi
  echo "$path"
}

require_gxx() {
  command -v g++ >/dev/null || fail "install a C++ compiler, g++ 12 or later (Debian and Ubuntu: apt-get install g++)"
  local version
  version=$(g++ -dumpversion)
  ((${version%%.*} >= 12)) || fail "g++ $version is too old for this project's C++20; install g++ 12 or later"
}

# conda-forge's clang aims at conda's own sysroot. These flags aim it at the machine's C++ library and linker.
clang_host_flags() {
  echo "--no-default-config --target=$(g++ -dumpmachine) --sysroot=/" \
    "--gcc-install-dir=$(dirname "$(g++ -print-libgcc-file-name)")"
}
