#!/usr/bin/env bash
# Stands in for rustc on the workspace's own crates, so that libFuzzer sees their branches and the
# dependencies of an ordinary build still serve.
[[ $* == *"--crate-name borough_"* || $* == *"--crate-name fuzzer "* ]] || exec "$@"
exec "$@" -Copt-level=2 -Cdebug-assertions -Cpasses=sancov-module \
  -Cllvm-args=-sanitizer-coverage-{level=4,inline-8bit-counters,pc-table,trace-compares}
