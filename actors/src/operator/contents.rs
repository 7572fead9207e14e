//! Exports a virtual host's messages while it runs.

use super::Operator;
use crate::cluster::forward::{ForwardTarget, PeerSocket, target};
use crate::runtime::Permit;
use crate::shared::context::Context;
use crate::shared::replica::{Order, Replica, piece_of};
use lockstep_protocol::log::{HostCommand, RewriteDraft, StreamUpkeep, put_command, put_enqueue};
use lockstep_protocol::machine::{Machine, StreamView, Subject};
use lockstep_protocol::peer::Operation;
use lockstep_protocol::{Cause, Fault, GroupId, Name};
use lockstep_storage::Bodies;
use std::io;
use std::sync::Arc;
use tokio::sync::mpsc;

pub(super) const BATCH_BYTES: usize = 256 << 10;

const BATCHES_IN_FLIGHT: usize = 4;

/// A virtual host at one moment. None of its log is collected while this lives.
pub struct Export {
    /// The state, which is only a topology summary if the replica is on another node.
    pub state: Machine,
    source: Source,
}

enum Source {
    Here { replica: Arc<Replica>, _pin: Permit },
    There(Arc<Context>, Box<PeerSocket>),
}

/// A batch of records with how many places in queues it fills, or the end.
type Piece = Result<Option<(Vec<u8>, u64)>, String>;

impl Operator {
    pub async fn export(&self, group: GroupId) -> Option<Export> {
        match target(&self.0, group, || Operation::Export).await {
            ForwardTarget::Here(replica) => Export::of(replica).await,
            ForwardTarget::There(mut peer_socket) => Some(Export {
                state: peer_socket.topology_summary(&self.0).await?,
                source: Source::There(self.0.clone(), peer_socket),
            }),
        }
    }
}

pub(crate) async fn serve_export(replica: Arc<Replica>, mut peer_socket: PeerSocket) -> io::Result<()> {
    // Another replica may have told the requesting node of more than this one has applied.
    replica.caught_up(Order::Free).await;
    let export = Export::of(replica).await.ok_or(io::ErrorKind::Interrupted)?;
    peer_socket.send(&export.state.topology_summary(&Subject::Everything)).await?;
    let (sender, mut pieces) = mpsc::channel::<Piece>(BATCHES_IN_FLIGHT);
    tokio::task::spawn_blocking(move || {
        let give = |piece| sender.blocking_send(piece).map_err(|_| String::new());
        give(export.read(|records, count| give(Ok(Some((records, count))))).map(|()| None))
    });
    while let Some(piece) = pieces.recv().await {
        peer_socket.send(&piece).await?;
    }
    Ok(())
}

impl Export {
    async fn of(replica: Arc<Replica>) -> Option<Self> {
        // A collection that is already under way spares all that is live after its checkpoint.
        let _pin = replica.pins.take(1);
        let state = replica.inspect_committed(Machine::clone).await?;
        Some(Self { state, source: Source::Here { replica, _pin } })
    }

    /// Calls `take` with each batch of records and how many places in queues it fills. Run it on a blocking thread.
    pub fn read(mut self, mut take: impl FnMut(Vec<u8>, u64) -> Result<(), String>) -> Result<(), String> {
        let replica = match &mut self.source {
            Source::Here { replica, .. } => replica,
            Source::There(context, peer_socket) => loop {
                let piece = tokio::runtime::Handle::current().block_on(peer_socket.answer::<Piece>(context));
                match piece.map_err(|_| format!("node {} was lost", context.name_of(peer_socket.peer)))?? {
                    Some((records, count)) => take(records, count)?,
                    None => return Ok(()),
                }
            },
        };
        // The ids go last, or a restore that stopped would turn away the retries of messages that it lacks.
        let ids = self.state.host().into_iter().flat_map(|host| host.remembered_ids(self.state.time()));
        let mut contents = self.state.host().into_iter().flat_map(|host| host.contents(self.state.time())).peekable();
        let (mut records, mut count, mut bodies) = (Vec::new(), 0, None::<Bodies>);
        while let Some((message, first)) = contents.next() {
            if bodies.as_ref().is_none_or(|bodies| !bodies.covers(message.span())) {
                // This bypasses the cache, which belongs to the consumers.
                bodies = replica.store.bodies(message.span()).map_err(|error| error.to_string())?;
            }
            let stored =
                bodies.as_ref().and_then(|bodies| bodies.get(message)).ok_or("a message is no longer there")?;
            let others = std::iter::from_fn(|| contents.next_if(|(next, _)| *next == message).map(|(_, it)| it));
            put_enqueue(&mut records, std::iter::once(first).chain(others).inspect(|_| count += 1), &stored);
            if records.len() >= BATCH_BYTES || contents.peek().is_none() {
                take(std::mem::take(&mut records), std::mem::take(&mut count))?;
            }
        }
        for view in self.state.host().into_iter().flat_map(|host| host.streams()) {
            export_stream(replica, view, &mut take)?;
        }
        for command in ids {
            put_command(&mut records, command);
            take(std::mem::take(&mut records), 0)?;
        }
        Ok(())
    }
}

/// Exports a stream's messages with their offsets and times, and then what it remembers of its clients.
fn export_stream(
    replica: &Replica,
    StreamView { name, stream, .. }: StreamView,
    take: &mut impl FnMut(Vec<u8>, u64) -> Result<(), String>,
) -> Result<(), String> {
    let mut offset = 0;
    while let piece @ [.., last] = &piece_of(stream.chunks_from(offset), BATCH_BYTES)[..] {
        let (mut draft, mut records) = (RewriteDraft::default(), Vec::new());
        if !replica.read_chunks(piece, |item| draft.push(item)).map_err(|error| error.to_string())? {
            return Err("a message is no longer there".into());
        }
        let count = draft.head.messages.into();
        (draft.head.stream, offset) = (name.clone(), last.end);
        draft.finish(&mut records);
        take(records, count)?;
    }
    let owned = |(name, number): (&Name, u64)| (name.clone(), number);
    let (mut offsets, mut sequences) = (stream.stored_offsets().map(owned), stream.sequences().map(owned));
    loop {
        let (offsets, sequences) =
            (Vec::from_iter(offsets.by_ref().take(1000)), Vec::from_iter(sequences.by_ref().take(1000)));
        let (is_last, mut records) = (offsets.is_empty() && sequences.is_empty(), Vec::new());
        let restore = StreamUpkeep::Restore { stream: name.clone(), next: stream.totals().next, offsets, sequences };
        put_command(&mut records, HostCommand::Stream(restore.into()));
        take(records, 0)?;
        if is_last {
            return Ok(());
        }
    }
}

pub(super) fn unreadable(error: lockstep_storage::Error) -> Fault {
    Cause::InternalError.because(error.to_string())
}

pub(super) fn stopped() -> Fault {
    Cause::ConnectionForced.because("the replica of the virtual host has stopped")
}
