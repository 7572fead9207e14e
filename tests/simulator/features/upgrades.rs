//! An operator who rolls the nodes to the made-up next version amid the faults, and now and then takes one back.

use super::Feature;
use crate::world::{GROUP, World, log};
use lockstep_protocol::log::Definition;
use lockstep_protocol::{READABLE_VERSION, VERSION};
use std::collections::BTreeSet;
use std::time::Duration;

struct Upgrader {
    next_act: u64,
    /// The hosts that have run the next version, so that the cluster may switch it on at any time.
    upgraded: BTreeSet<usize>,
}

pub(super) fn begin(world: &mut World) -> Box<dyn Feature> {
    world.hosts.iter_mut().for_each(|host| host.is_upgraded_when_too_old = true);
    Box::new(Upgrader { next_act: world.now, upgraded: BTreeSet::new() })
}

impl Feature for Upgrader {
    fn step(&mut self, world: &mut World) {
        if world.now < self.next_act {
            return;
        }
        self.next_act = world.now + world.random.u64(..1500);
        self.upgraded.extend((0..world.hosts.len()).filter(|host| !is_outdated(world, *host)));
        let anyone = world.random.usize(..world.hosts.len());
        let outdated = (0..world.hosts.len()).find(|host| is_outdated(world, *host));
        match outdated.filter(|_| world.random.u8(..5) > 0) {
            Some(host) => change_version(world, host, READABLE_VERSION),
            None if world.random.u8(..3) == 0 => change_version(world, anyone, VERSION),
            None => reset_volume(world, anyone),
        }
    }

    /// A node that was taken back would stop at the switch, under the judges' clients.
    fn wind_down(&mut self, world: &mut World) {
        for &host in &self.upgraded {
            if is_outdated(world, host) {
                change_version(world, host, READABLE_VERSION);
            }
        }
    }
}

fn is_outdated(world: &World, host: usize) -> bool {
    world.hosts[host].settings.machine_version == VERSION
}

pub(super) fn change_version(world: &mut World, host: usize, version: u32) {
    log::note(format_args!("n{host} is given version {version}"));
    world.hosts[host].settings.machine_version = version;
    if world.hosts[host].process.is_some() {
        world.hosts[host].kill();
        crate::faults::restart(world, host);
    }
}

/// A command of the next version, which has to wait for the switch.
fn reset_volume(world: &World, host: usize) {
    let host = &world.hosts[host];
    let Some(process) = host.process.as_ref().filter(|_| host.settings.machine_version > VERSION) else { return };
    let operator = process.node.operator();
    process.runtime.spawn(async move {
        let command = [Definition::ResetVolume("pin".into()), Definition::ResetVolume("limited".into())];
        tokio::time::timeout(Duration::from_secs(2), operator.define(GROUP, &command)).await
    });
}
