# The demo, `doctor` and the tests marked `device` run Apple's runtime.
# Hosted runners are virtual machines: this says nothing about the Neural Engine.
name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  swift:
    runs-on: macos-15
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - name: Build for macOS
        run: swift build
      - name: Build for iOS
        if: ${{ !cancelled() }}
        run: xcodebuild build -scheme CoreMill -destination generic/platform=iOS -skipPackagePluginValidation
  core-ml:
    runs-on: macos-15 # states and several functions need macOS 15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - run: make demo PYTHON=python
      - name: Run doctor
        if: ${{ !cancelled() }}
        run: |
          mkdir -p reports
          status=0
          .venv/bin/coremill doctor > reports/built-in.md || status=$?
          .venv/bin/coremill doctor build/smollm2-135m > reports/smollm2.md || status=$?
          cat reports/*.md | tee -a "$GITHUB_STEP_SUMMARY"
          exit "$status"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: doctor
          path: reports
      - run: make test test-all PYTHON=python
        if: ${{ !cancelled() }}
