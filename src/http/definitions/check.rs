//! Checking definitions without a cluster.

use super::Scope;
use super::plan::Plan;
use crate::http::{Reply, virtual_hosts};
use crate::input::Object;
use lockstep_actors::Extensions;
use lockstep_protocol::Name;
use lockstep_protocol::log::{Account, MetadataCommand};
use lockstep_protocol::machine::Metadata;
use std::collections::{BTreeMap, BTreeSet};

/// Returns what an import would not honour, and the users and virtual hosts that the cluster must already have.
pub(crate) fn check(file: Object, extensions: Extensions) -> Reply<Vec<String>> {
    let names = |sections: &[&str], key: &str| -> BTreeSet<Name> {
        let items = sections.iter().filter_map(|section| file.0.get(*section)?.as_array()).flatten();
        items.filter_map(|item| item[key].as_str()).map(Name::from_text).collect()
    };
    let (mut metadata, mut lines) = (Metadata::default(), Vec::new());
    let of_hosts = ["permissions", "topic_permissions", "parameters", "policies", "exchanges", "queues", "bindings"];
    for name in &names(&of_hosts, "vhost") - &names(&["vhosts"], "name") {
        lines.extend(
            (*name != *b"/").then(|| format!("vhost '{name}' is not in the file, so the cluster has to have it")),
        );
        metadata.change(virtual_hosts::parse(&Object::default(), &metadata, name)?.0);
    }
    for name in &names(&of_hosts[..2], "user") - &names(&["users"], "name") {
        lines.push(format!("user '{name}' is not in the file, so the cluster has to have it"));
        metadata.change(MetadataCommand::User { name, account: Some(Account::default()) });
    }
    lines.extend(Plan::of(file, Scope::default(), metadata, BTreeMap::new(), extensions)?.not_honoured);
    Ok(lines)
}
