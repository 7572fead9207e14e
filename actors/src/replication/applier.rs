//! The applier, which owns the machine: it applies committed entries in order, and sends their effects on.

use super::pacing::Pacer;
use super::unsynced::{ByChannel, Unsynced};
use super::{metadata, topology_events};
use crate::OUTCOMES;
use crate::runtime::{Address, Behaviour, spawn};
use crate::shared::context::Context;
use crate::shared::hooks::EventKind;
use crate::shared::mailboxes::{ToChannel, ToClient};
use crate::shared::replica::{Applied, Replica, ToApplier, ToCheckpointer, ToRaft};
use lockstep_protocol::log::{Entry, configuration_in};
use lockstep_protocol::machine::{Change, Effects, Machine, Notice};
use lockstep_protocol::message::{EVENT_EXCHANGE, Fate, TRACE_EXCHANGE};
use lockstep_protocol::peer::Activity;
use lockstep_protocol::{Cause, ConnectionId, GroupId, Name, NodeId, Unreadable, Version};
use lockstep_storage::{Error, Result};
use ractor::ActorCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use tokio::time::Instant;

/// How much is applied before the effects go out and other actors get a turn.
const ROUND_BYTES: usize = 1 << 20;
const ROUND_TIME: Duration = Duration::from_millis(1);

struct Applier {
    context: Arc<Context>,
    replica: Arc<Replica>,
    machine: Machine,
    effects: Effects,
    unsynced: Unsynced,
    pacer: Pacer,
    bytes_since_checkpoint: u64,
    messages_at_checkpoint: u64,
    messages_removed: u64,
    set_aside: Vec<u64>,
    is_halted: bool,
    /// Whether the last entry of deferred records was a long one, as the next will then be.
    are_resumptions_long: bool,
    has_proposed_founding: bool,
    /// The version of the topology whose listeners were last noted.
    noted_topology: AtomicU64,
}

pub(super) fn start(
    parent: &ActorCell,
    context: Arc<Context>,
    replica: Arc<Replica>,
    machine: Machine,
    set_aside: Vec<u64>,
) -> Address<ToApplier> {
    replica.latest_checkpoint.store(machine.position().index, Ordering::Relaxed);
    replica.version.update(|version| *version = machine.version());
    replica
        .streams
        .are_used
        .update(|are_used| *are_used = machine.host().is_some_and(|it| it.streams().next().is_some()));
    spawn(Some(parent), move |_| Applier {
        effects: Effects::new(context.id, replica.incarnation),
        messages_at_checkpoint: message_count(&machine),
        messages_removed: 0,
        unsynced: Unsynced::default(),
        pacer: Pacer::default(),
        context,
        replica,
        machine,
        set_aside,
        bytes_since_checkpoint: 0,
        is_halted: false,
        are_resumptions_long: false,
        has_proposed_founding: false,
        noted_topology: u64::MAX.into(),
    })
}

fn message_count(machine: &Machine) -> u64 {
    machine.host().map_or(0, |host| host.summary(false).messages)
}

fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let began = Instant::now();
    (work(), began.elapsed())
}

impl Behaviour for Applier {
    type Message = ToApplier;

    async fn handle(&mut self, message: ToApplier) {
        match message {
            _ if self.is_halted => {}
            ToApplier::Committed(last) => self.apply_through(last).await.unwrap_or_else(|error| self.halt(error)),
            ToApplier::Appended(entries, _permit) => {
                self.run_ahead(&entries).await.unwrap_or_else(|error| self.halt(error))
            }
            ToApplier::Inspect(read) => read(&self.machine),
            ToApplier::Recount => {
                self.messages_removed = self.messages_at_checkpoint.saturating_sub(message_count(&self.machine));
                if self.unsynced.is_empty() {
                    self.replica.actors().raft.send(ToRaft::Applied(self.summary()));
                }
            }
            ToApplier::Halt => self.is_halted = true,
        }
    }
}

impl Applier {
    fn halt(&mut self, error: Error) {
        self.is_halted = true;
        self.replica.fail(error);
    }

