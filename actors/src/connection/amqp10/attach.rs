//! Takes a client's `attach`, and answers it once the channel has found the link's node.

use super::handshake::shortened;
use super::inbound::{Inbound, Sink, no_direct_replies};
use super::outbound::Outbound;
use super::requests::{Answer, Awaited};
use super::session::{Link, Role, Session, delete};
use super::{LinkId, Shared, Stage};
use crate::shared::hooks::Need;
use lockstep_protocol::archive::Cursor;
use lockstep_protocol::channel::Request;
use lockstep_protocol::log::QueueDefinition;
use lockstep_protocol::message::{REPLY_QUEUE, Table};
use lockstep_protocol::reading::{Reading, Start};
use lockstep_protocol::wire::amqp10::{
    Address, Attach, Condition, Descriptor, Failure, State, Terminus, Value, Writer, put_field,
};
use lockstep_protocol::{Cause, Fault, Name};

const NODE_CAPABILITIES: [&str; 3] = ["queue", "temporary-queue", "rabbitmq:volatile-queue"];
const COORDINATOR_CAPABILITIES: [&str; 3] =
    ["amqp:local-transactions", "amqp:multi-txns-per-ssn", "amqp:multi-ssns-per-txn"];

const STREAM_FILTERS: [(&str, &str); 4] = [
    ("rabbitmq:stream-offset-spec", "x-stream-offset"),
    ("rabbitmq:stream-filter", "x-stream-filter"),
    ("rabbitmq:stream-match-unfiltered", "x-stream-match-unfiltered"),
    ("lockstep:stream-reader-name", "x-stream-reader-name"),
];

/// The limit on a link's name and termini, which are repeated in the answer and so wait in memory.
const ATTACH_BYTES_MAX: usize = 8 << 10;

impl Session {
    pub fn attach(&mut self, attach: &Attach, shared: &mut Shared) -> Result<(), Failure> {
        let (id, mut termini) = ((self.channel, attach.handle), Vec::new());
        if self.links.contains_key(&attach.handle) {
            return Err(Condition::HANDLE_IN_USE.because(format!("the handle {} is in use", attach.handle)));
        }
        let (theirs, ours) =
            if attach.is_receiver { (attach.target, attach.source) } else { (attach.source, attach.target) };
        Writer::new(&mut termini).copy(theirs).copy(ours);
        if attach.name.len() + termini.len() > ATTACH_BYTES_MAX {
            let cause = format!("a link's name, source and target come to more than {ATTACH_BYTES_MAX} bytes");
            return Err(Condition::RESOURCE_LIMIT_EXCEEDED.because(cause));
        }
        let (name, mut address) = (shortened(attach.name), None);
        let (role, question) = match attach.is_receiver {
            true => {
                let mut outbound = Outbound::new(id, attach);
                let question = terminus(ours, Descriptor::Source).and_then(|source| {
                    address = source.address.map(Name::from);
                    open_source(id, attach, &source, &mut outbound, shared)
                });
                (Role::Outbound(outbound), question)
            }
            false => {
                let mut inbound = Inbound::new(attach.initial_delivery_count);
                let question = match ours.descriptor() {
                    Some(Descriptor::Coordinator) => open_coordinator(ours, &mut inbound),
                    _ => terminus(ours, Descriptor::Target).and_then(|target| {
                        address = target.address.map(Name::from);
                        open_target(id, &target, &mut inbound, shared)
                    }),
                };
                (Role::Inbound(inbound), question)
            }
        };
        let (question, refusal) =
            question.map_or_else(|refusal| (Request::Barrier, Some(refusal)), |question| (question, None));
        // The broker settles what it receives as it gives the outcome.
        let modes = [attach.sender_mode, if attach.is_receiver { attach.receiver_mode } else { 0 }];
        let answer = Answer { name: attach.name.into(), modes, termini, refusal };
        shared.requests.ask(question, Awaited::Attach(id, answer.into()));
        let link = Link { name, address, stage: Stage::Opening, is_detached_by_client: false, own_queue: None, role };
        self.links.insert(attach.handle, link);
        Ok(())
    }

    pub fn take_node(&mut self, handle: u32, queue: Name, shared: &mut Shared) {
        match self.links.get_mut(&handle) {
            Some(link) if link.stage == Stage::Opening => {
                if let Role::Inbound(inbound) = &mut link.role {
                    inbound.sink =
                        Sink::Fixed(Address { exchange: Name::default(), key: queue.clone(), is_bare: false });
                }
                (link.address, link.own_queue) = (Some(Address::of_queue(&queue).into()), Some(queue));
            }
            _ => delete(queue, shared),
        }
    }

