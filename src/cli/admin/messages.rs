//! `lockstep publish`, `lockstep consume` and `lockstep purge`.

use super::{Client, Done, POLL_INTERVAL, output, pair};
use crate::input::Object;
use crate::text::messages;
use base64::prelude::{BASE64_STANDARD, Engine};
use encoding_rs_io::DecodeReaderBytesBuilder;
use lockstep_protocol::Name;
use lockstep_protocol::limits::{MEMBERS_MAX, MESSAGE_BYTES_MAX};
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, IsTerminal, Read, Write, stdout};
use std::os::unix::fs::FileTypeExt;

/// The most messages that one get returns.
const PEEK_MAX: u64 = 1000;
const SETTLE_TRIES: usize = 2 * MEMBERS_MAX;

#[derive(clap::Args)]
pub(in crate::cli) struct Publish {
    /// The routing key, which for the default exchange is the queue
    #[arg(required_unless_present = "json_lines")]
    key: Option<String>,
    /// [default: standard input]
    body: Option<String>,
    /// Publish each line of standard input, as `consume --json` writes them. Without a KEY, each goes to its own exchange
    #[arg(long, conflicts_with_all = ["body", "header", "property"])]
    json_lines: bool,
    /// [default: the default exchange]
    #[arg(long, value_name = "NAME")]
    exchange: Option<String>,
    /// It can be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    header: Vec<(String, Value)>,
    /// Such as content_type=text/plain or priority=5. It can be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = property)]
    property: Vec<(String, Value)>,
}

#[derive(clap::Args)]
pub(in crate::cli) struct Consume {
    queue: String,
    /// Stop after so many [default: when the queue is empty]
    #[arg(long, short = 'n')]
    count: Option<u64>,
    /// Wait for more when the queue is empty
    #[arg(long, short, conflicts_with = "requeue")]
    follow: bool,
    /// Put them back, which counts as a delivery. It shows at most 1,000
    #[arg(long)]
    requeue: bool,
}

#[derive(clap::Args)]
pub(in crate::cli) struct Purge {
    queue: String,
    /// Also if dead letters wait in it for their exchange
    #[arg(long)]
    force: bool,
}

/// Parses `KEY=VALUE` with the value as a string, since the API takes numbers as strings too.
fn property(text: &str) -> Result<(String, Value), &'static str> {
    text.split_once('=').map(|(key, value)| (key.trim().replace('-', "_"), value.into())).ok_or("expected KEY=VALUE")
}

pub(super) fn publish(client: &Client, Publish { key, body, json_lines, exchange, header, property }: Publish) -> Done {
    if json_lines {
        return publish_lines(client, exchange.or(key.as_ref().map(|_| String::new())), key);
    }
    let body =
        body.map_or_else(|| crate::text::read_bytes("/dev/stdin".as_ref(), MESSAGE_BYTES_MAX), |text| Ok(text.into()))?;
    let headers = (!header.is_empty()).then(|| ("headers".into(), Value::from_iter(header)));
    let properties: Value = [("delivery_mode".into(), 2.into())].into_iter().chain(property).chain(headers).collect();
    let message = json!({ "routing_key": key, "properties": properties, "payload": BASE64_STANDARD.encode(body), "payload_encoding": "base64" });
    send(client, &exchange.unwrap_or_default(), message)?;
    if client.wants_json { output::json(&json!({ "routed": true })) } else { client.report("Published.") }
}

fn send(client: &Client, exchange: &str, message: Value) -> Done {
    let (key, exchange) = (message["routing_key"].clone(), if exchange.is_empty() { "amq.default" } else { exchange });
    match client.post(&["exchanges", client.home(), exchange, "publish"], message)?["routed"] == true {
        true => Ok(()),
        false => Err(format!("no queue took the message with key {key}").into()),
    }
}