    async fn apply_through(&mut self, last: u64) -> Result<()> {
        while let Some(outcome) = self.unsynced.release_through(last) {
            let index = outcome.applied.position.index;
            for notice in outcome.notices {
                self.take_notice(notice);
            }
            self.tell(outcome.channels, outcome.applied);
            if index == last {
                return Ok(());
            }
        }
        loop {
            let first = self.machine.position().index + 1;
            let mut entries = self.replica.cache.entries(first, last, ROUND_BYTES);
            if entries.is_empty() && first <= last {
                let store = self.replica.store.clone();
                entries = self.context.platform.blocking(move || store.entries(first..=last, ROUND_BYTES)).await?;
                assert!(!entries.is_empty(), "entry {first} was collected before it was applied");
            }
            let round_end = Instant::now() + ROUND_TIME;
            for entry in &entries {
                // The effects of the entries before a long one must not wait for it.
                if entry.index > first && self.will_take_long(entry) {
                    break;
                }
                self.apply(entry).await?;
                for notice in std::mem::take(&mut self.effects.notices) {
                    self.take_notice(notice);
                }
                if Instant::now() > round_end {
                    break;
                }
            }
            self.share_metadata();
            let channels = std::mem::take(&mut self.effects.channels);
            self.tell(channels, self.summary());
            (self.effects.needs_sync, self.effects.has_classic_deliveries) = (false, false);
            if self.machine.position().index >= last {
                return Ok(());
            }
            tokio::task::yield_now().await;
        }
    }

    async fn run_ahead(&mut self, entries: &[Entry]) -> Result<()> {
        for entry in entries {
            assert_eq!(entry.index, self.machine.position().index + 1);
            self.apply(entry).await?;
            let summary = self.summary();
            let early = self.unsynced.hold(&mut self.effects, summary);
            self.effects.has_classic_deliveries = false;
            self.send_effects(early);
        }
        Ok(())
    }

    async fn apply(&mut self, entry: &Entry) -> Result<()> {
        let before = self.machine.version();
        self.replica.applied_bytes.fetch_add(entry.weight() as u64, Ordering::Relaxed);
        // Raft has acted on a new configuration whether or not the machine does.
        if self.set_aside.contains(&entry.index) && configuration_in(&entry.data).is_none() {
            tracing::warn!(
                "passing over entry {} of group {}, which was set aside{}",
                entry.index,
                self.replica.group,
                self.context.host_note(self.replica.group)
            );
            self.machine.pass_over(entry);
            if let Err(error) = self.context.data_dir.keep_copy(self.replica.group, entry) {
                tracing::warn!("cannot keep a copy of the entry: {error}");
            }
        } else {
            self.replica.applying.store(entry.index, Ordering::Relaxed);
            let (applied, time) = match self.will_take_long(entry) {
                true => Box::pin(self.apply_on_other_thread(entry.clone())).await,
                false => timed(|| self.machine.apply(entry, &mut self.effects)),
            };
            if entry.is_resumption() {
                self.are_resumptions_long = time >= self.context.settings.long_entry_time;
            }
            self.context.meters.applier_nanos.add(time.as_nanos() as u64);
            self.replica.applying.store(0, Ordering::Relaxed);
            applied.map_err(|cause| self.unreadable(entry, cause))?;
            self.count_routing();
            self.pace_publishers();
        }
        if self.machine.version() != before {
            let version = Version::of(self.machine.version()).check(self.context.settings.machine_version);
            let version = version.map_err(|cause| self.unreadable(entry, cause))?;
            self.replica.version.update(|running| *running = version.number);
        }
        let only_compares = |notice: &Notice| matches!(notice, Notice::Report(_) | Notice::Adopt(_));
        if !entry.data.is_empty() && !self.effects.notices.iter().any(only_compares) {
            self.bytes_since_checkpoint += entry.weight() as u64;
        }
        Ok(())
    }

    fn will_take_long(&self, entry: &Entry) -> bool {
        self.are_resumptions_long && entry.is_resumption()
    }

    /// While a task runs, the runtime may poll no socket. Other clients would then wait for several long entries in a row.
    async fn apply_on_other_thread(&mut self, entry: Entry) -> (std::result::Result<(), Unreadable>, Duration) {
        let mut machine = std::mem::replace(&mut self.machine, Machine::new(GroupId::METADATA));
        let mut effects = std::mem::replace(&mut self.effects, Effects::new(self.context.id, self.replica.incarnation));
        let job = move || (timed(|| machine.apply(&entry, &mut effects)), machine, effects);
        let applied;
        (applied, self.machine, self.effects) = self.context.platform.blocking(job).await;
        applied
    }

