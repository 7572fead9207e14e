//! The `lockstep` command. Its interface is the command line, not this module.

mod options;
mod repair;
mod serve;

use clap::{Parser, Subcommand};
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
    let result = match Arguments::parse().command {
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
