//! Where a binding leads.

use crate::message::Table;
use crate::name::Name;
use crate::{QueueId, checkpoint};

/// A binding as its target knows it: the source, the key and the arguments.
pub type Bound = (Name, Name, Table);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Queue(QueueId),
    Exchange(Name),
}

impl From<Target> for checkpoint::Target {
    fn from(target: Target) -> Self {
        match target {
            Target::Queue(id) => Self::Queue(id),
            Target::Exchange(name) => Self::Exchange(name),
        }
    }
}

impl From<checkpoint::Target> for Target {
    fn from(target: checkpoint::Target) -> Self {
        match target {
            checkpoint::Target::Queue(id) => Self::Queue(id),
            checkpoint::Target::Exchange(name) => Self::Exchange(name),
        }
    }
}
