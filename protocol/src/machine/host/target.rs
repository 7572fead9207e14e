//! Where a binding leads.

use crate::QueueId;
use crate::amqp091::Table;
use crate::name::Name;
use rkyv::{Archive, Deserialize, Serialize};

/// A binding as its target knows it: the source, the key and the arguments.
pub(super) type Bound = (Name, Name, Table);

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[rkyv(derive(PartialEq, Eq, PartialOrd, Ord))]
pub(super) enum Target {
    Queue(QueueId),
    Exchange(Name),
}
