//! A dead letter's history, in the headers that RabbitMQ gives it.

use super::{Message, Past};
use crate::Name;
use crate::message::{Property, Table, TableRef, Value};
use rkyv::{Archive, Deserialize, Serialize};

/// The history stops at this size, and a death lists this many keys, so that the headers go on fitting in a frame.
const HISTORY_BYTES_MAX: usize = 32 << 10;
const KEYS_MAX: usize = 32;

/// Marks the deaths that came before an operator moved the message.
const REDRIVEN: &str = "redriven";

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    Rejected,
    DeliveryLimit,
    Expired,
    MaxLength,
    /// The message has not died, but waited in its exchange, and goes on as it is.
    Due,
}

/// Why a message left its queue, and where it is to go.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Death {
    pub queue: Name,
    pub reason: Reason,
    pub exchange: Name,
    /// The routing key to use in place of the message's own.
    pub routing_key: Option<Name>,
}

impl Reason {
    pub fn word(self) -> &'static str {
        match self {
            Self::Rejected => "rejected",
            Self::DeliveryLimit => "delivery_limit",
            Self::Expired => "expired",
            Self::MaxLength => "maxlen",
            Self::Due => "due",
        }
    }
}

impl Death {
    /// Writes the dead letter that the message becomes. Its body, and all that is not about its death, stay as they are.
    pub fn write_letter(&self, message: &Message, unix_seconds: u64, out: &mut Vec<u8>) {
        if self.reason == Reason::Due {
            return message.write(out);
        }
        let is_first = message.past == Past::None;
        let is_replaced = |name: &[u8]| {
            name == b"x-death" || name.starts_with(b"x-last-death-") || is_first && name.starts_with(b"x-first-death-")
        };
        let properties = message.parsed_properties();
        let mut headers: Table = properties.headers().iter().filter(|(name, _)| !is_replaced(name)).collect();
        let history = self.history(message, unix_seconds);
        headers = headers.with_array("x-death", history.iter().map(Table::as_value));
        for which in ["first", "last"].into_iter().skip(usize::from(!is_first)) {
            headers = headers
                .with_string(&format!("x-{which}-death-exchange"), message.exchange)
                .with_string(&format!("x-{which}-death-queue"), &*self.queue)
                .with_string(&format!("x-{which}-death-reason"), self.reason.word());
        }
        let properties =
            properties.with(Property::Headers, Some(headers.view().as_bytes())).with(Property::Expiration, None);
        let is_rerouted = self.routing_key.is_some() || message.past == Past::Rerouted;
        let letter = Message {
            past: if is_rerouted { Past::Rerouted } else { Past::Died },
            exchange: &self.exchange,
            routing_key: self.routing_key.as_deref().unwrap_or(message.routing_key),
            properties: &properties.to_bytes(),
            ..*message
        };
        letter.write(out);
    }

    /// The message's deaths, the latest first. A repeated death is counted, and keeps its first details.
    fn history(&self, message: &Message, unix_seconds: u64) -> Vec<Table> {
        let is_same = |death: &TableRef| {
            text(*death, "queue") == &*self.queue && text(*death, "reason") == self.reason.word().as_bytes()
        };
        let latest = match message.deaths().find(is_same) {
            Some(earlier) => {
                let count = earlier.get("count").and_then(Value::as_integer).unwrap_or(0).saturating_add(1);
                let is_kept = |(name, _): &(&[u8], Value)| *name != b"count" && *name != REDRIVEN.as_bytes();
                earlier.iter().filter(is_kept).collect::<Table>().with_integer("count", count)
            }
            None => self.first_record(message, unix_seconds),
        };
        let others = message.deaths().filter(|death| !is_same(death)).map(Table::from);
        let mut bytes = 0;
        let fits = |death: &Table| {
            bytes += death.view().as_bytes().len();
            bytes <= HISTORY_BYTES_MAX
        };
        std::iter::once(latest).chain(others).take_while(fits).collect()
    }

    fn first_record(&self, message: &Message, unix_seconds: u64) -> Table {
        let copies = message.copy_keys("CC").filter(|key| key.len() <= 255);
        let keys = std::iter::once(message.routing_key).chain(copies).take(KEYS_MAX);
        let record = Table::default()
            .with_integer("count", 1)
            .with_string("reason", self.reason.word())
            .with_string("queue", &*self.queue)
            .with_timestamp("time", unix_seconds)
            .with_string("exchange", message.exchange)
            .with_array("routing-keys", keys.map(Value::string));
        match message.parsed_properties().get(Property::Expiration) {
            Some(expiration) => record.with_string("original-expiration", expiration),
            None => record,
        }
    }
}

impl<'a> Message<'a> {
    /// The entries of the broker's `x-death`. One that a client published is only a header.
    fn deaths(&self) -> impl Iterator<Item = TableRef<'a>> + use<'a> {
        let deaths = (self.past != Past::None).then(|| self.parsed_properties().headers().get("x-death")?.as_array());
        deaths.flatten().into_iter().flatten().filter_map(Value::as_table)
    }

    /// The queue in which the message last died, the reason, and the time in seconds since 1970.
    pub fn last_death(&self) -> Option<(&'a [u8], &'a [u8], Option<u64>)> {
        let death = self.deaths().next()?;
        let time = death.get("time").and_then(|time| time.as_bytes().try_into().ok()).map(u64::from_be_bytes);
        Some((text(death, "queue"), text(death, "reason"), time))
    }

    /// The queue that the message last died in, and the message with the address by which it had come there.
    pub fn revived(&self) -> Option<(&'a [u8], Self)> {
        let death = self.deaths().next()?;
        let key = death.get("routing-keys").and_then(|keys| keys.as_array()?.next()?.as_string());
        let names @ [queue, exchange, routing_key] =
            [text(death, "queue"), text(death, "exchange"), key.unwrap_or(self.routing_key)];
        // A mirror's source or a backup may have put anything there.
        names.iter().all(|name| name.len() <= 255).then_some((queue, Self { exchange, routing_key, ..*self }))
    }

    /// The message as it is stored once an operator has redriven it, when it may pass all of its queues again.
    pub fn redriven(&self) -> Vec<u8> {
        let mark = |death: TableRef| match death.get(REDRIVEN) {
            Some(_) => Table::from(death),
            None => Table::from(death).with_bool(REDRIVEN, true),
        };
        let (history, mut stored) = (Vec::from_iter(self.deaths().map(mark)), Vec::new());
        if history.is_empty() {
            self.write(&mut stored);
            return stored;
        }
        let others: Table = self.parsed_properties().headers().iter().filter(|(name, _)| *name != b"x-death").collect();
        self.with_headers(&others.with_array("x-death", history.iter().map(Table::as_value)))
    }

    /// Whether going to this queue would close a cycle in which neither a client nor an operator had a say.
    pub fn would_cycle(&self, queue: &[u8]) -> bool {
        let is_unattended = |death: &TableRef| {
            text(*death, "reason") != Reason::Rejected.word().as_bytes() && death.get(REDRIVEN).is_none()
        };
        self.deaths().take_while(is_unattended).any(|death| text(death, "queue") == queue)
    }
}

fn text<'a>(table: TableRef<'a>, name: &str) -> &'a [u8] {
    table.get(name).and_then(Value::as_string).unwrap_or_default()
}
