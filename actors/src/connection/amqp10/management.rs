//! Requests to the `/management` node.

use super::requests::{Awaited, Pending};
use super::{LinkId, Shared};
use lockstep_protocol::channel::Request;
use lockstep_protocol::log::Binding;
use lockstep_protocol::wire::amqp10::management::{self, Operation, REQUEST_BYTES_MAX};
use lockstep_protocol::wire::amqp10::{Condition, Failure};
use lockstep_protocol::{Cause, Fault, Name};

/// Sends on what a request asks for.
pub(super) fn take_request(link: LinkId, payload: &[u8], shared: &mut Shared) -> Result<(), Failure> {
    if payload.len() > REQUEST_BYTES_MAX {
        let cause = format!("a management request is larger than the limit of {REQUEST_BYTES_MAX} bytes");
        return Err(Condition::MESSAGE_SIZE_EXCEEDED.because(cause));
    }
    let (id, operation) = management::parse(payload)?;
    let is_declaration = matches!(operation, Ok(Operation::PutQueue(..) | Operation::PutExchange(..)));
    let mut pending =
        Box::new(Pending { link, id, queue: Name::default(), is_declaration, is_new: false, failure: None });
    if let Ok(Operation::PutQueue(name, definition)) = &operation {
        shared.requests.ask(Request::DescribeQueue(name.clone()), Awaited::Existence);
        shared.requests.ask(Request::declare_queue(name.clone(), definition.clone()), Awaited::Declaration);
    }
    let request = match operation {
        Ok(Operation::GetQueue(name) | Operation::PutQueue(name, _)) => {
            pending.queue = name.clone();
            Request::DescribeQueue(name)
        }
        Ok(Operation::PurgeQueue(name)) => Request::Purge(name),
        Ok(Operation::DeleteQueue(name)) => Request::DeleteQueue { name, if_unused: false, if_empty: false },
        Ok(Operation::PutExchange(name, definition)) => Request::DeclareExchange { name, definition },
        Ok(Operation::DeleteExchange(name)) => Request::DeleteExchange { name, if_unused: false },
        Ok(Operation::GetBindings(Binding { source, destination, key, .. })) => {
            Request::ListBindings { source, destination, key: Some(key) }
        }
        Ok(Operation::Bind(binding)) => Request::Bind(binding.into()),
        Ok(Operation::Unbind(binding)) => Request::Unbind(binding.into()),
        // The driver takes the token before any further event, and ends the connection if it is refused.
        Ok(Operation::PutToken(token)) => {
            shared.io.new_secret = Some(token);
            Request::Flush
        }
        Err(cause) => {
            pending.failure = Some((400, cause));
            Request::Flush
        }
    };
    shared.requests.ask_weighing(request, payload.len(), Awaited::Response(pending));
    Ok(())
}

/// Notes for its response what has come of a step in the declaration of a queue.
pub(super) fn take_step(step: Awaited, fault: Option<Fault>, shared: &mut Shared) {
    let next =
        shared.requests.awaited.iter_mut().find_map(|it| if let Awaited::Response(it) = it { Some(it) } else { None });
    match (step, next) {
        (Awaited::Existence, Some(pending)) => pending.is_new = fault.is_some(),
        (_, Some(pending)) => pending.failure = fault.map(|fault| pending.failure_of(fault)),
        (_, None) => {}
    }
}

impl Pending {
    pub fn failure_of(&self, Fault { cause, text }: Fault) -> (u16, String) {
        let status = match cause {
            Cause::AccessRefused => 403,
            Cause::NotFound => 404,
            Cause::PreconditionFailed if self.is_declaration => 409,
            Cause::ResourceError => 503,
            _ => 400,
        };
        (status, text)
    }
}
