//! What a queue does with a message other than deliver it. Each is counted, and the first is logged.

use super::Reason;
use crate::kinds::kinds;

kinds! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
    pub enum Fate {
        DeadLettered(Reason) = 1,
        /// The queue has no dead-letter exchange.
        Dropped(Reason) = 2,
        /// A dead letter was dropped, since its exchange is missing, or led to no queue or to a full one.
        NotTaken = 3,
        /// The queue was full, or is a mirror's copy.
        Refused = 4,
        /// A dead letter that nothing took waits in its queue.
        Kept = 5,
        /// A message that fell due in a delaying exchange waits for room.
        Overdue = 6,
    }
}

impl Fate {
    /// What happened and why, as the API and the metrics name them.
    pub fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::DeadLettered(reason) => ("dead_lettered", reason.word()),
            Self::Dropped(reason) => ("dropped", reason.word()),
            Self::NotTaken => ("dropped", "dead_letter_not_taken"),
            Self::Refused => ("refused", "full"),
            Self::Kept => ("kept", "dead_letter_not_taken"),
            Self::Overdue => ("kept", "full"),
        }
    }
}

/// The text that follows the queue's name in a log line.
impl std::fmt::Display for Fate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let reason = self.words().1;
        match self {
            Self::DeadLettered(_) => write!(f, "has dead-lettered a message ({reason})"),
            Self::Dropped(_) => write!(f, "has dropped a message ({reason}), since it has no dead-letter exchange"),
            Self::NotTaken => write!(
                f,
                "has dropped a dead letter: its dead-letter exchange is missing, \
                 or leads to no queue, to a full one or round a cycle"
            ),
            Self::Refused => write!(f, "has refused a message, since it is full or is a mirror's copy"),
            Self::Kept => {
                write!(f, "keeps a dead letter until its dead-letter exchange exists and leads to queues with room")
            }
            Self::Overdue => write!(f, "is full, so a delayed message that has fallen due waits for room"),
        }
    }
}
