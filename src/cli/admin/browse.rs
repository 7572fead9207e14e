//! `lockstep browse` and `lockstep redrive`.

use super::output::{self, Column, add_seconds, cell, since};
use super::{CliError, Client, Done};
use crate::text::messages;
use serde_json::{Value, json};
use std::io::{Write, stdout};

/// How much of a body a table shows.
const SHOWN_BYTES: u64 = 60;

const CONTENT: [Column; 3] = [("ROUTING KEY", "/routing_key"), ("BYTES", "/payload_bytes"), ("BODY", "/payload")];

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
    /// How many to show [default: 20, or all with --json-lines]
    #[arg(long, short = 'n')]
    count: Option<u64>,
    /// Write each whole message as a line of JSON, which `publish --json-lines` reads
    #[arg(long)]
    json_lines: bool,
    /// Only count them, and the dead letters among them by the queue in which they died and the reason
    #[arg(long, conflicts_with_all = ["json_lines", "count", "offset"])]
    summary: bool,
    #[command(flatten)]
    criteria: Criteria,
}

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Search")]
struct Criteria {
    /// Only those with this message id or correlation id
    #[arg(long, value_name = "ID")]
    id: Option<String>,
    /// Only those with this header, and this value if one is given. It can be repeated
    #[arg(long, value_name = "KEY[=VALUE]")]
    header: Vec<String>,
    /// Only those with this text in their bodies, in any case
    #[arg(long)]
    text: Option<String>,
    /// Only those that match this selector, such as "region = 'EU' AND total > 100"
    #[arg(long)]
    selector: Option<String>,
    /// Only the dead letters from this queue
    #[arg(long, value_name = "QUEUE")]
    died_in: Option<String>,
    /// Only those that died for this reason
    #[arg(long, value_parser = ["rejected", "expired", "maxlen", "delivery_limit"])]
    reason: Option<String>,
    /// Only those that have come back at least so many times
    #[arg(long, value_name = "COUNT")]
    returns: Option<u32>,
}

#[derive(clap::Args)]
pub(in crate::cli) struct Redrive {
    queue: String,
    /// As `browse` shows them. Either all of them go, or none
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// All that are in the state now and match the search. Those that cannot go stay, and are named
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
    #[command(flatten)]
    criteria: Criteria,
}