    fn unreadable(&self, entry: &Entry, cause: Unreadable) -> Error {
        Error::UnreadableEntry { group: self.replica.group, index: entry.index, cause }
    }

    fn count_routing(&mut self) {
        for (exchange, routed) in std::mem::take(&mut self.effects.routed) {
            self.context.meters.count(Activity::Routed, routed.copies);
            *self.replica.routed.lock().entry(exchange).or_default() += routed;
        }
        self.context.meters.count(Activity::Dropped, std::mem::take(&mut self.effects.dropped));
    }

    fn pace_publishers(&mut self) {
        let Some(host) = self.machine.host() else { return };
        for burst in self.effects.bursts.drain(..).filter(|burst| self.pacer.is_outrunning(burst, host)) {
            self.replica.clients.lock().channels.get(&burst.channel).inspect(|channel| channel.send(ToChannel::Pause));
        }
    }

    /// Only the leader counts queues, so that a sum over the nodes is right.
    fn count_change(&self, change: &Change) {
        match change {
            Change::QueueDeclared(_) if self.replica.leads() => self.context.meters.count(Activity::QueueCreated, 1),
            Change::QueueDeleted(_) if self.replica.leads() => self.context.meters.count(Activity::QueueDeleted, 1),
            Change::ExchangeDeleted(name) => _ = self.replica.routed.lock().remove(name),
            _ => {}
        }
    }

    fn take_notice(&mut self, notice: Notice) {
        let (checkpointer, plugins, group) =
            (&self.replica.actors().checkpointer, &self.context.plugins, Some(self.replica.group));
        match notice {
            Notice::Checkpoint => {
                (self.messages_at_checkpoint, self.messages_removed) = (message_count(&self.machine), 0);
                self.bytes_since_checkpoint = 0;
                self.replica.latest_checkpoint.store(self.machine.position().index, Ordering::Relaxed);
                checkpointer.send(ToCheckpointer::Checkpoint(Box::new(self.machine.clone())));
            }
            Notice::Report(finding) => checkpointer.send(ToCheckpointer::Report(finding)),
            Notice::Adopt(finding) => checkpointer.send(ToCheckpointer::Adopt(finding)),
            Notice::Deferred { connection, records } => {
                self.replica.actors().raft.send(ToRaft::Deferred(connection, records))
            }
            Notice::StaleSettlement { count, epoch, numbers } => {
                numbers.iter().for_each(
                    |run| tracing::trace!(target: OUTCOMES, %epoch, first = run.start, end = run.end, "stale"),
                );
                tracing::warn!(
                    "dropped {count} stale acks in vhost '{}': their messages had been taken back after a timeout",
                    self.virtual_host()
                );
                plugins.announce(group, || EventKind::StaleAcks { count });
            }
            Notice::Topology(change, asker) => {
                self.count_change(&change);
                self.publish_event(&change, asker);
                plugins.announce(group, || EventKind::of(change));
            }
            Notice::FirstFate { queue, fate } => {
                let host = self.virtual_host();
                let text = format!("queue '{queue}' in vhost '{host}' {fate}; any more are only counted");
                if let Fate::DeadLettered(_) = fate { tracing::info!("{text}") } else { tracing::warn!("{text}") }
            }
            Notice::Stream { id, is_deleted } => self.replica.streams.notify(id, is_deleted),
            Notice::LeaseFreed => plugins.freed_leases.update(|count| *count += 1),
            Notice::ExclusiveQueueLost { connection, queue } => {
                if let Some(inbox) = self.replica.clients.lock().connections.get(&connection) {
                    let cause = format!("exclusive queue '{queue}' was deleted while this node was cut off");
                    let _ = inbox.send(ToClient::Close(Cause::ConnectionForced.because(cause)));
                }
            }
        }
    }

    fn virtual_host(&self) -> Name {
        self.context.virtual_host_of(self.replica.group)
    }

