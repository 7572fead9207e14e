//! Handles: a client of the channel actors that is in the same process, with no frames in between.

mod channel;
mod confirm;
mod consumer;
mod declarations;
mod error;
mod message;
mod session;
mod subscription;
mod transaction;
mod value;

pub use channel::Channel;
pub use confirm::Confirm;
pub use consumer::{Consumer, Delivery};
pub use declarations::{Exchange, Queue, QueueStats, Subscribe};
pub use error::Error;
pub use message::Message;
pub(crate) use session::Sessions;
pub use subscription::Subscription;
pub use transaction::Transaction;
pub use value::{Value, fields_of, table_of};

use crate::context::{Context, Directory};
use crate::replication::Replica;
use lockstep_protocol::Name;
use ractor::ActorCell;
use std::sync::Arc;

pub(crate) const VIRTUAL_HOST: &str = "/";

/// Opens channels on a node, for as long as that runs.
#[derive(Clone)]
pub struct Opener {
    pub(crate) context: Arc<Context>,
    /// The actor with which the channels end.
    pub(crate) root: ActorCell,
    pub(crate) is_plugin: bool,
    pub(crate) virtual_host: Name,
}

impl Opener {
    /// Waits until the node serves.
    pub async fn channel(&self) -> Result<Channel, Error> {
        Ok(Channel::new(session::Session::open(self, self.replica().await?)))
    }

    pub(crate) async fn replica(&self) -> Result<Arc<Replica>, Error> {
        let serving = |directory: &Directory| {
            if directory.is_stopping {
                return Some(Err(Error::Closed("the broker has been shut down".into())));
            }
            let Some(group) = directory.registry.as_ref()?.group_of(&self.virtual_host) else {
                return Some(Err(Error::NotFound(format!(
                    "the virtual host '{}' has been deleted",
                    self.virtual_host
                ))));
            };
            directory.replicas.get(&group).filter(|replica| replica.is_serving()).cloned().map(Ok)
        };
        tokio::select! {
            biased;
            error = self.context.failure.wait(Option::clone) => Err(Error::Closed(error.to_string())),
            replica = self.context.directory.wait(serving) => replica,
        }
    }
}

/// AMQP would cut a longer one short, and so name something else.
fn short<'a>(what: &str, text: &'a (impl AsRef<[u8]> + ?Sized)) -> Result<&'a [u8], Error> {
    match text.as_ref().len() {
        0..=255 => Ok(text.as_ref()),
        length => Err(Error::Invalid(format!("{what} is {length} bytes long, and the limit is 255"))),
    }
}

fn name(text: &str) -> Result<Name, Error> {
    short("a name", text).map(Name::from)
}
