//! One incarnation of this node's replica of a Raft group: what its actors share, and what the rest of the node calls.
//!
//! An incarnation starts, serves and ends, and never goes back. It submits no command before that one's version is on.

mod batch;
mod cache;
mod messages;
mod streams;

pub(crate) use batch::{Batch, Order};
pub(crate) use cache::run_of;
pub(crate) use messages::{
    Actors, Applied, FetchRequest, Load, Loaded, PeerEvent, Supervisors, ToApplier, ToCheckpointer, ToGroup, ToQueues,
    ToRaft,
};
pub(crate) use streams::piece_of;

use crate::Settings;
use crate::runtime::{Address, Budget, Watched};
use crate::shared::mailboxes::{Inbox, ToChannel};
use bytes::Bytes;
use cache::Cache;
use lockstep_protocol::log::Records;
use lockstep_protocol::machine::{Machine, Routed, VirtualHost};
use lockstep_protocol::message::Span;
use lockstep_protocol::peer::{Frame, Head, Status};
use lockstep_protocol::{BASE_VERSION, ChannelId, ConnectionId, GroupId, Incarnation, Name, NodeId};
use lockstep_storage::{Bodies, Error, Store};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use tokio::sync::oneshot;

/// How much may be published and not yet applied. Acks wait behind it, so it is no more than keeps the disk busy.
const PUBLISH_BYTES_MAX: usize = 8 << 20;
/// The least that a message counts for in that budget, since all that is ahead of a publish is applied before it.
const MESSAGE_WEIGHT_MIN: usize = 512;
/// Wills wait among the dead letters, whose flood must not keep MQTT clients out.
const WILLS_WAIT_MAX: Duration = Duration::from_secs(10);

/// What a run of publish records takes of the budget that publishers share.
pub(crate) fn weight_of_publishes(records: &Vec<u8>) -> usize {
    records.capacity().max(lockstep_protocol::log::split_records(records).count() * MESSAGE_WEIGHT_MIN)
}

pub(crate) struct Replica {
    pub group: GroupId,
    pub incarnation: Incarnation,
    pub store: Arc<Store>,
    pub cache: Cache,
    pub streams: streams::Streams,
    pub publish_budget: Budget,
    pub supervisors: Supervisors,
    pub owner: Address<ToGroup>,
    pub actors: OnceLock<Actors>,
    pub status: Mutex<Status>,
    /// The index of the last applied entry. It moves before any client hears of the entry.
    pub applied: Watched<u64>,
    /// While MQTT wills are parked: the ids of the last letter that has been moved, and of the last will.
    pub parked_wills: Watched<Option<(u64, u64)>>,
    /// The format version that the applied log has switched on.
    pub version: Watched<u32>,
    /// The entry that is being applied, or zero.
    pub applying: AtomicU64,
    pub applied_bytes: AtomicU64,
    pub leads: AtomicBool,
    pub has_trace_bindings: AtomicBool,
    pub majority: Mutex<Majority>,
    /// Nothing is collected while anybody, such as a backup, holds a permit of this.
    pub pins: Budget,
    /// Some follower still needs the entries after this one.
    pub needed_after: AtomicU64,
    /// The last checkpoint that was applied, so that a checkpointer that lags can skip the others.
    pub latest_checkpoint: AtomicU64,
    /// Until this time a peer is fetching the base checkpoint, which therefore has to stay.
    pub pinned_until: Mutex<Option<tokio::time::Instant>>,
    pub clients: Mutex<Clients>,
    /// What this incarnation's clients have published to each exchange that still exists.
    pub routed: Mutex<BTreeMap<Name, Routed>>,
    admission: Watched<Admission>,
    last_id: AtomicU64,
}

#[derive(Default)]
pub(crate) struct Clients {
    pub channels: BTreeMap<ChannelId, Address<ToChannel>>,
    pub connections: BTreeMap<ConnectionId, Inbox>,
    /// Each connection's user, for the events that name who made a change.
    pub users: BTreeMap<ConnectionId, Name>,
}

/// Whether a replica can reach a majority of its Raft group, as far as its connections need to know.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Majority {
    Present,
    /// The replica has had no leader for longer than an election takes.
    Missing,
    /// The replica has had no leader for so long that its clients are better off at another node.
    Lost,
}

pub(crate) const NO_MAJORITY: &str = "this node cannot reach a majority of its cluster";

#[derive(Default)]
enum Admission {
    #[default]
    Starting,
    Serving,
    Ended(String),
}

