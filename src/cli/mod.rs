//! The `lockstep` command. Its interface is the command line, not this module.

mod options;
mod repair;
mod serve;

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
}

/// One line for the operator, which says what to do.
type Complaint = Box<dyn std::error::Error + Send + Sync>;

pub fn main() -> ExitCode {
    let result = match arguments().command {
        Command::Serve(options) => serve::run(&options),
        Command::Repair(options) => repair::run(options),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(complaint) => {
            eprintln!("lockstep: {complaint}");
            ExitCode::FAILURE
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
