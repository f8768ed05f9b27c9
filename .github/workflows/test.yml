name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        script: [run, long]
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          # The upgrade test builds the released commit.
          fetch-depth: 0
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install 1.95 --profile minimal && rustup override set 1.95
      - run: sudo modprobe br_netfilter
      - run: sudo --preserve-env env "PATH=$PATH" .ci/${{ matrix.script }}
      - if: failure()
        run: sudo chown -R "$USER" target
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: logs-${{ matrix.script }}
          path: target/e2e-logs
