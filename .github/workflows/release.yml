# On a tag such as v0.1.0: the wheels, the image and the chart become files of a release.
# With the variables IMAGE and REGISTRY_USER and the secret REGISTRY_TOKEN, the image is pushed too.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, architecture: amd64}
          - {runner: ubuntu-24.04-arm, architecture: arm64}
    runs-on: ${{ matrix.runner }}
    env:
      ARCHIVE: dist/ticktrace-image-${{ matrix.architecture }}.tar.gz
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: The tag is the version
        run: grep -qx "__version__ = \"${GITHUB_REF_NAME#v}\"" producers/ticktrace/__init__.py
      - name: Wheels
        env:
          # Each is abi3, so the oldest Python builds it. The extension is optional, hence the test.
          CIBW_TEST_COMMAND: python -c "import ticktrace._native"
        run: |
          pipx run 'cibuildwheel~=3.1' --only "cp311-manylinux_$(uname -m)" --output-dir dist .
          CIBW_BUILD='cp39-*' pipx run 'cibuildwheel~=3.1' --output-dir dist producers
      - name: Image
        run: |
          image="ticktrace:${GITHUB_REF_NAME#v}"
          docker build -t "$image" .
          docker run --rm --shm-size 1g "$image" demo
          docker save "$image" | gzip > "$ARCHIVE"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.architecture }}
          path: dist

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Push the image
        if: vars.IMAGE != ''
        env:
          IMAGE: ${{ vars.IMAGE }}
          REGISTRY_USER: ${{ vars.REGISTRY_USER }}
          REGISTRY_TOKEN: ${{ secrets.REGISTRY_TOKEN }}
        run: |
          version="${GITHUB_REF_NAME#v}"
          docker login "${IMAGE%%/*}" --username "$REGISTRY_USER" --password-stdin <<< "$REGISTRY_TOKEN"
          for architecture in amd64 arm64; do
            docker load --input "dist/ticktrace-image-$architecture.tar.gz"
            docker tag "ticktrace:$version" "$IMAGE:$version-$architecture"
            docker push "$IMAGE:$version-$architecture"
          done
          docker buildx imagetools create --tag "$IMAGE:$version" "$IMAGE:$version"-{amd64,arm64}
      - name: Release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          helm package deploy/helm/ticktrace --destination dist
          gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
