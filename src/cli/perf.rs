//! `lockstep perf`.

use super::CliError;
use crate::perf::{self, PerfOptions};
use crate::progress::Update;
use std::io::Write;
use tokio::signal::unix::{SignalKind, signal};

pub(super) fn run(options: PerfOptions) -> Result<(), CliError> {
    let wants_json = options.json;
    let mut print = |update| match update {
        Update::Line(line) if !wants_json => writeln!(std::io::stdout(), "{line}"),
        Update::Warning(warning) => writeln!(std::io::stderr(), "{warning}"),
        Update::Summary(totals) if wants_json => writeln!(std::io::stdout(), "{totals}"),
        _ => Ok(()),
    };
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    tokio::runtime::Builder::new_multi_thread().enable_all().build()?.block_on(async {
        let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let interruption = async {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
        };
        perf::run(options, None, interruption, &mut print).await
    })
}
