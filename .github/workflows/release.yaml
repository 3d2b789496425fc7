name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
      # A variable of the repository: the host of the registry that takes its workflows' tokens.
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Name what is published
        run: |
          echo "REPOSITORY=${REGISTRY:?set the variable REGISTRY}/${GITHUB_REPOSITORY,,}" >> "$GITHUB_ENV"
          echo "VERSION=${GITHUB_REF_NAME#v}" >> "$GITHUB_ENV"
      - run: make test test-dist dist
      - name: Check that the tag is the version
        run: ls "dist/llmscaler-$VERSION".{tgz,yaml,tar.gz} "dist/llmscaler-$VERSION"-*.whl
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - uses: azure/setup-helm@v4
      - name: Publish the image and the chart
        run: |
          docker login "$REGISTRY" --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          docker buildx build --platform linux/amd64,linux/arm64 --tag "$REPOSITORY:$VERSION" --push .
          helm push "dist/llmscaler-$VERSION.tgz" "oci://${REPOSITORY%/*}/charts"
      - name: Publish the files
        run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
