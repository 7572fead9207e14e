//! The `lockstep` command.

mod config;
mod options;
mod perf;
mod repair;
mod serve;
mod text_file;

use crate::plugin::Plugin;
use clap::{Arg, CommandFactory, FromArgMatches, Parser, Subcommand};
use std::process::ExitCode;

/// A replicated message broker for AMQP 0-9-1 clients.
#[derive(Parser)]
#[command(name = "lockstep", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a node, alone or as a member of a cluster
    Serve(options::ServeOptions),
    /// Salvage a lone node's damaged data into a copy, and list what was lost
    Repair(repair::RepairOptions),
    /// Measure the rate and latency of any AMQP 0-9-1 broker
    Perf(perf::PerfOptions),
}

/// One line for the operator, which says what to do.
type Complaint = Box<dyn std::error::Error + Send + Sync>;

/// The whole `lockstep` command line, for a binary with plugins of its own.
///
/// ```no_run
/// fn main() -> std::process::ExitCode {
///     lockstep::Cli::new().run()
/// }
/// ```
#[derive(Debug, Default)]
#[must_use]
pub struct Cli {
    plugins: Vec<config::Configurable>,
}

impl Cli {
    /// The command as it is shipped.
    pub fn new() -> Self {
        Self::default()
    }

    /// Has `serve` run a plugin, configured by the section `[plugins.NAME]` of the file that `--config` names.
    ///
    /// A section that is missing counts as empty.
    pub fn plugin<P: Plugin<Config: serde::de::DeserializeOwned>>(mut self) -> Self {
        self.plugins.push(config::Configurable::of::<P>());
        self
    }

    /// Does what the process's arguments say. It starts a runtime and a logger of its own, so call it from a plain `main`.
    pub fn run(self) -> ExitCode {
        let result = match arguments().command {
            Command::Serve(options) => serve::run(&options, &self.plugins),
            Command::Repair(options) => repair::run(options),
            Command::Perf(options) => perf::run(options),
        };
        match result {
            Ok(()) => ExitCode::SUCCESS,
            Err(complaint) => {
                eprintln!("lockstep: {complaint}");
                ExitCode::FAILURE
            }
        }
    }
}

/// A variable that is empty counts as unset, which is how a template leaves one out.
fn arguments() -> Arguments {
    let is_empty = |flag: &Arg| flag.get_env().and_then(std::env::var_os).is_some_and(|value| value.is_empty());
    let unset_empty = |flag: Arg| if is_empty(&flag) { flag.env(None) } else { flag };
    let matches = Arguments::command().mut_subcommands(|command| command.mut_args(unset_empty)).get_matches();
    Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}
