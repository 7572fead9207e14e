//! `lockstep top`.

use super::output::{self, cell, rows};
use super::topology::{QUEUE_COLUMNS, add_ages};
use super::{Client, Done};
use hyper::Method;
use serde_json::{Value, json};
use std::io::{Write, stdout};
use std::time::Duration;

const FINDINGS_SHOWN_MAX: usize = 3;

#[derive(clap::Args)]
pub(in crate::cli) struct Top {
    /// The heading of the column to sort by, such as in/s or oldest-s
    #[arg(long, value_name = "HEADING", default_value = "ready")]
    sort: String,
    /// Only the queues with this in their names
    #[arg(long, value_name = "TEXT", default_value = "")]
    filter: String,
    /// The seconds between two screens
    #[arg(long, value_name = "SECONDS", default_value_t = 2, value_parser = clap::value_parser!(u64).range(1..=3600))]
    interval: u64,
    /// Stop after so many screens [default: at Ctrl-C, or after one if the output is no terminal]
    #[arg(long, short = 'n', value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
}

pub(super) fn run(client: &Client, Top { sort, filter, interval, count }: Top) -> Done {
    let (terminal, (heading, pointer)) = (console::Term::stdout(), output::column_named(&sort, &QUEUE_COLUMNS)?);
    let field = pointer[1..].replace('/', ".").replace("oldest_message_seconds", "oldest_message_age");
    let is_number = !["VHOST", "NAME", "TYPE", "POLICY"].contains(&heading);
    for screen in 0..count.unwrap_or(if terminal.is_term() { u64::MAX } else { 1 }) {
        if screen > 0 {
            client.hang_up();
            std::thread::sleep(Duration::from_secs(interval));
        }
        let room = usize::from(terminal.size().0).saturating_sub(FINDINGS_SHOWN_MAX + 5).clamp(1, 500);
        let query = format!(
            "page=1&page_size={room}&sort={field}&sort_reverse={is_number}&name={}",
            crate::client::api::encoded(&filter)
        );
        let (overview, findings) = (client.get(&["overview"])?, client.get(&["findings"])?);
        let mut queues = client.call(Method::GET, &client.everywhere("queues"), &query, Value::Null)?["items"].take();
        add_ages(&mut queues);
        if client.wants_json {
            writeln!(stdout(), "{}", json!({ "overview": overview, "findings": findings, "queues": queues }))?;
            continue;
        } else if terminal.is_term() {
            terminal.clear_screen()?;
        }
        summarise(&overview, &findings)?;
        output::table(&queues, &QUEUE_COLUMNS)?;
    }
    Ok(())
}

fn summarise(overview: &Value, findings: &Value) -> Done {
    let pointers = [
        "/cluster_name",
        "/object_totals/connections",
        "/object_totals/queues",
        "/queue_totals/messages",
        "/message_stats/publish_details/rate",
        "/message_stats/deliver_details/rate",
    ];
    let [name, connections, queues, messages, published, delivered] =
        pointers.map(|it| overview.pointer(it).map_or("-".into(), cell));
    let count = rows(findings).count();
    writeln!(
        stdout(),
        "{name}: {connections} connections, {queues} queues, {messages} messages, {published} in and {delivered} out a second, {count} findings"
    )?;
    for finding in rows(findings).take(FINDINGS_SHOWN_MAX) {
        writeln!(
            stdout(),
            "{}: {}: {}",
            cell(&finding["severity"]),
            super::status::place_of(finding),
            cell(&finding["cause"])
        )?;
    }
    Ok(writeln!(stdout())?)
}
