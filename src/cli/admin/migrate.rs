//! `lockstep migrate`.

use super::{Client, Done, output};
use crate::migration::{self, Options};
use crate::progress::Update;
use indicatif::{ProgressBar, ProgressFinish};
use std::io::Write;

pub(super) fn run(client: &Client, options: Options) -> Done {
    let (wants_json, mut bar) = (client.wants_json, ProgressBar::hidden());
    // A closed pipe must not end the command, whose exit code would then say that all was moved.
    let mut print = |update| {
        match update {
            Update::Line(line) if !wants_json => _ = bar.suspend(|| writeln!(std::io::stdout(), "{line}")),
            Update::Line(_) => {}
            Update::Warning(warning) => eprintln!("{warning}"),
            Update::Total(count) => {
                let amounts = "{human_pos}/{human_len} messages";
                bar = output::bar("Moving", amounts, count).with_finish(ProgressFinish::AndClear);
            }
            Update::Advance(count) => bar.inc(count),
            Update::Summary(summary) => {
                bar.finish_and_clear();
                wants_json.then(|| output::json(&summary));
            }
        }
        Ok(())
    };
    let from_password = migration::FLAGS.password_in_environment();
    migration::run(client, Options { vhost: client.vhost.clone(), from_password, ..options }, &mut print)
}
