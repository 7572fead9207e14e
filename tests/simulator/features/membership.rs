//! An operator who adds, removes, drains and restarts nodes at random, amid all the other faults.

use super::Feature;
use crate::world::{GROUP, World, log};
use lockstep_protocol::log::{MetadataCommand, PlacementCommand, Standing};
use std::collections::BTreeSet;

pub struct Operator {
    /// With fewer replicas than this, the damage that a run may do would lose data.
    least: usize,
    removed: BTreeSet<lockstep_protocol::NodeId>,
    next_act: u64,
}

impl Feature for Operator {
    fn step(&mut self, world: &mut World) {
        if world.now < self.next_act {
            return;
        }
        self.next_act = world.now + world.random.u64(..1500);
        let [asked, host] = [(); 2].map(|()| world.random.usize(..world.hosts.len()));
        match world.random.u8(..10) {
            0..=2 => {
                log::note(format_args!("n{host} is started"));
                crate::faults::restart(world, host);
            }
            3 => world.set_drained(host, true),
            4 => world.set_drained(host, false),
            5 if world.random.bool() => {
                log::note(format_args!("n{host} is told to stop"));
                world.hosts[host].terminate();
            }
            _ => self.change_placement(world, asked, host).unwrap_or(()),
        }
    }
}

impl Operator {
    pub fn new(least: usize) -> Self {
        Self { least, removed: BTreeSet::new(), next_act: 0 }
    }

    fn change_placement(&mut self, world: &mut World, asked: usize, host: usize) -> Option<()> {
        let placements = world.placements(asked)?;
        let node = world.id_of(&placements, host)?;
        let staying = placements
            .members
            .all
            .iter()
            .filter(|(id, it)| it.standing == Standing::Full && !self.removed.contains(id));
        let command = match world.random.u8(..6) {
            0..=2 if staying.count() > self.least => {
                self.removed.insert(node);
                // A founder that has lost its disk and its place can come back only by joining.
                if world.hosts[host].settings.cluster.as_ref().is_some_and(|it| !it.founders.is_empty()) {
                    world.hosts[host].use_join_flags();
                }
                PlacementCommand::Remove(node)
            }
            3 if self.least == 1 => PlacementCommand::RemoveReplica { group: GROUP, node },
            4 => PlacementCommand::Rebalance,
            _ => PlacementCommand::AddReplica { group: GROUP, node },
        };
        log::note(format_args!("n{asked} is asked for {command:?}, about n{host}"));
        world.register(asked, &[MetadataCommand::Placements(command)]);
        Some(())
    }
}
