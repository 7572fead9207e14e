//! Every method of AMQP 0-9-1 and of RabbitMQ's extensions, and Lockstep's own class for feeds.

use crate::archive::{Cursor, Malformed, put_long, put_short};
use crate::channel::Label;
use crate::ids::FeedId;
use crate::message::{Table, TableRef};
use crate::{Cause, Epoch, Fault, Name};
use uuid::Uuid;

/// A class id and a method id. The default names no method.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MethodId(pub u16, pub u16);

impl MethodId {
    pub const CONNECTION_OPEN: Self = Self(10, 40);
    pub const BASIC_PUBLISH: Self = Self(60, 40);
    pub const BASIC_DELIVER: Self = Self(60, 60);
    pub const FEED_EVENTS: Self = Self(200, 20);

    /// The id of the method in a frame's payload, even if the rest of the payload is malformed.
    pub fn of(payload: &[u8]) -> Self {
        let mut fields = Cursor(payload);
        Self(fields.u16().unwrap_or(0), fields.u16().unwrap_or(0))
    }

    #[inline]
    pub fn to_bytes(self) -> [u8; 4] {
        (u32::from(self.0) << 16 | u32::from(self.1)).to_be_bytes()
    }
}

impl From<MethodId> for Label {
    fn from(id: MethodId) -> Self {
        Self(u32::from_be_bytes(id.to_bytes()))
    }
}

impl From<Label> for MethodId {
    fn from(label: Label) -> Self {
        Self::of(&label.0.to_be_bytes())
    }
}

/// `basic.publish`, read in place.
#[derive(Clone, Copy, Debug)]
pub struct PublishMethod<'a> {
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
    pub mandatory: bool,
    pub immediate: bool,
}

impl<'a> PublishMethod<'a> {
    /// Returns `None` if the payload holds another method.
    #[inline]
    pub fn parse(payload: &'a [u8]) -> Result<Option<Self>, Malformed> {
        let Some(arguments) = payload.strip_prefix(&MethodId::BASIC_PUBLISH.to_bytes()) else { return Ok(None) };
        let mut fields = Cursor(arguments);
        let (_ticket, exchange, routing_key, bits) = (fields.u16()?, fields.short()?, fields.short()?, fields.u8()?);
        Ok(Some(Self { exchange, routing_key, mandatory: bits & 1 != 0, immediate: bits & 2 != 0 }))
    }
}

/// Neighbouring booleans share an octet. `used` counts the bits taken of the current one.
struct Reader<'a> {
    fields: Cursor<'a>,
    octet: u8,
    used: u8,
}

impl<'a> Reader<'a> {
    fn bytes(&mut self) -> &mut Cursor<'a> {
        self.used = 0;
        &mut self.fields
    }
}

struct Writer<'a> {
    out: &'a mut Vec<u8>,
    used: u8,
}

impl Writer<'_> {
    fn bytes(&mut self) -> &mut Vec<u8> {
        self.used = 0;
        self.out
    }
}

trait Field: Sized {
    fn read(reader: &mut Reader) -> Result<Self, Malformed>;
    fn write(&self, writer: &mut Writer);
}

macro_rules! fields {
    ($($type:ty: |$input:ident| $read:expr, |$value:ident, $out:ident| $write:expr;)*) => {$(
        impl Field for $type {
            fn read(reader: &mut Reader) -> Result<Self, Malformed> {
                let $input = reader.bytes();
                $read
            }

            fn write(&self, writer: &mut Writer) {
                let ($value, $out) = (self, writer.bytes());
                $write
            }
        }
    )*};
}

fields! {
    u8: |input| input.u8(), |value, out| out.push(*value);
    u16: |input| input.u16(), |value, out| out.extend(value.to_be_bytes());
    u32: |input| input.u32(), |value, out| out.extend(value.to_be_bytes());
    u64: |input| input.u64(), |value, out| out.extend(value.to_be_bytes());
    i64: |input| input.u64().map(u64::cast_signed), |value, out| out.extend(value.to_be_bytes());
    Epoch: |input| input.array().map(|it| Epoch(Uuid::from_bytes(it))), |value, out| out.extend(value.0.as_bytes());
    Name: |input| input.short().map(Name::from), |value, out| put_short(out, value);
    Vec<u8>: |input| input.long().map(Vec::from), |value, out| put_long(out, value);
    Table: |input| TableRef::checked(input.long()?).map(Table::from), |value, out| put_long(out, value.view().as_bytes());
}

impl Field for bool {
    fn read(reader: &mut Reader) -> Result<Self, Malformed> {
        if reader.used == 0 {
            reader.octet = reader.fields.u8()?;
        }
        reader.used += 1;
        Ok(reader.octet >> (reader.used - 1) & 1 != 0)
    }

    fn write(&self, writer: &mut Writer) {
        if writer.used == 0 {
            writer.out.push(0);
        }
        *writer.out.last_mut().expect("the octet was just added") |= u8::from(*self) << writer.used;
        writer.used += 1;
    }
}

