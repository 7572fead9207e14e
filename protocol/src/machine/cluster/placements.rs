//! Which nodes should hold each Raft group. This is only the aim: each group reports when it has reached it.

use crate::checkpoint::stored_as;
use crate::limits::{MEMBERS_MAX, REPLICAS_DEFAULT};
use crate::log::{Member, Members, PlacementCommand, Profile, Standing};
use crate::{GroupId, NodeId};
use std::collections::{BTreeMap, BTreeSet};

type Nodes = BTreeSet<NodeId>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Placements {
    pub members: Members,
    /// The placement of every Raft group, including the metadata group.
    pub groups: BTreeMap<GroupId, Placement>,
    /// The members that are to get their share of the replicas: those that are new, or were replaced while down.
    pub newcomers: Nodes,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Placement {
    /// The number of replicas to have, if there are enough nodes.
    pub count: u8,
    pub wanted: Nodes,
    /// Goes up with each change to `wanted`.
    pub revision: u64,
    /// The voters, as of the last revision that was reached.
    pub settled: Nodes,
    /// The nodes that have been wanted since that revision, or were then. They keep their replicas.
    pub holders: Nodes,
    pub is_moving: bool,
    /// The node that should lead.
    pub leader: NodeId,
    /// The voters of the first election, and those of them that have since given their replicas up.
    founders: Nodes,
    departed: Nodes,
}

stored_as!(Placement, crate::checkpoint::Placement, {
    count, wanted, revision, settled, holders, is_moving, leader, founders, departed
});

impl Placement {
    /// Returns the first voters, if `node` is one of them and is sure to have promised nothing in this Raft group.
    pub fn founders_for(&self, node: NodeId) -> Option<&Nodes> {
        (self.founders.contains(&node) && !self.departed.contains(&node)).then_some(&self.founders)
    }

    /// Whether the node has a replica and is to keep it.
    pub fn is_home(&self, node: NodeId) -> bool {
        self.wanted.contains(&node) && self.settled.contains(&node)
    }

    fn founded_by(nodes: Nodes, count: u8) -> Self {
        let [wanted, settled, holders, founders] = [(); 4].map(|()| nodes.clone());
        Self { count, wanted, settled, holders, founders, ..Self::default() }
    }

    fn want(&mut self, nodes: Nodes) {
        if nodes != self.wanted && !nodes.is_empty() {
            self.holders.extend(&nodes);
            (self.wanted, self.revision, self.is_moving) = (nodes, self.revision + 1, true);
        }
    }
}

impl Placements {
    pub fn found(founders: Members, groups: impl Iterator<Item = GroupId>) -> Self {
        let metadata = Placement::founded_by(founders.all.keys().copied().collect(), 0);
        let mut placements =
            Self { members: founders, groups: [(GroupId::METADATA, metadata)].into(), ..Self::default() };
        placements.members.revision += 1;
        groups.for_each(|group| placements.place(group, None));
        placements
    }

    /// Places a new group, or changes the number of an old one's replicas.
    pub(super) fn place(&mut self, group: GroupId, count: Option<u8>) {
        let count = count.map(|count| count.max(1));
        if let Some(placement) = self.groups.get_mut(&group) {
            placement.count = count.unwrap_or(placement.count);
        } else {
            let count = count.unwrap_or(REPLICAS_DEFAULT);
            let mut nodes = self.filled(&Placement { count, ..Placement::default() }, &self.loads());
            if nodes.is_empty() {
                nodes.extend(self.members.all.keys().next());
            }
            self.groups.insert(group, Placement::founded_by(nodes, count));
        }
        self.reconcile();
    }

    /// Places `group` on the node alone, in the place of `old`. Further replicas follow, up to the old number.
    /// It counts as moving, so that it reports once it runs.
    pub(super) fn succeed(&mut self, old: GroupId, group: GroupId, node: NodeId) {
        let count = self.groups.remove(&old).map_or(REPLICAS_DEFAULT, |placement| placement.count);
        self.groups.insert(group, Placement { is_moving: true, ..Placement::founded_by([node].into(), count) });
        self.reconcile();
    }

    pub(super) fn unplace(&mut self, group: GroupId) {
        self.groups.remove(&group);
        self.reconcile();
    }

    pub fn change(&mut self, command: PlacementCommand) {
        // What an operator has placed by hand is left so.
        if let PlacementCommand::AddReplica { node, .. } | PlacementCommand::RemoveReplica { node, .. } = command {
            self.newcomers.remove(&node);
        }
        match command {
            PlacementCommand::Admit { node, profile, replaces } => self.admit(node, profile, replaces),
            PlacementCommand::Describe { node, profile } => self.edit(node, |member| member.profile = profile),
            PlacementCommand::Absence { node, is_absent } => self.edit(node, |member| member.is_absent = is_absent),
            PlacementCommand::Remove(node) => {
                if self.members.all.iter().any(|(other, member)| *other != node && member.standing == Standing::Full) {
                    self.edit(node, |member| member.standing = Standing::Leaving);
                }
            }
            PlacementCommand::AddReplica { group, node } if self.is_available(node) => {
                self.resize(group, |nodes| nodes.insert(node));
            }
            PlacementCommand::AddReplica { .. } => {}
            PlacementCommand::RemoveReplica { group, node } => {
                self.resize(group, |nodes| nodes.len() > 1 && nodes.remove(&node));
            }
            PlacementCommand::Rebalance => self.rebalance(),
            PlacementCommand::Replace(node) => {
                for group in Vec::from_iter(self.replaceable(node)) {
                    self.replace(group, node);
                    self.newcomers.insert(node);
                }
            }
            PlacementCommand::Move { group, from, to } => {
                if self.newcomers.contains(&to) && self.is_available(to) && group != GroupId::METADATA {
                    self.exchange(group, from, to);
                }
            }
            PlacementCommand::Filled(node) => {
                if self.newcomers.remove(&node) {
                    self.even_out_leaders();
                }
            }
            PlacementCommand::Settled { group, revision } => self.settle(group, revision),
        }
        self.reconcile();
    }

    /// Whether the node can be given a replica of a virtual host.
    pub fn is_available(&self, node: NodeId) -> bool {
        self.members.all.get(&node).is_some_and(|member| member.standing == Standing::Full && !member.is_absent)
    }

    /// The virtual hosts whose replica on this absent node can be rebuilt: they have a majority, and there is a spare node.
    pub fn replaceable(&self, node: NodeId) -> impl Iterator<Item = GroupId> {
        let is_absent = |node: &NodeId| self.members.all.get(node).is_none_or(|member| member.is_absent);
        self.hosts().filter_map(move |(group, it)| {
            let has_majority = 2 * it.settled.iter().filter(|node| is_absent(node)).count() < it.settled.len();
            let has_spare =
                || self.members.all.keys().any(|other| self.is_available(*other) && !it.holders.contains(other));
            (is_absent(&node) && it.wanted.contains(&node) && !it.is_moving && has_majority && has_spare())
                .then_some(group)
        })
    }

    fn replace(&mut self, group: GroupId, node: NodeId) {
        let Some(mut without) = self.groups.get(&group).cloned() else { return };
        without.wanted.remove(&node);
        let nodes = self.filled(&without, &self.loads());
        self.groups.get_mut(&group).into_iter().for_each(|placement| placement.want(nodes.clone()));
    }

    fn hosts(&self) -> impl Iterator<Item = (GroupId, &Placement)> {
        self.groups.iter().map(|(group, it)| (*group, it)).filter(|(group, _)| *group != GroupId::METADATA)
    }

    fn edit(&mut self, node: NodeId, change: impl FnOnce(&mut Member)) {
        if let Some(member) = self.members.all.get_mut(&node) {
            let before = member.clone();
            change(member);
            self.members.revision += u64::from(*member != before);
        }
    }

    fn admit(&mut self, node: NodeId, profile: Profile, replaces: Option<NodeId>) {
        let Members { all, machine_version, .. } = &self.members;
        let staying = all.values().filter(|member| member.standing != Standing::Leaving).count();
        let fits = (replaces.is_some() || staying < MEMBERS_MAX) && all.len() < 2 * MEMBERS_MAX;
        let is_new = !all.contains_key(&node) && self.members.named(&profile.name) == replaces;
        if fits && is_new && profile.machine_version >= *machine_version {
            if let Some(old) = replaces {
                self.edit(old, |member| member.standing = Standing::Leaving);
            }
            self.members.all.insert(node, Member { profile, standing: Standing::Joining, is_absent: false });
            self.members.revision += 1;
            self.newcomers.insert(node);
        }
    }

    fn exchange(&mut self, group: GroupId, from: NodeId, to: NodeId) {
        let can_move = |it: &&mut Placement| it.wanted.contains(&from) && !it.wanted.contains(&to);
        if let Some(placement) = self.groups.get_mut(&group).filter(can_move) {
            placement.want(placement.wanted.iter().copied().filter(|node| *node != from).chain([to]).collect());
        }
    }

    fn resize(&mut self, group: GroupId, change: impl FnOnce(&mut Nodes) -> bool) {
        let Some(placement) = self.groups.get_mut(&group).filter(|_| group != GroupId::METADATA) else { return };
        let mut nodes = placement.wanted.clone();
        if change(&mut nodes) {
            placement.count = nodes.len() as u8;
            placement.want(nodes);
        }
    }

    fn settle(&mut self, group: GroupId, revision: u64) {
        let Some(placement) = self.groups.get_mut(&group).filter(|it| it.revision == revision) else { return };
        placement.departed.extend(placement.founders.difference(&placement.wanted));
        let voters = placement.wanted.clone();
        (placement.settled, placement.holders, placement.is_moving) = (voters.clone(), voters.clone(), false);
        for (node, member) in self.members.all.clone().into_iter().filter(|_| group == GroupId::METADATA) {
            match (member.standing, voters.contains(&node)) {
                (Standing::Joining, true) => self.edit(node, |member| member.standing = Standing::Full),
                (Standing::Leaving, false) => {
                    self.members.all.remove(&node);
                    self.members.revision += 1;
                }
                _ => {}
            }
        }
    }

    /// Updates every placement to fit the present members.
    fn reconcile(&mut self) {
        self.newcomers.retain(|node| self.members.all.contains_key(node));
        let mut loads = self.loads();
        for group in Vec::from_iter(self.hosts().map(|(group, _)| group)) {
            let nodes = self.groups.get(&group).map(|it| self.filled(it, &loads)).unwrap_or_default();
            if let Some(placement) = self.groups.get_mut(&group).filter(|it| it.wanted != nodes) {
                placement.want(nodes);
                loads = self.loads();
            }
        }
        // A leaving member stays in the metadata group until it holds no other replica.
        let is_wanted = |(node, member): &(&NodeId, &Member)| match member.standing {
            Standing::Full => true,
            Standing::Joining => !member.is_absent,
            Standing::Leaving => self.hosts().any(|(_, placement)| placement.holders.contains(node)),
        };
        let nodes: Nodes = self.members.all.iter().filter(is_wanted).map(|(node, _)| *node).collect();
        let is_gone =
            |(node, member): (&NodeId, &Member)| member.standing == Standing::Leaving && !nodes.contains(node);
        let has_leaving = self.members.all.iter().any(is_gone);
        if let Some(metadata) = self.groups.get_mut(&GroupId::METADATA) {
            metadata.want(nodes);
            metadata.is_moving |= has_leaving;
        }
        self.appoint_leaders();
        let common = self.members.all.values().map(|member| member.profile.machine_version).min().unwrap_or(0);
        if common > self.members.machine_version {
            (self.members.machine_version, self.members.revision) = (common, self.members.revision + 1);
        }
    }

    /// How many virtual hosts each member is wanted for.
    fn loads(&self) -> BTreeMap<NodeId, usize> {
        self.tally(self.hosts().flat_map(|(_, placement)| placement.wanted.iter().copied()))
    }

    fn leads(&self) -> BTreeMap<NodeId, usize> {
        self.tally(self.hosts().map(|(_, placement)| placement.leader))
    }

    fn tally(&self, nodes: impl Iterator<Item = NodeId>) -> BTreeMap<NodeId, usize> {
        let mut counts: BTreeMap<_, _> = self.members.all.keys().map(|node| (*node, 0)).collect();
        nodes.for_each(|node| counts.get_mut(&node).into_iter().for_each(|count| *count += 1));
        counts
    }

    /// Returns the nodes to want: the present ones without those that leave or never arrived, filled up to the count.
    /// A move that is undone goes back to where it came from.
    fn filled(&self, placement: &Placement, loads: &BTreeMap<NodeId, usize>) -> Nodes {
        let stays = |node: &NodeId| {
            let member = self.members.all.get(node).filter(|member| member.standing == Standing::Full);
            member.is_some_and(|member| !member.is_absent || placement.settled.contains(node))
        };
        let rank =
            |node: &NodeId| (!self.is_available(*node), !placement.settled.contains(node), loads.get(node), *node);
        let mut kept = Vec::from_iter(placement.wanted.iter().copied().filter(stays));
        let is_spare = |node: &NodeId| self.is_available(*node) && !placement.wanted.contains(node);
        let mut spare = Vec::from_iter(self.members.all.keys().copied().filter(is_spare));
        kept.sort_by_key(rank);
        spare.sort_by_key(rank);
        kept.into_iter().chain(spare).take(placement.count.into()).collect()
    }

    fn appoint_leaders(&mut self) {
        let mut leads = self.leads();
        for (_, placement) in self.groups.iter_mut().filter(|(group, _)| **group != GroupId::METADATA) {
            if !placement.wanted.contains(&placement.leader)
                && let Some(idlest) = placement.wanted.iter().copied().min_by_key(|node| leads.get(node).copied())
            {
                placement.leader = idlest;
                *leads.entry(idlest).or_default() += 1;
            }
        }
    }

    /// Each move makes the counts more even, so the loops end.
    fn rebalance(&mut self) {
        self.newcomers.clear();
        while let Some((group, from, to)) =
            self.next_move(self.loads(), |it, from, to| it.wanted.contains(&from) && !it.wanted.contains(&to))
        {
            self.exchange(group, from, to);
        }
        self.even_out_leaders();
    }

    fn even_out_leaders(&mut self) {
        self.appoint_leaders();
        while let Some((group, _, to)) =
            self.next_move(self.leads(), |it, from, to| it.leader == from && it.wanted.contains(&to))
            && let Some(placement) = self.groups.get_mut(&group)
        {
            placement.leader = to;
        }
    }

    /// Finds a move from a member to one with a count at least two lower, in the Raft group that has moved least.
    fn next_move(
        &self,
        counts: BTreeMap<NodeId, usize>,
        can_move: impl Fn(&Placement, NodeId, NodeId) -> bool,
    ) -> Option<(GroupId, NodeId, NodeId)> {
        let mut nodes = Vec::from_iter(counts.into_iter().filter(|(node, _)| self.is_available(*node)));
        nodes.sort_by_key(|(_, count)| *count);
        let pairs = nodes.iter().rev().flat_map(|from| nodes.iter().map(move |to| (*from, *to)));
        pairs.filter(|((_, more), (_, fewer))| *more > fewer + 1).find_map(|((from, _), (to, _))| {
            let movable = self.hosts().filter(|(_, placement)| can_move(placement, from, to));
            movable.min_by_key(|(_, placement)| placement.holders.len()).map(|(group, _)| (group, from, to))
        })
    }
}

#[cfg(test)]
mod tests;
