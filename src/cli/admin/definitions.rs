//! `lockstep definitions`.

use super::output::cell;
use super::{Client, Done, output};
use crate::http::definitions::FILE_BYTES_MAX;
use serde_json::{Value, json};
use std::io::Write;
use std::path::{Path, PathBuf};

#[derive(clap::Subcommand)]
pub(in crate::cli) enum Definitions {
    /// Write them to a file or to standard output. They include the password hashes
    Export { file: Option<PathBuf> },
    /// Add those of a file, or of standard input for -, and list what is not honoured. An invalid file changes nothing
    Import {
        file: PathBuf,
        /// Only list what would change
        #[arg(long)]
        dry_run: bool,
        /// Also delete what the file lacks, in each section that it has. A queue that holds messages or has consumers stays
        #[arg(long)]
        prune: bool,
    },
}

pub(super) fn run(client: &Client, action: Definitions) -> Done {
    let path = client.everywhere("definitions");
    match action {
        Definitions::Export { file } => {
            let definitions = client.get(&path)?;
            let Some(file) = file.filter(|file| file != "-") else { return output::json(&definitions) };
            output::save(&file, |out| Ok(out.write_all(format!("{definitions:#}\n").as_bytes())?))?;
            client.report(format!("Exported to {}.", file.display()))
        }
        Definitions::Import { file, dry_run, prune } => {
            let source = if file == Path::new("-") { "/dev/stdin".as_ref() } else { file.as_path() };
            let (bytes, query) =
                (crate::text::read_bytes(source, FILE_BYTES_MAX)?, format!("dry_run={dry_run}&prune={prune}"));
            let spinner = output::spinner(if dry_run { "Comparing" } else { "Importing" });
            let answer = client.upload(&path, &query, bytes.into());
            drop(spinner);
            let answer = answer.map_err(|cause| format!("cannot import {}: {cause}", file.display()))?;
            let count = output::rows(&answer["changes"]).count();
            if count > 0 && !client.wants_json {
                let columns = [
                    ("ACTION", "/action"),
                    ("SECTION", "/section"),
                    ("VHOST", "/vhost"),
                    ("NAME", "/name"),
                    ("DETAIL", "/detail"),
                ];
                client.show(&answer["changes"], &columns)?;
            }
            let sentence = match (dry_run, count) {
                (false, _) => format!("Imported {}.", file.display()),
                (true, 0) => "The import would change nothing.".into(),
                (true, _) => "Nothing has been changed.".into(),
            };
            conclude(client, &sentence, &answer)
        }
    }
}

/// Reports a change, with whatever of it is not honoured.
pub(super) fn conclude(client: &Client, sentence: &str, answer: &Value) -> Done {
    if client.wants_json {
        return output::json(&if answer.is_null() { json!({ "not_honoured": [] }) } else { answer.clone() });
    }
    client.report(sentence)?;
    output::rows(&answer["not_honoured"]).try_for_each(|line| client.report(format!("Not honoured: {}", cell(line))))
}
