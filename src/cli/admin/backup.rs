//! `lockstep backup` and `lockstep restore`.

use super::output::bar;
use super::{CliError, Client, Done, definitions, output};
use crate::backup::{PREAMBLE, Part, Reader, contents_of};
use crate::client::api::{ANSWER_TIMEOUT, encoded};
use crate::input::Object;
use crate::text;
use axum::body::{Body, Bytes};
use http_body_util::{BodyExt, Channel};
use hyper::Method;
use indicatif::{HumanBytes, ProgressBar};
use lockstep_actors::operator::check_exported;
use lockstep_protocol::Name;
use lockstep_protocol::log::Destination;
use ring::digest::{Context, SHA256};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::{fs::File, path::Path, path::PathBuf};

const PIECE_BYTES: usize = 256 << 10;

#[derive(clap::Args)]
pub(in crate::cli) struct Backup {
    file: PathBuf,
    /// Take none, but check the file and list what it holds. It needs no cluster
    #[arg(long)]
    list: bool,
    /// Take none, but check that the file is whole. It needs no cluster
    #[arg(long, conflicts_with = "list")]
    verify: bool,
}

#[derive(clap::Args)]
pub(in crate::cli) struct Restore {
    file: PathBuf,
    /// Only this virtual host. Users stay as they are
    #[arg(long, value_name = "NAME")]
    only_vhost: Option<String>,
    /// Only this queue or stream of --vhost, with its bindings
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,
    /// Give that queue or virtual host another name. Such a queue gets no bindings
    #[arg(long = "as", value_name = "NAME")]
    new_name: Option<String>,
    /// Add the messages even to queues that hold some
    #[arg(long)]
    append: bool,
}

pub(super) fn run(client: &Client, Backup { file, list, verify }: Backup) -> Done {
    if !list && !verify {
        return take(client, &file);
    }
    let (rows, _) = check(&file).map_err(|cause| format!("{}: {cause}", file.display()))?;
    let is_wanted = |row: &&Value| client.vhost.as_ref().is_none_or(|host| row["vhost"] == *host);
    let rows = Value::from_iter(output::rows(&rows).filter(is_wanted).cloned());
    if list {
        let columns =
            [("VHOST", "/vhost"), ("NAME", "/name"), ("KIND", "/kind"), ("MESSAGES", "/messages"), ("BYTES", "/bytes")];
        return client.show(&rows, &columns);
    }
    let queues = output::rows(&rows).filter(|it| it["kind"] == "queue").count() as u64;
    let messages = output::rows(&rows).filter_map(|it| it["messages"].as_u64()).sum();
    if client.wants_json {
        return output::json(&json!({ "queues": queues, "messages": messages }));
    }
    let (queues, messages) = (text::counted(queues, "queue"), text::messages(messages));
    client.report(format!("{} is whole: it has {queues} and {messages}.", file.display()))
}

fn take(client: &Client, path: &Path) -> Done {
    if client.vhost.is_some() {
        return Err("a backup is of the whole cluster; leave out --vhost and LOCKSTEP_VHOST".into());
    }
    let mut start = Vec::new();
    if path.is_file() && File::open(path)?.take(7).read_to_end(&mut start).is_ok() && !PREAMBLE.starts_with(&start) {
        return Err(format!("{} is there already, and is not a backup", path.display()).into());
    }
    let bar = bar("Saving", "{human_pos}/{human_len} messages", 0);
    let bytes = output::save(path, |file| client.runtime.block_on(download(client, file, &bar)));
    // Finishing moves the bar to its length, which is only an estimate.
    let messages = bar.position();
    bar.finish_and_clear();
    let bytes = bytes?;
    if client.wants_json {
        return output::json(&json!({ "messages": messages, "bytes": bytes }));
    }
    let (messages, size) = (text::messages(messages), HumanBytes(bytes));
    client.report(format!("Saved the definitions and {messages} to {} ({size}).", path.display()))
}

async fn download(client: &Client, file: &mut File, bar: &ProgressBar) -> Result<u64, CliError> {
    let (mut body, mut reader, mut bytes) =
        (client.send(Method::GET, &["backup"], "", Body::empty()).await?, Reader::default(), 0);
    let broken = "the node broke the backup off; see its log";
    while let Some(frame) = tokio::time::timeout(ANSWER_TIMEOUT, body.frame()).await.map_err(|_| broken)? {
        let piece = frame.map_err(|_| broken)?.into_data().unwrap_or_default();
        file.write_all(&piece).map_err(|error| format!("cannot write the backup: {error}"))?;
        bytes += piece.len() as u64;
        reader.feed(&piece);
        while let Some(part) = reader.next()? {
            match part {
                Part::Definitions { messages, .. } => bar.set_length(messages),
                Part::Messages { count, .. } => bar.inc(count),
                Part::Host(_) | Part::End => {}
            }
        }
    }
    Ok(reader.finish().map(|()| bytes)?)
}

