//! An operator who restores a backup into a virtual host, again after each interruption, and repairs it meanwhile.
//!
//! A run either recovers the virtual host from single replicas, or sets aside entries that no replica can apply.

use super::Feature;
use crate::client::{Client, Delivery, Event, close, declare, numbered};
use crate::world::{World, log};
use lockstep_actors::operator::Operator;
use lockstep_protocol::log::{Definition, MetadataCommand, QueueDefinition, split_records};
use lockstep_protocol::machine::Machine;
use lockstep_protocol::message::Table;
use lockstep_protocol::wire::amqp091::Method;
use lockstep_protocol::{Epoch, GroupId, READABLE_VERSION};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

const HOST: &str = "repaired";
const MESSAGES: usize = 60;
/// A virtual host that takes no restore for this long after the faults has lost its majority.
const LOST_AFTER_MILLIS: u64 = 20_000;

struct Repairer {
    recovers: bool,
    backup: Arc<[Vec<u8>]>,
    /// Those that ask for an entry that cannot be applied.
    clients: Vec<Client>,
    clients_left: u8,
    next_act: u64,
}

pub(super) fn begin(world: &mut World) -> Box<dyn Feature> {
    let recovers = world.random.bool();
    if !recovers {
        // Only the made-up next version has an entry that fails.
        for host in 0..world.hosts.len() {
            super::upgrades::change_version(world, host, READABLE_VERSION);
        }
    }
    world.add_virtual_host(0, HOST);
    fill(world, "restored", numbered(0..MESSAGES));
    let (group, holder) = world.find("a replica", |world| {
        let group = group_at(world, 0)?;
        Some((group, (0..world.hosts.len()).find(|host| count(world, *host, group, "restored") == Some(MESSAGES))?))
    });
    let mut backup = Vec::new();
    let export = world.operate(holder, |operator| async move { operator.export(group).await.unwrap() });
    let keep = |records: Vec<u8>, _| {
        backup.extend(split_records(&records).map(|(record, _)| record.to_vec()));
        Ok(())
    };
    export.read(keep).unwrap();
    assert_eq!(take(world, 0, "restored"), numbered(0..MESSAGES));
    fill(world, "kept", numbered(0..1));
    Box::new(Repairer { recovers, backup: backup.into(), clients: Vec::new(), clients_left: 2, next_act: world.now })
}

impl Feature for Repairer {
    fn step(&mut self, world: &mut World) {
        self.poll_clients();
        if world.now < self.next_act {
            return;
        }
        self.next_act = world.now + world.random.u64(..800);
        let [asked, other] = [(); 2].map(|()| world.random.usize(..world.hosts.len()));
        let Some(group) = group_at(world, asked) else { return };
        world.watched.insert(group);
        match world.random.u8(..5) {
            0 if self.recovers && count(world, other, group, "kept") == Some(1) => recover(world, asked, other),
            0 if !self.recovers && self.clients_left > 0 => {
                let client = Client::dial_into(world, asked, HOST);
                self.clients.extend(client.map(|mut client| {
                    self.clients_left -= 1;
                    client.send(declare("fails-to-apply", true, Table::default()));
                    client
                }));
            }
            1 | 2 => spawn(world, asked, set_aside),
            _ => {
                let pause = Duration::from_millis(world.random.u64(..100));
                spawn(world, asked, |operator| restore(operator, self.backup.clone(), pause));
            }
        }
    }

    fn wind_down(&mut self, world: &mut World) {
        // A client that is waiting to be let in has its request still before it.
        let end = world.now + 10_000;
        while world.now < end && !self.clients.is_empty() {
            self.finish_restore(world);
            self.poll_clients();
        }
        self.clients.clear();
        self.finish_restore(world);
        // An entry that fails may have been held up by a fault, and come only while the replicas are being placed.
        for process in world.hosts.iter().filter_map(|host| host.process.as_ref()).filter(|_| !self.recovers) {
            let operator = process.node.operator();
            process.runtime.spawn(async move {
                while operator.metadata().await.group_of(HOST.as_bytes()).is_some() {
                    set_aside(operator.clone()).await;
                    tokio::time::sleep(Duration::from_secs(3)).await;
                }
            });
        }
    }

