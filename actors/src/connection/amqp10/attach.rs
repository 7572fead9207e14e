//! Takes a client's `attach`, and answers it once the channel has found the link's node.

use super::handshake::shortened;
use super::inbound::{Inbound, Sink};
use super::nodes::{COORDINATOR_CAPABILITIES, NODE_CAPABILITIES, Opening};
use super::outbound::{Origin, Outbound};
use super::requests::{Answer, Awaited};
use super::session::{Link, Role, Session};
use super::{LinkId, Shared, Stage};
use lockstep_protocol::archive::Cursor;
use lockstep_protocol::channel::{Reply, Request};
use lockstep_protocol::limits::SELECTOR_BYTES_MAX;
use lockstep_protocol::selector::SELECTOR_ARGUMENT;
use lockstep_protocol::selector::SELECTOR_FILTER;
use lockstep_protocol::wire::amqp10::{Address, Attach, Condition, Descriptor, Failure, Terminus, Value, Writer};
use lockstep_protocol::{Cause, Fault, Name};

/// The limit on a link's name and termini, which are repeated in the answer and so wait in memory.
const ATTACH_BYTES_MAX: usize = 2 * SELECTOR_BYTES_MAX;

impl Session {
    pub fn attach(&mut self, attach: &Attach, shared: &mut Shared) -> Result<(), Failure> {
        let (id, mut termini) = ((self.channel, attach.handle), Vec::new());
        if self.links.contains_key(&attach.handle) {
            return Err(Condition::HANDLE_IN_USE.because(format!("the handle {} is in use", attach.handle)));
        }
        let (theirs, ours) =
            if attach.is_receiver { (attach.target, attach.source) } else { (attach.source, attach.target) };
        Writer::new(&mut termini).copy(theirs).copy(ours);
        let bytes = attach.name.len() + termini.len();
        if bytes > ATTACH_BYTES_MAX {
            let cause = format!("a link's name, source and target come to more than {ATTACH_BYTES_MAX} bytes");
            return Err(Condition::RESOURCE_LIMIT_EXCEEDED.because(cause));
        }
        let mut opening = Opening { id, attach, address: None, own_queue: None, shared };
        let (role, question) = if attach.is_receiver {
            let mut outbound = Outbound::new(id, attach);
            let question = opening.source(&mut outbound);
            (Role::Outbound(outbound), question)
        } else {
            let mut inbound = Inbound::new(attach.initial_delivery_count);
            let question = opening.target(&mut inbound);
            (Role::Inbound(inbound), question)
        };
        let (Opening { address, own_queue, .. }, name) = (opening, shortened(attach.name));
        let (question, refusal) =
            question.map_or_else(|refusal| (Request::Barrier, Some(refusal)), |question| (question, None));
        // The broker settles what it receives as it gives the outcome.
        let modes = [attach.sender_mode, if attach.is_receiver { attach.receiver_mode } else { 0 }];
        let answer = Answer { name: attach.name.into(), modes, termini, found_selector: None, refusal };
        shared.requests.ask_weighing(question, bytes, Awaited::Attach(id, answer.into()));
        let link = Link { name, address, stage: Stage::Opening, is_detached_by_client: false, own_queue, role };
        self.links.insert(attach.handle, link);
        Ok(())
    }

    /// Takes the answer to a request that prepares a link's node. Its fault says more than that of the requests after it.
    pub fn take_step(&mut self, id: LinkId, result: Result<Reply, Fault>, shared: &mut Shared) {
        let answer = shared.requests.awaited.iter_mut().find_map(|awaited| match awaited {
            Awaited::Attach(of, answer) if *of == id => Some(answer),
            _ => None,
        });
        let Some((answer, link)) = answer.zip(self.links.get_mut(&id.1)) else { return };
        match result {
            // Only a request to resume a subscription asks for these.
            Ok(Reply::Bindings(ref bindings)) if let Some(binding) = bindings.first() => {
                link.address = Some(binding.key.clone());
                answer.found_selector = binding.arguments.get(SELECTOR_ARGUMENT).map(|it| it.as_bytes().into());
            }
            Ok(Reply::Bindings(_)) => {
                answer.refusal =
                    Some(Condition::NOT_FOUND.because(format!("there is no durable subscription '{}'", link.name)))
            }
            Ok(_) => {}
            Err(fault) => _ = answer.refusal.get_or_insert(fault.into()),
        }
    }

