//! Topic patterns in a trie.

use super::Steps;
use crate::Name;
use crate::machine::collections::SharedMap;

const ROOT: u64 = 0;

#[derive(Clone, Debug, Default)]
struct Node {
    children: SharedMap<Name, u64>,
    /// The pattern that ends here.
    pattern: Option<Name>,
    /// Whether the node is reached by `#`, and so takes any number of further words.
    repeats: bool,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Topics {
    nodes: SharedMap<u64, Node>,
    last_node: u64,
}

fn words(key: &[u8]) -> impl Iterator<Item = &[u8]> {
    key.split(|byte| *byte == b'.').filter(|_| !key.is_empty())
}

impl Topics {
    pub fn insert(&mut self, pattern: &Name) {
        let mut at = ROOT;
        for word in words(pattern) {
            at = *self.nodes.get_or_insert_with(at, Node::default).children.get_or_insert_with(word.into(), || {
                self.last_node += 1;
                self.last_node
            });
            self.node(at).repeats = word == b"#";
        }
        self.node(at).pattern = Some(pattern.clone());
    }

    pub fn remove(&mut self, pattern: &Name) {
        let (mut path, mut at) = (Vec::new(), ROOT);
        for word in words(pattern) {
            let Some(child) = self.child(at, word) else { return };
            path.push((at, word));
            at = child;
        }
        self.node(at).pattern = None;
        while let Some((parent, word)) = path.pop()
            && self.nodes.get(&at).is_some_and(|node| node.pattern.is_none() && node.children.is_empty())
        {
            self.nodes.remove(&at);
            self.node(parent).children.remove(word);
            at = parent;
        }
        // Matching is charged by the node, so an emptied trie has to be the same as a new one.
        if self.nodes.get(&ROOT).is_some_and(|root| root.pattern.is_none() && root.children.is_empty()) {
            self.nodes.remove(&ROOT);
        }
    }

    /// Follows all paths together, word by word, so that no arrangement of `#` makes it backtrack.
    pub fn matches<'a>(&'a self, key: &[u8], steps: &mut Steps) -> impl Iterator<Item = &'a Name> + use<'a> {
        let (mut reached, mut next) = (Vec::new(), Vec::new());
        self.enter(ROOT, &mut reached);
        for word in words(key) {
            steps.look_up(2 * reached.len());
            if steps.are_spent() {
                reached.clear();
            }
            for (id, node) in reached.drain(..) {
                // What a `#` leads to from here has been reached already, and stays by the last line.
                let children =
                    [word, b"*"].into_iter().filter(|word| *word != b"#").filter_map(|word| node.children.get(word));
                children.for_each(|child| self.enter(*child, &mut next));
                next.extend(node.repeats.then_some((id, node)));
            }
            next.sort_unstable_by_key(|(id, _)| *id);
            next.dedup_by_key(|(id, _)| *id);
            std::mem::swap(&mut reached, &mut next);
        }
        reached.into_iter().filter_map(|(_, node)| node.pattern.as_ref())
    }

    /// Adds a node, and those that a `#` reaches from it without taking a word.
    fn enter<'a>(&'a self, id: u64, reached: &mut Vec<(u64, &'a Node)>) {
        let mut at = Some(id);
        while let Some((id, node)) = at.and_then(|id| Some((id, self.nodes.get(&id)?))) {
            reached.push((id, node));
            at = node.children.get(&b"#"[..]).copied();
        }
    }

    fn node(&mut self, id: u64) -> &mut Node {
        self.nodes.get_or_insert_with(id, Node::default)
    }

    fn child(&self, id: u64, word: &[u8]) -> Option<u64> {
        self.nodes.get(&id)?.children.get(word).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    fn plainly_matches(pattern: &[&[u8]], key: &[&[u8]]) -> bool {
        match pattern {
            [] => key.is_empty(),
            [b"#", rest @ ..] => (0..=key.len()).any(|skip| plainly_matches(rest, &key[skip..])),
            [word, rest @ ..] => {
                !key.is_empty() && (*word == b"*" || *word == key[0]) && plainly_matches(rest, &key[1..])
            }
        }
    }

    #[test]
    fn agrees_with_a_plain_matcher_and_leaves_nothing_behind() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut draw = || -> Name {
            let words: Vec<_> = (0..random.usize(..5)).map(|_| ["a", "b", "", "*", "#"][random.usize(..5)]).collect();
            words.join(".").into()
        };
        let (mut topics, mut patterns) = (Topics::default(), BTreeSet::new());
        for _ in 0..1000 {
            let (pattern, key) = (draw(), draw());
            if patterns.remove(&pattern) {
                topics.remove(&pattern);
            } else {
                topics.insert(&pattern);
                patterns.insert(pattern);
            }
            let key_words: Vec<_> = words(&key).collect();
            let expected = patterns.iter().filter(|p| plainly_matches(&words(p).collect::<Vec<_>>(), &key_words));
            let found = BTreeSet::from_iter(topics.matches(&key, &mut Steps::default()));
            assert_eq!(found, expected.collect(), "{key}");
        }
        patterns.iter().for_each(|pattern| topics.remove(pattern));
        assert!(topics.nodes.is_empty());
    }
}
