//! Decides which digest of a checkpoint is right. All replicas read the same reports in the same order, and so agree.

use lockstep_protocol::{Digest, NodeId, log::Configuration};
use std::collections::BTreeMap;

pub(super) struct Tally {
    /// The configuration as of the checkpoint. A learner is compared with the verdict, and has no say in it.
    configuration: Configuration,
    reports: BTreeMap<NodeId, Digest>,
    pub verdict: Option<Digest>,
}

impl Tally {
    pub fn new(configuration: Configuration) -> Self {
        Self { configuration, reports: BTreeMap::new(), verdict: None }
    }

    /// Counts a node's digest. Its first report stands.
    pub fn report(&mut self, node: NodeId, digest: Digest) {
        let digest = *self.reports.entry(node).or_insert(digest);
        if self.votes().filter(|other| *other == digest).count() >= self.configuration.majority() {
            self.adopt(digest);
        }
    }

    /// Makes the digest the verdict, unless there is one. Returns whether it did.
    pub fn adopt(&mut self, digest: Digest) -> bool {
        let was_open = self.verdict.is_none();
        self.verdict.get_or_insert(digest);
        was_open
    }

    pub fn has_heard(&self, node: NodeId) -> bool {
        self.reports.contains_key(&node)
    }

    pub fn has_heard_all(&self) -> bool {
        self.votes().count() == self.configuration.voters.len()
    }

    fn votes(&self) -> impl Iterator<Item = Digest> {
        self.configuration.voters.iter().filter_map(|voter| self.reports.get(voter).copied())
    }

    /// Whether enough have reported for a majority, and still there is none.
    pub fn is_split(&self) -> bool {
        self.verdict.is_none() && self.votes().count() >= self.configuration.majority()
    }

    pub fn dissenters(&self) -> impl Iterator<Item = NodeId> {
        let differs = |digest: &Digest| self.verdict.is_some_and(|verdict| verdict != *digest);
        self.reports.iter().filter(move |(_, digest)| differs(digest)).map(|(node, _)| *node)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_majority_decides_and_a_later_adoption_changes_nothing() {
        let mut tally = Tally::new(Configuration::of([1, 2, 3].map(NodeId)));
        tally.report(NodeId(1), Digest(7));
        tally.report(NodeId(1), Digest(7));
        assert_eq!((tally.verdict, tally.is_split()), (None, false));
        tally.report(NodeId(2), Digest(8));
        assert!(tally.is_split());
        tally.report(NodeId(3), Digest(8));
        assert!(!tally.adopt(Digest(7)));
        assert_eq!(tally.verdict, Some(Digest(8)));
        assert!(tally.dissenters().eq([NodeId(1)]));
    }
}