/// Publishes the lines in order, and stops at the first that fails.
/// What comes through a pipe may have been removed from its queue, so the rest of that is saved.
fn publish_lines(client: &Client, exchange: Option<String>, key: Option<String>) -> Done {
    // A body grows up to sixfold when its characters are escaped.
    let line_bytes_max = 8 * MESSAGE_BYTES_MAX as u64;
    let mut input =
        BufReader::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(std::io::stdin()));
    let (spinner, mut line, mut count) = (output::spinner("Publishing"), Vec::new(), 0);
    for number in 1.. {
        line.clear();
        if (&mut input).take(line_bytes_max).read_until(b'\n', &mut line)? == 0 {
            break;
        } else if line.trim_ascii().is_empty() {
            continue;
        }
        let publish = || {
            let Object(mut message) = Object::parse(&line)?;
            if let Some(key) = &key {
                message.insert("routing_key".into(), key.clone().into());
                let headers = message.get_mut("properties").and_then(|it| it.get_mut("headers")?.as_object_mut());
                headers.into_iter().for_each(|all| all.retain(|name, _| name != "CC" && name != "BCC"));
            }
            let own = message.get("exchange").and_then(Value::as_str).unwrap_or_default().to_owned();
            send(client, exchange.as_ref().unwrap_or(&own), message.into())
        };
        if let Err(cause) = publish() {
            drop(spinner);
            let mut cause = format!("line {number}: {cause}; published before it: {}", messages(count));
            if std::fs::metadata("/dev/stdin").is_ok_and(|it| it.file_type().is_fifo()) {
                let path = format!("unpublished-{}.jsonl", std::process::id());
                let save = |file: &mut _| Ok(std::io::copy(&mut line.chain(input), file)?);
                output::save(path.as_ref(), save).map_err(|error| format!("{cause}; {error}"))?;
                cause += &format!("; it and the rest are saved in {path}");
            }
            return Err(cause.into());
        }
        count += 1;
        spinner.set_message(messages(count));
    }
    drop(spinner);
    if client.wants_json {
        output::json(&json!({ "published": count }))
    } else {
        client.report(format!("Published {}.", messages(count)))
    }
}

/// Prints messages, and removes each only once it is written. They are taken singly, so that few have to go back.
pub(super) fn consume(client: &Client, Consume { queue, count, follow, requeue }: Consume) -> Done {
    let post = |action, body| client.post(&["queues", client.home(), &queue, action], body);
    let mut left = count.unwrap_or(u64::MAX);
    if requeue {
        let messages = post("get", json!({ "count": left.min(PEEK_MAX), "ackmode": "ack_requeue_true" }))?;
        return output::rows(&messages).try_for_each(|message| print(client, message));
    }
    while left > 0 {
        let mut got = post("get", json!({ "count": 1, "ackmode": "hold" }))?;
        let Some(Value::Object(mut message)) = got.get_mut(0).map(Value::take) else {
            if !follow {
                break;
            }
            std::thread::sleep(POLL_INTERVAL);
            continue;
        };
        let receipt = message.remove("receipt");
        let printed = print(client, &message.into());
        let settlement =
            json!({ "receipt": receipt, "ackmode": if printed.is_ok() { "ack_requeue_false" } else { "release" } });
        // Only one node knows the receipt, and a load balancer may take each request to another.
        let is_elsewhere = |error: &super::CliError| error.to_string().contains("no such receipt");
        let mut settled = post("settle", settlement.clone());
        for _ in 1..SETTLE_TRIES {
            if settled.as_ref().is_err_and(is_elsewhere) {
                settled = post("settle", settlement.clone());
            }
        }
        printed?;
        settled.map_err(|cause| format!("the last message was printed, and may still be in the queue: {cause}"))?;
        left -= 1;
    }
    Ok(())
}

pub(super) fn purge(client: &Client, Purge { queue, force }: Purge) -> Done {
    let found = client.get(&["queues", client.home(), &queue])?;
    let [ready, delayed, dead] =
        ["messages_ready", "messages_delayed", "messages_dlx"].map(|key| found[key].as_u64().unwrap_or(0));
    let amounts = format!("{ready} ready, {delayed} delayed and {dead} dead-lettered messages");
    if dead > 0 && !force {
        return Err(format!(
            "a purge would take {amounts}; the last wait for their dead-letter exchange, \
             and `lockstep browse --state dead` shows them; give --force to take them all"
        )
        .into());
    }
    client.delete(&["queues", client.home(), &queue, "contents"])?;
    client.report(format!("Purged queue '{queue}', which had {amounts}."))
}

fn print(client: &Client, message: &Value) -> Done {
    let payload = message["payload"].as_str().unwrap_or_default();
    let body = if message["payload_encoding"] == "base64" { BASE64_STANDARD.decode(payload)? } else { payload.into() };
    let mut line = match (client.wants_json, stdout().is_terminal()) {
        (true, _) => message.to_string().into(),
        (false, true) => Name::from(&body[..]).to_string().into(),
        (false, false) => body,
    };
    line.push(b'\n');
    let written = stdout().write_all(&line).and_then(|()| stdout().flush());
    Ok(written
        .map_err(|error| std::io::Error::new(error.kind(), format!("cannot write to standard output: {error}")))?)
}
