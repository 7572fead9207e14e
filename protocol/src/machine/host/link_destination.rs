//! A channel as the writer of a link's stream: of messages that are published, or of the copy that a mirror keeps.
//!
//! The count of the events that have been taken moves in the same entry as they do. An event that cannot be taken fails the
//! channel, so none overtakes it.

use super::arrival::Offer;
use super::channel::LinkEnd;
use super::route::{Route, no_route};
use super::settings::Settings;
use super::standby::{Copied, Progress, Standby};
use super::{Caller, VirtualHost};
use crate::log::{AgedId, CopyDefinition, Publish, Serial};
use crate::machine::{Answer, Effect, Step};
use crate::{ChannelKey, Code, Epoch, Fault, Name, QueueId};

/// Past this, the stream that has gone longest without being resumed is forgotten.
const STREAMS_MAX: usize = 10_000;

impl VirtualHost {
    /// The nil stream is one that nobody will resume, so it is not remembered.
    pub(super) fn resume(&mut self, key: ChannelKey, stream: Epoch, acknowledged: u64, step: &mut Step) -> Answer {
        self.streams.get(&stream).and_then(|it| it.writer).into_iter().for_each(|old| self.displace(old, step));
        self.channels.get_or_default(key).link_end = Some(LinkEnd::Writes(stream));
        if stream == Epoch::default() {
            return Answer::Resumed(Some(acknowledged));
        }
        let idle = self.streams.iter().filter(|(known, it)| it.writer.is_none() && **known != stream);
        let looked_at = if self.streams.len() >= STREAMS_MAX { usize::MAX } else { 0 };
        if let Some((&oldest, _)) = idle.take(looked_at).min_by_key(|(_, progress)| progress.resumed) {
            self.streams.remove(&oldest);
            step.cost += STREAMS_MAX as u64 / 8;
        }
        let progress = self.streams.get_or_insert_with(stream, Progress::default);
        *progress = Progress { writer: Some(key), taken: progress.taken.max(acknowledged), resumed: step.now };
        Answer::Resumed(Some(progress.taken))
    }

