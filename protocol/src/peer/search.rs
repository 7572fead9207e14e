//! An operator's search through a queue or a stream, and what it finds.

use super::Shown;
use crate::Name;
use crate::log::{Selector, Serial};
use crate::machine::MessageState;
use crate::reading::Start;
use rkyv::{Archive, Deserialize, Serialize};

#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub struct Search {
    pub queue: Name,
    /// Which of a queue's messages to look at, in this order.
    pub states: Vec<MessageState>,
    /// Where to begin in a stream.
    pub start: Option<Start>,
    pub criteria: Criteria,
    /// How many of the matches are passed over, and how many of those after them are sent. All are counted.
    pub offset: u64,
    pub count: u64,
}

/// What a message has to have. Whatever is left out matches any message.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Criteria {
    /// The broker's own id of the message.
    pub serial: Option<Serial>,
    /// Its message id, its correlation id, or the broker's id.
    pub id: Option<String>,
    /// Headers, each with its value as text if that matters.
    pub headers: Vec<(Name, Option<String>)>,
    /// Text in its body, in any case.
    pub text: Option<String>,
    pub selector: Option<Selector>,
    /// The queue in which it last died, and the reason.
    pub died_in: Option<Name>,
    pub reason: Option<Name>,
    pub returns_min: u32,
    /// The last log entry whose messages count.
    pub index_max: Option<u64>,
}

/// What one stretch of a search has found.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default)]
pub struct Found {
    /// The log entry as of which the queue is searched.
    pub index: u64,
    /// How many messages have been looked at so far, and how many there are.
    pub scanned: u64,
    pub total: u64,
    pub matched: u64,
    pub shown: Vec<Shown>,
    /// The dead letters among the stretch's matches: the queue in which they died, the reason, and their number.
    pub deaths: Vec<(Name, Name, u64)>,
}
