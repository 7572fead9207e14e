//! The cluster's own group: its id, users and virtual hosts.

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
                    self.last_group.0 += 1;
                    self.virtual_hosts.insert(virtual_host, self.last_group);
                }
                RegistryCommand::Found { .. } => {}
            }
        }
    }
}