macro_rules! methods {
    ($($class:literal $id:literal $text:literal $name:ident $(($reserved:ty))? $({ $($field:ident: $type:ty),* })?)*) => {
        /// A method with its arguments. A leading reserved argument is left out.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Method {
            $($name $({ $($field: $type),* })?,)*
        }

        impl Method {
            pub fn id(&self) -> MethodId {
                match self {
                    $(Self::$name { .. } => MethodId($class, $id),)*
                }
            }

            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$name { .. } => $text,)*
                }
            }

            pub fn parse(payload: &[u8]) -> Result<Self, Fault> {
                let reader = &mut Reader { fields: Cursor(payload), octet: 0, used: 0 };
                let method = match (u16::read(reader)?, u16::read(reader)?) {
                    $(($class, $id) => {
                        $(<$reserved>::read(reader)?;)?
                        Self::$name $({ $($field: Field::read(reader)?),* })?
                    })*
                    (class, id) => {
                        return Err(Cause::NotImplemented.because(format!("unknown method {id} of class {class}")));
                    }
                };
                if !reader.fields.0.is_empty() {
                    return Err(Cause::FrameError.because(format!("stray bytes after '{}'", method.name())));
                }
                Ok(method)
            }

            pub fn write(&self, out: &mut Vec<u8>) {
                out.extend(self.id().to_bytes());
                let writer = &mut Writer { out, used: 0 };
                match self {
                    $(Self::$name $({ $($field),* })? => {
                        $(<$reserved>::default().write(writer);)?
                        $($($field.write(writer);)*)?
                    })*
                }
            }
        }
    };
}

