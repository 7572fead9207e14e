//! A link's two ends, and what can go wrong at one.

use crate::client::Failure;
use lockstep_protocol::Name;
use lockstep_protocol::wire::amqp091::Method;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Side {
    Source,
    Destination,
}

#[derive(Debug, thiserror::Error)]
#[error("at the {}: {failure}", if *.side == Side::Source { "source" } else { "destination" })]
pub(super) struct Trouble {
    pub side: Side,
    pub failure: Failure,
}

pub(super) trait At<T> {
    fn at(self, side: Side) -> Result<T, Trouble>;
}

pub(super) enum Ending {
    Superseded,
    /// A source that is to be drained has nothing more to give, as far as its consumer can tell.
    Idle,
    /// Its quota has been moved.
    Finished,
}

/// Where one end is.
pub(super) struct Site {
    /// Without its login.
    pub uri: String,
    /// Empty if it is not Lockstep.
    pub cluster_id: String,
    pub cluster_name: String,
    pub virtual_host: Name,
    pub user: Name,
}

impl Site {
    /// RabbitMQ's clusters are told apart by their names alone.
    pub fn is_same_host(&self, other: &Self) -> bool {
        (&self.cluster_id, &self.cluster_name, &self.virtual_host)
            == (&other.cluster_id, &other.cluster_name, &other.virtual_host)
    }
}

pub(super) fn unexpected(method: &Method) -> Failure {
    format!("the broker sent {} out of turn", method.name()).into()
}
