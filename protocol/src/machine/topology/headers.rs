//! The bindings of a headers exchange, in an index that finds a message's matches without looking at the others.
//!
//! A condition is a header's name, with or without a value. A binding that needs all of its conditions is a path of
//! them in a trie, and one that needs any is a path of one for each. A node is known by the 128-bit hash of its path,
//! so the trie's shape depends on the bindings alone.

use super::Steps;
use crate::checkpoint::Target;
use crate::machine::collections::SharedMap;
use crate::message::{TableRef, Value};
use crate::{Cause, Fault};
use std::collections::BTreeMap;
use xxhash_rust::xxh3::xxh3_128;

type Hash = u128;

const ROOT: Hash = 0;

/// Each item is there once for every path that has it.
#[derive(Clone, Debug, Default)]
pub(super) struct HeaderIndex {
    conditions: SharedMap<Hash, u32>,
    nodes: SharedMap<Hash, u32>,
    ends: SharedMap<(Hash, Target), u32>,
}

/// A headers binding's `x-match`.
pub(super) struct HeadersMode {
    any: bool,
    with_x: bool,
}

impl HeadersMode {
    pub fn of(arguments: TableRef) -> Result<Self, Fault> {
        let Some(value) = arguments.get("x-match") else { return Ok(Self { any: false, with_x: false }) };
        match value.as_string() {
            Some(mode @ (b"all" | b"any" | b"all-with-x" | b"any-with-x")) => {
                Ok(Self { any: mode.starts_with(b"any"), with_x: mode.ends_with(b"x") })
            }
            _ => Err(Cause::PreconditionFailed
                .because(format!("invalid x-match {value}; expected all, any, all-with-x or any-with-x"))),
        }
    }

    fn compares(&self, name: &[u8]) -> bool {
        name != b"x-match" && (self.with_x || !name.starts_with(b"x-"))
    }
}

/// A void value asks only that the header be there. An integer's width does not count.
fn condition(name: &[u8], value: Value) -> Hash {
    let number = value.as_integer().map(i64::to_be_bytes);
    let (kind, bytes) = number.as_ref().map_or((value.kind(), value.as_bytes()), |number| (b'l', number));
    xxh3_128(&[&[name.len() as u8, kind], name, bytes].concat())
}

fn child(node: Hash, condition: Hash) -> Hash {
    xxh3_128([node, condition].map(Hash::to_le_bytes).as_flattened())
}

fn paths(arguments: TableRef) -> Vec<Vec<Hash>> {
    let Ok(mode) = HeadersMode::of(arguments) else { return Vec::new() };
    let heeded = arguments.iter().filter(|(name, _)| mode.compares(name));
    let mut conditions = Vec::from_iter(heeded.map(|(name, value)| condition(name, value)));
    conditions.sort_unstable();
    conditions.dedup();
    if mode.any { conditions.into_iter().map(|condition| vec![condition]).collect() } else { vec![conditions] }
}

impl HeaderIndex {
    pub fn insert(&mut self, target: &Target, arguments: TableRef) {
        for path in paths(arguments) {
            let mut node = ROOT;
            for condition in path {
                node = child(node, condition);
                self.conditions.count_in(condition);
                self.nodes.count_in(node);
            }
            self.ends.count_in((node, target.clone()));
        }
    }

    pub fn remove(&mut self, target: &Target, arguments: TableRef) {
        for path in paths(arguments) {
            let mut node = ROOT;
            for condition in path {
                node = child(node, condition);
                self.conditions.count_out(&condition);
                self.nodes.count_out(&node);
            }
            self.ends.count_out(&(node, target.clone()));
        }
    }

    /// Reports each matching target, perhaps more than once.
    pub fn matches<'a>(&'a self, headers: TableRef, steps: &mut Steps, mut found: impl FnMut(&'a Target)) {
        // Of two headers with one name, the first counts.
        let mut by_name = BTreeMap::new();
        headers.iter().for_each(|(name, value)| _ = by_name.entry(name).or_insert(value));
        steps.look_up(2 * by_name.len());
        let met =
            by_name.into_iter().flat_map(|(name, value)| [value, Value::of(b'V', &[])].map(|it| condition(name, it)));
        let mut met = Vec::from_iter(met.filter(|condition| self.conditions.contains_key(condition)));
        met.sort_unstable();
        met.dedup();

        let mut pending = vec![(ROOT, &met[..])];
        while let Some((node, mut later)) = pending.pop().filter(|_| !steps.are_spent()) {
            steps.look_up(1 + later.len());
            let ends = self.ends.iter_from(|(end, _)| *end < node).take_while(|((end, _), _)| *end == node);
            ends.for_each(|((_, target), _)| found(steps.follow(target)));
            while let Some(condition) = later.split_off_first() {
                let next = child(node, *condition);
                pending.extend(self.nodes.contains_key(&next).then_some((next, later)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{QueueId, message::Table};
    use std::collections::BTreeSet;

    fn plainly_matches(wanted: TableRef, headers: TableRef) -> bool {
        let mode = HeadersMode::of(wanted).unwrap();
        let mut results = (wanted.iter().filter(|(name, _)| mode.compares(name)))
            .map(|(name, value)| headers.get(name).is_some_and(|found| value.is_void() || value.equivalent(found)));
        if mode.any { results.any(|matched| matched) } else { results.all(|matched| matched) }
    }

    #[test]
    fn agrees_with_a_plain_matcher_and_leaves_nothing_behind() {
        let mut random = fastrand::Rng::with_seed(6);
        let values = [(b'V', &[][..]), (b'b', &[1]), (b's', &[0, 1]), (b'S', &[1]), (b'x', &[1]), (b'S', b"two")];
        let draw = |random: &mut fastrand::Rng, count| -> Table {
            let field = |_| (["a", "b", "c", "x-d"][random.usize(..4)].as_bytes(), values[random.usize(..6)]);

            (0..count).map(field).map(|(name, (kind, bytes))| (name, Value::of(kind, bytes))).collect()
        };
        let (mut index, mut bindings) = (HeaderIndex::default(), Vec::new());
        for round in 0..1000 {
            let mode = ["all", "any", "all-with-x", "any-with-x"][random.usize(..4)];
            let (target, arguments) = (QueueId(random.u64(..300)), draw(&mut random, round % 4));
            let (target, arguments) = (Target::Queue(target), arguments.with_string("x-match", mode));
            index.insert(&target, arguments.view());
            bindings.push((target, arguments));
            if bindings.len() > 100 {
                let (target, arguments) = bindings.swap_remove(random.usize(..100));
                index.remove(&target, arguments.view());
            }
            let (headers, mut found) = (draw(&mut random, round % 7), BTreeSet::new());
            index.matches(headers.view(), &mut Steps::default(), |target| _ = found.insert(target));
            let expected = bindings.iter().filter(|(_, wanted)| plainly_matches(wanted.view(), headers.view()));
            assert_eq!(found, expected.map(|(target, _)| target).collect());
        }
        bindings.iter().for_each(|(target, arguments)| index.remove(target, arguments.view()));
        assert!(index.conditions.is_empty() && index.nodes.is_empty() && index.ends.is_empty());
    }
}
