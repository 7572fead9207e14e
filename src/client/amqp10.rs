//! One link to a broker of AMQP 1.0, which stands in for a channel of 0-9-1 so that a shovel need not know the difference.

use super::{FRAME_BYTES_MAX, Failure, Greeting, Received, Uri};
use crate::clock::wall_millis;
use lockstep_protocol::Name;
use lockstep_protocol::limits::MESSAGE_BYTES_MAX;
use lockstep_protocol::log::{Outcome, Records};
use lockstep_protocol::message::{Message, Table};
use lockstep_protocol::wire::amqp10::{
    self as wire, Address, Arrival, Attach, Begin, Descriptor, Disposition, Flow, Frame, Open, PROTOCOL_HEADER,
    SASL_HEADER, Transfer, Value, Verdict, Writer, put_departure, put_frame, put_frame_with,
};
use lockstep_protocol::wire::amqp091::Method;
use std::collections::VecDeque;

/// The largest window that fits in a signed number, where some brokers keep it. Credit is what bounds the link.
const WINDOW: u32 = i32::MAX as u32;
/// The most that a transfer's frame takes beside its payload.
const TRANSFER_BYTES_MAX: usize = 48;
/// How long the broker may be silent, unless the URI says. Some refuse less than a minute.
const IDLE_SECONDS: u16 = 60;

/// A node of the broker, and whether the link receives from it or sends to it.
#[derive(Clone)]
pub(crate) struct Terminus {
    pub address: Name,
    pub is_source: bool,
}

pub(super) struct Link {
    terminus: Terminus,
    /// What the broker is sent once it has accepted the login.
    after_login: Vec<u8>,
    /// The link's name, which is the container's too.
    name: String,
    /// The protocol header that has to come next, if one does.
    header: Option<&'static [u8; 8]>,
    pub idle_seconds: u16,
    /// The broker's properties, and how long it lets the link be silent.
    pub properties: Table,
    pub remote_idle_millis: u32,
    frame_max: usize,
    is_closing: bool,
    /// Why the broker last refused a message.
    pub refusal: Option<String>,
    /// The session's counts of frames, and how many more the broker takes.
    next_incoming_id: u32,
    next_outgoing_id: u32,
    remote_window: u32,
    delivery_count: u32,
    receiving: Receiving,
    sending: Sending,
}

#[derive(Default)]
struct Receiving {
    prefetch: u32,
    /// The id and the payload so far of a delivery.
    partial: Option<(u32, Vec<u8>)>,
    /// The ids of the unsettled deliveries, the last of which has the last tag.
    unsettled: VecDeque<u32>,
    last_tag: u64,
    /// Why a message cannot be passed on. That ends the link, once those before it are settled.
    failure: Option<Failure>,
}

#[derive(Default)]
struct Sending {
    credit: u32,
    /// The payloads that wait for credit or the window, and how much of the first has been sent.
    waiting: VecDeque<Vec<u8>>,
    waiting_bytes: usize,
    sent_bytes: usize,
    /// How many deliveries have begun. A delivery's id is its tag less one.
    begun: u64,
    /// The tags that the broker has settled and the shovel has yet to hear of, and whether it took them.
    settled: Option<(std::ops::RangeInclusive<u64>, bool)>,
}

