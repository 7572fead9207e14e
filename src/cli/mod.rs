//! The `lockstep` command. It takes secrets from variables, files or standard input, so that none has to be a flag.

mod admin;
mod config;
mod import;
mod options;
mod perf;
mod repair;
mod serve;

use crate::client::Error as CliError;
use crate::plugin::Plugin;
use clap::{Arg, CommandFactory, FromArgMatches, Parser, Subcommand};
use std::io::{ErrorKind, Write};
use std::{ffi::OsString, process::ExitCode};

/// A replicated message broker for the clients of AMQP, streams, MQTT and STOMP.
#[derive(Parser)]
#[command(name = "lockstep", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a node, alone or as a member of a cluster
    Serve(Box<options::ServeOptions>),
    #[command(flatten)]
    Admin(admin::Command),
    /// Work with the configuration of `serve`
    #[command(subcommand)]
    Config(ConfigCommand),
    /// Salvage a lone node's damaged data into a copy, and list what was lost
    Repair(repair::RepairOptions),
    /// Make a survivor into a new cluster of one, after a majority has been lost for good
    ///
    /// The node must be stopped. Its directory is only read, and the old members are refused by the new cluster. If only
    /// one virtual host has lost its majority, use `cluster recover`.
    Recover(repair::RecoverOptions),
    /// Have a stopped node pass over a log entry whose applying fails
    ///
    /// It is for group 0, without which no node answers. For a virtual host, use `cluster set-aside`.
    SetAside(repair::SetAsideOptions),
    /// Measure the rate and latency of any broker, over AMQP 0-9-1 or the stream protocol
    Perf(crate::perf::PerfOptions),
    /// Print a script with which a shell completes this command
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
enum ConfigCommand {
    /// Check a file, with the flags, variables and files that go with it, and start nothing
    Check {
        /// The same as --config
        #[arg(value_name = "FILE")]
        file: Option<std::path::PathBuf>,
        #[command(flatten)]
        options: Box<options::ServeOptions>,
    },
    /// Write a file from RabbitMQ's, and name each key that is left out
    Import(import::ImportOptions),
}

/// The exit code of a migration that left messages behind. 1 is for an error, and 2 for a wrong command line.
const EXIT_INCOMPLETE: u8 = 3;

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
        let Err(error) = self.try_run() else { return ExitCode::SUCCESS };
        // The reader of the output has closed the pipe, which is no failure.
        if error.downcast_ref::<std::io::Error>().is_some_and(|it| it.kind() == ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        eprintln!("lockstep: {error}");
        if error.is::<crate::migration::Incomplete>() { EXIT_INCOMPLETE.into() } else { ExitCode::FAILURE }
    }

    fn try_run(self) -> Result<(), CliError> {
        let path = match arguments(&[]).command {
            Command::Serve(options) => options.config,
            Command::Config(ConfigCommand::Check { file, options }) => file.or(options.config),
            Command::Config(ConfigCommand::Import(options)) => return import::run(options),
            Command::Admin(command) => return admin::run(command),
            Command::Repair(options) => return repair::run(options),
            Command::Recover(options) => return repair::recover(options),
            Command::SetAside(options) => return repair::set_aside(options),
            Command::Perf(options) => return perf::run(options),
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Arguments::command(), "lockstep", &mut script);
                return Ok(std::io::stdout().write_all(&script)?);
            }
        };
        let config = config::Config::read(path.as_deref())?;
        let (command, plugins) = (arguments(&config.settings).command, config.plugins(&self.plugins)?);
        match command {
            Command::Serve(options) => serve::run(&options, plugins, config.backends(&options)?),
            Command::Config(ConfigCommand::Check { options, .. }) => {
                config.backends(&options)?;
                serve::check(&options, plugins)
            }
            _ => unreachable!("the others have returned"),
        }
    }
}

/// Parses the command line. `defaults` come from the configuration file, so that flags and variables override them.
fn arguments(defaults: &[(clap::Id, Vec<String>)]) -> Arguments {
    let adjust = |flag: Arg| {
        // A variable that is empty counts as unset, which is how a template leaves one out.
        let is_empty = flag.get_env().and_then(std::env::var_os).is_some_and(|value| value.is_empty());
        let flag = if is_empty { flag.env(None) } else { flag };
        match defaults.iter().find(|(id, _)| id == flag.get_id()) {
            Some((_, values)) => flag.default_values(values),
            None => flag,
        }
    };
    let command =
        Arguments::command().mut_subcommands(|it| it.mut_args(adjust).mut_subcommands(|inner| inner.mut_args(adjust)));
    Arguments::from_arg_matches(&command.get_matches_from(subcommand_first())).unwrap_or_else(|error| error.exit())
}

/// Returns the arguments with the subcommand first, so that `lockstep --url URL status` works.
fn subcommand_first() -> Vec<OsString> {
    let (mut words, mut place) = (Vec::from_iter(std::env::args_os()), 1);
    while let Some(word) = words.get(place).and_then(|word| word.to_str()) {
        match word.split_once('=').map_or((word, 2), |(flag, _)| (flag, 1)) {
            ("--json", _) => place += 1,
            ("--url" | "--vhost" | "--ca", length) => place += length,
            _ => break,
        }
    }
    if let Some(leading) = words.get_mut(1..=place) {
        leading.rotate_right(1);
    }
    words
}
