#!/usr/bin/env bash
# `record.sh N` has the release of format version N write the data directories and the backup in `tests/formats/N`.
#
# Version 2 is written by this checkout, or by RELEASED_BIN. For version 1 it builds 0.1.0 from its commit, which also
# writes `protocol/recorded/version-1.logs`. The seeds are those that between them give every kind of state.
# `SEEDS="$(seq 3000)"` gives a wider check.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$PWD release=$PWD/target/release-0.1.0 version=${1:?give the format version}

record_directories() {
    mkdir -p "tests/formats/$version"
    RELEASED_BIN=$1 RECORDING=$root/tests/formats/$version cargo test --workspace --test broker record_a_release -- --ignored
}

if [[ $version == 2 ]]; then
    [[ -n ${RELEASED_BIN:-} ]] || cargo build --locked --release
    record_directories "${RELEASED_BIN:-$root/target/release/lockstep}"
    exit
fi

mkdir -p "$release"
git archive 565049e | tar -x -C "$release"
# These two files as they were while their names still matched those of 0.1.0.
git archive 383f834 protocol/src/recorded/{effects,record}.rs | tar -x -C "$release"
cat >"$release/protocol/src/recorded.rs" <<'RUST'
mod effects;
mod record;

#[test]
fn record() {
    let [seeds, path] = ["SEEDS", "RECORDING"].map(|name| std::env::var(name).unwrap());
    let seeds = seeds.split_whitespace().map(|seed| seed.parse().unwrap());
    std::fs::write(path, record::logs(seeds, crate::archive::Encode::encode, effects::hash)).unwrap();
}
RUST
SEEDS=${SEEDS:-1188 2213 2467 2858 2915 2982} RECORDING=$root/protocol/recorded/version-1.logs \
    cargo test --locked --manifest-path "$release/Cargo.toml" -p lockstep-protocol recorded::record

if [[ -z ${RELEASED_BIN:-} ]]; then
    cargo build --locked --manifest-path "$release/Cargo.toml"
    RELEASED_BIN=$release/target/debug/lockstep
fi
record_directories "$RELEASED_BIN"
