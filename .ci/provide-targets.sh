#!/usr/bin/env bash
# Adds the standard library for each of these targets to the Rust toolchain: from rustup, or else from conda-forge.
# usage: .ci/provide-targets.sh TARGET...
set -euo pipefail
rustlib=$(rustc --print sysroot)/lib/rustlib
version=$(rustc --version | cut -d ' ' -f 2)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

for target in "$@"; do
  [ -d "$rustlib/$target" ] || timeout 60 rustup target add "$target" 2> /dev/null || {
    micromamba create --yes --quiet --no-deps --prefix "$scratch/$target" --channel conda-forge "rust-std-$target=$version"
    cp -r "$scratch/$target/lib/rustlib/$target" "$rustlib"
  }
done
