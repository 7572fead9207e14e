//! What a migration or a load test tells its user as it goes, on a terminal or through the API.

use serde_json::Value;

#[derive(serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Update {
    Line(String),
    Warning(String),
    /// A step begins that has this many messages to move.
    Total(u64),
    /// This many more have been moved.
    Advance(u64),
    Summary(Value),
}

/// Takes each update. Its error ends the work.
pub(crate) type Listener<'a> = &'a mut (dyn FnMut(Update) -> std::io::Result<()> + Send);
