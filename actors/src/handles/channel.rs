//! The handle through which an application declares, publishes and consumes.

use super::session::{Answer, Session};
use super::{Confirm, Exchange, Queue, QueueStats, name, queue_name};
use crate::cluster::forward::look_at;
use crate::shared::content::{Error, Message, Value};
use lockstep_protocol::Name;
use lockstep_protocol::channel::{Reply, Request};
use lockstep_protocol::log::{Binding, Destination};
use lockstep_protocol::machine::Subject;
use lockstep_protocol::message::{Table, is_reply_address};
use std::sync::Arc;

/// A channel, on which you declare, publish and consume. Requests on it and on its clones are carried out in order.
///
/// The channel closes when it, its clones, its consumers and its deliveries have all been dropped.
///
/// Every future is safe to drop: a request is either made whole or not at all, and a message that was on its way to a
/// dropped future goes back to its queue.
#[derive(Clone)]
pub struct Channel(Arc<Owner>);

struct Owner(Arc<Session>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl std::fmt::Debug for Channel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Channel").finish_non_exhaustive()
    }
}

/// An answer that is being waited for. If it holds a message and is never taken, that is requeued.
pub(super) struct Awaited<'a>(pub &'a Channel, pub Answer);

impl Awaited<'_> {
    pub async fn take(mut self) -> Result<Reply, Error> {
        (&mut self.1).await.unwrap_or_else(|_| Err(self.0.session().error().expect("only closing drops an asker")))
    }
}

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        self.1.close();
        if let Ok(Ok(Reply::Got(Some(got)))) = self.1.try_recv() {
            self.0.session().state().requeue(got.tag, 1);
        }
    }
}

impl Channel {
    pub(super) fn new(session: Arc<Session>) -> Self {
        Self(Arc::new(Owner(session)))
    }

    pub(super) fn session(&self) -> &Session {
        &self.0.0
    }

    /// Creates a queue, or checks that the existing one of that name is the same. Returns the queue's name.
    pub async fn declare_queue(&self, queue: impl Into<Queue>) -> Result<String, Error> {
        match self.ask(queue.into().declaration()?).await? {
            Reply::Queue { name, .. } => Ok(name.to_text()),
            _ => unreachable!("a declaration gets its own reply"),
        }
    }

    /// Creates an exchange, or checks that the existing one of that name is the same.
    pub async fn declare_exchange(&self, exchange: Exchange) -> Result<(), Error> {
        self.ask(exchange.declaration()?).await.map(drop)
    }

    /// Binds the queue to the exchange, so that it gets the messages that match the key.
    pub async fn bind(&self, queue: &str, exchange: &str, key: &str) -> Result<(), Error> {
        self.bind_with(queue, exchange, key, &[]).await
    }

    /// Like [`bind`](Self::bind), with the arguments that a `headers` exchange matches.
    pub async fn bind_with(
        &self,
        queue: &str,
        exchange: &str,
        key: &str,
        arguments: &[(&str, Value)],
    ) -> Result<(), Error> {
        let binding = binding(Destination::Queue(queue_name(queue)?), exchange, key, arguments)?;
        self.ask(Request::Bind(binding)).await.map(drop)
    }

    /// Removes the binding that [`bind`](Self::bind) made, if there is one.
    pub async fn unbind(&self, queue: &str, exchange: &str, key: &str) -> Result<(), Error> {
        self.unbind_with(queue, exchange, key, &[]).await
    }

    /// Removes the binding that was made with this key and these arguments, if there is one.
    pub async fn unbind_with(
        &self,
        queue: &str,
        exchange: &str,
        key: &str,
        arguments: &[(&str, Value)],
    ) -> Result<(), Error> {
        let binding = binding(Destination::Queue(queue_name(queue)?), exchange, key, arguments)?;
        self.ask(Request::Unbind(binding)).await.map(drop)
    }

    /// Binds the exchange `destination` to the exchange `source`, so that it gets the messages that match the key.
    pub async fn bind_exchange(&self, destination: &str, source: &str, key: &str) -> Result<(), Error> {
        self.ask(Request::Bind(binding(Destination::Exchange(name(destination)?), source, key, &[])?)).await.map(drop)
    }

    /// Removes the binding that [`bind_exchange`](Self::bind_exchange) made, if there is one.
    pub async fn unbind_exchange(&self, destination: &str, source: &str, key: &str) -> Result<(), Error> {
        self.ask(Request::Unbind(binding(Destination::Exchange(name(destination)?), source, key, &[])?)).await.map(drop)
    }

