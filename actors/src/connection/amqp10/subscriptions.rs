//! Subscriptions to topics, as JMS has them. Each is a queue that is bound to the topic exchange with its selector.

use super::addresses::to_topic;
use super::handshake::SHOWN_BYTES_MAX;
use super::nodes::{Opening, has};
use super::outbound::{Origin, Outbound};
use lockstep_protocol::Name;
use lockstep_protocol::channel::Request;
use lockstep_protocol::log::{Destination, Dialect, QueueDefinition};
use lockstep_protocol::message::Table;
use lockstep_protocol::selector::Filters;
use lockstep_protocol::selector::SELECTOR_ARGUMENT;
use lockstep_protocol::topic::TOPIC_EXCHANGE;
use lockstep_protocol::wire::amqp10::{Condition, Failure, Terminus, Value};

impl Opening<'_> {
    pub fn subscribe(
        &mut self,
        topic: Name,
        source: &Terminus,
        filters: Filters,
        outbound: &mut Outbound,
    ) -> Result<Request, Failure> {
        if filters.reading.is_some() || filters.selector.as_ref().is_some_and(|it| it.dialect != Dialect::Jms) {
            return Err(Condition::INVALID_FIELD.because("a topic has only JMS's filters, a selector and no-local"));
        }
        let (durable, is_shared) = (source.is_durable, has(source.capabilities, "shared"));
        let queue = match (durable, is_shared) {
            (true, _) => self.queue_name("jms-durable-", source.capabilities)?,
            (_, true) => self.queue_name("jms-shared-", source.capabilities)?,
            _ => self.own_queue.insert(self.shared.io.broker.generate_name("jms-subscription-")).clone(),
        };
        let definition =
            QueueDefinition { durable, exclusive: !durable && !is_shared, auto_delete: !durable, ..Default::default() };
        let arguments = filters
            .selector
            .iter()
            .fold(Table::default(), |it, selector| it.with_string(SELECTOR_ARGUMENT, &selector.text));
        self.require(Request::DeclareSubscription { binding: to_topic(queue.clone(), topic, arguments), definition });
        if durable {
            outbound.origin = Origin::DurableSubscription(queue.clone());
        }
        Ok(self.consume(queue, durable && !is_shared, Filters::default(), outbound))
    }

    /// A client leaves the source out to ask for a durable subscription that it had, most often to unsubscribe.
    pub fn resume_subscription(&mut self, outbound: &mut Outbound) -> Result<Request, Failure> {
        let queue = self.queue_name("jms-durable-", self.attach.desired_capabilities)?;
        let (source, destination) = (TOPIC_EXCHANGE.into(), Destination::Queue(queue.clone()));
        self.require(Request::ListBindings { source, destination, key: None });
        outbound.origin = Origin::DurableSubscription(queue.clone());
        Ok(self.consume(queue, false, Filters::default(), outbound))
    }

    /// A subscription belongs to the container unless it is global. Links that share one differ after a `|` in their names.
    fn queue_name(&self, prefix: &str, capabilities: Value) -> Result<Name, Failure> {
        let (is_global, link) = (has(capabilities, "global"), String::from_utf8_lossy(self.attach.name));
        let container = if is_global { &[] } else { self.shared.container_id() };
        let name =
            if is_global || has(capabilities, "shared") { link.split('|').next().unwrap_or_default() } else { &link };
        let escaped = |part: &str| part.replace('%', "%25").replace('\r', "%0D").replace('\n', "%0A");
        let owner = escaped(&String::from_utf8_lossy(container)).replace('|', "%7C");
        let queue = Name::from(format!("{prefix}{owner}|{}", escaped(name)));
        if queue.len() > u8::MAX.into() || container.len() >= SHOWN_BYTES_MAX {
            let cause = format!(
                "a subscription's queue has a name of at most 255 bytes, and a container id of under {SHOWN_BYTES_MAX}"
            );
            return Err(Condition::INVALID_FIELD.because(cause));
        }
        Ok(queue)
    }
}
