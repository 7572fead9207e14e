//! `lockstep backup` and `lockstep restore`.

use super::client::ANSWER_TIMEOUT;
use super::{CliError, Client, Done, definitions, output};
use crate::backup::{Part, Reader};
use crate::text;
use axum::body::{Body, Bytes};
use http_body_util::{BodyExt, Channel};
use hyper::Method;
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use serde_json::json;
use std::io::{self, Read, Write};
use std::{fs::File, path::Path};

const PIECE_BYTES: usize = 256 << 10;

pub(super) fn take(client: &Client, path: &Path) -> Done {
    let bar = bar("Saving", "{human_pos}/{human_len} messages", 0);
    let bytes = output::save(path, |file| client.runtime.block_on(download(client, file, &bar)));
    bar.finish_and_clear();
    let (bytes, messages) = (bytes?, bar.position());
    if client.wants_json {
        return output::json(&json!({ "messages": messages, "bytes": bytes }));
    }
    let (messages, size) = (text::messages(messages), HumanBytes(bytes));
    client.report(format!("Saved the definitions and {messages} to {} ({size}).", path.display()))
}

async fn download(client: &Client, file: &mut File, bar: &ProgressBar) -> Result<u64, CliError> {
    refuse_one_host(client)?;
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
pub(super) fn restore(client: &Client, path: &Path) -> Done {
    refuse_one_host(client)?;
    let in_file = |cause: CliError| format!("{}: {cause}", path.display());
    check(path).map_err(in_file)?;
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
    let answer = client.upload(&["restore"], Body::new(body))?;
    let messages = text::messages(answer["messages"].as_u64().unwrap_or(0));
    let sentence = format!("Restored the definitions, with the users' passwords, and {messages}.");
    definitions::conclude(client, &sentence, &answer)?;
    for link in output::rows(&answer["paused"]) {
        client.report(format!("Paused: {}", output::cell(link)))?;
    }
    match output::rows(&answer["paused"]).next() {
        Some(_) => client.report(
            "They would take messages from their sources. If this cluster replaces the old one, \
             run `lockstep links resume --all`. A mirror fills its copy afresh once that queue has been purged.",
        ),
        None => Ok(()),
    }
}

fn check(path: &Path) -> Done {
    let mut reader = Reader::default();
    for piece in pieces(path, "Checking")? {
        reader.feed(&piece?);
        while reader.next()?.is_some() {}
    }
    Ok(reader.finish()?)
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

fn refuse_one_host(client: &Client) -> Done {
    let refusal = "a backup is of the whole cluster; leave out --vhost and LOCKSTEP_VHOST";
    if client.vhost.is_some() { Err(refusal.into()) } else { Ok(()) }
}

/// Returns a progress bar, which shows only on a terminal.
pub(super) fn bar(doing: &'static str, amounts: &str, length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{doing:<9} {{wide_bar}} {amounts}, {{eta}} left"))
        .expect("it is well formed");
    ProgressBar::new(length).with_style(style)
}
