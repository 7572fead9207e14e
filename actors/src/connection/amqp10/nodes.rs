//! What a link's source or target stands for, and the requests that find or make it.

use super::addresses::{VOLATILE_QUEUE, declare_if_bare, no_pseudo_queue};
use super::handshake::shortened;
use super::inbound::{Inbound, Sink};
use super::outbound::{Origin, Outbound};
use super::requests::Awaited;
use super::{LinkId, Shared};
use crate::shared::hooks::Need;
use lockstep_protocol::Name;
use lockstep_protocol::channel::Request;
use lockstep_protocol::log::{Outcome, QueueDefinition};
use lockstep_protocol::message::REPLY_QUEUE;
use lockstep_protocol::selector::Filters;
use lockstep_protocol::wire::amqp10::{
    Address, Attach, Condition, Descriptor, Failure, NodeKind, State, Terminus, Value, management,
};

pub(super) const NODE_CAPABILITIES: [&str; 7] =
    ["queue", "temporary-queue", "topic", "temporary-topic", "shared", "global", VOLATILE_QUEUE];
pub(super) const COORDINATOR_CAPABILITIES: [&str; 3] =
    ["amqp:local-transactions", "amqp:multi-txns-per-ssn", "amqp:multi-ssns-per-txn"];

/// A link that is being attached. `source` and `target` return the request whose reply decides the attach.
pub(super) struct Opening<'a> {
    pub id: LinkId,
    pub attach: &'a Attach<'a>,
    pub address: Option<Name>,
    /// A queue that lives as long as the link.
    pub own_queue: Option<Name>,
    pub shared: &'a mut Shared,
}

pub(super) fn has(capabilities: Value, name: &str) -> bool {
    capabilities.symbols().any(|it| it == name.as_bytes())
}

/// What a JMS client says that its node is.
fn kind_of(terminus: &Terminus) -> Option<NodeKind> {
    let is = |names: [&str; 2]| names.iter().any(|name| has(terminus.capabilities, name));
    is(["topic", "temporary-topic"])
        .then_some(NodeKind::Topic)
        .or(is(["queue", "temporary-queue"]).then_some(NodeKind::Queue))
}

