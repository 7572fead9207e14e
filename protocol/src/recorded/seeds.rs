//! Chooses the seeds of a recording.

use super::record::{ENTRIES_PER_CHECKPOINT, script_bytes};
use crate::Version;
use crate::archive::Cursor;
use crate::checkpoint::read_record;
use crate::fuzzing::Script;
use std::collections::BTreeSet;

const SEEDS_TRIED: u64 = 800;

/// The names of a value's variant and of those nested in it.
fn kind_of(value: impl std::fmt::Debug) -> String {
    let leading = |part: &str| String::from_iter(part.chars().take_while(|it| it.is_alphabetic() || *it == '('));
    let text = format!("{value:?}");
    let kind = String::from_iter(text.split("record: ").map(leading));
    Vec::from_iter(kind.split('(').filter(|name| name.starts_with(char::is_uppercase))).join(" ")
}

fn kinds_of(seed: u64) -> BTreeSet<String> {
    let ((group, bytes), mut kinds, mut buffer) = (script_bytes(seed), BTreeSet::new(), Vec::new());
    let mut script = Script::new(group, &bytes);
    while let Some((entry, effects)) = script.next() {
        kinds.extend(effects.notices.iter().map(kind_of));
        if entry.index.is_multiple_of(ENTRIES_PER_CHECKPOINT) {
            let checkpoint = script.machine.to_bytes();
            let mut input = Cursor(&checkpoint);
            Version::take_header(&mut input);
            kinds.extend(std::iter::from_fn(|| read_record(&mut input.0, &mut buffer).unwrap()).map(kind_of));
        }
    }
    kinds
}

#[test]
#[ignore = "it prints the seeds for a new recording, and takes a minute"]
fn few_seeds_give_every_kind() {
    let (mut left, mut chosen) = (Vec::from_iter((0..SEEDS_TRIED).map(|seed| (seed, kinds_of(seed)))), BTreeSet::new());
    while let Some((seed, new)) = left.iter().max_by_key(|(_, it)| it.len()).filter(|(_, it)| !it.is_empty()).cloned() {
        left.iter_mut().for_each(|(_, kinds)| kinds.retain(|kind| !new.contains(kind)));
        println!("{seed}: {new:?}");
        chosen.insert(seed);
    }
    assert!(chosen.len() < 20, "the recording would be large");
    println!("{chosen:?}");
}