    /// All of its queues take the message or none does, since it will be offered again.
    pub(super) fn publish_event<'a>(
        &mut self,
        caller: Caller,
        publish: &Publish<'a>,
        route: &mut Route<'a>,
        step: &mut Step,
    ) -> Result<(), Fault> {
        self.route_from_client(publish, route)?;
        if route.queues.is_empty() && publish.mandatory {
            return Err(Code::NotFound.because(no_route(&publish.message)));
        }
        // It has waited at its source.
        let offer = Offer::new(publish, step).undelayed(step.now);
        if let Some(full) = route.queues.iter().find(|id| self.refuses(&offer, **id, step)) {
            let name = self.queues.get(*full).map(|queue| queue.name.clone()).unwrap_or_default();
            return Err(Code::PreconditionFailed.because(format!("queue '{name}' is full")));
        }
        route.queues.iter().for_each(|id| self.enqueue(&offer, *id, step));
        self.unroutable += u64::from(route.queues.is_empty());
        self.confirm(caller, step);
        Ok(())
    }

    /// Also counts an event, if the channel writes a stream.
    pub(super) fn confirm(&mut self, caller: Caller, step: &mut Step) {
        if let Some(progress) = caller.stream.and_then(|stream| self.streams.get_mut(&stream)) {
            progress.taken = progress.taken.saturating_add(1);
        }
        step.send(caller.channel, Effect::Confirmed(1));
    }

    /// If the copy lacks what its source has dropped as acknowledged, the answer is to begin a new stream.
    pub(super) fn resume_copy(
        &mut self,
        caller: Caller,
        (stream, acknowledged): (Epoch, u64),
        CopyDefinition { queue: name, owner, origin }: CopyDefinition,
        step: &mut Step,
    ) -> Result<Answer, Fault> {
        let id = self.accessible_queue(caller, &name)?;
        let Some(queue) = self.queues.get(id) else { return Ok(Answer::Resumed(None)) };
        let obstacle = match &queue.standby {
            None if queue.waiting() + queue.delayed() + queue.unacked + queue.undelivered.len() > 0 => {
                "holds messages of its own; choose another dest-queue, or delete the mirror"
            }
            None if queue.consumers.len() > 0 || !queue.feeds.0.is_empty() => "is in use; choose another dest-queue",
            Some(standby) if standby.owner != owner => {
                "is the copy that another mirror keeps; choose another dest-queue"
            }
            Some(standby) if standby.origin != origin && standby.len() > 0 => {
                "is a copy from another cluster, and may be the last; promote it"
            }
            _ => "",
        };
        if !obstacle.is_empty() {
            return Err(Code::PreconditionFailed.because(format!("queue '{name}' {obstacle}")));
        }
        let known = queue.standby.as_ref().filter(|standby| standby.stream == stream);
        let taken = known.map_or(0, |standby| standby.progress.taken);
        if taken < acknowledged {
            return Ok(Answer::Resumed(None));
        }
        let (is_new, old) = (known.is_none(), queue.standby.as_ref().and_then(|standby| standby.progress.writer));
        old.into_iter().for_each(|old| self.displace(old, step));
        if let Some(earlier) = self.copies.get(&owner).copied().filter(|earlier| *earlier != id) {
            self.promote(earlier, step);
        }
        self.copies.insert(owner.clone(), id);
        if let Some(queue) = self.queues.get_mut(id) {
            // A copy that begins afresh lacks its messages, so their ids must not turn a publisher's retry away.
            if queue.standby.take_if(|_| is_new).is_some() && step.version >= 2 {
                queue.sidings.iter_mut().for_each(|sidings| sidings.ids = Default::default());
            }
            let standby =
                queue.standby.get_or_insert_with(|| Standby { stream, owner, origin, ..Standby::default() }.into());
            standby.progress.writer = Some(caller.channel);
            queue.stir(id, &mut self.stirred);
        }
        self.channels.get_or_default(caller.channel).link_end = Some(LinkEnd::Copies(id));
        Ok(Answer::Resumed(Some(taken)))
    }

    pub(super) fn copy(&mut self, key: ChannelKey, serial: Serial, offer: &Offer, step: &mut Step) {
        let now = step.now;
        self.take_copy_event(key, step, |standby, settings| {
            [standby.insert(serial, offer.arrival_under(settings, now)).into(), 0]
        });
    }

    pub(super) fn remove_copies(&mut self, key: ChannelKey, serials: &[Serial], step: &mut Step) {
        self.take_copy_event(key, step, |standby, _| {
            let removed = serials.iter().filter_map(|serial| standby.messages.remove(*serial));
            [0, removed.inspect(|Copied(_, arrival)| standby.bytes -= u64::from(arrival.body_len)).count() as u64]
        });
    }

    pub(super) fn copy_ids(&mut self, key: ChannelKey, ids: &[AgedId], step: &mut Step) {
        if let Some(&LinkEnd::Copies(id)) = self.channels.get(key).and_then(|channel| channel.link_end.as_ref())
            && let Some(queue) = self.queues.get_mut(id)
        {
            queue.remember_all(ids, step.now);
            queue.stir(id, &mut self.stirred);
        }
        self.take_copy_event(key, step, |_, _| [0, 0]);
    }

    /// `change` gives how many messages came and went.
    fn take_copy_event(
        &mut self,
        key: ChannelKey,
        step: &mut Step,
        change: impl FnOnce(&mut Standby, &Settings) -> [u64; 2],
    ) {
        if let Some(LinkEnd::Copies(id)) = self.channels.get(key).and_then(|channel| channel.link_end.as_ref())
            && let Some(queue) = self.queues.get_mut(*id)
            && let Some(standby) = &mut queue.standby
        {
            let [came, went] = change(standby, &queue.settings);
            standby.progress.taken += 1;
            (queue.counters.enqueued, queue.counters.acked) =
                (queue.counters.enqueued + came, queue.counters.acked + went);
            step.send(key, Effect::Confirmed(1));
        }
    }

    /// The source may have delivered any of the messages, so they count as redelivered. Their TTLs begin now.
    pub(super) fn promote(&mut self, id: QueueId, step: &mut Step) {
        let Some(queue) = self.queues.get_mut(id) else { return };
        let Some(standby) = queue.standby.take() else { return };
        self.copies.remove(&standby.owner);
        let counters = queue.counters;
        step.enqueued(standby.len());
        standby.messages.iter().for_each(|Copied(_, arrival)| queue.push(arrival, step.now));
        (queue.counters, queue.doubted_through, queue.last_used) = (counters, step.index, step.now);
        queue.stir(id, &mut self.stirred);
        if let Some(writer) = standby.progress.writer {
            self.fail_channel(writer, Code::ResourceLocked.because("the copy has been promoted"), false, step);
        }
    }

    /// Each with the component and the name of the parameter that it belongs to.
    pub fn copies(&self) -> impl Iterator<Item = (&(Name, Name), QueueId)> {
        self.copies.iter().map(|(owner, id)| (owner, *id))
    }
}
