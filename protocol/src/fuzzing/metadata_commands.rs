//! Any command that the metadata group can be sent.

use super::dice::Dice;
use crate::log::*;
use crate::{GroupId, NodeId};

impl Dice<'_> {
    pub fn metadata_command(&mut self) -> MetadataCommand {
        let (user, virtual_host) = (self.name(), self.name());
        match self.below(22) {
            20 => MetadataCommand::Recover { group: GroupId(self.id()), node: NodeId(self.id()) },
            21 => MetadataCommand::SetAside { group: GroupId(self.id()), index: self.number() },
            16 => MetadataCommand::Pause { key: self.parameter_key(), is_paused: self.flag() },
            17 | 18 => {
                MetadataCommand::Plugins { node: NodeId(self.id()), names: self.several(2, |dice| dice.word().into()) }
            }
            19 => MetadataCommand::WaivePlugin { name: self.word().into(), is_waived: self.flag() },
            0 => {
                let founders = (1..=self.id()).map(|node| (NodeId(node), self.profile()));
                let founders = Members::founders(founders);
                MetadataCommand::Found { cluster: self.epoch().0, user, password: self.password(), founders }
            }
            1 | 2 => {
                let settings = self.maybe(|dice| HostSettings {
                    description: dice.word().into(),
                    tags: vec![dice.word().into()],
                    defaults_to_quorum: dice.flag(),
                    is_protected_from_deletion: dice.flag(),
                    replicas: dice.maybe(|dice| dice.number() as u8),
                });
                MetadataCommand::VirtualHost { name: virtual_host, settings }
            }
            3 => {
                let account =
                    |dice: &mut Self| Account { password: dice.maybe(Self::password), tags: vec![dice.word().into()] };
                MetadataCommand::User { name: user, account: self.maybe(account) }
            }
            4 => {
                let [configure, write, read] = [(); 3].map(|()| self.word().into());
                MetadataCommand::Grant { user, virtual_host, grant: self.maybe(|_| Grant { configure, write, read }) }
            }
            5 => {
                let [write, read] = [self.word(), self.word()];
                let grant = TopicGrant { write: write.into(), read: read.into(), keys: [write.into(), read.into()] };
                MetadataCommand::TopicGrant { user, virtual_host, exchange: self.name(), grant: self.maybe(|_| grant) }
            }
            6 => {
                let holder = if self.flag() { Holder::User(user) } else { Holder::VirtualHost(virtual_host) };
                let counted = self.pick(&[Counted::Connections, Counted::Channels, Counted::Queues]);
                MetadataCommand::Limit { limit: Limit { holder, counted }, value: self.maybe(Self::number) }
            }
            7 => {
                let setting = Setting { json: self.number().to_string(), author: self.maybe(|_| user) };
                MetadataCommand::Parameter { key: self.parameter_key(), setting: self.maybe(|_| setting) }
            }
            8 => MetadataCommand::ClusterName(self.maybe(|dice| dice.word().into())),
            9 => MetadataCommand::Withdraw { key: self.parameter_key(), revision: self.number() },
            _ => MetadataCommand::Placements(self.placement_command()),
        }
    }

    fn placement_command(&mut self) -> PlacementCommand {
        let (node, group) = (NodeId(1 + self.below(5) as u64), GroupId(self.number()));
        match self.below(12) {
            0 => PlacementCommand::Admit {
                node,
                profile: self.profile(),
                replaces: self.flag().then(|| NodeId(self.id())),
            },
            1 => PlacementCommand::Describe { node, profile: self.profile() },
            2 => PlacementCommand::Absence { node, is_absent: self.flag() },
            3 => PlacementCommand::Remove(node),
            4 => PlacementCommand::AddReplica { group, node },
            5 => PlacementCommand::RemoveReplica { group, node },
            6 => PlacementCommand::Rebalance,
            7 => PlacementCommand::Replace(node),
            10 => PlacementCommand::Move { group, from: NodeId(self.id()), to: node },
            11 => PlacementCommand::Filled(node),
            _ => PlacementCommand::Settled { group, revision: self.number() },
        }
    }

    fn parameter_key(&mut self) -> ParameterKey {
        match self.flag() {
            true => ParameterKey::Global(self.name()),
            false => ParameterKey::OfHost { virtual_host: self.name(), component: "c".into(), name: self.name() },
        }
    }

    fn password(&mut self) -> PasswordHash {
        use HashAlgorithm::*;
        PasswordHash { algorithm: self.pick(&[Sha256, Sha512, Md5, Argon2]), bytes: self.word().into() }
    }

    fn profile(&mut self) -> Profile {
        let (name, address, directory) = (self.key().into(), self.word().into(), self.maybe(|dice| dice.epoch().0));
        Profile { name, address, directory, machine_version: self.id() as u32 }
    }
}