    /// Removes the queue's ready messages, and returns their number.
    pub async fn purge(&self, queue: &str) -> Result<u64, Error> {
        self.ask(Request::Purge(queue_name(queue)?)).await.map(removed)
    }

    /// Deletes the queue, if there is one, and returns the number of ready messages that it had.
    pub async fn delete_queue(&self, queue: &str) -> Result<u64, Error> {
        let name = queue_name(queue)?;
        self.ask(Request::DeleteQueue { name, if_unused: false, if_empty: false }).await.map(removed)
    }

    /// Deletes the exchange, if there is one, with its bindings.
    pub async fn delete_exchange(&self, exchange: &str) -> Result<(), Error> {
        self.ask(Request::DeleteExchange { name: name(exchange)?, if_unused: false }).await.map(drop)
    }

    /// Returns the queue's counts, after this channel's earlier requests. This does not count as a use of the queue.
    pub async fn stats(&self, queue: &str) -> Result<QueueStats, Error> {
        let wanted = queue_name(queue)?;
        self.ask(Request::Barrier).await?;
        let Session { context, group, end, .. } = self.session();
        let found = tokio::select! {
            biased;
            (error, _) = end.wait(Option::clone) => return Err(error),
            found = look_at(context, *group, Subject::TheseQueues(vec![wanted.clone()])) => found,
        };
        let found = found.ok_or_else(|| Error::Closed("the broker has stopped".into()))?.queue_info(&wanted);
        let info = found.ok_or_else(|| Error::NotFound(format!("no queue '{}'", Name::from(queue))))?;
        Ok(QueueStats { ready: info.ready, delayed: info.delayed, unacked: info.unacked, consumers: info.consumers })
    }

    /// Publishes a message, and returns its confirm. The exchange `""` routes to the queue that the key names.
    ///
    /// This waits only while the broker is holding publishers back. If you publish many messages before awaiting their
    /// confirms, they share one sync to disk.
    pub async fn publish(&self, exchange: &str, key: &str, message: impl Into<Message>) -> Result<Confirm, Error> {
        let message = message.into();
        self.wait_to_publish().await?;
        let mut state = self.session().state();
        state.check_open()?;
        let record = message.record(self.session().context.settings.message_bytes_max, exchange, key, true)?;
        if exchange.is_empty() && is_reply_address(key.as_bytes()) {
            return Ok(state.reply(record));
        }
        Ok(state.publish(record))
    }

    /// Closes the channel for all its clones, and requeues its unsettled deliveries.
    ///
    /// `Ok` means that all of the channel's requests, acks included, are synced to disk.
    pub async fn close(&self) -> Result<(), Error> {
        self.session().close();
        let (error, is_in_order) = self.session().end.wait(Option::clone).await;
        if is_in_order { Ok(()) } else { Err(error) }
    }

    /// Claims a lease and returns its fencing token, unless another channel holds it.
    pub(crate) async fn claim(&self, name: Name) -> Result<Option<u64>, Error> {
        match self.ask(Request::Claim(name)).await? {
            Reply::Lease(epoch) => Ok(epoch),
            _ => unreachable!("a claim gets its own reply"),
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.session().error().is_some()
    }

    pub(crate) async fn ended(&self) {
        self.session().end.wait(|end| end.as_ref().map(drop)).await;
    }

    pub(super) async fn wait_to_publish(&self) -> Result<(), Error> {
        // A publisher that never has to wait must still let the actors run.
        tokio::task::consume_budget().await;
        let Session { context, publishes, requests, .. } = self.session();
        while context.alarms.reason().is_some() || !publishes.has_room() || !requests.has_room() {
            let may_publish = async {
                context.alarms.cleared().await;
                publishes.wait_for_room().await;
                requests.wait_for_room().await;
            };
            tokio::select! {
                biased;
                (error, _) = self.session().end.wait(Option::clone) => return Err(error),
                () = may_publish => {}
            }
        }
        Ok(())
    }

    pub(super) async fn ask(&self, request: Request) -> Result<Reply, Error> {
        let answer = self.session().state().ask(request)?;
        Awaited(self, answer).take().await
    }
}

fn binding(destination: Destination, source: &str, key: &str, fields: &[(&str, Value)]) -> Result<Box<Binding>, Error> {
    let (source, key) = (name(source)?, name(key)?);
    let arguments =
        fields.iter().try_fold(Table::default(), |table, (name, value)| value.set_in(table.view(), name))?;
    Ok(Box::new(Binding { source, destination, key, arguments }))
}

fn removed(reply: Reply) -> u64 {
    match reply {
        Reply::Removed(count) => count.into(),
        _ => unreachable!("a purge or a delete gets its own reply"),
    }
}
