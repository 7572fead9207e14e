//! Binding a link's queue at the source, so that it gets what the federated exchange's bindings ask for.
//!
//! The bindings lead to an internal exchange of the link's own. AMQP cannot list bindings, so that exchange is replaced
//! to remove the stale ones. A second exchange stands in meanwhile, so that no message is missed.

use super::ends::Site;
use super::plan::{Bindings, Intake, Plan};
use super::rewrite::{trail, with_step};
use crate::client::{Client, Failure};
use lockstep_protocol::Name;
use lockstep_protocol::message::{Table, Value};
use lockstep_protocol::wire::amqp091::Method;

const BOUND_FROM: &str = "x-bound-from";

/// How many bindings are sent before waiting for an answer.
const BINDINGS_PER_CALL: usize = 100;

pub(super) struct Binder<'a> {
    plan: &'a Plan,
    exchange: &'a Name,
    hops_max: u64,
    source: &'a Site,
    destination: &'a Site,
    bound: Bindings,
}

/// Returns the names of the link's internal exchange and of its stand-in.
fn internal_exchanges(plan: &Plan) -> [Name; 2] {
    [" A", " B"].map(|suffix| Name::from(plan.source.queue.name.to_text() + suffix))
}

fn declaration(exchange: &Name, kind: &Name, [passive, durable, internal]: [bool; 3], arguments: Table) -> Method {
    let (exchange, kind, [auto_delete, no_wait]) = (exchange.clone(), kind.clone(), [false; 2]);
    Method::ExchangeDeclare { exchange, kind, passive, durable, auto_delete, internal, no_wait, arguments }
}

fn deletion(exchange: Name) -> Method {
    Method::ExchangeDelete { exchange, if_unused: false, no_wait: false }
}

fn queue_binding(plan: &Plan, exchange: Name, routing_key: Name) -> Method {
    let queue = plan.source.queue.name.clone();
    Method::QueueBind { queue, exchange, routing_key, no_wait: false, arguments: Table::default() }
}

/// Binds a shovel's queue to its exchange, or declares a federated exchange that the source lacks.
pub(super) async fn prepare(plan: &Plan, client: &mut Client) -> Result<(), Failure> {
    let method = match &plan.source.intake {
        Some(Intake::Key { exchange, key }) => queue_binding(plan, exchange.clone(), key.clone()),
        Some(Intake::Federated { exchange, kind, is_durable, arguments, .. })
            if !client.finds(&declaration(exchange, kind, [true, false, false], Table::default())).await? =>
        {
            declaration(exchange, kind, [false, *is_durable, false], arguments.clone())
        }
        _ => return Ok(()),
    };
    client.call(&method).await.map(drop)
}

/// Rebinds the queue of a link whose plan has changed. The messages in the queue stay.
pub(super) async fn change(plan: &Plan, next: &Plan, client: &mut Client) -> Result<(), Failure> {
    let old = plan.source.intake.clone().filter(|_| next.source.intake != plan.source.intake);
    let Some(Intake::Key { .. }) = old else { return Ok(()) };
    if let Some(Intake::Key { exchange, key }) = next.source.intake.clone() {
        client.call(&queue_binding(plan, exchange, key)).await?;
    }
    unbind(plan, client).await
}

/// Stops a link's own queue from collecting more messages.
pub(super) async fn unbind(plan: &Plan, client: &mut Client) -> Result<(), Failure> {
    match plan.source.intake.clone() {
        None | Some(Intake::Federated { outlives_link: true, .. }) => {}
        Some(Intake::Key { exchange, key }) => {
            let (queue, arguments) = (plan.source.queue.name.clone(), Table::default());
            client.call(&Method::QueueUnbind { queue, exchange, routing_key: key, arguments }).await?;
        }
        Some(Intake::Federated { .. }) => {
            for internal in internal_exchanges(plan) {
                client.call(&deletion(internal)).await?;
            }
        }
    }
    Ok(())
}

