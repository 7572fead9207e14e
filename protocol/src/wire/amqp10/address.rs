//! What an address names: RabbitMQ's two forms, or a queue or a topic by its bare name.

use super::{Condition, Failure};
use crate::Name;
use crate::topic::TOPIC_EXCHANGE;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, percent_encode};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// Empty for a queue.
    pub exchange: Name,
    /// The routing key, which for a queue is its name.
    pub key: Name,
    /// Whether it is a queue that is declared if it is missing.
    pub is_bare: bool,
    /// The topic that the address names. If it also names a queue, that is a subscription to the topic.
    pub topic: Option<Name>,
}

/// What a JMS client says that a bare name stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NodeKind {
    Queue,
    Topic,
}

impl Address {
    pub fn parse(text: &[u8]) -> Result<Self, Failure> {
        Self::parse_as(text, None)
    }

    pub fn parse_as(text: &[u8], kind: Option<NodeKind>) -> Result<Self, Failure> {
        let invalid = |cause| {
            let shown = Name::from(&text[..text.len().min(200)]);
            Err(Condition::INVALID_FIELD.because(format!("the address '{shown}' {cause}")))
        };
        let decode = |part| Name::from(&Vec::from_iter(percent_decode(part))[..]);
        let of_exchange = |exchange, key| Self { exchange, key, is_bare: false, topic: None };
        let after = |prefix| text.strip_prefix(prefix).filter(|name: &&[u8]| !name.is_empty());
        let address = match Vec::from_iter(text.splitn(5, |byte| *byte == b'/'))[..] {
            _ if let Some(name) = after(b"topic://") => Self::of_name(name, Some(NodeKind::Topic)),
            _ if let Some(name) = after(b"queue://") => Self::of_name(name, kind.map(|_| NodeKind::Queue)),
            [[_, ..], ..] => Self::of_name(text, kind),
            [[], b"queues", name @ [_, ..]] => Self::of_existing(decode(name)),
            [[], b"exchanges", name @ [_, ..]] => of_exchange(decode(name), Name::default()),
            [[], b"exchanges", name @ [_, ..], key] => of_exchange(decode(name), decode(key)),
            _ => {
                return invalid(
                    "is not /queues/NAME, /exchanges/NAME, /exchanges/NAME/KEY or a queue's or a topic's name",
                );
            }
        };
        if [&address.exchange, &address.key].into_iter().chain(&address.topic).any(|name| name.len() > u8::MAX.into()) {
            return invalid("has a name or key of over 255 bytes");
        }
        Ok(address)
    }

    /// As in Artemis, a JMS client's `TOPIC::QUEUE` is a queue that subscribes to the topic.
    fn of_name(name: &[u8], kind: Option<NodeKind>) -> Self {
        let qualified =
            kind.and(name.windows(2).position(|pair| pair == b"::")).map(|at| (&name[..at], &name[at + 2..]));
        match (qualified, kind) {
            (Some((topic @ [_, ..], queue @ [_, ..])), _) => {
                Self { is_bare: true, topic: (topic != queue).then(|| topic.into()), ..Self::of_existing(queue.into()) }
            }
            (_, Some(NodeKind::Topic)) => Self::of_topic(name.into()),
            _ => Self { is_bare: true, ..Self::of_existing(name.into()) },
        }
    }

    pub fn of_existing(queue: Name) -> Self {
        Self { exchange: Name::default(), key: queue, is_bare: false, topic: None }
    }

    pub fn of_topic(topic: Name) -> Self {
        Self { exchange: TOPIC_EXCHANGE.into(), key: topic.clone(), is_bare: false, topic: Some(topic) }
    }

    pub fn is_topic(&self) -> bool {
        self.topic.is_some() && !self.exchange.is_empty()
    }

    pub fn queue(&self) -> Option<&Name> {
        self.exchange.is_empty().then_some(&self.key)
    }

    pub fn of_queue(name: &[u8]) -> String {
        format!("/queues/{}", Self::escape(name))
    }

    pub fn escape(part: &[u8]) -> impl std::fmt::Display {
        percent_encode(part, ESCAPED)
    }
}
