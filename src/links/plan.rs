//! What a link is to do, whichever kind it is.

use super::ends::Side;
use crate::client::{Terminus, Uri};
use lockstep_actors::plugin::Parameter;
use lockstep_protocol::Name;
use lockstep_protocol::log::{Quota, Selector};
use lockstep_protocol::message::{Property, Table};
use lockstep_protocol::wire::amqp091::Method;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

/// The longest name at a source, which leaves room for a suffix.
const NAME_BYTES_MAX: usize = 240;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Shovel,
    Mirror,
    FederatedExchange,
    FederatedQueue,
}

/// A link's identity, which is unique in its virtual host.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Id {
    pub kind: Kind,
    /// The name of the link's parameter.
    pub name: String,
    /// The federated queue or exchange, by its local name and its upstream name.
    pub subject: Option<(Name, Name)>,
}

/// The links that parameters and policies ask for, whether or not they can run: each shovel, and each upstream with the
/// local name of an exchange that it feeds.
pub(super) type Named = BTreeSet<(String, Option<Name>)>;

/// The routing key and arguments of each binding.
pub(super) type Bindings = BTreeSet<(Name, Table)>;

/// What a link is told to do. It keeps running when the bindings change, and restarts when the plan does.
#[derive(Clone, PartialEq)]
pub(super) struct Job {
    pub plan: Arc<Plan>,
    pub bindings: Arc<Bindings>,
}

#[derive(Clone, PartialEq)]
pub(super) struct Plan {
    pub id: Id,
    pub parameter: Parameter,
    pub source_uris: Vec<Uri>,
    pub source: Source,
    pub destination_uris: Vec<Uri>,
    pub target: Target,
    pub pace: Pace,
    pub rewrite: Rewrite,
}

#[derive(Clone, PartialEq)]
pub(super) struct Source {
    pub queue: Queue,
    pub consumer_arguments: Table,
    pub quota: Quota,
    /// The exchange that fills the queue, which is then the link's own.
    pub intake: Option<Intake>,
    /// The source is read by AMQP 1.0, and the queue's name is an address.
    pub is_address: bool,
}

#[derive(Clone, PartialEq)]
pub(super) struct Queue {
    pub name: Name,
    /// The arguments to declare the queue with if it is missing. `None` if it has to exist.
    pub arguments: Option<Table>,
}

#[derive(Clone, PartialEq)]
pub(super) enum Intake {
    Key {
        exchange: Name,
        key: Name,
    },
    /// The queue follows the job's bindings. The exchange is declared with these fields if it is missing.
    Federated {
        exchange: Name,
        kind: Name,
        is_durable: bool,
        arguments: Table,
        hops_max: u64,
        outlives_link: bool,
    },
}

#[derive(Clone, PartialEq)]
pub(super) enum Target {
    Queue(Queue),
    /// An absent exchange or key is taken from each message.
    Exchange {
        exchange: Option<Name>,
        key: Option<Name>,
        /// Whether to drop a message that reaches no queue. Otherwise it waits.
        drops_unroutable: bool,
    },
    /// A mirror copy, which is declared with the source's arguments.
    Copy(Name),
    /// An address at a broker of AMQP 1.0.
    Address(Name),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Pace {
    pub prefetch: u16,
    pub ack_batch: u64,
    pub reconnect_delay_max: Duration,
}

impl Plan {
    pub fn uris(&self, side: Side) -> &[Uri] {
        if side == Side::Source { &self.source_uris } else { &self.destination_uris }
    }

    /// The node at this side, if it is reached by AMQP 1.0.
    pub fn terminus(&self, side: Side) -> Option<Terminus> {
        let address = match (side, &self.target) {
            (Side::Source, _) if self.source.is_address => &self.source.queue.name,
            (Side::Destination, Target::Address(address)) => address,
            _ => return None,
        };
        Some(Terminus { address: address.clone(), is_source: side == Side::Source })
    }
}

impl Kind {
    pub fn word(self) -> &'static str {
        match self {
            Self::Shovel => "shovel",
            Self::Mirror => "mirror",
            Self::FederatedExchange | Self::FederatedQueue => "federation",
        }
    }
}

impl Id {
    pub fn of(kind: Kind, parameter: &Parameter) -> Self {
        Self { kind, name: parameter.name.clone(), subject: None }
    }
}

impl Source {
    pub fn of(queue: Queue) -> Self {
        Self { queue, consumer_arguments: Table::default(), quota: Quota::Unlimited, intake: None, is_address: false }
    }

    pub fn has_selector(&self) -> bool {
        Selector::of_consumer(self.consumer_arguments.view()).is_ok_and(|selector| selector.is_some())
    }
}

impl Queue {
    pub fn declaration(&self, passive: bool) -> Method {
        let ([exclusive, auto_delete, no_wait], queue) = ([false; 3], self.name.clone());
        let arguments = self.arguments.clone().filter(|_| !passive).unwrap_or_default();
        Method::QueueDeclare { queue, passive, durable: true, exclusive, auto_delete, no_wait, arguments }
    }
}

impl Intake {
    pub fn exchange(&self) -> &Name {
        let (Self::Key { exchange, .. } | Self::Federated { exchange, .. }) = self;
        exchange
    }
}

impl std::fmt::Display for Plan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [name, host] = [&self.id.name, &self.parameter.virtual_host].map(|text| Name::from(text.as_str()));
        let subject = self.id.subject.as_ref().map(|(own, _)| format!(" of '{own}'")).unwrap_or_default();
        write!(f, "{} '{name}'{subject} in vhost '{host}'", self.id.kind.word())
    }
}

/// Returns a name for what a link keeps at its source. It is unique across clusters, and survives a failover.
pub(super) fn name_at_source(what: &str, cluster_id: &str, virtual_host: &str, own: &str) -> Name {
    let cluster = &cluster_id[..cluster_id.floor_char_boundary(13)];
    // A broker takes line breaks out of a declaration, but not out of a consume.
    let name = Name::from(format!("{what} -> lockstep-{cluster}:{virtual_host}:{own}")).to_string();
    if name.len() <= NAME_BYTES_MAX {
        return name.into();
    }
    let start = &name[..name.floor_char_boundary(NAME_BYTES_MAX - 9)];
    format!("{start} {:08x}", crc32fast::hash(name.as_bytes())).into()
}

#[derive(Clone, Default, PartialEq)]
pub(super) struct Rewrite {
    pub trail: Option<Trail>,
    pub adds_timestamp: bool,
    pub trusts_user_id: bool,
    pub properties: Vec<(Property, Vec<u8>)>,
    pub headers: Table,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Trail {
    Shovel,
    /// A federated queue has no limit on hops, since its messages move only to where they are consumed.
    Federation {
        hops_max: Option<u64>,
    },
}
