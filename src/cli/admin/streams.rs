//! `lockstep streams`.

use super::{Client, Done, output};
use clap::Subcommand;
use serde_json::{Value, json};

#[derive(Subcommand)]
pub(in crate::cli) enum Streams {
    /// List them, which is the default
    List,
    /// Show a stream's readers and stored offsets, with their lags
    Show { stream: String },
    /// Store an offset under a name. A reader of that name starts with the message after it
    SetOffset { stream: String, name: String, offset: u64 },
    /// Forget the offset that is stored under a name
    DeleteOffset { stream: String, name: String },
}

const COLUMNS: [output::Column; 8] = [
    ("VHOST", "/vhost"),
    ("NAME", "/name"),
    ("MESSAGES", "/messages"),
    ("BYTES", "/stream_bytes"),
    ("FIRST", "/first_offset"),
    ("LAST", "/last_offset"),
    ("READERS", "/consumers"),
    ("LAG", "/offset_lag"),
];

pub(super) fn run(client: &Client, action: Option<Streams>) -> Done {
    match action.unwrap_or(Streams::List) {
        Streams::List => {
            let queues = client.get(&client.everywhere("queues"))?;
            client.show(&output::rows(&queues).filter(|queue| queue["type"] == "stream").cloned().collect(), &COLUMNS)
        }
        Streams::Show { stream: name } => match client.get(&["queues", client.home(), &name])? {
            queue if queue["type"] != "stream" => Err(format!("queue '{name}' is not a stream").into()),
            stream if client.wants_json => output::json(&stream),
            stream => show(client, &stream),
        },
        Streams::SetOffset { stream, name, offset } => {
            client.put(&["queues", client.home(), &stream, "offsets", &name], json!({ "offset": offset }))?;
            client.report(format!("Stored offset {offset} for '{name}'."))
        }
        Streams::DeleteOffset { stream, name } => {
            client.delete(&["queues", client.home(), &stream, "offsets", &name])?;
            client.report(format!("No offset is stored for '{name}' now."))
        }
    }
}

fn show(client: &Client, stream: &Value) -> Done {
    output::table(stream, &COLUMNS)?;
    let readers = [
        ("READER", "/consumer_tag"),
        ("NAME", "/reader_name"),
        ("CONNECTION", "/channel_details/connection_name"),
        ("ACTIVE", "/active"),
        ("NEXT OFFSET", "/offset"),
        ("LAG", "/offset_lag"),
    ];
    let offsets = [("STORED FOR", "/name"), ("OFFSET", "/offset"), ("LAG", "/offset_lag")];
    let producers = [("PRODUCER", "/name"), ("LAST ID", "/sequence")];
    let tables = [("consumer_details", &readers[..]), ("stored_offsets", &offsets), ("producers", &producers)];
    let mut filled = tables.into_iter().filter(|(key, _)| output::rows(&stream[key]).next().is_some());
    filled.try_for_each(|(key, columns)| client.report("").and_then(|()| output::table(&stream[key], columns)))
}
