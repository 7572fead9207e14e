//! `lockstep browse` and `lockstep redrive`.

use super::{CliError, Client, Done, client::encoded, output};
use crate::text::messages;
use hyper::Method;
use serde_json::{Value, json};

/// The most messages that the API takes at once.
const PAGE_MAX: u64 = 1000;

/// How much of a body a table shows.
const SHOWN_BYTES: u64 = 60;

#[derive(clap::Args)]
pub(in crate::cli) struct Browse {
    queue: String,
    /// A dead one waits for its dead-letter exchange [default: all, in this order]
    #[arg(long, value_parser = ["ready", "delayed", "unacked", "dead"])]
    state: Option<String>,
    /// How many to pass over
    #[arg(long, default_value_t = 0)]
    offset: u64,
    /// For a stream: first, last, an offset, an age such as 1h, or @ and the seconds since 1970
    #[arg(long, value_name = "WHERE", conflicts_with_all = ["state", "offset"])]
    from: Option<String>,
    /// How many to show
    #[arg(long, short = 'n', default_value_t = 20)]
    count: u64,
}

#[derive(clap::Args)]
pub(in crate::cli) struct Redrive {
    queue: String,
    /// As `browse` shows them. Either all of them go, or none
    #[arg(value_name = "ID", required_unless_present = "all")]
    ids: Vec<String>,
    /// All that are in the state now, up to 1,000 at a time
    #[arg(long, conflicts_with = "ids")]
    all: bool,
    /// For --all
    #[arg(long, default_value = "ready", value_parser = ["ready", "delayed", "dead"])]
    state: String,
    /// The queue that they go to [default: for each, the one that it was dead-lettered from]
    #[arg(long, value_name = "QUEUE")]
    to: Option<String>,
    /// Delete them instead
    #[arg(long, conflicts_with = "to")]
    delete: bool,
}

fn page(client: &Client, queue: &str, query: &str) -> Result<Vec<Value>, CliError> {
    let path = ["queues", client.home(), queue, "messages"];
    Ok(serde_json::from_value(client.call(Method::GET, &path, query, Value::Null)?)?)
}

pub(super) fn list(client: &Client, Browse { queue, state, offset, from, count }: Browse) -> Done {
    let mut filter = state.map_or(String::new(), |state| format!("&state={state}"));
    filter.extend((!client.wants_json).then(|| format!("&truncate={SHOWN_BYTES}")));
    let mut rows = Vec::new();
    let next_offset = |rows: &[Value]| Some(rows.last()?["offset"].as_u64()? + 1);
    while let left @ 1.. = count - rows.len() as u64 {
        let place = match next_offset(&rows).map(|offset| offset.to_string()).or(from.clone()) {
            Some(from) => format!("from={}", encoded(&from)),
            None => format!("offset={}", offset.saturating_add(rows.len() as u64)),
        };
        let query = format!("{place}&count={}{filter}", left.min(PAGE_MAX));
        match page(client, &queue, &query)? {
            more if more.is_empty() => break,
            more => rows.extend(more),
        }
    }
    let columns = [
        ("ID", "/id"),
        ("STATE", "/state"),
        ("DUE IN MS", "/due_in"),
        ("RETURNS", "/returns"),
        ("FROM", "/dead_lettered_from"),
        ("GROUP", "/properties/headers/x-group-id"),
        ("ROUTING KEY", "/routing_key"),
        ("BYTES", "/payload_bytes"),
        ("BODY", "/payload"),
    ];
    if rows.is_empty() && !client.wants_json {
        eprintln!("There are no such messages.");
        return Ok(());
    }
    let is_full = count > 0 && rows.len() as u64 == count;
    let (columns, next) = match next_offset(&rows) {
        Some(next) => (
            [&[("OFFSET", "/offset"), ("APPENDED AT MS", "/appended_at")], &columns[6..]].concat(),
            format!("--from {next}"),
        ),
        None => (columns.into(), format!("--offset {}", offset.saturating_add(count))),
    };
    client.show(&rows.into(), &columns)?;
    if is_full && !client.wants_json {
        eprintln!("There may be more: go on with {next}.");
    }
    Ok(())
}

pub(super) fn redrive(client: &Client, Redrive { queue, ids, all, state, to, delete }: Redrive) -> Done {
    let path = ["queues", client.home(), &queue, "messages", if delete { "delete" } else { "redrive" }];
    let (key, verb) = if delete { ("deleted", "Deleted") } else { ("moved", "Moved") };
    let change = |ids: Value| -> Result<u64, CliError> {
        Ok(client.post(&path, json!({ "ids": ids, "to": to }))?[key].as_u64().unwrap_or(0))
    };
    let mut done = if all { 0 } else { change(ids.into())? };
    // The messages are counted first, since a moved one may be dead-lettered again and come back.
    let counted_in = if state == "dead" { "messages_dlx".into() } else { format!("messages_{state}") };
    let total = if all { client.get(&path[..3])?[counted_in].as_u64().unwrap_or(0) } else { 0 };
    while done < total {
        let query = format!("state={state}&truncate=0&count={}", PAGE_MAX.min(total - done));
        let next = page(client, &queue, &query).and_then(|rows| match rows.is_empty() {
            true => Ok(0),
            false => change(rows.iter().map(|row| row["id"].clone()).collect()),
        });
        let progress =
            if done == 0 { String::new() } else { format!("{key} {}, but not the next batch: ", messages(done)) };
        match next.map_err(|error| format!("{progress}{error}"))? {
            0 => break,
            count => done += count,
        }
    }
    match client.wants_json {
        true => output::json(&json!({ key: done })),
        false => client.report(format!("{verb} {}.", messages(done))),
    }
}