impl Link {
    /// Begins the handshake. [`Self::receive`] gives `connection.open-ok` at its end, and `channel.open` attaches the link.
    pub fn open(uri: &Uri, terminus: Terminus, greeting: &Greeting, out: &mut Vec<u8>) -> Self {
        let host = uri.address.as_deref().and_then(|address| address.rsplit_once(':')).map_or("", |(host, _)| host);
        let of_path = uri.virtual_host.as_ref().map(|name| [b"vhost:", &name[..]].concat());
        let hostname = uri.hostname.clone().map(String::into_bytes).or(of_path).unwrap_or(host.into());
        let (mechanism, response) = match &uri.login {
            None if uri.address.is_some() && !uri.logs_in_by_certificate => ("ANONYMOUS", Vec::new()),
            _ => uri.credentials(),
        };
        out.extend_from_slice(SASL_HEADER);
        put_frame(out, 0, Descriptor::SaslInit, |it| _ = it.symbol(mechanism).binary(&response).string(&hostname));
        let idle_seconds = uri.heartbeat.filter(|seconds| *seconds > 0).unwrap_or(IDLE_SECONDS);
        let (mut later, name) = (PROTOCOL_HEADER.to_vec(), format!("lockstep-{}", uuid::Uuid::new_v4()));
        put_frame(&mut later, 0, Descriptor::Open, |it| {
            it.string(&name).string(&hostname).uint(FRAME_BYTES_MAX).ushort(0).uint(u32::from(idle_seconds) * 1000);
            it.null().null().null().null().map(|it| {
                it.symbol("product")
                    .string(greeting.product)
                    .symbol("connection_name")
                    .string(&greeting.connection_name);
            });
        });
        Self {
            terminus,
            after_login: later,
            name,
            header: Some(SASL_HEADER),
            idle_seconds,
            properties: Table::default(),
            remote_idle_millis: 0,
            frame_max: wire::FRAME_BYTES_MIN as usize,
            is_closing: false,
            refusal: None,
            next_incoming_id: 0,
            next_outgoing_id: 0,
            remote_window: 0,
            delivery_count: 0,
            receiving: Receiving::default(),
            sending: Sending::default(),
        }
    }

    fn attach(&self, out: &mut Vec<u8>) {
        let Terminus { address, is_source } = &self.terminus;
        put_frame(out, 0, Descriptor::Begin, |it| _ = it.null().uint(0).uint(WINDOW).uint(WINDOW));
        put_frame(out, 0, Descriptor::Attach, |it| {
            it.string(&self.name).uint(0).bool(*is_source).ubyte(0).ubyte(0);
            for (kind, is_theirs) in [(Descriptor::Source, *is_source), (Descriptor::Target, !is_source)] {
                it.describe(kind).list(|it| _ = it.maybe(is_theirs.then_some(&**address), Writer::string));
            }
            it.null().null().maybe((!is_source).then_some(0), Writer::uint);
        });
    }

    pub fn waiting_bytes(&self) -> usize {
        self.sending.waiting_bytes
    }

    /// Does what a method asks for. The link is its one consumer, so only the prefetch matters of starting one.
    pub fn send(&mut self, method: &Method, out: &mut Vec<u8>) {
        let receiving = &mut self.receiving;
        match *method {
            Method::ChannelOpen => return self.attach(out),
            Method::BasicQos { prefetch_count, .. } => receiving.prefetch = prefetch_count.into(),
            Method::BasicAck { tag, .. } => {
                let count = receiving.unsettled.len().saturating_sub(receiving.last_tag.saturating_sub(tag) as usize);
                for run in
                    Vec::from_iter(receiving.unsettled.drain(..count)).chunk_by(|id, next| id.wrapping_add(1) == *next)
                {
                    put_frame(out, 0, Descriptor::Disposition, |it| {
                        it.bool(true).uint(run[0]).uint(run[run.len() - 1]).bool(true).verdict(Verdict::Accepted);
                    });
                }
                if receiving.failure.is_some() {
                    return self.close_if_failed(out);
                }
            }
            Method::ConnectionClose { .. } => return self.close(out),
            _ => return,
        }
        self.give_credit(out);
    }

    fn close(&mut self, out: &mut Vec<u8>) {
        if !std::mem::replace(&mut self.is_closing, true) {
            put_frame(out, 0, Descriptor::Close, |_| {});
        }
    }

    fn close_if_failed(&mut self, out: &mut Vec<u8>) {
        if self.receiving.failure.is_some() && self.receiving.unsettled.is_empty() {
            self.close(out);
        }
    }

    fn give_credit(&self, out: &mut Vec<u8>) {
        let held = self.receiving.unsettled.len() + usize::from(self.receiving.partial.is_some());
        if self.receiving.failure.is_none() {
            self.put_flow(self.receiving.prefetch.saturating_sub(held as u32), false, out);
        }
    }

    fn put_flow(&self, credit: u32, is_drained: bool, out: &mut Vec<u8>) {
        put_frame(out, 0, Descriptor::Flow, |it| {
            it.uint(self.next_incoming_id).uint(WINDOW).uint(self.next_outgoing_id).uint(WINDOW);
            it.uint(0).uint(self.delivery_count).uint(credit).null().bool(is_drained);
        });
    }

