//! A link's source and destination, and the ways in which a session between them ends.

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
pub(super) struct SideError {
    pub side: Side,
    pub failure: Failure,
}

pub(super) trait At<T> {
    fn at(self, side: Side) -> Result<T, SideError>;
}

impl<T, E: Into<Failure>> At<T> for Result<T, E> {
    fn at(self, side: Side) -> Result<T, SideError> {
        self.map_err(|failure| SideError { side, failure: failure.into() })
    }
}

pub(super) enum Ending {
    Superseded,
    /// A source that is being drained looks empty to its consumer.
    Idle,
    /// The link has moved its quota of messages.
    Finished,
}

/// The broker and virtual host at one end of a link.
pub(super) struct Site {
    /// The URI without its login.
    pub uri: String,
    /// The cluster's id, which is empty if the broker is not Lockstep.
    pub cluster_id: String,
    pub cluster_name: String,
    pub virtual_host: Name,
    pub user: Name,
}

impl Site {
    /// Whether both are one virtual host. RabbitMQ's clusters are told apart by their names alone.
    pub fn is_same_host(&self, other: &Self) -> bool {
        (&self.cluster_id, &self.cluster_name, &self.virtual_host)
            == (&other.cluster_id, &other.cluster_name, &other.virtual_host)
    }
}

pub(super) fn unexpected(method: &Method) -> Failure {
    format!("the broker sent {} out of turn", method.name()).into()
}

pub(super) fn unexpected_content() -> Failure {
    "the broker sent content out of turn".into()
}
