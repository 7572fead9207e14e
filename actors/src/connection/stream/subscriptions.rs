//! A connection's subscriptions: their credit, their chunks, and taking turns as single active consumers.

use super::questions::FollowUp;
use super::{Asker, StreamProtocol, name_of};
use bytes::Bytes;
use lockstep_protocol::channel::Request;
use lockstep_protocol::reading::{Filter, Form, Reading, Start};
use lockstep_protocol::wire::stream::{Code, Pairs, RESPONSE, key, put_frame};
use lockstep_protocol::{Cause, Fault, Name};
use std::collections::{BTreeMap, BTreeSet};

/// How long a client has to answer a consumer update, as in RabbitMQ. The rest of its reader group is waiting.
const UPDATE_TIMEOUT_MILLIS: u64 = 60_000;

#[derive(Default)]
pub(super) struct Subscriptions {
    by_id: BTreeMap<u8, Subscription>,
    /// Those whose credit the channel has yet to hear of.
    credited: BTreeSet<u8>,
    /// The consumer updates that await their answers, by their correlation ids.
    updates: BTreeMap<u32, Update>,
    last_update: u32,
}

struct Subscription {
    stream: Name,
    /// How many chunks it may have been given since it began.
    allowed_through: u64,
    /// Whether it has been answered. Events that come earlier are of the last subscription with its id.
    is_open: bool,
}

struct Update {
    subscription: u8,
    is_active: bool,
    wall_millis: u64,
}

const TAG_PREFIX: &str = "stream.subid-";

fn tag_of(subscription: u8) -> Name {
    format!("{TAG_PREFIX}{subscription}").into()
}

fn reading_of(start: Start, properties: &Pairs) -> Result<Reading, Code> {
    let get = |name: &str| properties.iter().find(|(key, _)| *key == name.as_bytes()).map(|(_, value)| *value);
    let values =
        Vec::from_iter(properties.iter().filter(|(key, _)| key.starts_with(b"filter.")).map(|(_, value)| *value));
    let filter = (!values.is_empty()).then(|| Filter::new(values, get("match-unfiltered") == Some(b"true")));
    let (filter, name) =
        (filter.map(|it| it.ok_or(Code::PreconditionFailed)).transpose()?, name_of(get("name").unwrap_or_default())?);
    let form = match get("single-active-consumer") {
        Some(b"true") if name.is_empty() => return Err(Code::PreconditionFailed),
        Some(b"true") => Form::SingleActive { super_stream: get("super-stream").map(name_of).transpose()? },
        _ => Form::Chunks,
    };
    Ok(Reading { start, filter, name, form })
}

impl Subscriptions {
    fn find(&self, tag: &Name) -> Option<(u8, &Subscription)> {
        let id = std::str::from_utf8(tag.strip_prefix(TAG_PREFIX.as_bytes())?).ok()?.parse().ok()?;
        Some((id, self.by_id.get(&id).filter(|subscription| subscription.is_open)?))
    }

    fn remove(&mut self, id: u8) -> Option<Subscription> {
        self.updates.retain(|_, update| update.subscription != id);
        self.by_id.remove(&id)
    }
}

impl StreamProtocol {
    pub(super) fn subscribe(
        &mut self,
        asker: Asker,
        id: u8,
        (stream, start): (&[u8], Start),
        credit: u16,
        properties: &Pairs,
    ) -> Result<(), Code> {
        let (stream, reading) = (name_of(stream)?, reading_of(start, properties)?);
        if self.subscriptions.by_id.contains_key(&id) {
            return Err(Code::SubscriptionExists);
        }
        self.subscriptions
            .by_id
            .insert(id, Subscription { stream: stream.clone(), allowed_through: 0, is_open: false });
        self.ask(asker, FollowUp::Subscribe(id), [Request::read(stream, tag_of(id), reading)]);
        self.add_credit(id, credit);
        Ok(())
    }

