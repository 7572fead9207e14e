//! The commands that work on a running cluster. They must use nothing but its HTTP API.

mod access;
mod backup;
mod browse;
mod client;
mod clients;
mod cluster;
mod definitions;
mod links;
mod messages;
mod migrate;
mod mqtt;
mod output;
mod repairs;
mod status;
mod streams;
mod top;
mod topology;

pub(super) use output::save;

use super::CliError;
use clap::{Args, Subcommand};
use client::Client;
use std::io::Read;
use std::path::PathBuf;

type Done = Result<(), CliError>;

#[derive(Subcommand)]
pub(super) enum Command {
    /// Show the cluster's nodes, alarms and totals
    Status(Target),
    /// Show the findings and the busiest queues, afresh every few seconds
    Top(With<top::Top>),
    /// List, remove or drain the cluster's members, spread the virtual hosts over them, or repair one
    Cluster(Actions<cluster::Members>),
    /// List, add or remove the replicas of virtual hosts
    Replicas(Actions<cluster::Replicas>),
    /// List, declare or delete queues
    Queues(Actions<topology::Queues>),
    /// List streams, show their readers' lags, or change their stored offsets
    Streams(Actions<streams::Streams>),
    /// List or delete MQTT's sessions and retained messages
    Mqtt(Actions<mqtt::Mqtt>),
    /// List, declare, bind or delete exchanges
    Exchanges(Actions<topology::Exchanges>),
    /// List or close connections, or list the links of one
    Connections(Actions<clients::Connections>),
    /// List the channels of AMQP 0-9-1, with what each holds
    Channels(Listing),
    /// List the consumers, with how many messages each holds and since when
    Consumers(Listing),
    /// List or change users and their permissions
    Users(Actions<access::Users>),
    /// List, add or delete virtual hosts
    Vhosts(Actions<access::VirtualHosts>),
    /// List, set or delete policies
    Policies(Actions<topology::Policies>),
    /// List, set, resume or delete shovels, federation upstreams and mirrors
    Links(Actions<links::Links>),
    /// Export or import all but the messages, in RabbitMQ's format
    #[command(subcommand_required = true)]
    Definitions(Actions<definitions::Definitions>),
    /// Remove the messages of a queue that no consumer holds
    Purge(With<messages::Purge>),
    /// Publish a message, and wait until it is safe
    Publish(With<messages::Publish>),
    /// Print a queue's messages, and remove them
    Consume(With<messages::Consume>),
    /// List or search a queue's messages, and leave them as they are
    Browse(With<browse::Browse>),
    /// Move messages back to where they were dead-lettered from, or to another queue, or delete them
    Redrive(With<browse::Redrive>),
    /// Show a queue's replicas, and whether they agree
    QuorumStatus(With<OfQueue>),
    /// Save the definitions and messages of a running cluster, or list or verify such a file
    Backup(With<backup::Backup>),
    /// Put a backup, or one virtual host or queue of it, into a running cluster
    ///
    /// If it is interrupted, the same command goes on where it stopped.
    Restore(With<backup::Restore>),
    /// Copy the definitions of a running RabbitMQ, and move its messages here
    ///
    /// It is safe to interrupt and to repeat. It exits with 3 if it leaves messages behind, and says which and why.
    Migrate(With<crate::migration::Options>),
}

#[derive(Args)]
#[command(next_help_heading = "Cluster")]
pub(super) struct Target {
    /// Any node's HTTP address, as http[s]://USER:PASSWORD@HOST:PORT. The password can be in LOCKSTEP_PASSWORD instead
    /// [default: http://127.0.0.1:15672, as guest]
    #[arg(long, global = true, env = "LOCKSTEP_URL", hide_env_values = true)]
    url: Option<String>,
    /// The authorities to trust for https [default: the system's]
    #[arg(long, global = true, env = "LOCKSTEP_CA", value_name = "FILE")]
    ca: Option<PathBuf>,
    /// The virtual host [default: all for a list or for definitions, and otherwise /]
    #[arg(long, global = true, env = "LOCKSTEP_VHOST", value_name = "NAME")]
    vhost: Option<String>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

/// With no action, it lists.
#[derive(Args)]
pub(super) struct Actions<A: Subcommand> {
    #[command(subcommand)]
    action: Option<A>,
    #[command(flatten)]
    listing: Listing,
}

#[derive(Args)]
pub(super) struct Listing {
    #[command(flatten)]
    view: output::View,
    #[command(flatten)]
    target: Target,
}

#[derive(Args)]
pub(super) struct With<A: Args> {
    #[command(flatten)]
    arguments: A,
    #[command(flatten)]
    target: Target,
}

#[derive(Args)]
pub(super) struct OfQueue {
    queue: String,
}

pub(super) fn run(command: Command) -> Done {
    let to = Client::new;
    let listed = |Listing { view, target }| Client::new(target).map(|client| client.with_view(view));
    match command {
        Command::Status(target) => status::cluster(&to(target)?),
        Command::Top(it) => top::run(&to(it.target)?, it.arguments),
        Command::Channels(it) => clients::channels(&listed(it)?),
        Command::Consumers(it) => clients::consumers(&listed(it)?),
        Command::Cluster(it) => cluster::members(&listed(it.listing)?, it.action),
        Command::Replicas(it) => cluster::replicas(&listed(it.listing)?, it.action),
        Command::Queues(it) => topology::queues(&listed(it.listing)?, it.action),
        Command::Mqtt(it) => mqtt::run(&listed(it.listing)?, it.action),
        Command::Streams(it) => streams::run(&listed(it.listing)?, it.action),
        Command::Exchanges(it) => topology::exchanges(&listed(it.listing)?, it.action),
        Command::Connections(it) => clients::connections(&listed(it.listing)?, it.action),
        Command::Users(it) => access::users(&listed(it.listing)?, it.action),
        Command::Vhosts(it) => access::virtual_hosts(&listed(it.listing)?, it.action),
        Command::Policies(it) => topology::policies(&listed(it.listing)?, it.action),
        Command::Links(it) => links::run(&listed(it.listing)?, it.action),
        Command::Definitions(it) => definitions::run(&listed(it.listing)?, it.action.expect("it is required")),
        Command::Purge(it) => messages::purge(&to(it.target)?, it.arguments),
        Command::Publish(it) => messages::publish(&to(it.target)?, it.arguments),
        Command::Consume(it) => messages::consume(&to(it.target)?, it.arguments),
        Command::Browse(it) => browse::list(&to(it.target)?, it.arguments),
        Command::Redrive(it) => browse::redrive(&to(it.target)?, it.arguments),
        Command::QuorumStatus(it) => status::quorum(&to(it.target)?, &it.arguments.queue),
        Command::Backup(it) => backup::run(&to(it.target)?, it.arguments),
        Command::Restore(it) => backup::restore(&to(it.target)?, it.arguments),
        Command::Migrate(it) => migrate::run(&to(it.target)?, it.arguments),
    }
}

/// Parses `KEY=VALUE`. A value that is valid JSON is taken as that, and any other as a string.
fn pair(text: &str) -> Result<(String, serde_json::Value), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.trim().into(), serde_json::from_str(value).unwrap_or_else(|_| value.into())))
}

/// Reads up to 1 MiB of text from standard input.
fn read_stdin() -> Result<String, CliError> {
    let mut bytes = Vec::new();
    std::io::stdin().take(1 << 20).read_to_end(&mut bytes)?;
    Ok(crate::text::decode(&bytes)?.into_owned())
}

/// How often a command asks again while it waits for the cluster.
const POLL_INTERVAL: std::time::Duration = std::time::Duration::from_millis(200);