    pub fn answer_attach(&mut self, handle: u32, answer: Answer, fault: Option<Fault>, shared: &mut Shared) {
        let Some(link) = self.links.get_mut(&handle) else { return };
        let is_receiver = matches!(link.role, Role::Inbound(_));
        // Anybody may send to another connection's exclusive queue.
        let fault = fault.filter(|fault| !(is_receiver && fault.cause == Cause::ResourceLocked));
        let (refusal, mut termini) = (answer.refusal.or(fault.map(Failure::from)), Cursor(&answer.termini));
        let [theirs, ours] = [(); 2].map(|()| Value::read(&mut termini).unwrap_or(Value::NULL));
        let (address, limit) = (link.address.as_deref(), shared.io.broker.message_bytes_max() as u64);
        let put_ours = |fields: &mut Writer| {
            _ = fields.maybe(refusal.is_none().then_some(ours), |it, ours| put_terminus(it, ours, address))
        };
        shared.put(self.channel, Descriptor::Attach, |fields| {
            fields.string(&answer.name).uint(handle).bool(is_receiver).ubyte(answer.modes[0]).ubyte(answer.modes[1]);
            if is_receiver {
                put_ours(fields.copy(theirs));
                fields.null().null().null().ulong(limit).symbols(&["DELAYED_DELIVERY"]);
            } else {
                put_ours(fields);
                fields.copy(theirs).null().null().uint(0);
            }
        });
        match refusal {
            Some(_) => self.close_link(handle, refusal, true, shared),
            None if link.stage == Stage::Opening => {
                link.stage = Stage::Open;
                self.dirty.insert(handle);
            }
            None => {}
        }
    }

    /// Refuses an attach with the fault of its dynamic node, which says more than that of the request after it.
    pub fn refuse_node(link: LinkId, fault: Fault, shared: &mut Shared) {
        if let Some(Awaited::Attach(next, answer)) = shared.requests.awaited.front_mut()
            && *next == link
        {
            answer.refusal = Some(fault.into());
        }
    }
}

fn terminus(value: Value, kind: Descriptor) -> Result<Terminus, Failure> {
    if value.descriptor() != Some(kind) {
        // A client leaves the terminus out to ask for a durable subscription that it had.
        return Err(Condition::NOT_FOUND
            .because(format!("the link has no '{}', and no link is kept to be resumed", kind.symbol())));
    }
    let terminus = Terminus::parse(value)?;
    check_capabilities(terminus.capabilities, &NODE_CAPABILITIES)?;

    let lifetime = terminus.node_properties.entry("lifetime-policy");
    if !lifetime.is_null() && lifetime.descriptor() != Some(Descriptor::DeleteOnClose) {
        return Err(Condition::NOT_IMPLEMENTED.because("of the lifetime policies, only delete-on-close is implemented"));
    }
    Ok(terminus)
}

fn check_capabilities(wanted: Value, offered: &[&str]) -> Result<(), Failure> {
    let unknown = wanted.symbols().find(|wanted| offered.iter().all(|offered| offered.as_bytes() != *wanted));
    let Some(name) = unknown else { return Ok(()) };
    Err(Condition::NOT_IMPLEMENTED.because(format!("the capability '{}' is not implemented", shortened(name))))
}

/// Like `open_target` and `open_source`, returns the request whose reply decides the attach.
fn open_coordinator(coordinator: Value, inbound: &mut Inbound) -> Result<Request, Failure> {
    check_capabilities(coordinator.fields::<1>()?[0], &COORDINATOR_CAPABILITIES)?;
    inbound.sink = Sink::Coordinator;
    Ok(Request::Barrier)
}

fn open_target(id: LinkId, target: &Terminus, inbound: &mut Inbound, shared: &mut Shared) -> Result<Request, Failure> {
    if target.is_dynamic {
        declare_node(id, shared);
    }
    let Some(address) = target.address.filter(|_| !target.is_dynamic).map(Address::parse).transpose()? else {
        return Ok(Request::Barrier);
    };
    if let Some(rights) = &shared.publishing_rights {
        rights.check(&Need::to_publish(&address.exchange, &address.key))?;
    }
    declare_if_bare(&address, shared);
    let question = match address.queue() {
        Some(queue) => Request::CheckQueue(queue.clone()),
        None => Request::CheckExchange(address.exchange.clone()),
    };
    inbound.sink = Sink::Fixed(address);
    Ok(question)
}

