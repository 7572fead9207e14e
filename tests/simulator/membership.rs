//! An operator who adds, removes, drains and restarts nodes at random, amid all the other faults.

use crate::faults::Nemesis;
use crate::search::search;
use crate::upgrades::Upgrader;
use crate::workload::{EVERY_ROLE, Workload};
use crate::world::{GROUP, World, log};
use lockstep_protocol::log::{LayoutCommand, RegistryCommand, Standing};
use std::collections::BTreeSet;

struct Operator {
    /// With fewer replicas than this, the damage that a run may do would lose data.
    least: usize,
    removed: BTreeSet<lockstep_protocol::NodeId>,
    next_act: u64,
}

impl Operator {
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
            _ => self.change_layout(world, asked, host).unwrap_or(()),
        }
    }

    fn change_layout(&mut self, world: &mut World, asked: usize, host: usize) -> Option<()> {
        let layout = world.layout(asked)?;
        let node = world.id_of(&layout, host)?;
        let staying =
            layout.members.all.iter().filter(|(id, it)| it.standing == Standing::Full && !self.removed.contains(id));
        let command = match world.random.u8(..6) {
            0..=2 if staying.count() > self.least => {
                self.removed.insert(node);
                // A founder that has lost its disk and its place can come back only by joining.
                if world.hosts[host].settings.cluster.as_ref().is_some_and(|it| !it.founders.is_empty()) {
                    world.hosts[host].use_join_flags();
                }
                LayoutCommand::Remove(node)
            }
            3 if self.least == 1 => LayoutCommand::RemoveReplica { group: GROUP, node },
            4 => LayoutCommand::Rebalance,
            _ => LayoutCommand::AddReplica { group: GROUP, node },
        };
        log::note(format_args!("n{asked} is asked for {command:?}, about n{host}"));
        world.register(asked, &[RegistryCommand::Layout(command)]);
        Some(())
    }
}

fn run(seed: u64) {
    let (founders, least) = [(3, 3), (1, 1), (3, 1), (4, 3)][seed as usize % 4];
    let mut world = World::with_spares(founders, 5 - founders, seed, &[]);
    let mut workload = Workload::begin(&mut world, EVERY_ROLE);
    workload.history.is_of_lone_node = least == 1;
    let (mut nemesis, mut upgrader) = (Nemesis::new(&mut world), Upgrader::new(&mut world));
    nemesis.may_damage = least >= 3;
    let mut operator = Operator { least, removed: BTreeSet::new(), next_act: 0 };
    world.step_millis = 1..=[10, 20, 40][world.random.usize(..3)];
    let end = world.now + world.random.u64(6000..16_000);
    world.run_until("the faults to end", |world| {
        nemesis.step(world);
        upgrader.step(world);
        operator.step(world);
        workload.step(world);
        world.now >= end
    });
    workload.wind_down(&mut world);
    log::note(format_args!("every host is to be a member"));
    // A snapshot's pieces are tiny here and each takes a round trip, so with longer steps one can take a minute.
    world.step_millis = 1..=10;
    world.gather();
    workload.judge(&mut world);
}

#[test]
fn no_change_of_members_breaks_a_promise() {
    search("MEMBER_SEEDS", "0..8", run);
}
