# Builds the Swift package against Apple's SDKs, and runs Apple's runtime.
# Hosted runners are virtual machines: this says nothing about the Neural Engine. Other compute units than the CPU are
# reported to hang there, so every step keeps to the CPU.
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
    strategy:
      fail-fast: false
      matrix:
        xcode: ["16.2", "26.3"] # Swift 6.0.3, and the runner's newest
    env:
      DEVELOPER_DIR: /Applications/Xcode_${{ matrix.xcode }}.app/Contents/Developer
    steps:
      - uses: actions/checkout@v4
      - name: Build for macOS
        run: swift build
      - name: Build for iOS
        if: ${{ !cancelled() }}
        run: xcodebuild build -scheme CoreMill -destination generic/platform=iOS -skipPackagePluginValidation
      - name: Build the documentation
        if: ${{ !cancelled() }}
        run: xcodebuild docbuild -scheme CoreMill -destination generic/platform=iOS -skipPackagePluginValidation
      - name: Build the sample app
        if: ${{ !cancelled() }}
        working-directory: examples/SampleApp
        run: |
          brew install xcodegen
          mkdir Bundles && xcodegen
          for platform in iOS macOS; do
            xcodebuild build -scheme SampleApp -destination generic/platform=$platform CODE_SIGNING_ALLOWED=NO
          done
  core-ml:
    runs-on: macos-15 # states and several functions need macOS 15
    timeout-minutes: 120
    env:
      DEVELOPER_DIR: /Applications/Xcode_26.3.app/Contents/Developer
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - run: make .venv/dev-installed PYTHON=python
      - name: Verify a real model on Core ML
        shell: bash
        run: |
          .venv/bin/coremill convert HuggingFaceTB/SmolLM2-135M-Instruct -o build/smollm2
          .venv/bin/coremill verify build/smollm2 --engine coreml --compute-units cpu-only | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Swift tests
        if: ${{ !cancelled() }}
        run: swift test
      - name: Quick Python tests
        if: ${{ !cancelled() }}
        run: make test
      - name: Python tests on Core ML
        if: ${{ !cancelled() }}
        run: .venv/bin/pytest -q -m device -k cpu-only
      # What is left of `make test-all`, which would also try the other compute units.
      - name: Slow Python tests
        if: ${{ !cancelled() }}
        run: |
          make build/op-cases/recorded
          .venv/bin/pytest -q -n auto --dist loadfile -m "slow and not device" --ignore tests/swift
