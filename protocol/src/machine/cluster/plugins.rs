//! Which plugins a cluster requires of its members. Only those whose hooks can refuse a client are recorded.

use crate::NodeId;
use crate::checkpoint::MetadataRecord;
use crate::log::Members;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plugins {
    /// The plugins that each member last reported. No set is empty.
    pub by_node: BTreeMap<NodeId, BTreeSet<String>>,
    /// The plugins that half of the members have run, and that one still runs.
    pub required: BTreeSet<String>,
    /// The plugins that an operator is removing, which are not required while any member still runs them.
    pub waived: BTreeSet<String>,
}

impl Plugins {
    /// A required plugin that another member runs, and that is not among `own`.
    pub fn missing(&self, node: NodeId, own: &BTreeSet<String>) -> Option<&str> {
        let others_run =
            |name: &String| self.by_node.iter().any(|(other, names)| *other != node && names.contains(name));
        self.required.iter().find(|name| !own.contains(*name) && others_run(name)).map(String::as_str)
    }

    /// Works out the required plugins again. Call it after any change to the fields or to the members.
    pub(super) fn review(&mut self, members: &Members) {
        self.by_node.retain(|node, names| members.all.contains_key(node) && !names.is_empty());
        let runners = |name: &String| self.by_node.values().filter(|names| names.contains(name)).count();
        let common = self.by_node.values().flatten().filter(|name| 2 * runners(name) >= members.all.len());
        self.required.extend(common.cloned());
        self.waived.retain(|name| runners(name) > 0);
        self.required.retain(|name| runners(name) > 0 && !self.waived.contains(name));
    }

    pub(super) fn save(self, out: &mut dyn FnMut(MetadataRecord)) {
        let Self { by_node, required, waived } = self;
        for (node, names) in by_node {
            out(MetadataRecord::Plugins { node, names });
        }
        if !required.is_empty() || !waived.is_empty() {
            out(MetadataRecord::RequiredPlugins { required, waived });
        }
    }
}
