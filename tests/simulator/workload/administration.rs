//! An operator who changes the cluster metadata while all else goes on, and never in a way that should trouble the clients.

use crate::world::World;
use fastrand::Rng;
use lockstep_protocol::log::{Account, Counted, Grant, Holder, HostSettings, Limit, MetadataCommand};

pub fn any_change(random: &mut Rng) -> MetadataCommand {
    let is_set = random.bool();
    match random.u8(..5) {
        0 => scratch_host(is_set),
        1 => MetadataCommand::User { name: "ann".into(), account: is_set.then(Account::default) },
        2 => MetadataCommand::Grant {
            user: "ann".into(),
            virtual_host: "scratch".into(),
            grant: Some(Grant::everything()),
        },
        3 => {
            let limit = Limit { holder: Holder::User("guest".into()), counted: Counted::Channels };
            MetadataCommand::Limit { limit, value: is_set.then_some(1000) }
        }
        // It allows as much, but has every publish checked.
        _ => {
            let grant = Grant { write: if is_set { "." } else { ".*" }.into(), ..Grant::everything() };
            MetadataCommand::Grant { user: "guest".into(), virtual_host: "/".into(), grant: Some(grant) }
        }
    }
}

/// Each node's deletion comes behind whatever it has yet to get into the log. The check of the disks shows that it worked.
pub fn tidy_up(world: &mut World) {
    for host in 0..world.hosts.len() {
        world.operate(host, |operator| async move { operator.register(&[scratch_host(false)]).await });
    }
}

fn scratch_host(exists: bool) -> MetadataCommand {
    MetadataCommand::VirtualHost { name: "scratch".into(), settings: exists.then(HostSettings::default) }
}
