//! An operator who rolls the nodes to the made-up next version amid the faults, and now and then takes one back.

use super::Feature;
use crate::world::{GROUP, World, log};
use lockstep_protocol::log::Definition;
use lockstep_protocol::{READABLE_VERSION, VERSION};
use std::time::Duration;

struct Upgrader {
    next_act: u64,
}

pub(super) fn begin(world: &mut World) -> Box<dyn Feature> {
    world.hosts.iter_mut().for_each(|host| host.is_upgraded_when_too_old = true);
    Box::new(Upgrader { next_act: world.now })
}

impl Feature for Upgrader {
    fn step(&mut self, world: &mut World) {
        if world.now < self.next_act {
            return;
        }
        self.next_act = world.now + world.random.u64(..1500);
        let anyone = world.random.usize(..world.hosts.len());
        let outdated = world.hosts.iter().position(|host| host.settings.machine_version == VERSION);
        match outdated.filter(|_| world.random.u8(..5) > 0) {
            Some(host) => change_version(world, host, READABLE_VERSION),
            None if world.random.u8(..3) == 0 => change_version(world, anyone, VERSION),
            None => reset_volume(world, anyone),
        }
    }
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
