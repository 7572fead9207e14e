//! The cluster's own group: its id, users and virtual hosts.

use crate::limits::VIRTUAL_HOSTS_MAX;
use crate::log::{Account, Command, Record, Records, RegistryCommand};
use crate::{GroupId, Name};
use rkyv::{Archive, Deserialize, Serialize};
use std::collections::BTreeMap;
use uuid::Uuid;

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Registry {
    /// Absent until the cluster has been founded.
    pub cluster: Option<Uuid>,
    pub users: BTreeMap<Name, Account>,
    pub virtual_hosts: BTreeMap<Name, GroupId>,
    last_group: GroupId,
}

const FIRST_VIRTUAL_HOST: GroupId = GroupId(1);

impl Registry {
    /// After a hole in the log, the next group's number is not known, so no virtual host is added.
    pub(super) fn apply(&mut self, records: Records, follows_hole: bool) {
        for record in records {
            let Ok(Record::Command(Command::Registry(command))) = record else { continue };
            match command {
                RegistryCommand::Found { cluster, user, account, virtual_host } if self.cluster.is_none() => {
                    self.cluster = Some(cluster);
                    self.users.insert(user, account);
                    self.virtual_hosts.insert(virtual_host, FIRST_VIRTUAL_HOST);
                }
                RegistryCommand::AddVirtualHost(name) if !follows_hole => self.add_virtual_host(name),
                RegistryCommand::Found { .. } | RegistryCommand::AddVirtualHost(_) => {}
            }
        }
    }

    /// Names a group whose name has been lost. The first gets its own back when the cluster is founded again.
    pub fn adopt(&mut self, group: GroupId) {
        if group > FIRST_VIRTUAL_HOST && !self.virtual_hosts.values().any(|named| *named == group) {
            let mut name = format!("lockstep.salvaged-{group}");
            while self.virtual_hosts.contains_key(name.as_bytes()) {
                name.push('_');
            }
            self.virtual_hosts.insert(name.into(), group);
            self.last_group = self.last_group.max(group);
        }
    }

    fn add_virtual_host(&mut self, name: Name) {
        if self.virtual_hosts.len() < VIRTUAL_HOSTS_MAX && !self.virtual_hosts.contains_key(&name) {
            self.last_group.0 = self.last_group.max(FIRST_VIRTUAL_HOST).0 + 1;
            self.virtual_hosts.insert(name, self.last_group);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_virtual_host_keeps_its_group_and_their_number_is_bounded() {
        let mut registry = Registry::default();
        for number in [0].into_iter().chain(0..=VIRTUAL_HOSTS_MAX) {
            registry.add_virtual_host(number.to_string().into());
        }
        assert_eq!(registry.virtual_hosts.len(), VIRTUAL_HOSTS_MAX);
        assert_eq!([b"0", b"1"].map(|name| registry.virtual_hosts[&name[..]]), [GroupId(2), GroupId(3)]);
    }
}