    /// Every replica sees a change, so only the node that asked for it publishes it, or else the leader.
    fn publish_event(&self, change: &Change, asker: Option<(NodeId, ConnectionId)>) {
        self.note_listeners();
        let is_own = asker.map_or(self.replica.leads(), |(node, _)| node == self.context.id);
        if let Some(state) = self.machine.host().filter(|_| is_own && self.context.events.has_listeners()) {
            let user = asker.and_then(|(_, connection)| self.replica.clients.lock().users.get(&connection).cloned());
            topology_events::publish(&self.context, (&self.virtual_host(), state), change, &user.unwrap_or_default());
        }
    }

    /// Tells the node whether the firehose and the event exchange have bindings, if the topology has changed.
    fn note_listeners(&self) {
        if let Some(topology) = self.machine.host().map(|host| host.topology())
            && self.noted_topology.swap(topology.version(), Ordering::Relaxed) != topology.version()
        {
            self.replica.has_trace_bindings.store(topology.has_bindings(TRACE_EXCHANGE), Ordering::Relaxed);
            self.context.events.set_listening(self.replica.group, topology.has_bindings(EVENT_EXCHANGE));
        }
    }

    fn note_wills(&self) {
        let letters = self.machine.host().map(|host| host.dead_letters());
        let wills = letters.and_then(|letters| Some((letters.last_moved(), letters.last_parked_will()?)));
        if self.replica.parked_wills.read(|noted| *noted != wills) {
            self.replica.parked_wills.update(|noted| *noted = wills);
        }
    }

    fn tell(&self, channels: ByChannel, applied: Applied) {
        self.note_listeners();
        self.note_wills();
        self.replica.applied.update(|index| *index = applied.position.index);
        self.send_effects(channels);
        self.replica.actors().raft.send(ToRaft::Applied(applied));
    }

    fn send_effects(&self, channels: ByChannel) {
        let clients = self.replica.clients.lock();
        for (id, effects) in channels {
            if let Some(channel) = clients.channels.get(&id) {
                channel.send(ToChannel::Effects(effects));
            }
        }
    }

    fn share_metadata(&mut self) {
        let Some(metadata) = self.machine.metadata() else { return };
        // Until this incarnation is registered the log is being replayed, which could bring back a deleted user.
        if self.machine.incarnation(self.context.id) != Some(self.replica.incarnation) {
            return;
        }
        if metadata.cluster.is_none() {
            if !std::mem::replace(&mut self.has_proposed_founding, true) {
                self.replica.submit(metadata::founding(&self.context));
            }
        } else if self.context.directory.read(|directory| directory.metadata.as_deref() != Some(metadata)) {
            let old = self.context.directory.update(|directory| directory.metadata.replace(Arc::new(metadata.clone())));
            old.iter().for_each(|old| self.context.client_table.review(old, metadata));
            self.context.plugins.on_metadata();
            let was_whole = old.is_none_or(|old| self.context.missing_plugin_in(&old).is_none());
            if let Some(reason) = self.context.missing_plugin().filter(|_| was_whole) {
                self.turn_clients_away(&reason);
            }
        }
    }

    fn turn_clients_away(&self, reason: &str) {
        tracing::error!(
            "{reason}, so it serves no clients; start it with that plugin, or see `lockstep cluster waive-plugin --help`"
        );
        for replica in self.context.replicas().iter().filter(|replica| !replica.clients.lock().connections.is_empty()) {
            replica.restart("this node lacks a plugin that its cluster requires");
        }
    }

    fn summary(&self) -> Applied {
        let (machine, own) = (&self.machine, self.context.id);
        let peers = machine.configuration().all().filter(|node| *node != own);
        let holders = peers.filter(|peer| machine.host().is_some_and(|host| host.is_held_by(*peer)));
        Applied {
            position: machine.position(),
            time: machine.time(),

            incarnation: machine.incarnation(own),
            number: machine.applied_number(own),
            holders: holders.filter_map(|peer| Some((peer, machine.incarnation(peer)?))).collect(),
            last_parked: machine.host().and_then(|host| host.dead_letters().last_parked()),
            deadline: machine.host().and_then(|host| host.next_deadline()),
            last_checkpoint: self.replica.latest_checkpoint.load(Ordering::Relaxed),
            bytes_since_checkpoint: self.bytes_since_checkpoint,
            messages_removed: self.messages_removed,
            has_classic_deliveries: self.effects.has_classic_deliveries,
        }
    }
}