impl Replica {
    pub fn new(
        settings: &Settings,
        incarnation: Incarnation,
        group: GroupId,
        store: Arc<Store>,
        owner: Address<ToGroup>,
        supervisors: Supervisors,
    ) -> Self {
        Self {
            status: Mutex::new(Status { incarnation, agreed: store.base().map(|base| base.info), ..Status::default() }),
            cache: Cache::new(settings),
            streams: Default::default(),
            publish_budget: Budget::new(settings.scaled(PUBLISH_BYTES_MAX)),
            actors: OnceLock::new(),
            applied: Watched::default(),
            parked_wills: Watched::default(),
            version: Watched::default(),
            applying: AtomicU64::new(0),
            applied_bytes: AtomicU64::new(0),
            leads: false.into(),
            routed: Mutex::default(),
            has_trace_bindings: false.into(),
            majority: Majority::Present.into(),
            pins: Budget::new(1),
            needed_after: AtomicU64::new(0),
            latest_checkpoint: AtomicU64::new(0),
            pinned_until: Mutex::new(None),
            clients: Mutex::default(),
            admission: Watched::default(),
            last_id: AtomicU64::new(0),
            group,
            incarnation,
            store,
            supervisors,
            owner,
        }
    }

    pub fn actors(&self) -> &Actors {
        self.actors.get().expect("the actors are set before any of them gets a message")
    }

    /// Whether a command of this format version may be proposed. One that came too early would stop older replicas.
    pub fn runs(&self, version: u32) -> bool {
        version <= BASE_VERSION || version <= self.version()
    }

    fn version(&self) -> u32 {
        self.version.read(|running| BASE_VERSION.max(*running))
    }

    pub fn submit(&self, batch: Batch) {
        assert!(self.runs(batch.version), "a command of version {} has to wait until that is on", batch.version);
        // Records that were put together by hand say nothing of their version, so the tests read them all.
        debug_assert!(batch.parts.iter().all(|part| Records::new(part).check(self.version()).is_ok()));
        self.actors().raft.send(ToRaft::Submit(batch));
    }

    /// Resolves when all that has been submitted in this order is applied, or this incarnation is over.
    pub async fn caught_up(&self, order: Order) {
        let (guard, dropped) = oneshot::channel::<()>();
        self.submit(Batch::default().in_order(order).guarded(guard));
        let _ = dropped.await;
        // A Raft actor that crashes drops its guards too, before its supervisor has dismissed the clients.
        let (ping, answer) = oneshot::channel();
        self.actors().raft.send(ToRaft::Ping(ping));
        if answer.await.is_err() {
            self.dismissed().await;
        }
    }

    /// Resolves when the wills that are parked now have been published, unless that takes too long.
    pub async fn wills_published(&self) {
        let Some((_, last)) = self.parked_wills.read(|wills| *wills) else { return };
        tokio::select! {
            biased;
            () = self.parked_wills.wait(|wills| wills.is_none_or(|(moved, _)| moved >= last).then_some(())) => {}
            _ = self.dismissed() => {}
            () = tokio::time::sleep(WILLS_WAIT_MAX) => {}
        }
    }

    /// Submits a batch once its version is switched on. Returns true if it has been applied; if not, it may still be.
    pub async fn commit(&self, batch: Batch) -> bool {
        if !self.runs(batch.version) {
            tokio::select! {
                biased;
                () = self.version.wait(|running| (batch.version <= *running).then_some(())) => {}
                _ = self.dismissed() => return false,
            }
        }
        let order = batch.order.clone();
        self.submit(batch);
        self.caught_up(order).await;
        self.is_serving()
    }