    pub fn answer_attach(&mut self, handle: u32, answer: Answer, result: Result<Reply, Fault>, shared: &mut Shared) {
        let Some(link) = self.links.get_mut(&handle) else { return };
        let (is_receiver, is_paired) = match &link.role {
            Role::Inbound(inbound) => (true, matches!(inbound.sink, Sink::Management)),
            Role::Outbound(outbound) => (false, outbound.origin == Origin::Management),
        };
        if let (Ok(Reply::Queue { name, .. }), false) = (&result, is_receiver) {
            link.address = Some(Address::of_queue(name).into());
        }
        // Anybody may send to another connection's exclusive queue.
        let fault = result.err().filter(|fault| !(is_receiver && fault.cause == Cause::ResourceLocked));
        let (refusal, mut termini) = (answer.refusal.or(fault.map(Failure::from)), Cursor(&answer.termini));
        let [theirs, ours] = [(); 2].map(|()| Value::read(&mut termini).unwrap_or(Value::NULL));
        let limit = shared.io.broker.message_bytes_max() as u64;
        let put_ours = |fields: &mut Writer| match ours.descriptor() {
            _ if refusal.is_some() => _ = fields.null(),
            Some(Descriptor::Coordinator) => {
                fields.describe(Descriptor::Coordinator).list(|fields| _ = fields.symbols(&COORDINATOR_CAPABILITIES));
            }
            _ => put_terminus(fields, link, ours, answer.found_selector.as_ref()),
        };
        shared.put(self.channel, Descriptor::Attach, |fields| {
            fields.string(&answer.name).uint(handle).bool(is_receiver).ubyte(answer.modes[0]).ubyte(answer.modes[1]);
            if is_receiver {
                put_ours(fields.copy(theirs));
                fields.null().null().null().ulong(limit).symbols(&["DELAYED_DELIVERY"]);
            } else {
                put_ours(fields);
                fields.copy(theirs).null().null().uint(0).null().symbols(&["SHARED-SUBS"]);
            }
            is_paired.then(|| fields.null().map(|properties| _ = properties.symbol("paired").bool(true)));
        });
        match refusal {
            Some(_) => self.close_link(handle, refusal, true, shared),
            None if link.stage == Stage::Opening => {
                link.stage = Stage::Open;
                if let Role::Outbound(outbound) = &mut link.role {
                    outbound.delay_early_credit((self.channel, handle), shared);
                }
                self.dirty.insert(handle);
            }
            None => {}
        }
    }
}

/// Writes the terminus as the broker has made it. It is durable only if it is a durable subscription.
fn put_terminus(writer: &mut Writer, link: &Link, asked: Value, found_selector: Option<&Name>) {
    let Ok(terminus) = Terminus::parse(asked) else {
        writer.null();
        return;
    };
    let origin = if let Role::Outbound(outbound) = &link.role { Some(&outbound.origin) } else { None };
    let is_asked_for = |name: &&str| terminus.capabilities.symbols().any(|asked| asked == name.as_bytes());
    let capabilities = Vec::from_iter(NODE_CAPABILITIES.into_iter().filter(is_asked_for));
    writer.describe(if origin.is_some() { Descriptor::Source } else { Descriptor::Target }).list(|fields| {
        fields.maybe(link.address.as_deref(), Writer::string);
        match origin {
            Some(Origin::DurableSubscription(_)) => fields.uint(2).symbol("never"),
            _ => fields.uint(0).null(),
        };
        fields.null().bool(terminus.is_dynamic).null();
        if origin.is_some() {
            fields.symbol(terminus.distribution_mode.unwrap_or(b"move"));
            match found_selector {
                Some(text) => {
                    fields.map(|it| _ = it.symbol("jms-selector").describe_as(SELECTOR_FILTER).string(&**text))
                }
                None => fields.copy(terminus.filters),
            };
            fields.copy(terminus.default_outcome).copy(terminus.outcomes);
        }
        match &capabilities[..] {
            _ if asked.is_null() => fields.symbols(&["topic"]),
            [] => fields.null(),
            some => fields.symbols(some),
        };
    });
}