methods! {
    10 10 "connection.start" ConnectionStart
        { major: u8, minor: u8, properties: Table, mechanisms: Vec<u8>, locales: Vec<u8> }
    10 11 "connection.start-ok" ConnectionStartOk { properties: Table, mechanism: Name, response: Vec<u8>, locale: Name }
    10 20 "connection.secure" ConnectionSecure { challenge: Vec<u8> }
    10 21 "connection.secure-ok" ConnectionSecureOk { response: Vec<u8> }
    10 30 "connection.tune" ConnectionTune { channel_max: u16, frame_max: u32, heartbeat: u16 }
    10 31 "connection.tune-ok" ConnectionTuneOk { channel_max: u16, frame_max: u32, heartbeat: u16 }
    10 40 "connection.open" ConnectionOpen { virtual_host: Name, capabilities: Name, insist: bool }
    10 41 "connection.open-ok" ConnectionOpenOk(Name)
    10 50 "connection.close" ConnectionClose { code: u16, text: Name, class: u16, method: u16 }
    10 51 "connection.close-ok" ConnectionCloseOk
    10 60 "connection.blocked" ConnectionBlocked { reason: Name }
    10 61 "connection.unblocked" ConnectionUnblocked
    10 70 "connection.update-secret" ConnectionUpdateSecret { secret: Vec<u8>, reason: Name }
    10 71 "connection.update-secret-ok" ConnectionUpdateSecretOk

    20 10 "channel.open" ChannelOpen(Name)
    20 11 "channel.open-ok" ChannelOpenOk(Vec<u8>)
    20 20 "channel.flow" ChannelFlow { active: bool }
    20 21 "channel.flow-ok" ChannelFlowOk { active: bool }
    20 40 "channel.close" ChannelClose { code: u16, text: Name, class: u16, method: u16 }
    20 41 "channel.close-ok" ChannelCloseOk

    30 10 "access.request" AccessRequest
        { realm: Name, exclusive: bool, passive: bool, active: bool, write: bool, read: bool }
    30 11 "access.request-ok" AccessRequestOk { ticket: u16 }

    40 10 "exchange.declare" ExchangeDeclare(u16) {
        exchange: Name, kind: Name, passive: bool, durable: bool, auto_delete: bool, internal: bool, no_wait: bool,
        arguments: Table
    }
    40 11 "exchange.declare-ok" ExchangeDeclareOk
    40 20 "exchange.delete" ExchangeDelete(u16) { exchange: Name, if_unused: bool, no_wait: bool }
    40 21 "exchange.delete-ok" ExchangeDeleteOk
    40 30 "exchange.bind" ExchangeBind(u16)
        { destination: Name, source: Name, routing_key: Name, no_wait: bool, arguments: Table }
    40 31 "exchange.bind-ok" ExchangeBindOk
    40 40 "exchange.unbind" ExchangeUnbind(u16)
        { destination: Name, source: Name, routing_key: Name, no_wait: bool, arguments: Table }
    40 51 "exchange.unbind-ok" ExchangeUnbindOk

    50 10 "queue.declare" QueueDeclare(u16) {
        queue: Name, passive: bool, durable: bool, exclusive: bool, auto_delete: bool, no_wait: bool, arguments: Table
    }
    50 11 "queue.declare-ok" QueueDeclareOk { queue: Name, messages: u32, consumers: u32 }
    50 20 "queue.bind" QueueBind(u16) { queue: Name, exchange: Name, routing_key: Name, no_wait: bool, arguments: Table }
    50 21 "queue.bind-ok" QueueBindOk
    50 30 "queue.purge" QueuePurge(u16) { queue: Name, no_wait: bool }
    50 31 "queue.purge-ok" QueuePurgeOk { messages: u32 }
    50 40 "queue.delete" QueueDelete(u16) { queue: Name, if_unused: bool, if_empty: bool, no_wait: bool }
    50 41 "queue.delete-ok" QueueDeleteOk { messages: u32 }
    50 50 "queue.unbind" QueueUnbind(u16) { queue: Name, exchange: Name, routing_key: Name, arguments: Table }
    50 51 "queue.unbind-ok" QueueUnbindOk

    60 10 "basic.qos" BasicQos { prefetch_size: u32, prefetch_count: u16, global: bool }
    60 11 "basic.qos-ok" BasicQosOk
    60 20 "basic.consume" BasicConsume(u16) {
        queue: Name, consumer_tag: Name, no_local: bool, no_ack: bool, exclusive: bool, no_wait: bool, arguments: Table
    }
    60 21 "basic.consume-ok" BasicConsumeOk { consumer_tag: Name }
    60 30 "basic.cancel" BasicCancel { consumer_tag: Name, no_wait: bool }
    60 31 "basic.cancel-ok" BasicCancelOk { consumer_tag: Name }
    60 40 "basic.publish" BasicPublish(u16) { exchange: Name, routing_key: Name, mandatory: bool, immediate: bool }
    60 50 "basic.return" BasicReturn { code: u16, text: Name, exchange: Name, routing_key: Name }
    60 60 "basic.deliver" BasicDeliver
        { consumer_tag: Name, tag: u64, redelivered: bool, exchange: Name, routing_key: Name }
    60 70 "basic.get" BasicGet(u16) { queue: Name, no_ack: bool }
    60 71 "basic.get-ok" BasicGetOk { tag: u64, redelivered: bool, exchange: Name, routing_key: Name, messages: u32 }
    60 72 "basic.get-empty" BasicGetEmpty(Name)
    60 80 "basic.ack" BasicAck { tag: u64, multiple: bool }
    60 90 "basic.reject" BasicReject { tag: u64, requeue: bool }
    60 100 "basic.recover-async" BasicRecoverAsync { requeue: bool }
    60 110 "basic.recover" BasicRecover { requeue: bool }
    60 111 "basic.recover-ok" BasicRecoverOk
    60 120 "basic.nack" BasicNack { tag: u64, multiple: bool, requeue: bool }

    85 10 "confirm.select" ConfirmSelect { no_wait: bool }
    85 11 "confirm.select-ok" ConfirmSelectOk

    90 10 "tx.select" TxSelect
    90 11 "tx.select-ok" TxSelectOk
    90 20 "tx.commit" TxCommit
    90 21 "tx.commit-ok" TxCommitOk
    90 30 "tx.rollback" TxRollback
    90 31 "tx.rollback-ok" TxRollbackOk

    200 10 "link.attach" FeedAttach
        { queue: Name, feed: Name, window: u16, takes: bool, flowing: bool, priority: i64, quota: i64, revision: u64 }
    200 11 "link.attach-ok" FeedAttachOk { feed_id: FeedId, acknowledged: u64, last: u64, arguments: Table }
    200 20 "link.events" FeedEvents { bytes: Vec<u8> }
    200 30 "link.ack" FeedAck { through: u64 }
    200 40 "link.flow" FeedFlow { active: bool }
    200 50 "link.count" FeedCount
    200 51 "link.count-ok" FeedCountOk { unacknowledged: u64 }
    200 60 "link.release" FeedRelease
    200 61 "link.release-ok" FeedReleaseOk
    200 70 "link.resume" FeedResume { feed_id: FeedId, acknowledged: u64 }
    200 71 "link.resume-ok" FeedResumeOk { taken: u64, lost: bool }
    200 80 "link.resume-copy" FeedResumeCopy
        { feed_id: FeedId, acknowledged: u64, queue: Name, component: Name, parameter: Name, origin: Name }
    200 90 "link.skip" FeedSkip
    200 100 "link.watch-ids" FeedWatchIds
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bits_share_an_octet_and_reserved_fields_are_skipped() {
        let wire = b"\0\x32\0\x0a\0\0\x01q\x0a\0\0\0\0";
        let declare = Method::QueueDeclare {
            queue: "q".into(),
            passive: false,
            durable: true,
            exclusive: false,
            auto_delete: true,
            no_wait: false,
            arguments: Table::default(),
        };
        assert_eq!(Method::parse(wire), Ok(declare.clone()));
        let mut out = Vec::new();
        declare.write(&mut out);
        assert_eq!(out, wire);
    }

    #[test]
    fn random_payloads_parse_or_fail_and_what_parses_round_trips() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut parsed = 0;
        for _ in 0..50_000 {
            let mut payload = vec![0, random.u8(1..10) * 10, 0, random.u8(1..13) * 10 + random.u8(0..2)];
            payload.extend((0..random.usize(..14)).map(|_| random.u8(..3) / 2));
            if let Ok(method) = Method::parse(&payload) {
                let mut out = Vec::new();
                method.write(&mut out);
                assert_eq!(Method::parse(&out), Ok(method));
                parsed += 1;
            }
        }
        assert!(parsed > 100);
    }
}
