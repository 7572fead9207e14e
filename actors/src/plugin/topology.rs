//! Lets a plugin watch its virtual host's policies, and the demand for a queue's messages.

use super::Context;
use crate::shared::content::{Error, Value, fields_of};
use crate::shared::hooks::Resource;
use crate::shared::replica::Replica;
use lockstep_protocol::Name;
use lockstep_protocol::log::{Policy, PolicyKind};
use lockstep_protocol::machine::VirtualHost;
use std::time::Duration;
use tokio::time::{Instant, sleep};

/// The pause between two reads of a virtual host that keeps changing.
const REST: std::ops::RangeInclusive<Duration> = Duration::from_millis(5)..=Duration::from_millis(100);

type Fields = Vec<(String, Value)>;

/// A queue or an exchange, with the policy that applies to it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Governed {
    /// The queue or exchange, by name.
    pub resource: Resource,
    /// An exchange's type. Empty for a queue.
    pub kind: String,
    /// Whether it was declared as durable.
    pub is_durable: bool,
    /// The arguments with which it was declared.
    pub arguments: Fields,
    /// The policy's definition.
    pub policy: Fields,
    /// The key and the arguments of each binding of which an exchange is the source.
    pub bindings: Vec<(String, Fields)>,
}

impl Context {
    /// Returns the queues and exchanges whose policy has a key with this prefix, once they differ from `known`.
    ///
    /// Exclusive queues and internal exchanges are left out. Names that are not UTF-8 are written as in the HTTP API.
    pub async fn governed(&self, key_prefix: &'static str, known: &[Governed]) -> Result<Vec<Governed>, Error> {
        let replica = self.opener.replica().await?;
        loop {
            let (began, host) = (Instant::now(), look(&replica, VirtualHost::clone).await?);
            let version = host.topology().version();
            let found = self.opener.context.platform.blocking(move || governed(&host, key_prefix)).await;
            if found != known {
                return Ok(found);
            }
            // A read costs more with every queue, so reading is kept to a tenth of the time.
            sleep(10 * began.elapsed()).await;
            watch(&replica, move |host| host.topology().version() != version).await?;
        }
    }

    /// Whether the queue is empty while a consumer has room. A consumer with a priority below zero does not count.
    pub async fn has_demand(&self, queue: &str) -> Result<bool, Error> {
        let queue = Name::from_text(queue);
        look(&*self.opener.replica().await?, move |host| host.is_starved(&queue)).await
    }

    /// Resolves once [`has_demand`](Self::has_demand) differs from `known`.
    pub async fn demand_changed(&self, queue: &str, known: bool) -> Result<(), Error> {
        let queue = Name::from_text(queue);
        watch(&*self.opener.replica().await?, move |host| host.is_starved(&queue) != known).await
    }
}

async fn look<T: Send + 'static>(
    replica: &Replica,
    read: impl FnOnce(&VirtualHost) -> T + Send + 'static,
) -> Result<T, Error> {
    let found = replica.inspect_committed(|machine| machine.host().map(read)).await.flatten();
    found.ok_or_else(|| Error::Closed("the virtual host's replica has stopped".into()))
}

/// Waits until `is_so` holds. It checks only after something has been applied, so an idle virtual host costs nothing.
async fn watch(replica: &Replica, is_so: impl Fn(&VirtualHost) -> bool + Clone + Send + 'static) -> Result<(), Error> {
    let mut rest = *REST.start();
    loop {
        let applied = replica.status().applied;
        if look(replica, is_so.clone()).await? {
            return Ok(());
        }
        sleep(rest).await;
        rest = if replica.status().applied == applied { *REST.start() } else { *REST.end().min(&(2 * rest)) };
        tokio::select! {
            biased;
            reason = replica.dismissed() => return Err(Error::Closed(reason)),
            () = replica.reach(applied + 1) => {}
        }
    }
}

fn governed(host: &VirtualHost, key_prefix: &str) -> Vec<Governed> {
    let has_key = |(_, policy): &(&Name, &Policy)| {
        policy.definition.view().iter().any(|(key, _)| key.starts_with(key_prefix.as_bytes()))
    };
    if !host.topology().policies(PolicyKind::User).any(|policy| has_key(&policy)) {
        return Vec::new();
    }

    let exchanges =
        host.topology().exchanges().filter(|(_, definition)| !definition.internal).filter_map(|(name, definition)| {
            let (_, policy) = host.topology().policy_of_exchange(name).filter(has_key)?;
            let bindings = host.bindings_from(name).map(|it| (it.key.to_text(), fields_of(it.arguments.view())));
            Some(Governed {
                resource: Resource::Exchange(name.to_text()),
                kind: definition.kind.to_text(),
                is_durable: definition.durable,
                arguments: fields_of(definition.arguments.view()),
                policy: fields_of(policy.definition.view()),
                bindings: bindings.collect(),
            })
        });
    let queues = host.queue_names().filter_map(|name| {
        let definition = host.queue_info(name).map(|it| it.definition).filter(|it| !it.exclusive)?;
        let [_, policy] = host.topology().policies_of_queue(name, &definition);
        Some(Governed {
            policy: fields_of(policy.filter(has_key)?.1.definition.view()),
            resource: Resource::Queue(name.to_text()),
            kind: String::new(),
            is_durable: definition.durable,
            arguments: fields_of(definition.arguments.view()),
            bindings: Vec::new(),
        })
    });
    exchanges.chain(queues).collect()
}
