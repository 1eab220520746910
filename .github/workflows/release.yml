name: release

on:
  release:
    types: [published]
  workflow_dispatch:

permissions:
  contents: write

jobs:
  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - run: ci/wheel
      - uses: actions/upload-artifact@v7
        with:
          name: wheel
          path: dist/*.whl
      - if: github.event_name == 'release'
        run: gh release upload "$TAG" dist/*.whl --clobber
        env:
          GH_TOKEN: ${{ github.token }}
          TAG: ${{ github.event.release.tag_name }}