    fn judge(self: Box<Self>, world: &mut World) {
        // A recovery that a fault has held up may still lose the end of the restore.
        for host in 0..world.hosts.len() {
            world.operate(host, |operator| async move { operator.register(&[]).await });
        }
        self.finish_restore(world);
        let whole = world.whole_host();
        assert_eq!(take(world, whole, "restored"), numbered(0..MESSAGES), "the restore");
        // With more hosts, a replica may have moved away from its node before the recovery began.
        if !self.recovers || world.hosts.len() <= 3 && !world.has_lost_data() {
            assert_eq!(take(world, whole, "kept"), numbered(0..1), "the repairs");
        }
        let deletion = [MetadataCommand::VirtualHost { name: HOST.into(), settings: None }];
        world.operate(whole, |operator| async move { operator.register(&deletion).await });
        world.run_until("its replicas to stop", |world| (0..world.hosts.len()).all(|it| group_at(world, it).is_none()));
        world.run_for(1000);
        for host in &world.hosts {
            // The copies of entries that were set aside are the operator's to delete.
            let mut drive = host.drive.lock();
            let copies = drive.files().into_iter().filter(|path| path.to_string_lossy().contains("/set-aside-"));
            copies.for_each(|path| drive.delete(&path));
        }
    }
}

impl Repairer {
    fn poll_clients(&mut self) {
        let is_over = |event| {
            matches!(event, Event::Hangup | Event::Method(Method::ChannelClose { .. } | Method::ConnectionClose { .. }))
        };
        self.clients.retain_mut(|client| !std::iter::from_fn(|| client.poll()).any(is_over));
    }

    fn finish_restore(&self, world: &mut World) {
        let (is_done, mut next_try, mut since) = (Arc::new(AtomicBool::new(false)), 0, world.now);
        world.run_until("the restore to finish", |world| {
            if world.now >= next_try {
                next_try = world.now + 1000;
                world.heal();
                let [asked, other] = [(); 2].map(|()| world.random.usize(..world.hosts.len()));
                // For a while a recovered virtual host has only one replica, which a fault may have destroyed.
                if self.recovers && world.has_lost_data() && world.now > since + LOST_AFTER_MILLIS {
                    since = world.now;
                    recover(world, asked, other);
                }
                spawn(world, other, set_aside);
                let (backup, is_done) = (self.backup.clone(), is_done.clone());
                spawn(world, asked, |operator| async move {
                    restore(operator, backup, Duration::ZERO).await.map(|()| is_done.store(true, Ordering::Relaxed))
                });
            }
            is_done.load(Ordering::Relaxed)
        });
    }
}

async fn restore(operator: Operator, backup: Arc<[Vec<u8>]>, pause: Duration) -> Option<()> {
    let group = operator.metadata().await.group_of(HOST.as_bytes())?;
    let definition = QueueDefinition { durable: true, ..Default::default() };
    operator.define(group, &[Definition::Queue { name: "restored".into(), definition }]).await;
    let mut import = operator.import(group, Epoch(Default::default())).await.ok()?;
    for record in &*backup {
        import.put(record.clone()).await.ok()?;
        tokio::time::sleep(pause).await;
    }
    import.finish().await.ok()
}

async fn set_aside(operator: Operator) -> Option<()> {
    let reports = operator.nodes().await.into_iter().filter_map(|(_, report)| report);
    let (group, index) = reports.flat_map(|report| report.failing_entries).min()?;
    tracing::info!("entry {index} of group {group} is to be set aside");
    operator.register(&[MetadataCommand::SetAside { group, index }]).await;
    Some(())
}

fn recover(world: &World, asked: usize, survivor: usize) {
    let node = world.placements(asked).and_then(|placements| world.id_of(&placements, survivor));
    if let Some((group, node)) = group_at(world, asked).zip(node) {
        log::note(format_args!("n{asked} is asked to recover group {group} from n{survivor}"));
        world.register(asked, &[MetadataCommand::Recover { group, node }]);
    }
}

/// The operator gives up on work that takes longer than a few seconds.
fn spawn<F: Future<Output = Option<()>> + Send + 'static>(
    world: &World,
    host: usize,
    work: impl FnOnce(Operator) -> F,
) {
    if let Some(process) = &world.hosts[host].process {
        let work = work(process.node.operator());
        process.runtime.spawn(async move { tokio::time::timeout(Duration::from_secs(5), work).await });
    }
}

fn group_at(world: &World, host: usize) -> Option<GroupId> {
    world.inspect_group(host, GroupId::METADATA, |machine| machine.metadata()?.group_of(HOST.as_bytes()))?
}

fn count(world: &World, host: usize, group: GroupId, queue: &'static str) -> Option<usize> {
    let read = |machine: &Machine| Some(machine.host()?.queue_info(queue.as_bytes())?.messages() as usize);
    world.inspect_group(host, group, read)?
}

fn fill(world: &mut World, queue: &str, bodies: Vec<String>) {
    let mut client = world.client_in(0, HOST);
    world.ask(&mut client, declare(queue, false, Table::default()));
    bodies.iter().for_each(|body| client.publish("", queue, body));
    world.ask(&mut client, close());
}

fn take(world: &mut World, host: usize, queue: &str) -> Vec<String> {
    let client = world.client_in(host, HOST);
    world.take_all_with(client, queue).iter().map(Delivery::text).collect()
}