    pub fn publish(&mut self, message: &Message, out: &mut Vec<u8>) {
        let mut payload = Vec::new();
        let rest = put_departure(&mut payload, message, false);
        payload.extend_from_slice(rest);
        self.sending.waiting_bytes += payload.len();
        self.sending.waiting.push_back(payload);
        self.send_waiting(out);
    }

    fn send_waiting(&mut self, out: &mut Vec<u8>) {
        let sending = &mut self.sending;
        while let Some(payload) = sending.waiting.front()
            && self.remote_window > 0
            && (sending.credit > 0 || sending.sent_bytes > 0)
        {
            if sending.sent_bytes == 0 {
                (sending.credit, sending.begun) = (sending.credit - 1, sending.begun + 1);
                self.delivery_count = self.delivery_count.wrapping_add(1);
            }
            let (id, end) = (
                (sending.begun - 1) as u32,
                payload.len().min(sending.sent_bytes + self.frame_max - TRANSFER_BYTES_MAX),
            );
            let fill = |it: &mut Writer| {
                _ = it.uint(0).uint(id).binary(&id.to_be_bytes()).uint(0).bool(false).bool(end < payload.len())
            };
            put_frame_with(out, 0, Descriptor::Transfer, fill, [&payload[sending.sent_bytes..end]]);
            (self.remote_window, self.next_outgoing_id) =
                (self.remote_window - 1, self.next_outgoing_id.wrapping_add(1));
            sending.sent_bytes = if end < payload.len() { end } else { 0 };
            sending.waiting_bytes -=
                sending.waiting.pop_front_if(|_| sending.sent_bytes == 0).map_or(0, |sent| sent.len());
        }
    }