impl Criteria {
    /// Runs the search, and returns its summary unless `take` has ended it by returning false.
    fn search(
        self,
        client: &Client,
        (queue, doing): (&str, &'static str),
        more: Value,
        mut take: impl FnMut(Value) -> Result<bool, CliError>,
    ) -> Result<Value, CliError> {
        let Self { id, header, text, selector, died_in, reason, returns } = self;
        let header =
            header.iter().map(|it| it.split_once('=').map_or((&**it, None), |(key, value)| (key, Some(value))));
        let criteria = json!({
            "id": id, "headers": Value::from_iter(header), "text": text, "selector": selector, "died_in": died_in,
            "reason": reason, "returns_min": returns,
        });
        let (bar, mut last) = (output::bar(doing, "{human_pos}/{human_len} messages, {msg} found", 0), Value::Null);
        let path = ["queues", client.home(), queue, "messages", "search"];
        let followed = client.follow(&path, &crate::json::joined(criteria, more), |mut line| {
            if let Some(progress) = line.get("progress") {
                let [scanned, total] = ["scanned", "total"].map(|key| progress[key].as_u64().unwrap_or(0));
                bar.set_length(total);
                bar.set_position(scanned);
                bar.set_message(cell(&progress["matched"]));
            } else if let Some(message) = line.get_mut("message") {
                return take(message.take());
            } else {
                last = line;
            }
            Ok(last.is_null())
        });
        bar.finish_and_clear();
        followed?;
        let done = ["moved", "deleted"]
            .iter()
            .find_map(|key| Some(format!(", having {key} {}", messages(last["summary"][key].as_u64()?))));
        match last.get("error") {
            Some(error) => Err(format!("the search has stopped{}: {}", done.unwrap_or_default(), cell(error)).into()),
            None => Ok(last["summary"].take()),
        }
    }
}

pub(super) fn list(
    client: &Client,
    Browse { queue, state, offset, from, count, json_lines, summary, criteria }: Browse,
) -> Done {
    let count = count.unwrap_or(if json_lines { i64::MAX as u64 } else { 20 }).min(i64::MAX as u64);
    let truncate = (!client.wants_json && !json_lines).then_some(SHOWN_BYTES);
    let (mut rows, mut left, place) = (Vec::new(), if summary { 0 } else { count }, (&*queue, "Searching"));
    let mut search = json!({ "state": state, "from": from, "offset": offset.min(i64::MAX as u64), "count": left, "truncate": truncate });
    // Without criteria the first messages of a stream are passed over by their offsets, which needs no reading.
    if offset > 0
        && criteria == Criteria::default()
        && let Some(first) = client.get(&["queues", client.home(), &queue])?["first_offset"].as_u64()
    {
        (search["from"], search["offset"]) = (first.saturating_add(offset).to_string().into(), 0.into());
    }
    let totals = criteria.search(client, place, search, |message| {
        if json_lines {
            writeln!(stdout(), "{message}")?
        } else {
            rows.push(message)
        }
        left -= 1;
        Ok(left > 0)
    })?;
    if summary {
        client.report(format!(
            "{} of {} match.",
            totals["matched"],
            messages(totals["total"].as_u64().unwrap_or(0))
        ))?;
        return match client.wants_json {
            true => output::json(&totals),
            false if totals["deaths"] == json!([]) => Ok(()),
            false => output::table(
                &totals["deaths"],
                &[("DIED IN", "/queue"), ("REASON", "/reason"), ("MESSAGES", "/count")],
            ),
        };
    } else if json_lines {
        return Ok(());
    } else if client.wants_json {
        return output::json(&rows.into());
    }
    let Some(last) = rows.last() else {
        eprintln!("There are no such messages.");
        return Ok(());
    };
    let next = last["offset"]
        .as_u64()
        .map_or(format!("--offset {}", offset.saturating_add(count)), |it| format!("--from {}", it + 1));
    print(rows.into())?;
    if left == 0 {
        eprintln!("There may be more: go on with {next}.");
    }
    Ok(())
}

/// Prints a table, with the columns on holders and deaths only if some message has one.
fn print(mut rows: Value) -> Done {
    add_seconds(&mut rows, "held_for", |row| since(&row["held_since"]));
    add_seconds(&mut rows, "dead_for", |row| since(&row["died_at"]));
    let has = |key: &str| output::rows(&rows).any(|row| !row[key].is_null());
    let of_queue = [
        ("ID", "/id"),
        ("STATE", "/state"),
        ("DUE IN MS", "/due_in"),
        ("RETURNS", "/returns"),
        ("FROM", "/dead_lettered_from"),
    ];
    let parts: [(bool, &[Column]); 6] = [
        (has("offset"), &[("OFFSET", "/offset"), ("APPENDED AT MS", "/appended_at")]),
        (has("id"), &of_queue),
        (has("dead_lettered_from"), &[("REASON", "/death_reason"), ("DIED S AGO", "/dead_for")]),
        (has("holder"), &[("HELD BY", "/holder/name"), ("TAG", "/holder/consumer_tag"), ("HELD FOR S", "/held_for")]),
        (has("id"), &[("GROUP", "/properties/headers/x-group-id")]),
        (true, &CONTENT),
    ];
    output::table(
        &rows,
        &Vec::from_iter(parts.iter().filter(|(is_shown, _)| *is_shown).flat_map(|(_, it)| it.iter().copied())),
    )
}

pub(super) fn redrive(client: &Client, Redrive { queue, ids, all, state, to, delete, criteria }: Redrive) -> Done {
    let (action, key, verb) = if delete { ("delete", "deleted", "Deleted") } else { ("redrive", "moved", "Moved") };
    let outcome = match all {
        true => {
            let search = json!({ "state": state, "action": action, "to": to });
            criteria.search(client, (&queue, if delete { "Deleting" } else { "Moving" }), search, |_| Ok(true))?
        }
        false if criteria != Criteria::default() || ids.is_empty() => {
            return Err("give either ids, or --all with or without a search".into());
        }
        false => {
            client.post(&["queues", client.home(), &queue, "messages", action], json!({ "ids": ids, "to": to }))?
        }
    };
    let done = outcome[key].as_u64().unwrap_or(0);
    match client.wants_json {
        true => output::json(&json!({ key: done }))?,
        false => client.report(format!("{verb} {}.", messages(done)))?,
    }
    if let Some(gone @ 1..) = outcome["gone"].as_u64() {
        eprintln!("Consumers or expiry took {} first.", messages(gone));
    }
    let left = output::rows(&outcome["left"]).map(|it| {
        let bound_for = it["queue"].as_str().map_or(String::new(), |_| format!(" for queue '{}'", cell(&it["queue"])));
        format!("\n  {}{bound_for}: {}", messages(it["count"].as_u64().unwrap_or(0)), cell(&it["cause"]))
    });
    match String::from_iter(left) {
        lines if lines.is_empty() => Ok(()),
        lines => Err(format!("these stay in queue '{queue}':{lines}").into()),
    }
}