/// Removes what the link has declared for itself, and returns whether its queue was among that.
pub(super) async fn remove(plan: &Plan, client: &mut Client) -> Result<bool, Failure> {
    match plan.source.intake {
        None | Some(Intake::Federated { outlives_link: true, .. }) => return Ok(false),
        Some(Intake::Key { .. }) => {}
        Some(Intake::Federated { .. }) => unbind(plan, client).await?,
    }
    let (queue, [if_unused, if_empty, no_wait]) = (plan.source.queue.name.clone(), [false; 3]);
    client.call(&Method::QueueDelete { queue, if_unused, if_empty, no_wait }).await.map(|_| true)
}

impl<'a> Binder<'a> {
    /// Sets up the upstream bindings. Returns `None` unless the link federates an exchange.
    pub async fn start(
        plan: &'a Plan,
        [source, destination]: [&'a Site; 2],
        client: &mut Client,
        wanted: &Bindings,
    ) -> Result<Option<Self>, Failure> {
        let Some(Intake::Federated { exchange, hops_max, .. }) = &plan.source.intake else { return Ok(None) };
        let mut binder = Self { plan, exchange, hops_max: *hops_max, source, destination, bound: Bindings::new() };
        binder.bound = binder.for_upstream(wanted);
        let [internal, stand_in] = internal_exchanges(plan);
        for (new, old) in [(&stand_in, &internal), (&internal, &stand_in)] {
            let purpose = Table::default().with_string("x-internal-purpose", "federation");
            client.call(&declaration(new, &"fanout".into(), [false, true, true], purpose)).await?;
            client.call(&queue_binding(plan, new.clone(), Name::default())).await?;
            for (count, (routing_key, arguments)) in (1..).zip(binder.bound.clone()) {
                let (destination, source, no_wait) = (new.clone(), exchange.clone(), count % BINDINGS_PER_CALL != 0);
                let bind = Method::ExchangeBind { destination, source, routing_key, no_wait, arguments };
                if no_wait { client.send(&bind) } else { drop(client.call(&bind).await?) }
            }
            client.call(&deletion(old.clone())).await?;
        }
        Ok(Some(binder))
    }

    /// Sends the changes of bindings without waiting for answers. If the upstream refuses one, it closes the channel.
    pub fn update(&mut self, client: &mut Client, wanted: &Bindings) {
        let (wanted, [internal, _]) = (self.for_upstream(wanted), internal_exchanges(self.plan));
        let ends = || (internal.clone(), self.exchange.clone(), true);
        for (routing_key, arguments) in wanted.difference(&self.bound).cloned() {
            let (destination, source, no_wait) = ends();
            client.send(&Method::ExchangeBind { destination, source, routing_key, no_wait, arguments });
        }
        for (routing_key, arguments) in self.bound.difference(&wanted).cloned() {
            let (destination, source, no_wait) = ends();
            client.send(&Method::ExchangeUnbind { destination, source, routing_key, no_wait, arguments });
        }
        self.bound = wanted;
    }

    /// Returns the bindings to make upstream. A downstream link's goes on while it has hops left, and never back.
    fn for_upstream(&self, bindings: &Bindings) -> Bindings {
        let own = self.plan.id.subject.as_ref().map(|(own, _)| &**own).unwrap_or_default();
        let pass_on = |(key, arguments): &(Name, Table)| {
            let steps = trail(arguments.view(), BOUND_FROM);
            let left =
                steps.first().map(|last| last.get("hops").and_then(Value::as_integer).unwrap_or(0).saturating_sub(1));
            let hops = left.unwrap_or(i64::MAX).min(self.hops_max as i64);
            let step = self.destination.step().with_string("exchange", own).with_integer("hops", hops);
            let goes_on = hops > 0 && !self.source.is_on(&steps, self.exchange);
            goes_on.then(|| (key.clone(), with_step(arguments.view(), BOUND_FROM, &step)))
        };
        bindings.iter().filter_map(pass_on).collect()
    }
}
