//! The cluster metadata: the cluster's id, members, users, virtual hosts, limits and parameters.
//!
//! A grant, limit or parameter never outlives the user or virtual host that it belongs to.

mod placements;
mod plugins;

pub use placements::{Placement, Placements};
pub use plugins::Plugins;

use super::Step;
use crate::checkpoint::MetadataRecord;
use crate::limits::VIRTUAL_HOSTS_MAX;
use crate::log::{
    Account, Command, Grant, Holder, HostSettings, Limit, Members, MetadataCommand, ParameterKey, Record, Records,
    Setting, TopicGrant,
};
use crate::{GroupId, Name, NodeId, Unreadable};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use uuid::Uuid;

const FIRST_VIRTUAL_HOST: GroupId = GroupId(1);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata {
    /// Absent until the cluster has been founded.
    pub cluster: Option<Uuid>,
    pub cluster_name: Option<String>,
    /// The cluster's name until one is set, taken from its first founder.
    pub first_name: String,
    /// Clones of the metadata share the users, and so their compiled patterns.
    pub users: BTreeMap<Name, Arc<User>>,
    pub virtual_hosts: BTreeMap<Name, HostEntry>,
    pub limits: BTreeMap<Limit, u64>,
    /// Each parameter with its revision, which is new after every change.
    pub parameters: BTreeMap<ParameterKey, (Setting, u64)>,
    /// The parameters that nothing acts on until an operator resumes them.
    pub paused: BTreeSet<ParameterKey>,
    /// The virtual hosts whose firehose is on.
    pub traced: BTreeSet<Name>,
    pub placements: Placements,
    pub plugins: Plugins,
    /// The earlier Raft groups of each virtual host that is being recovered, the latest last. Their files are kept.
    pub predecessors: BTreeMap<GroupId, Vec<GroupId>>,
    /// The entries that no replica applies, by their Raft group and index.
    pub set_aside: BTreeSet<(GroupId, u64)>,
    last_revision: u64,
    last_revision_of_version_1: u64,
    /// This flag follows from the machine's version, and so is not stored.
    has_left_version_1: bool,
    last_group: GroupId,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct User {
    pub account: Account,
    /// The user's permissions, by virtual host.
    pub grants: BTreeMap<Name, Grant>,
    /// The user's topic permissions, by virtual host and exchange.
    pub topic_grants: BTreeMap<(Name, Name), Arc<TopicGrant>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HostEntry {
    pub group: GroupId,
    pub settings: HostSettings,
}

impl Account {
    pub fn has_tag(&self, tag: &str) -> bool {
        self.tags.iter().any(|own| own == tag)
    }
}

impl Grant {
    pub fn everything() -> Self {
        Self { configure: ".*".into(), write: ".*".into(), read: ".*".into() }
    }
}

impl Metadata {
    pub fn group_of(&self, virtual_host: &[u8]) -> Option<GroupId> {
        self.virtual_hosts.get(virtual_host).map(|host| host.group)
    }

    pub fn name_of(&self, group: GroupId) -> Option<&Name> {
        self.virtual_hosts.iter().find(|(_, host)| host.group == group).map(|(name, _)| name)
    }

    /// The Raft groups of all virtual hosts.
    pub fn groups(&self) -> impl Iterator<Item = GroupId> {
        self.virtual_hosts.values().map(|host| host.group)
    }

    /// Every group up to this one has been a virtual host, so one that is no longer named has been deleted.
    pub fn last_group(&self) -> GroupId {
        self.last_group
    }

    /// Whether the parameter of this revision was set in version 1, and so means what it meant there.
    pub fn is_of_version_1(&self, revision: u64) -> bool {
        revision > 0 && (revision <= self.last_revision_of_version_1 || !self.has_left_version_1)
    }

    pub(super) fn leave_version_1(&mut self) {
        (self.last_revision_of_version_1, self.has_left_version_1) = (self.last_revision, true);
    }

    /// After a hole in the log, the next group's number is not known, so no virtual host is added.
    pub(super) fn apply(&mut self, records: Records, follows_hole: bool, step: &Step) -> Result<(), Unreadable> {
        for record in records {
            let Record::Command(Command::Metadata(command)) = step.accept(record)? else { continue };
            match *command {
                MetadataCommand::VirtualHost { name, .. }
                    if follows_hole && !self.virtual_hosts.contains_key(&name) => {}
                command => self.change(command),
            }
        }
        Ok(())
    }

    pub fn change(&mut self, command: MetadataCommand) {
        match command {
            MetadataCommand::Found { cluster, user, password, founders } if self.cluster.is_none() => {
                (self.cluster, self.last_group) = (Some(cluster), self.last_group.max(FIRST_VIRTUAL_HOST));
                let host = HostEntry { group: FIRST_VIRTUAL_HOST, settings: HostSettings::default() };
                self.virtual_hosts.insert("/".into(), host);
                let account = Account { password: Some(password), tags: vec!["administrator".into()] };
                let grants = self.virtual_hosts.keys().map(|name| (name.clone(), Grant::everything())).collect();
                self.users.insert(user, Arc::new(User { account, grants, ..User::default() }));
                self.first_name.extend(founders.labelled().first().map(|(name, _)| format!("lockstep@{name}")));
                self.start_over_with(founders);
            }
            MetadataCommand::Placements(command) => {
                self.placements.change(command);
                self.placements.newcomers.retain(|_| self.has_left_version_1);
                self.conclude_recoveries();
                self.plugins.review(&self.placements.members);
            }
            MetadataCommand::Plugins { node, names } => {
                self.plugins.by_node.insert(node, names);
                self.plugins.review(&self.placements.members);
            }
            MetadataCommand::WaivePlugin { name, is_waived } => {
                if is_waived {
                    self.plugins.waived.insert(name)
                } else {
                    self.plugins.waived.remove(&name)
                };
                self.plugins.review(&self.placements.members);
            }
            MetadataCommand::Found { .. } => {}
            MetadataCommand::Recover { group, node } => self.recover(group, node),
            MetadataCommand::SetAside { group, index } => {
                self.set_aside.extend(self.name_of(group).is_some().then_some((group, index)))
            }
            MetadataCommand::Trace { virtual_host, is_on } => {
                match is_on && self.virtual_hosts.contains_key(&virtual_host) {
                    true => _ = self.traced.insert(virtual_host),
                    false => _ = self.traced.remove(&virtual_host),
                }
            }
            MetadataCommand::ClusterName(name) => self.cluster_name = name,
            MetadataCommand::VirtualHost { name, settings: Some(settings) } => self.put_virtual_host(name, settings),
            MetadataCommand::VirtualHost { name, settings: None } => self.delete_virtual_host(name),
            MetadataCommand::User { name, account: Some(account) } => {
                Arc::make_mut(self.users.entry(name).or_default()).account = account;
            }
            MetadataCommand::User { name, account: None } => {
                self.users.remove(&name);
                self.forget_limits(&Holder::User(name));
            }
            MetadataCommand::Grant { user, virtual_host, grant } => {
                if let Some(user) = self.user_in(&user, &virtual_host) {
                    set(&mut user.grants, virtual_host, grant);
                }
            }
            MetadataCommand::TopicGrant { user, virtual_host, exchange, grant } => {
                if let Some(user) = self.user_in(&user, &virtual_host) {
                    set(&mut user.topic_grants, (virtual_host, exchange), grant.map(Arc::new));
                }
            }
            MetadataCommand::Limit { limit, value } if self.has(&limit.holder) => set(&mut self.limits, limit, value),
            MetadataCommand::Limit { .. } => {}
            MetadataCommand::Withdraw { key, revision } => {
                if self.parameters.get(&key).is_some_and(|(_, current)| *current == revision) {
                    self.parameters.remove(&key);
                    self.paused.remove(&key);
                }
            }
            MetadataCommand::Parameter { key: ParameterKey::OfHost { virtual_host, .. }, .. }
            | MetadataCommand::Pause { key: ParameterKey::OfHost { virtual_host, .. }, .. }
                if !self.virtual_hosts.contains_key(&virtual_host) => {}
            MetadataCommand::Pause { key, is_paused: true } => _ = self.paused.insert(key),
            MetadataCommand::Pause { key, is_paused: false } => _ = self.paused.remove(&key),
            MetadataCommand::Parameter { key, setting } => {
                if setting.is_none() {
                    self.paused.remove(&key);
                }
                if self.parameters.get(&key).map(|(old, _)| old) != setting.as_ref() {
                    self.last_revision += 1;
                    set(&mut self.parameters, key, setting.map(|setting| (setting, self.last_revision)));
                }
            }
        }
    }

    pub fn has(&self, holder: &Holder) -> bool {
        match holder {
            Holder::User(name) => self.users.contains_key(name),
            Holder::VirtualHost(name) => self.virtual_hosts.contains_key(name),
        }
    }

    /// Names a group whose name has been lost, and lets the administrators into it.
    pub fn adopt(&mut self, group: GroupId) {
        // The first virtual host gets its own name back when the cluster is founded again.
        let will_be_founded = group == FIRST_VIRTUAL_HOST && self.cluster.is_none();
        if group == GroupId::METADATA || will_be_founded || self.name_of(group).is_some() {
            return;
        }
        let mut name = format!("lockstep.salvaged-{group}");
        while self.virtual_hosts.contains_key(name.as_bytes()) {
            name.push('_');
        }
        for user in self.users.values_mut().filter(|user| user.account.has_tag("administrator")) {
            Arc::make_mut(user).grants.insert(name.as_str().into(), Grant::everything());
        }
        self.virtual_hosts.insert(name.into(), HostEntry { group, settings: HostSettings::default() });
        self.last_group = self.last_group.max(group);
    }

    /// Places every Raft group on these members alone.
    pub fn start_over_with(&mut self, founders: Members) {
        self.placements = Placements::found(founders, self.groups());
        self.predecessors.clear();
        self.plugins.review(&self.placements.members);
    }

    fn put_virtual_host(&mut self, name: Name, mut settings: HostSettings) {
        let replicas = settings.replicas.take();
        if let Some(host) = self.virtual_hosts.get_mut(&name) {
            host.settings = settings;
            self.placements.place(host.group, replicas);
        } else if self.virtual_hosts.len() < VIRTUAL_HOSTS_MAX {
            self.last_group.0 = self.last_group.max(FIRST_VIRTUAL_HOST).0 + 1;
            self.virtual_hosts.insert(name, HostEntry { group: self.last_group, settings });
            self.placements.place(self.last_group, replicas);
        }
    }

    /// The old group counts as deleted from here on, so a lost node that comes back cannot revive it.
    fn recover(&mut self, old: GroupId, node: NodeId) {
        let host = self.virtual_hosts.values_mut().find(|host| host.group == old);
        let is_present = self.placements.members.all.get(&node).is_some_and(|member| !member.is_absent);
        let Some(host) = host.filter(|_| is_present) else { return };
        self.last_group.0 += 1;
        host.group = self.last_group;
        let earlier = self.predecessors.remove(&old).into_iter().flatten().chain([old]).collect();
        self.predecessors.insert(host.group, earlier);
        self.placements.succeed(old, host.group, node);
    }

    fn conclude_recoveries(&mut self) {
        let has_settled = |group: &GroupId, _: &mut _| self.placements.groups.get(group).is_none_or(|it| !it.is_moving);
        for (_, earlier) in self.predecessors.extract_if(.., has_settled) {
            self.set_aside.retain(|(group, _)| !earlier.contains(group));
        }
    }

    fn delete_virtual_host(&mut self, name: Name) {
        self.traced.remove(&name);
        if let Some(host) = self.virtual_hosts.remove(&name) {
            self.placements.unplace(host.group);
            let earlier = self.predecessors.remove(&host.group).unwrap_or_default();
            self.set_aside.retain(|(group, _)| *group != host.group && !earlier.contains(group));
        }
        for user in self.users.values_mut() {
            if user.grants.contains_key(&name) || user.topic_grants.keys().any(|(host, _)| *host == name) {
                let user = Arc::make_mut(user);
                user.grants.remove(&name);
                user.topic_grants.retain(|(host, _), _| *host != name);
            }
        }
        let stays =
            |key: &ParameterKey| !matches!(key, ParameterKey::OfHost { virtual_host, .. } if *virtual_host == name);
        self.parameters.retain(|key, _| stays(key));
        self.paused.retain(stays);
        self.forget_limits(&Holder::VirtualHost(name));
    }

    fn forget_limits(&mut self, holder: &Holder) {
        self.limits.retain(|limit, _| limit.holder != *holder);
    }

    fn user_in(&mut self, user: &Name, virtual_host: &Name) -> Option<&mut User> {
        self.users.get_mut(user).filter(|_| self.virtual_hosts.contains_key(virtual_host)).map(Arc::make_mut)
    }
    pub(super) fn save(&self, out: &mut dyn FnMut(MetadataRecord)) {
        let Self {
            cluster,
            cluster_name,
            first_name,
            users,
            virtual_hosts,
            limits,
            parameters,
            paused,
            traced,
            placements: Placements { members, groups: placements, newcomers },
            plugins,
            predecessors,
            set_aside,
            last_revision,
            last_revision_of_version_1,
            has_left_version_1: _,
            last_group,
        } = self.clone();
        out(MetadataRecord::Cluster { id: cluster, name: cluster_name, first_name, last_revision, last_group });
        out(MetadataRecord::Members(members));
        for (group, placement) in placements {
            out(MetadataRecord::Placement { group, placement: placement.into() });
        }
        for (name, HostEntry { group, settings }) in virtual_hosts {
            out(MetadataRecord::VirtualHost { name, group, settings });
        }
        for (name, user) in users {
            let User { account, grants, topic_grants } = Arc::unwrap_or_clone(user);
            out(MetadataRecord::User { name: name.clone(), account });
            for (virtual_host, grant) in grants {
                out(MetadataRecord::Grant { user: name.clone(), virtual_host, grant });
            }
            for ((virtual_host, exchange), grant) in topic_grants {
                let grant = Arc::unwrap_or_clone(grant);
                out(MetadataRecord::TopicGrant { user: name.clone(), virtual_host, exchange, grant });
            }
        }
        for (limit, value) in limits {
            out(MetadataRecord::Limit { limit, value });
        }
        for (key, (setting, revision)) in parameters {
            out(MetadataRecord::Parameter { key, setting, revision });
        }
        paused.into_iter().map(MetadataRecord::Paused).for_each(&mut *out);
        traced.into_iter().map(MetadataRecord::Traced).for_each(&mut *out);
        if last_revision_of_version_1 > 0 {
            out(MetadataRecord::LastRevisionOfVersion1(last_revision_of_version_1));
        }
        plugins.save(out);
        newcomers.into_iter().map(MetadataRecord::Newcomer).for_each(&mut *out);
        predecessors.into_iter().for_each(|(group, earlier)| out(MetadataRecord::Predecessors { group, earlier }));
        set_aside.into_iter().for_each(|(group, index)| out(MetadataRecord::SetAside { group, index }));
    }

    /// Returns `None` if the record refers to a user that is not there.
    pub(super) fn restore(&mut self, record: MetadataRecord) -> Option<()> {
        match record {
            MetadataRecord::Cluster { id, name, first_name, last_revision, last_group } => {
                (self.cluster, self.cluster_name, self.first_name) = (id, name, first_name);
                (self.last_revision, self.last_group) = (last_revision, last_group);
            }
            MetadataRecord::Members(members) => self.placements.members = members,
            MetadataRecord::Placement { group, placement } => {
                _ = self.placements.groups.insert(group, placement.into())
            }
            MetadataRecord::VirtualHost { name, group, settings } => {
                self.virtual_hosts.insert(name, HostEntry { group, settings });
            }
            MetadataRecord::User { name, account } => {
                self.users.insert(name, Arc::new(User { account, ..User::default() }));
            }
            MetadataRecord::Grant { user, virtual_host, grant } => {
                Arc::make_mut(self.users.get_mut(&user)?).grants.insert(virtual_host, grant);
            }
            MetadataRecord::TopicGrant { user, virtual_host, exchange, grant } => {
                Arc::make_mut(self.users.get_mut(&user)?).topic_grants.insert((virtual_host, exchange), grant.into());
            }
            MetadataRecord::Traced(name) => _ = self.traced.insert(name),
            MetadataRecord::Newcomer(node) => _ = self.placements.newcomers.insert(node),
            MetadataRecord::Predecessors { group, earlier } => _ = self.predecessors.insert(group, earlier),
            MetadataRecord::SetAside { group, index } => _ = self.set_aside.insert((group, index)),
            MetadataRecord::Paused(key) => _ = self.paused.insert(key),
            MetadataRecord::LastRevisionOfVersion1(revision) => self.last_revision_of_version_1 = revision,
            MetadataRecord::Plugins { node, names } => _ = self.plugins.by_node.insert(node, names),
            MetadataRecord::RequiredPlugins { required, waived } => {
                (self.plugins.required, self.plugins.waived) = (required, waived)
            }
            MetadataRecord::Limit { limit, value } => _ = self.limits.insert(limit, value),
            MetadataRecord::Parameter { key, setting, revision } => {
                _ = self.parameters.insert(key, (setting, revision))
            }
        }
        Some(())
    }
}

fn set<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::log::Counted;

    fn host(name: &str, exists: bool) -> MetadataCommand {
        MetadataCommand::VirtualHost { name: name.into(), settings: exists.then(HostSettings::default) }
    }

    #[test]
    fn a_virtual_host_keeps_its_group_and_their_number_is_bounded() {
        let mut metadata = Metadata::default();
        for number in [0].into_iter().chain(0..=VIRTUAL_HOSTS_MAX) {
            metadata.change(host(&number.to_string(), true));
        }
        assert_eq!(metadata.virtual_hosts.len(), VIRTUAL_HOSTS_MAX);
        assert_eq!([b"0", b"1"].map(|name| metadata.group_of(name)), [Some(GroupId(2)), Some(GroupId(3))]);
    }

    #[test]
    fn a_virtual_host_that_is_added_again_inherits_nothing() {
        let (mut metadata, user, shop) = (Metadata::default(), Name::from("ann"), Name::from("shop"));
        let key = ParameterKey::OfHost { virtual_host: shop.clone(), component: "c".into(), name: "n".into() };
        let limit = Limit { holder: Holder::VirtualHost(shop.clone()), counted: Counted::Queues };
        let attached = [
            MetadataCommand::Grant { user: user.clone(), virtual_host: shop, grant: Some(Grant::everything()) },
            MetadataCommand::Limit { limit, value: Some(1) },
            MetadataCommand::Parameter { key, setting: Some(Setting { json: "1".into(), author: None }) },
        ];
        let count = |it: &Metadata| it.users[&user].grants.len() + it.limits.len() + it.parameters.len();
        metadata.change(MetadataCommand::User { name: user.clone(), account: Some(Account::default()) });
        [host("shop", true)].into_iter().chain(attached.clone()).for_each(|it| metadata.change(it));
        assert_eq!(count(&metadata), 3);

        let (delete, add) = (host("shop", false), host("shop", true));
        [delete].into_iter().chain(attached).chain([add]).for_each(|it| metadata.change(it));
        assert_eq!((count(&metadata), metadata.group_of(b"shop")), (0, Some(GroupId(3))));
    }
}
