//! The commands that work on a stopped node's directory: `repair`, `recover` and `set-aside`.

use super::{CliError, options::node_name};
use lockstep_protocol::GroupId;
use lockstep_protocol::machine::{Machine, SALVAGE_QUEUE};
use lockstep_storage::{OsDisk, RepairMode, Salvaged};
use std::os::unix::fs::OpenOptionsExt;
use std::{io::Write, path::PathBuf, sync::Arc};

const WHAT_MAY_BE_LOST: &str = "\
The copy has what this node had. What the others confirmed while it was behind, cut off or stopped is lost, and messages
that were acked then come again. Stop the old members for good: the new cluster refuses them, but their clients would not
know. Give it a --peer-addr, and add nodes with --join and empty directories.";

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

#[derive(clap::Args)]
pub(super) struct RecoverOptions {
    /// The survivor's directory
    #[arg(long, env = "LOCKSTEP_DATA_DIR", value_name = "DIR", default_value = "lockstep-data")]
    data_dir: PathBuf,
    /// Where the copy goes: a new or empty directory [default: DIR-recovered]
    #[arg(long, value_name = "DIR")]
    into: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(super) struct SetAsideOptions {
    /// The node's directory
    #[arg(long, env = "LOCKSTEP_DATA_DIR", value_name = "DIR", default_value = "lockstep-data")]
    data_dir: PathBuf,
    /// The group's number
    #[arg(long, value_name = "NUMBER")]
    group: u64,
    /// The entry's index
    #[arg(long, value_name = "INDEX")]
    entry: u64,
}

pub(super) fn run(options: RepairOptions) -> Result<(), CliError> {
    copy(options.data_dir, options.into, RepairMode::Lone(options.node))
}

pub(super) fn recover(options: RecoverOptions) -> Result<(), CliError> {
    let platform: &dyn lockstep_actors::Platform = &lockstep_actors::OsPlatform::default();
    copy(options.data_dir, options.into, RepairMode::Survivor(platform.uuid()))
}

pub(super) fn set_aside(SetAsideOptions { data_dir, group, entry: index }: SetAsideOptions) -> Result<(), CliError> {
    let entry = lockstep_storage::set_aside(&OsDisk, &data_dir, GroupId(group), index)?;
    let path = data_dir.join(format!("set-aside-{group}-{index}"));
    let file = std::fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(&path);
    file.and_then(|mut file| file.write_all(&entry.data)).map_err(|error| {
        format!("the entry is set aside, but its copy {} cannot be written: {error}", path.display())
    })?;
    Ok(writeln!(
        std::io::stdout(),
        "Entry {index} of group {group} will be passed over, with all that its node's clients sent after it until that \
         replica restarted.\nIts {} bytes are in {}. Do the same on every node that has a replica of the group.",
        entry.data.len(),
        path.display()
    )?)
}

fn copy(from: PathBuf, into: Option<PathBuf>, mode: RepairMode) -> Result<(), CliError> {
    let from: PathBuf = std::path::absolute(from)?.components().collect();
    let is_survivor = matches!(mode, RepairMode::Survivor(_));
    let suffix = if is_survivor { "-recovered" } else { "-repaired" };
    let beside = || std::ffi::OsString::from_iter([from.as_os_str(), suffix.as_ref()]).into();
    let into = std::path::absolute::<PathBuf>(into.unwrap_or_else(beside))?;
    let (identity, groups) = lockstep_storage::repair(Arc::new(OsDisk), &from, &into, mode)?;
    let metadata = groups.iter().find_map(|group| group.state.metadata());
    let mut out = std::io::stdout();
    for group in &groups {
        let host = metadata.and_then(|metadata| metadata.name_of(group.group));
        match (group.state.metadata(), host) {
            (Some(_), _) => writeln!(out, "users and virtual hosts:")?,
            (None, Some(name)) => writeln!(out, "virtual host '{name}':")?,
            (None, None) => writeln!(out, "the virtual host in group {}:", group.group)?,
        }
        findings(group, is_survivor).iter().try_for_each(|line| writeln!(out, "  {line}"))?;
    }
    if is_survivor {
        writeln!(out, "{WHAT_MAY_BE_LOST}")?;
    }
    if !is_survivor {
        writeln!(out, "A mirror of a queue here begins afresh, so first promote any copy that may have more.")?;
    }
    Ok(writeln!(out, "Start the copy with: lockstep serve --node {} --data-dir {into:?}", identity.node)?)
}

fn findings(group: &Salvaged, is_survivor: bool) -> Vec<String> {
    let Salvaged { state, lost_entries, is_end_unknown, has_skipped_acks, lost_messages, was_elsewhere, .. } = group;
    if *was_elsewhere {
        return vec!["lost: all of its queues and messages, since this node had no replica of it".into()];
    }
    let entries = lost_entries.iter().map(|range| match (range.start(), range.end()) {
        (first, last) if first == last => {
            format!("lost: log entry {first}, with whatever it published, declared or acked")
        }
        (first, last) => {
            format!("lost: log entries {first} to {last}, with whatever they published, declared or acked")
        }
    });
    let lost = |(queue, count): (_, &u64)| format!("lost: {} of queue '{queue}'", crate::text::messages(*count));
    let mut lines: Vec<_> = entries.chain(lost_messages.iter().map(lost)).collect();
    if *is_end_unknown {
        lines.push(
            "not known: how much is missing from the end of the log, since the files that say so are gone".into(),
        );
    }
    if is_survivor {
        lines.push(format!("may be lost: whatever came after log entry {}", state.position().index));
    }
    if lines.is_empty() {
        lines.push("nothing was lost".into());
    }
    if let Some(host) = Machine::host(state) {
        if *has_skipped_acks {
            let line =
                "acks, purges and deletes after the first lost entry were not applied, so messages may come again";
            lines.push(line.into());
        }
        if let Some(queue) = host.queue_info(SALVAGE_QUEUE.as_bytes()) {
            lines.push(format!("{} messages, which may have been meant for queues that are no longer known, are in queue '{SALVAGE_QUEUE}'", queue.ready));
        }
        // A stream's chunk is listed once, and may hold many messages.
        let chunks = state.host().into_iter().flat_map(|host| host.streams()).flat_map(|it| it.stream.chunks_from(0));
        let kept =
            state.live_messages().count() as u64 + chunks.map(|chunk| u64::from(chunk.messages) - 1).sum::<u64>();
        lines.push(format!("kept: {}", crate::text::messages(kept)));
    }
    lines
}