fn open_source(
    id: LinkId,
    attach: &Attach,
    source: &Terminus,
    outbound: &mut Outbound,
    shared: &mut Shared,
) -> Result<Request, Failure> {
    let copies = match source.distribution_mode {
        None | Some(b"move") => false,
        Some(b"copy") if !source.is_dynamic => true,
        Some(mode) => {
            return Err(Condition::NOT_IMPLEMENTED
                .because(format!("the distribution-mode '{}' is not implemented here", shortened(mode))));
        }
    };
    outbound.default_outcome = State::parse(source.default_outcome)?.outcome;
    let queue = if source.is_dynamic {
        declare_node(id, shared)
    } else {
        let address = Address::parse(source.address.unwrap_or_default())?;
        let of_exchange = || Condition::INVALID_FIELD.because("a source has to be a queue; bind one to the exchange");
        let queue = address.queue().ok_or_else(of_exchange)?.clone();
        if *queue == *REPLY_QUEUE {
            return Err(no_direct_replies());
        }
        declare_if_bare(&address, shared);
        queue
    };
    let consumer = outbound.consumer.clone();
    let reading = reading_of(source.filters)?;
    if copies && reading.is_none() {
        return Ok(Request::Browse { queue, consumer });
    }
    let priority = attach.properties.entry("rabbitmq:priority").as_integer().unwrap_or(0);
    Ok(Request::Subscribe { queue, consumer, no_ack: false, exclusive: false, priority, has_allowance: true, reading })
}

/// Reads a source's filters, all of which are for streams. Each means what its 0-9-1 argument does.
fn reading_of(filters: Value) -> Result<Option<Box<Reading>>, Failure> {
    let (mut arguments, mut time) = (Table::default(), None);
    for (key, filter) in filters.pairs() {
        let name = filter.descriptor_name().or(key.as_text()).unwrap_or_default();
        let Some((_, argument)) = STREAM_FILTERS.iter().find(|(known, _)| known.as_bytes() == name) else {
            let name = shortened(key.as_text().unwrap_or_default());
            return Err(Condition::NOT_IMPLEMENTED.because(format!("the filter '{name}' is not implemented")));
        };
        put_field(&mut arguments, argument.as_bytes(), filter.described());
        time = time.or(filter.described().as_timestamp());
    }
    let invalid = |(argument, cause): (&str, String)| {
        let name = STREAM_FILTERS.iter().find(|(_, own)| *own == argument).map_or(argument, |(name, _)| name);
        Condition::INVALID_FIELD.because(format!("the filter '{name}': {cause}"))
    };
    // A table's timestamp has lost its milliseconds.
    let exact =
        |it: Reading| Reading { start: time.map_or(it.start, |time| Start::Time(time.max(0) as u64)), ..it }.into();
    Ok(Reading::of(arguments.view()).map_err(invalid)?.map(exact))
}

/// Declares a dynamic node, and returns its name.
fn declare_node(id: LinkId, shared: &mut Shared) -> Name {
    let name = shared.io.broker.generate_name("amq.gen-");
    let definition = QueueDefinition { exclusive: true, ..Default::default() };
    let declaration = Request::DeclareQueue { name: name.clone(), definition, is_generated: true };
    shared.requests.ask(declaration, Awaited::Node(id));
    name
}

/// Declares the queue of a bare address, as RabbitMQ and Artemis do. A conflict or a lack of rights is ignored.
fn declare_if_bare(address: &Address, shared: &mut Shared) {
    if address.is_bare {
        let definition = QueueDefinition { durable: true, ..QueueDefinition::default() };
        shared.requests.ask(Request::declare_queue(address.key.clone(), definition), Awaited::Nothing);
    }
}

/// Writes the terminus as the broker has made it. The broker keeps no link's state, so no terminus is durable.
fn put_terminus<'a, 'b>(writer: &'a mut Writer<'b>, asked: Value, address: Option<&[u8]>) -> &'a mut Writer<'b> {
    let (Some(kind @ (Descriptor::Source | Descriptor::Target)), Ok(terminus)) =
        (asked.descriptor(), Terminus::parse(asked))
    else {
        return writer.describe(Descriptor::Coordinator).list(|fields| _ = fields.symbols(&COORDINATOR_CAPABILITIES));
    };
    writer.describe(kind).list(|fields| {
        fields.maybe(address, Writer::string).uint(0).null().null().bool(terminus.is_dynamic).null();
        if kind == Descriptor::Source {
            fields.symbol(terminus.distribution_mode.unwrap_or(b"move")).copy(terminus.filters);
            fields.copy(terminus.default_outcome).copy(terminus.outcomes);
        }
        fields.copy(terminus.capabilities);
    })
}
