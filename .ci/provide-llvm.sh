#!/usr/bin/env bash
# The features `cuda` and `cubecl-cpu` link LLVM, which CubeCL's build script downloads. On a Debian machine that
# cannot download it, this puts Debian's LLVM 22 where that script looks.
set -euo pipefail

version=$(sed -n '/^name = "tracel-llvm-bundler"/{n;s/version = "\(.*\)"/\1/p}' "$(dirname "$0")/../Cargo.lock")
prefix="${XDG_DATA_HOME:-$HOME/.local/share}/tracel/tracel-llvm-$version"
[ -e "$prefix/.tracel-llvm-installed" ] && exit 0

apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends llvm-22-dev libpolly-22-dev libzstd-dev

mkdir -p "$prefix/bin"
# Debian names libz3 by its path, which the build script turns into the name of a library that does not exist.
cat > "$prefix/bin/llvm-config" <<'SHIM'
#!/bin/sh
llvm-config-22 "$@" | sed 's#/[^ ]*/libz3\.so#-lz3#'
SHIM
chmod +x "$prefix/bin/llvm-config"
touch "$prefix/.tracel-llvm-installed"
