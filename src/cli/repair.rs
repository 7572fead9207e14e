//! `lockstep repair`: salvages a lone node's data into a copy, and lists what was lost.

use super::{Complaint, options::node_name};
use lockstep_protocol::machine::{Machine, SALVAGE_QUEUE};
use lockstep_storage::{Identity, OsDisk, Salvaged};
use std::{io::Write, path::PathBuf, sync::Arc};

#[derive(clap::Args)]
pub(super) struct RepairOptions {
    /// The damaged directory, which is only read
    #[arg(long, env = "LOCKSTEP_DATA_DIR", value_name = "DIR", default_value = "lockstep-data")]
    data_dir: PathBuf,
    /// Where the copy goes: a new or empty directory [default: DIR-repaired]
    #[arg(long, value_name = "DIR")]
    into: Option<PathBuf>,
    /// The node's name, in case the file that holds it is the damaged one
    #[arg(long, env = "LOCKSTEP_NODE", value_name = "NAME", default_value = "lockstep", value_parser = node_name)]
    node: String,
}

pub(super) fn run(options: RepairOptions) -> Result<(), Complaint> {
    let from: PathBuf = std::path::absolute(&options.data_dir)?.components().collect();
    let into = options
        .into
        .unwrap_or_else(|| [from.as_os_str(), "-repaired".as_ref()].into_iter().collect::<std::ffi::OsString>().into());
    let into = std::path::absolute::<PathBuf>(into)?;
    let fresh = Identity { node: options.node, ..Identity::default() };
    let (identity, groups) = lockstep_storage::repair(Arc::new(OsDisk), &from, &into, fresh)?;
    let registry = groups.iter().find_map(|group| group.state.registry());
    let mut out = std::io::stdout();
    for group in &groups {
        let host = registry.and_then(|registry| registry.name_of(group.group));
        match (group.state.registry(), host) {
            (Some(_), _) => writeln!(out, "users and virtual hosts:")?,
            (None, Some(name)) => writeln!(out, "virtual host '{name}':")?,
            (None, None) => writeln!(out, "the virtual host in group {}:", group.group)?,
        }
        findings(group).iter().try_for_each(|line| writeln!(out, "  {line}"))?;
    }
    Ok(writeln!(out, "Start the copy with: lockstep serve --node {} --data-dir {into:?}", identity.node)?)
}

fn findings(
    Salvaged { state, lost_entries, is_end_unknown, has_skipped_acks, lost_messages, .. }: &Salvaged,
) -> Vec<String> {
    let entries = lost_entries.iter().map(|range| {
        format!(
            "lost: log entries {} to {}, with whatever they published, declared or acked",
            range.start(),
            range.end()
        )
    });
    let messages = lost_messages
        .iter()
        .map(|(queue, count)| format!("lost: {} of queue '{queue}'", crate::text::messages(*count)));
    let mut lines: Vec<_> = entries.chain(messages).collect();
    if *is_end_unknown {
        lines.push(
            "not known: how much is missing from the end of the log, since the files that say so are gone".into(),
        );
    }
    if lines.is_empty() {
        lines.push("nothing was lost".into());
    }
    if let Some(host) = Machine::host(state) {
        if *has_skipped_acks {
            lines.push(
                "acks, purges and deletes after the first lost entry were not applied, so messages may come again"
                    .into(),
            );
        }
        if let Some(queue) = host.queue_info(SALVAGE_QUEUE.as_bytes()) {
            lines.push(format!("{} messages, which may have been meant for queues that are no longer known, are in queue '{SALVAGE_QUEUE}'", queue.ready));
        }
        lines.push(format!("kept: {}", crate::text::messages(state.live_messages().count() as u64)));
    }
    lines
}
