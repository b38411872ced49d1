# Builds a wheel for each PyTorch and Python, checks that it trains, and drafts a release of them.
# This workflow has been checked with actionlint, but has not run.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-latest
    container: debian:12 # the wheels need its glibc, 2.36, at most
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.11", "2.12", "2.13", "2.14", "2.15", "2.16"]
        python: ["3.11", "3.12", "3.13"]
    defaults:
      run:
        shell: bash -el {0}
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends bzip2 ca-certificates git make
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: build
          create-args: python=${{ matrix.python }} pip cuda-nvcc-impl cuda-version=13.0
      - run: python -m pip install "torch==${{ matrix.torch }}.*"
      - run: make wheel PYTHON=python
      - name: Check that the wheel has its CUDA kernels
        run: test -z "$(find dist -name '*no.cuda.kernels*')"
      - uses: actions/upload-artifact@v4
        with:
          name: torch${{ matrix.torch }}-python${{ matrix.python }}
          path: dist/*.whl

  check:
    needs: wheel
    runs-on: ubuntu-latest
    container: python:${{ matrix.python }}-slim # it has no compiler
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.11", "2.12", "2.13", "2.14", "2.15", "2.16"]
        python: ["3.11", "3.12", "3.13"]
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: torch${{ matrix.torch }}-python${{ matrix.python }}
      - run: pip install --no-cache-dir ./*.whl
      - run: farspan doctor

  publish:
    if: startsWith(github.ref, 'refs/tags/')
    needs: check
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" ./*.whl --draft --generate-notes
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
