# For a tag such as v0.2.0: a release with static binaries and crates, and an image in the repository's registry.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  binary:
    strategy:
      matrix:
        include:
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu }
    runs-on: ${{ matrix.runner }}
    env:
      TARGET: ${{ matrix.target }}
      # With glibc and not musl, the binary keeps jemalloc's thread that gives memory back.
      RUSTFLAGS: -C target-feature=+crt-static
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal
      - run: cargo +1.95 install --locked --path . --target "$TARGET" --root installed
      - run: test "$(installed/bin/lockstep --version)" = "lockstep ${GITHUB_REF_NAME#v}"
      - run: tar -czf "lockstep-$GITHUB_REF_NAME-$TARGET.tar.gz" LICENSE-* src/page/vendor/*.LICENSE -C installed/bin lockstep
      - uses: actions/upload-artifact@v4
        with: { name: "${{ matrix.target }}", path: "*.tar.gz" }

  crates:
    runs-on: ubuntu-24.04
    env:
      # A build that reaches for protoc has to fail.
      PROTOC: /nonexistent
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal
      - run: cargo +1.95 package --workspace --no-verify
      - run: |
          cd "$RUNNER_TEMP"
          for crate in "$GITHUB_WORKSPACE"/target/package/*.crate; do tar -xf "$crate"; done
          package=lockstep-mq-${GITHUB_REF_NAME#v}
          cargo +1.95 install --locked --path "$package" --config "$package/.ci/crates.toml" --root installed
      - uses: actions/upload-artifact@v4
        with: { name: crates, path: target/package/*.crate }

  image:
    needs: [binary, crates]
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    env:
      TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}"
          docker build --file examples/deploy/Dockerfile --tag "$image" .
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker push "$image"

  release:
    needs: [binary, crates, image]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
      - uses: actions/download-artifact@v4
        with: { merge-multiple: true }
      - run: sha256sum ./*.tar.gz ./*.crate >SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --notes "See CHANGELOG.md." ./*.tar.gz ./*.crate SHA256SUMS
