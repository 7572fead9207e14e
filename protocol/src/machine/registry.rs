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

impl Registry {
    pub(super) fn apply(&mut self, records: Records) {
        for record in records {
            let Ok(Record::Command(Command::Registry(command))) = record else { continue };
            match command {
                RegistryCommand::Found { cluster, user, account, virtual_host } if self.cluster.is_none() => {
                    self.cluster = Some(cluster);
                    self.users.insert(user, account);
                    self.add_virtual_host(virtual_host);
                }
                RegistryCommand::AddVirtualHost(name) => self.add_virtual_host(name),
                RegistryCommand::Found { .. } => {}
            }
        }
    }

    fn add_virtual_host(&mut self, name: Name) {
        if self.virtual_hosts.len() < VIRTUAL_HOSTS_MAX && !self.virtual_hosts.contains_key(&name) {
            self.last_group.0 += 1;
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
        assert_eq!([b"0", b"1"].map(|name| registry.virtual_hosts[&name[..]]), [GroupId(1), GroupId(2)]);
    }
}
