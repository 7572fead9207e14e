//! What an operator sees and asks of the cluster's members.

use super::{GROUP, World};
use lockstep_protocol::log::{HostSettings, MetadataCommand, PlacementCommand, Standing};
use lockstep_protocol::machine::Placements;
use lockstep_protocol::{GroupId, NodeId};

impl World {
    /// As this node has it.
    pub fn placements(&self, host: usize) -> Option<Placements> {
        self.inspect_group(host, GroupId::METADATA, |machine| Some(machine.metadata()?.placements.clone()))?
    }

    pub fn id_of(&self, placements: &Placements, host: usize) -> Option<NodeId> {
        placements.members.named(&self.hosts[host].settings.name)
    }

    /// Asks the first node for a change that is about the second.
    pub fn ask_for(&mut self, asked: usize, host: usize, command: impl Fn(NodeId) -> PlacementCommand) {
        let node = self.find("the member", |world| world.id_of(&world.placements(asked)?, host));
        self.register(asked, &[MetadataCommand::Placements(command(node))]);
    }

    /// Waits until nothing moves, just these hosts are members, and they know it. Gives the hosts of `/`.
    pub fn settle_on(&mut self, hosts: &[usize]) -> Vec<usize> {
        self.find("the members to settle", |world| world.holders_if_settled(hosts))
    }

    /// Has three nodes keep so many replicas of `/`, and gives their hosts.
    pub fn keep_replicas(&mut self, count: u8) -> Vec<usize> {
        let settings = Some(HostSettings { replicas: Some(count), ..HostSettings::default() });
        self.register(0, &[MetadataCommand::VirtualHost { name: "/".into(), settings }]);
        self.find("the move", |world| world.holders_if_settled(&[0, 1, 2]).filter(|it| it.len() as u8 == count))
    }

    fn holders_if_settled(&self, hosts: &[usize]) -> Option<Vec<usize>> {
        let placements = self.placements(hosts[0])?;
        let is_full = |host: &usize| {
            let member = self.id_of(&placements, *host).map(|node| &placements.members.all[&node]);
            member.is_some_and(|it| it.standing == Standing::Full && !it.is_absent)
                && self.placements(*host).as_ref() == Some(&placements)
        };
        let is_settled = placements.members.all.len() == hosts.len()
            && hosts.iter().all(is_full)
            && placements.groups.values().all(|placement| !placement.is_moving);
        let holds =
            |host: &usize| self.id_of(&placements, *host).is_some_and(|it| placements.groups[&GROUP].is_home(it));
        is_settled.then(|| hosts.iter().copied().filter(holds).collect())
    }

    /// Makes every host a member with a replica of `/` and of these, whatever has been asked before.
    pub fn gather(&mut self, others: &[&str]) {
        let all = Vec::from_iter(0..self.hosts.len());
        let settings = Some(HostSettings { replicas: Some(all.len() as u8), ..HostSettings::default() });
        let place = |name: &&str| MetadataCommand::VirtualHost { name: (*name).into(), settings: settings.clone() };
        let command = Vec::from_iter(["/"].iter().chain(others).map(place));
        // Long enough for a proposal that a fault held up to be sent again.
        let (mut next_try, mut since, patience) = (0, self.now, self.now.min(5000));
        self.run_until("every host to be a member", |world| {
            world.heal();
            let is_gathered = world.holders_if_settled(&all).is_some_and(|holders| holders == all);
            if !is_gathered {
                since = world.now;
            }
            if world.now >= next_try {
                next_try = world.now + 1000;
                all.iter().for_each(|host| world.register(*host, &command));
                all.iter().for_each(|host| world.set_drained(*host, false));
            }
            world.now > since + patience
        });
    }

    pub fn set_drained(&self, host: usize, is_drained: bool) {
        let Some(process) = &self.hosts[host].process else { return };
        let operator = process.node.operator();
        process.runtime.spawn(async move {
            let own = operator.members().named(&operator.settings().name)?;
            Some(operator.drain(own, is_drained).await)
        });
    }
}