    pub(super) fn open_subscription(&mut self, id: u8, is_accepted: bool) {
        match self.subscriptions.by_id.get_mut(&id) {
            Some(subscription) if is_accepted => subscription.is_open = true,
            _ => self.end_subscription(id),
        }
    }

    fn end_subscription(&mut self, id: u8) {
        self.subscriptions.remove(id);
        self.ask_unanswered(Request::Cancel(tag_of(id)));
    }

    pub(super) fn unsubscribe(&mut self, asker: Asker, id: u8) -> Result<(), Code> {
        self.subscriptions.remove(id).ok_or(Code::NoSubscription)?;
        self.ask(asker, FollowUp::Respond, [Request::Cancel(tag_of(id))]);
        Ok(())
    }

    pub(super) fn add_credit(&mut self, id: u8, credit: u16) {
        let Some(subscription) = self.subscriptions.by_id.get_mut(&id) else {
            return self.put(key::CREDIT | RESPONSE, |fields| _ = fields.u16(Code::NoSubscription as u16).u8(id));
        };
        subscription.allowed_through += u64::from(credit);
        self.subscriptions.credited.insert(id);
    }

    pub(super) fn pass_on_credit(&mut self) {
        for id in std::mem::take(&mut self.subscriptions.credited) {
            if let Some(&Subscription { allowed_through: through, .. }) = self.subscriptions.by_id.get(&id) {
                self.requests.push(Request::Allow { consumer: tag_of(id), through, drain: false });
            }
        }
    }

    pub(super) fn deliver(&mut self, tag: &Name, chunks: Vec<Bytes>) {
        let Some((id, _)) = self.subscriptions.find(tag) else { return };
        for chunk in chunks {
            put_frame(&mut self.io.output.bytes, key::DELIVER, |fields| _ = fields.u8(id).raw(&chunk));
        }
    }

    pub(super) fn update_consumer(&mut self, tag: Name, is_active: bool) {
        let Some((subscription, _)) = self.subscriptions.find(&tag) else { return };
        let (id, wall_millis) = (self.subscriptions.last_update.wrapping_add(1), self.io.broker.wall_millis());
        self.subscriptions.last_update = id;
        self.subscriptions.updates.insert(id, Update { subscription, is_active, wall_millis });
        self.put(key::CONSUMER_UPDATE, |fields| _ = fields.u32(id).u8(subscription).u8(is_active.into()));
    }

    pub(super) fn take_update(&mut self, id: u32, start: Option<Start>) {
        if let Some(Update { subscription, is_active, .. }) = self.subscriptions.updates.remove(&id) {
            self.requests.push(Request::TakeTurn { consumer: tag_of(subscription), is_active, start });
        }
    }

    pub(super) fn check_updates(&self) -> Result<(), Fault> {
        let is_late = |update: &&Update| update.wall_millis + UPDATE_TIMEOUT_MILLIS < self.io.broker.wall_millis();
        let Some(late) = self.subscriptions.updates.values().find(is_late) else { return Ok(()) };
        let cause = format!("subscription {} has not answered its consumer update for a minute", late.subscription);
        Err(Cause::PreconditionFailed.because(cause))
    }

    /// Ends all publishers and subscriptions of a stream that one of them has found deleted, and tells the client once.
    pub(super) fn lose_stream(&mut self, tag: &Name) {
        let subscribed = self.subscriptions.find(tag).map(|(_, subscription)| subscription.stream.clone());
        let Some(stream) = subscribed.or_else(|| self.publishers.stream_of(tag)) else { return };
        let ended = self.subscriptions.by_id.iter().filter(|(_, it)| it.is_open && it.stream == stream);
        for id in Vec::from_iter(ended.map(|(id, _)| *id)) {
            self.end_subscription(id);
        }
        self.end_publishers(|_, own| *own == stream);
        self.put(key::METADATA_UPDATE, |fields| _ = fields.u16(Code::StreamUnavailable as u16).string(&*stream));
    }
}