    /// Takes frames off the front of `input`, until one means something to the shovel.
    pub fn receive(&mut self, input: &mut &[u8], out: &mut Vec<u8>) -> Result<Option<Received<'static>>, Failure> {
        loop {
            if let Some((tags, is_taken)) = &mut self.sending.settled
                && let Some(tag) = tags.next()
            {
                let (multiple, requeue) = (false, false);
                let confirm = if *is_taken {
                    Method::BasicAck { tag, multiple }
                } else {
                    Method::BasicNack { tag, multiple, requeue }
                };
                return Ok(Some(Received::Method(confirm)));
            }
            if let Some(expected) = self.header {
                let Some(header) = input.split_off(..expected.len()) else { return Ok(None) };
                let wrong = "it does not speak AMQP 1.0 with SASL; check the port, and amqp:// against amqps://";
                self.header = (header == expected).then_some(None).ok_or(wrong)?;
            }
            let Some(frame) = Frame::parse(input, FRAME_BYTES_MAX)? else { return Ok(None) };
            *input = &input[frame.wire_len..];
            if !frame.body.is_empty()
                && let Some(received) = self.take_frame(frame, out)?
            {
                return Ok(Some(received));
            }
        }
    }

    fn take_frame(&mut self, frame: Frame, out: &mut Vec<u8>) -> Result<Option<Received<'static>>, Failure> {
        let (descriptor, value, payload) = frame.split()?;
        let says = |error: Value| Err(format!("the broker says {}", wire::Failure::describe(error)).into());
        match descriptor {
            Descriptor::SaslMechanisms => {}
            Descriptor::SaslOutcome if value.fields::<1>()?[0].as_unsigned() == Some(0) => {
                out.append(&mut self.after_login);
                self.header = Some(PROTOCOL_HEADER);
            }
            Descriptor::SaslOutcome | Descriptor::SaslChallenge => return Err("the broker refused the login".into()),
            Descriptor::Open => {
                let open = Open::parse(value)?;
                (self.properties, self.remote_idle_millis) = (open.properties.to_table(), open.idle_millis);
                self.frame_max = open.frame_max.clamp(wire::FRAME_BYTES_MIN, FRAME_BYTES_MAX) as usize;
                return Ok(Some(Received::Method(Method::ConnectionOpenOk)));
            }
            Descriptor::Begin => {
                let begin = Begin::parse(value)?;
                (self.next_incoming_id, self.remote_window) = (begin.next_outgoing_id, begin.incoming_window);
            }
            // A broker that refuses the link leaves its terminus out, and gives the reason as it detaches.
            Descriptor::Attach => {
                let Attach { source, target, initial_delivery_count, .. } = Attach::parse(value)?;
                self.delivery_count = if self.terminus.is_source { initial_delivery_count } else { 0 };
                let is_attached = !if self.terminus.is_source { source } else { target }.is_null();
                return Ok(is_attached.then_some(Received::Method(Method::ChannelOpenOk)));
            }
            Descriptor::Flow => self.take_flow(&Flow::parse(value)?, out),
            Descriptor::Transfer if self.receiving.failure.is_some() => {}
            Descriptor::Transfer if self.terminus.is_source => {
                let transfer = Transfer::parse(value)?;
                match self.take_transfer(&transfer, payload) {
                    Ok(_) if transfer.is_aborted => self.give_credit(out),
                    Ok(received) => return Ok(received),
                    Err(failure) => self.receiving.failure = Some(failure),
                }
                self.close_if_failed(out);
            }
            Descriptor::Disposition => self.take_disposition(value)?,
            Descriptor::Close if self.is_closing => {
                return self
                    .receiving
                    .failure
                    .take()
                    .map_or(Ok(Some(Received::Method(Method::ConnectionCloseOk))), Err);
            }
            Descriptor::Detach => return says(value.fields::<3>()?[2]),
            Descriptor::End | Descriptor::Close => return says(value.fields::<1>()?[0]),
            other => return Err(format!("the broker sent {} out of turn", other.symbol()).into()),
        }
        Ok(None)
    }

    fn take_flow(&mut self, flow: &Flow, out: &mut Vec<u8>) {
        self.remote_window =
            flow.incoming_window.saturating_sub(self.next_outgoing_id.wrapping_sub(flow.next_incoming_id));
        if flow.handle.is_some() && !self.terminus.is_source {
            let unseen = self.delivery_count.wrapping_sub(flow.delivery_count.unwrap_or(0));
            self.sending.credit = flow.credit.saturating_sub(unseen);
        }
        self.send_waiting(out);
        if flow.drain && !self.terminus.is_source {
            self.delivery_count = self.delivery_count.wrapping_add(std::mem::take(&mut self.sending.credit));
            self.put_flow(0, true, out);
        }
    }

    fn take_disposition(&mut self, value: Value) -> Result<(), Failure> {
        let (Disposition { is_receiver, first, last, is_settled, state }, begun) =
            (Disposition::parse(value)?, self.sending.begun);
        let outcome = state.outcome.or(is_settled.then_some(Outcome::Release));
        let Some(outcome) = outcome.filter(|_| is_receiver) else { return Ok(()) };
        // Ids wrap, and the latest use of each is meant.
        let [first, last] =
            [first, last].map(|id| begun.saturating_sub((begun as u32).wrapping_sub(id).wrapping_sub(1).into()));
        self.sending.settled = Some((first.max(1)..=last, outcome == Outcome::Ack));
        if outcome == Outcome::Discard {
            self.refusal = Some(wire::Failure::describe(value.fields::<5>()?[4].fields::<1>()?[0]));
        }
        Ok(())
    }

    fn take_transfer(&mut self, transfer: &Transfer, part: &[u8]) -> Result<Option<Received<'static>>, Failure> {
        let receiving = &mut self.receiving;
        self.next_incoming_id = self.next_incoming_id.wrapping_add(1);
        self.delivery_count = self.delivery_count.wrapping_add(receiving.partial.is_none().into());
        let first = || transfer.delivery_id.filter(|_| transfer.format == 0).map(|id| (id, Vec::new()));
        let (id, mut payload) =
            receiving.partial.take().or_else(first).ok_or("a message has no id, or an unknown format")?;
        payload.extend_from_slice(part);
        if payload.len() > MESSAGE_BYTES_MAX {
            return Err(format!("a message is larger than the limit of {MESSAGE_BYTES_MAX} bytes").into());
        } else if transfer.is_aborted || transfer.has_more {
            receiving.partial = (!transfer.is_aborted).then_some((id, payload));
            return Ok(None);
        }
        let (mut record, address) = (Vec::new(), Address::of_existing(self.terminus.address.clone()));
        Arrival::passed_on(&payload)?.put_publish(&mut record, &address, b"", wall_millis, |_| Ok(()))?;
        let start = Records::new(&record).flatten().find_map(|it| Some(it.message()?.offset)).unwrap_or(0);
        receiving.unsettled.push_back(id);
        receiving.last_tag += 1;
        Ok(Some(Received::Whole { tag: receiving.last_tag, stored: record.split_off(start as usize) }))
    }
}
