# Every change is tested and built. A tag vX.Y.Z also pushes the images and the chart, and drafts a release.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    # The tests take Redis and Chromium from Debian.
    container:
      image: python:3.11-bookworm
      options: --init --shm-size=1g
    timeout-minutes: 45
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: git config --global --add safe.directory '*'
      - run: .ci/run

  wheels:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: pypa/cibuildwheel@v3.1.4
        env:
          CIBW_BUILD: cp311-* cp312-* cp313-*
          CIBW_SKIP: "*-musllinux_*"
          CIBW_TEST_COMMAND: python -c "from warmpod_indexer.keys import NATIVE; assert NATIVE"
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.runner }}
          path: wheelhouse/*.whl

  package:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - run: pipx run build --sdist
      - run: helm lint --strict charts/warmpod
      - run: helm package charts/warmpod --destination dist
      - name: The tag names this version
        if: github.ref_type == 'tag'
        run: test -f "dist/warmpod-${GITHUB_REF_NAME#v}.tgz"
      - uses: actions/upload-artifact@v4
        with:
          name: dist-source-and-chart
          path: dist/*

  images:
    needs: [test, package]
    strategy:
      matrix:
        include:
          - {target: slim, suffix: ""}
          - {target: worker, suffix: -worker}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      contents: read
      packages: write
    env:
      TARGET: ${{ matrix.target }}
      SUFFIX: ${{ matrix.suffix }}
    steps:
      - uses: actions/checkout@v4
      - name: Make room for CUDA's libraries
        if: matrix.target == 'worker'
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - run: docker build --target "$TARGET" --tag built .
      - run: docker run --rm --read-only --tmpfs /tmp built demo
      - name: Push
        if: github.ref_type == 'tag'
        env:
          TOKEN: ${{ github.token }}
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}$SUFFIX"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          docker tag built "$image"
          docker push "$image"

  release:
    if: github.ref_type == 'tag'
    needs: [wheels, images]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: azure/setup-helm@v4
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - run: |
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          helm push dist/warmpod-*.tgz "oci://ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/charts"
          gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --draft --generate-notes