    /// Like [`Self::inspect`], but resolves only once all that was read is committed, and never with what has been lost.
    pub async fn inspect_committed<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Machine) -> T + Send + 'static,
    ) -> Option<T> {
        let (found, index) = self.inspect(|machine| (read(machine), machine.position().index)).await?;
        tokio::select! {
            biased;
            () = self.reach(index) => Some(found),
            _ = self.dismissed() => None,
        }
    }

    /// Reads the machine, which may be ahead of the commits. What is found is fit only for this incarnation's proposals.
    pub async fn inspect<T: Send + 'static>(&self, read: impl FnOnce(&Machine) -> T + Send + 'static) -> Option<T> {
        let (sender, answer) = oneshot::channel();
        self.actors().applier.send(ToApplier::Inspect(Box::new(move |machine| drop(sender.send(read(machine))))));
        answer.await.ok()
    }

    /// A clone of the virtual host, as [`Self::inspect`] sees it.
    pub async fn host(&self) -> Option<VirtualHost> {
        self.inspect(|machine| machine.host().cloned()).await.flatten()
    }

    /// The messages in these blocks of an applied entry, unless they have been collected. It may wait for the disk.
    pub fn load_bodies(&self, span: Span) -> Result<Option<Bodies>, Error> {
        match self.cache.bodies(span) {
            None => Ok(self.store.bodies(span)?.inspect(|bodies| self.cache.keep_loaded(bodies.clone()))),
            cached => Ok(cached),
        }
    }

    /// Like [`Self::load_bodies`], but leaves the cache to the consumers.
    pub fn peek_bodies(&self, span: Span) -> Result<Option<Bodies>, Error> {
        self.cache.bodies(span).map_or_else(|| self.store.bodies(span), |cached| Ok(Some(cached)))
    }

    pub fn status(&self) -> Status {
        let (is_serving, applied) = (self.is_serving(), self.applied.read(|applied| *applied));
        let machine_version = self.version.read(|version| *version);
        let (applied_bytes, stored_bytes) = (self.applied_bytes.load(Ordering::Relaxed), self.store.size().0);
        Status { is_serving, applied, machine_version, applied_bytes, stored_bytes, ..self.status.lock().clone() }
    }

    /// Resolves once this index has been applied, which it may never be.
    pub async fn reach(&self, index: u64) {
        self.applied.wait(|applied| (*applied >= index).then_some(())).await;
    }

    /// Ends this incarnation. The next one reopens the store, which verifies it if it was found damaged.
    pub fn fail(&self, error: Error) {
        self.owner.send(ToGroup::Failed(self.incarnation, error));
    }

    /// Dismisses the clients, and makes way for the next incarnation.
    pub fn restart(&self, reason: &'static str) {
        self.dismiss_clients(reason);
        self.owner.send(ToGroup::Spent(self.incarnation, reason));
    }

    pub fn on_peer(&self, peer: NodeId, event: PeerEvent) {
        self.actors().raft.send(ToRaft::Peer(peer, event));
    }

    pub fn on_frame(&self, peer: NodeId, Frame { head, blobs }: Frame) {
        let actors = self.actors();
        match head {
            Head::Raft { message, .. } => actors.raft.send(ToRaft::Message(peer, message, blobs)),
            Head::Propose { oldest, term, .. } => {
                blobs.into_iter().for_each(|proposal| actors.raft.send(ToRaft::Forwarded { proposal, oldest, term }))
            }
            Head::Received { position, .. } => actors.raft.send(ToRaft::Received(peer, position)),
            Head::Reply { channel, .. } => blobs.into_iter().for_each(|stored| self.pass_reply(channel, stored)),
            // The other frames are for the node, and not for a replica.
            _ => {}
        }
    }

    pub fn pass_reply(&self, channel: ChannelId, stored: Bytes) {
        if let Some(channel) = self.clients.lock().channels.get(&channel) {
            channel.send(ToChannel::Reply(stored));
        }
    }

    /// A number for a connection, channel or consumer.
    pub fn new_id(&self) -> u64 {
        self.last_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub fn is_serving(&self) -> bool {
        self.admission.read(|admission| matches!(admission, Admission::Serving))
    }

    /// Whether the replica serves, and has a leader.
    pub fn is_led(&self) -> bool {
        self.is_serving() && self.status.lock().leader.is_some()
    }

    pub fn leads(&self) -> bool {
        self.leads.load(Ordering::Relaxed)
    }

    pub fn start_serving(&self) {
        self.admission.update(|admission| {
            if matches!(admission, Admission::Starting) {
                *admission = Admission::Serving;
            }
        });
    }

    /// Closes every connection as forced, and takes no more. The first reason stands.
    pub fn dismiss_clients(&self, reason: &str) {
        let count = self.clients.lock().connections.len();
        if count > 0 && self.is_serving() {
            tracing::info!("closing {count} connections and handles: {reason}");
        }
        self.admission.update(|admission| {
            if !matches!(admission, Admission::Ended(_)) {
                *admission = Admission::Ended(reason.into());
            }
        });
        self.clients.lock().channels.values().for_each(|channel| channel.send(ToChannel::Dismissed));
    }

    /// Resolves with the reason why the clients were dismissed.
    pub async fn dismissed(&self) -> String {
        let reason =
            |admission: &Admission| if let Admission::Ended(why) = admission { Some(why.clone()) } else { None };
        self.admission.wait(reason).await
    }

    /// Resolves once the dismissed clients have left, and their last commands have been applied.
    pub async fn clients_gone(&self) {
        let had_clients = self.last_id.load(Ordering::Relaxed) > 0;
        self.admission.wait(|_| self.clients.lock().connections.is_empty().then_some(())).await;
        if had_clients {
            self.caught_up(Order::BehindAll).await;
        }
    }

    pub fn detach_connection(&self, id: ConnectionId) {
        self.clients.lock().connections.remove(&id);
        self.clients.lock().users.remove(&id);
        if !self.is_serving() {
            self.admission.update(|_| ());
        }
    }

    pub fn attach_channel(&self, id: ChannelId, channel: Address<ToChannel>) {
        self.clients.lock().channels.insert(id, channel.clone());
        if !self.is_serving() {
            channel.send(ToChannel::Dismissed);
        }
    }
}