impl Opening<'_> {
    pub fn target(&mut self, inbound: &mut Inbound) -> Result<Request, Failure> {
        if self.attach.target.descriptor() == Some(Descriptor::Coordinator) {
            inbound.sink = Sink::Coordinator;
            return check_coordinator(self.attach.target).and(Ok(Request::Barrier));
        }
        let target = self.terminus(self.attach.target, Descriptor::Target)?;
        if target.address == Some(management::ADDRESS) {
            inbound.sink = Sink::Management;
            return Ok(Request::Barrier);
        }
        let Some(address) = self.find(&target)? else { return Ok(Request::Barrier) };
        if let Some(rights) = self.shared.publishing_rights.as_ref().filter(|_| !target.is_dynamic) {
            rights.check(&Need::to_publish(&address.exchange, &address.key))?;
        }
        self.declare_if_bare(&address);
        let question = match address.queue() {
            Some(queue) => Request::CheckQueue(queue.clone()),
            None => Request::CheckExchange(address.exchange.clone()),
        };
        inbound.sink = Sink::Fixed(address);
        Ok(question)
    }

    pub fn source(&mut self, outbound: &mut Outbound) -> Result<Request, Failure> {
        if self.attach.source.is_null() {
            return self.resume_subscription(outbound);
        }
        let source = self.terminus(self.attach.source, Descriptor::Source)?;
        if source.address == Some(management::ADDRESS) {
            outbound.origin = Origin::Management;
            return Ok(Request::Barrier);
        } else if source.is_dynamic && has(source.capabilities, VOLATILE_QUEUE) {
            outbound.origin = Origin::DirectReplies;
            return Ok(Request::ConsumeReplies(outbound.consumer.clone()));
        }
        outbound.default_outcome = State::parse(source.default_outcome)?.outcome;
        // A JMS client asks for that too, but fails what its application has seen by itself, and leaves only its prefetch.
        outbound.fails_what_is_left = outbound.default_outcome == Some(Outcome::Fail) && kind_of(&source).is_none();
        let filters = Filters::parse(source.filters, self.shared.container_id())?;
        let invalid = |cause| Condition::INVALID_FIELD.because(cause);
        let address = self.find(&source)?.ok_or_else(|| invalid("a source has an address, or is dynamic"))?;
        if address.is_topic() {
            return self.subscribe(address.key, &source, filters, outbound);
        } else if filters.is_no_local {
            return Err(invalid("only a topic has the filter 'no-local'"));
        }
        let queue =
            address.queue().ok_or_else(|| invalid("a source is a queue or a topic; bind a queue to the exchange"))?;
        if **queue == *REPLY_QUEUE {
            return Err(no_pseudo_queue());
        }
        self.declare_if_bare(&address);
        match source.distribution_mode {
            Some(b"copy") if filters.reading.is_none() => Ok(Request::Browse {
                queue: queue.clone(),
                consumer: outbound.consumer.clone(),
                selector: filters.selector,
            }),
            None | Some(b"move" | b"copy") => Ok(self.consume(queue.clone(), false, filters, outbound)),
            Some(_) => Err(invalid("a distribution-mode is move or copy")),
        }
    }

    pub fn consume(&self, queue: Name, exclusive: bool, filters: Filters, outbound: &Outbound) -> Request {
        let priority = self.attach.properties.entry("rabbitmq:priority").as_integer().unwrap_or(0);
        let (consumer, Filters { reading, selector, .. }) = (outbound.consumer.clone(), filters);
        Request::Subscribe {
            queue,
            consumer,
            no_ack: false,
            exclusive,
            priority,
            has_allowance: true,
            reading,
            selector,
        }
    }

    /// Sends a request that has to succeed if the link is to be attached.
    pub fn require(&mut self, request: Request) {
        self.shared.requests.ask(request, Awaited::Step(self.id));
    }

    fn terminus<'v>(&mut self, value: Value<'v>, kind: Descriptor) -> Result<Terminus<'v>, Failure> {
        if value.descriptor() != Some(kind) {
            let cause = format!("the link has no '{}', and no link is kept to be resumed", kind.symbol());
            return Err(Condition::NOT_FOUND.because(cause));
        }
        let terminus = Terminus::parse(value)?;
        self.address = terminus.address.map(Name::from);
        Ok(terminus)
    }

    /// The terminus's address, if it has one. A dynamic node is made here.
    fn find(&mut self, terminus: &Terminus) -> Result<Option<Address>, Failure> {
        let kind = kind_of(terminus);
        if !terminus.is_dynamic {
            return terminus.address.map(|address| Address::parse_as(address, kind)).transpose();
        }
        let name = self.shared.io.broker.generate_name("amq.gen-");
        // A topic is only a routing key, so a temporary one is only a name.
        if kind == Some(NodeKind::Topic) {
            self.address = Some(format!("topic://{name}").into());
            return Ok(Some(Address::of_topic(name)));
        }
        let definition = QueueDefinition { exclusive: true, ..Default::default() };
        self.require(Request::DeclareQueue { name: name.clone(), definition, is_generated: true });
        (self.address, self.own_queue) = (Some(Address::of_queue(&name).into()), Some(name.clone()));
        Ok(Some(Address::of_existing(name)))
    }

    fn declare_if_bare(&mut self, address: &Address) {
        declare_if_bare(address, self.shared).into_iter().for_each(|bind| self.require(bind));
    }
}

fn check_coordinator(coordinator: Value) -> Result<(), Failure> {
    let is_offered = |wanted: &&[u8]| COORDINATOR_CAPABILITIES.iter().any(|offered| offered.as_bytes() == *wanted);
    let Some(name) = coordinator.fields::<1>()?[0].symbols().find(|it| !is_offered(it)) else { return Ok(()) };
    let cause =
        format!("distributed transactions (XA) are not implemented: the coordinator lacks '{}'", shortened(name));
    Err(Condition::NOT_IMPLEMENTED.because(cause))
}