/// Restores a backup. The whole file is checked first, so that a damaged one changes nothing.
pub(super) fn restore(client: &Client, Restore { file, only_vhost, queue, new_name, append }: Restore) -> Done {
    let virtual_host = match (only_vhost, &queue) {
        (None, None) if client.vhost.is_some() => return Err(
            "to restore one virtual host give --only-vhost; for the whole cluster leave out --vhost and LOCKSTEP_VHOST"
                .into(),
        ),
        (None, None) if new_name.is_some() => return Err("--as goes with --only-vhost or --queue".into()),
        (None, Some(_)) => Some(client.home().into()),
        (given, _) => given,
    };
    let (path, is_whole) = (&*file, virtual_host.is_none());
    let in_file = |cause: CliError| format!("{}: {cause}", path.display());
    let (_, id) = check(path).map_err(in_file)?;
    let given = [("vhost", virtual_host), ("queue", queue), ("as", new_name), ("append", Some(append.to_string()))];
    let query =
        String::from_iter(given.iter().filter_map(|(key, value)| Some(format!("&{key}={}", encoded(value.as_ref()?)))));
    let (mut sender, body) = Channel::<Bytes, std::io::Error>::new(4);
    let pieces = pieces(path, "Restoring").map_err(|error| in_file(error.into()))?;
    client.runtime.spawn(async move {
        for piece in pieces {
            // The node can tell that the rest is missing.
            let Ok(piece) = piece else { return };
            if sender.send_data(piece.into()).await.is_err() {
                return;
            }
        }
    });
    let answer = client.upload(&["restore"], &format!("id={id}&keep=true{query}"), Body::new(body))?;
    // The progress is forgotten only now, so that a repeat after a lost answer adds nothing twice.
    for kept in output::rows(&answer["kept"]) {
        let [host, progress] = ["vhost", "progress"].map(|key| kept[key].as_str().unwrap_or_default());
        if let Err(error) = client.delete(&["restore", host, progress]) {
            eprintln!("The restore is complete, but another of this file may add nothing to vhost '{host}': {error}");
        }
    }
    if answer["resumed"] == true {
        client.report("An earlier try had stopped part of the way, and this one went on from there.")?;
    }
    let messages = text::messages(answer["messages"].as_u64().unwrap_or(0));
    let sentence = match is_whole {
        true => format!("Restored the definitions, with the users' passwords, and {messages}."),
        false => format!("Restored {messages}."),
    };
    definitions::conclude(client, &sentence, &answer)?;
    for link in output::rows(&answer["paused"]) {
        client.report(format!("Paused: {}", output::cell(link)))?;
    }
    match output::rows(&answer["paused"]).next() {
        Some(_) => client.report(
            "A link that runs takes messages from its source. If this cluster replaces the old one, \
             run `lockstep links resume --all`. A mirror fills its copy afresh once that queue has been purged.",
        ),
        None => Ok(()),
    }
}

/// Reads the whole file. Returns a row for each queue and each exchange with messages, and an id that only this backup has.
fn check(path: &Path) -> Result<(Value, String), CliError> {
    let (mut reader, mut hash, mut host) = (Reader::default(), Context::new(&SHA256), None);
    let mut contents = BTreeMap::<_, (u64, u64)>::new();
    for piece in pieces(path, "Checking")? {
        let piece = piece?;
        hash.update(&piece);
        reader.feed(&piece);
        while let Some(part) = reader.next()? {
            match part {
                Part::Definitions { json, .. } => {
                    let listed = Object::parse(&json)?.0.remove("queues").unwrap_or_default();
                    let name = |value: &Value| Name::from_text(value.as_str().unwrap_or_default());
                    let key = |it: &Value| (name(&it["vhost"]), Destination::Queue(name(&it["name"])));
                    contents.extend(output::rows(&listed).map(|it| (key(it), (0, 0))));
                }
                Part::Host(name) => host = Some(name),
                Part::Messages { records, .. } => {
                    check_exported(&records).map_err(|fault| fault.text)?;
                    let host = host.as_ref().ok_or("the backup's parts are out of order")?;
                    for (holder, count, bytes) in contents_of(&records) {
                        let sums = contents.entry((host.clone(), holder)).or_default();
                        *sums = (sums.0 + count, sums.1 + bytes);
                    }
                }
                Part::End => {}
            }
        }
    }
    reader.finish()?;
    let row = |((host, holder), (count, bytes)): ((Name, Destination), _)| {
        let (kind, name) = match holder {
            Destination::Queue(name) => ("queue", name),
            Destination::Exchange(name) => ("exchange", name),
        };
        json!({ "vhost": host.to_text(), "name": name.to_text(), "kind": kind, "messages": count, "bytes": bytes })
    };
    Ok((
        contents.into_iter().map(row).collect(),
        String::from_iter(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}"))),
    ))
}

fn pieces(path: &Path, doing: &'static str) -> io::Result<impl Iterator<Item = io::Result<Vec<u8>>> + Send + use<>> {
    let file = File::open(path)?;
    let mut file = bar(doing, "{bytes}/{total_bytes}", file.metadata()?.len()).wrap_read(file);
    Ok(std::iter::from_fn(move || {
        let mut piece = Vec::with_capacity(PIECE_BYTES);
        let read = (&mut file).take(PIECE_BYTES as u64).read_to_end(&mut piece);
        read.map(|count| (count > 0).then_some(piece)).transpose()
    }))
}
