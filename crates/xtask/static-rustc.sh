#!/usr/bin/env bash
# As a wrapper of rustc, links the workspace's programs with the C library, and strips them.
#
# RUSTFLAGS would compile every dependency again. So would `cargo rustc`: it takes one package at a
# time, and each package's dependencies have other features.
set -euo pipefail

if [[ -n ${CARGO_BIN_NAME:-} ]]; then
  exec "$@" -C target-feature=+crt-static -C strip=symbols
fi
exec "$@"
