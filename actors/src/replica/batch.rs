//! What is proposed.

use crate::runtime::Guard;
use lockstep_protocol::archive::Encode;
use lockstep_protocol::log::{Command, put_command};

/// Records for the log. They are applied once, whole, and in the order in which they were submitted.
#[derive(Default)]
pub(crate) struct Batch {
    pub parts: Vec<Vec<u8>>,
    /// Dropped when the records have been applied, or never will be by this incarnation.
    pub guards: Vec<Guard>,
    /// Nothing is held up by it, so it is not worth a sync of its own.
    pub can_wait: bool,
    /// The latest format version that any of its commands needs.
    pub version: u32,
}

impl Batch {
    pub fn of(command: impl Into<Command>) -> Self {
        Self::of_all([command])
    }

    pub fn of_records(records: Vec<u8>) -> Self {
        Self { parts: vec![records], ..Self::default() }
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

    pub fn bytes(&self) -> usize {
        self.parts.iter().map(Vec::len).sum()
    }
}
