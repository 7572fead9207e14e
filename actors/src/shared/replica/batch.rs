//! A batch of records to propose, and its order among the other batches.

use crate::runtime::{Budget, Guard, Permit};
use lockstep_protocol::ConnectionId;
use lockstep_protocol::archive::Encode;
use lockstep_protocol::log::{Command, put_command};

/// Records for the log. They are applied once, and in turn with the others of their [`Order`].
#[derive(Default)]
pub(crate) struct Batch {
    pub parts: Vec<Vec<u8>>,
    /// The guards are dropped when the records have been applied, or never will be by this incarnation.
    pub guards: Vec<Guard>,
    /// Permits of the publishers' budget. They are dropped like the guards, or sooner if the records are deferred.
    pub permits: Vec<Permit>,
    pub order: Order,
    /// Nothing is held up by the batch, so it is not worth a sync of its own.
    pub can_wait: bool,
    /// The latest format version that any of its commands needs.
    pub version: u32,
}

/// The records behind which a batch has to stay if the machine defers them. It has to match what the machine sees.
#[derive(Clone, Default)]
pub(crate) enum Order {
    /// A client's connection, with the budget that is charged for what is deferred.
    Client(ConnectionId, Budget),
    #[default]
    Operator,
    DeadLetters,
    /// Behind nothing. This is for what is never deferred, such as credit, a scan's matches and an empty batch.
    Free,
    /// Behind all other records. This is for a batch that has only guards.
    BehindAll,
}

impl Order {
    pub fn connection(&self) -> Option<ConnectionId> {
        match self {
            Self::Client(connection, _) => Some(*connection),
            Self::Operator => Some(ConnectionId::OPERATOR),
            Self::DeadLetters => Some(ConnectionId::DEAD_LETTERS),
            Self::Free | Self::BehindAll => None,
        }
    }
}

impl Batch {
    pub fn of(command: impl Into<Command>) -> Self {
        Self::of_all([command])
    }

    pub fn of_records(records: Vec<u8>) -> Self {
        Self { parts: vec![records], ..Self::default() }
    }

    /// Records that count against the budget that publishers share.
    pub fn charged(records: Vec<u8>, publishes: &Budget) -> Self {
        let permits = vec![publishes.take(records.len())];
        Self { permits, ..Self::of_records(records) }
    }

    pub fn of_all<C: Into<Command>>(commands: impl IntoIterator<Item = C>) -> Self {
        let (mut records, mut version) = (Vec::new(), 0);
        for command in commands.into_iter().map(Into::<Command>::into) {
            version = command.version().max(version);
            put_command(&mut records, command);
        }
        Self { version, ..Self::of_records(records) }
    }

    pub fn guarded(mut self, guard: impl Send + 'static) -> Self {
        self.guards.push(Box::new(guard));
        self
    }

    pub fn in_order(self, order: Order) -> Self {
        Self { order, ..self }
    }
}
