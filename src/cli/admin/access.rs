//! `lockstep users` and `lockstep vhosts`.

use super::output::rows;
use super::{CliError, Client, Done};
use clap::{Args, Subcommand};
use serde_json::json;
use std::io::{IsTerminal, stdin};

#[derive(Subcommand)]
pub(in crate::cli) enum Users {
    /// List them, which is the default
    List,
    /// Add a user. The password is asked for, or read from standard input
    Add {
        name: String,
        /// administrator, monitoring, policymaker, management or impersonator
        #[arg(long, value_name = "TAG,...", value_delimiter = ',')]
        tags: Vec<String>,
        /// For a user who logs in by certificate
        #[arg(long)]
        no_password: bool,
    },
    /// Change a password, which is asked for or read from standard input
    Password { name: String },
    /// Replace a user's tags; '' removes them all
    Tags {
        name: String,
        #[arg(value_delimiter = ',', required = true)]
        tags: Vec<String>,
    },
    /// Delete a user, and close their connections
    Delete { name: String },
    /// List the permissions
    Permissions,
    /// Set which names a user may use in the virtual host. Each is a regular expression: '.*' allows all, '' none
    Grant {
        name: String,
        /// To declare and delete
        #[arg(long, value_name = "PATTERN")]
        configure: String,
        /// To publish to, and to bind
        #[arg(long, value_name = "PATTERN")]
        write: String,
        /// To consume from, purge, and bind to
        #[arg(long, value_name = "PATTERN")]
        read: String,
    },
    /// Put a user out of the virtual host
    Revoke { name: String },
    /// Set max-connections or max-channels
    Limit(Limit),
}

#[derive(Subcommand)]
pub(in crate::cli) enum VirtualHosts {
    /// List them, which is the default
    List,
    /// Add a virtual host, or change one
    Add {
        name: String,
        #[arg(long, value_name = "TEXT")]
        description: Option<String>,
        /// classic or quorum
        #[arg(long, value_name = "TYPE")]
        default_queue_type: Option<String>,
        /// On how many nodes it is kept [default: 3]
        #[arg(long, value_name = "COUNT")]
        replicas: Option<u8>,
    },
    /// Delete a virtual host, with all that is in it
    Delete { name: String },
    /// Switch the firehose on amq.rabbitmq.trace on or off
    Trace {
        name: String,
        #[arg(value_parser = ["on", "off"])]
        state: String,
    },
    /// List the limits
    Limits,
    /// Set max-connections, max-channels or max-queues
    Limit(Limit),
}

#[derive(Args)]
pub(in crate::cli) struct Limit {
    name: String,
    limit: String,
    /// -1 removes the limit
    #[arg(allow_negative_numbers = true)]
    value: i64,
}

fn put_user(client: &Client, name: &str, user: serde_json::Value, sentence: &str) -> Done {
    let answer = client.call(hyper::Method::PUT, &["users", name], "", user)?;
    if answer.is_null() { client.report(sentence) } else { super::definitions::conclude(client, sentence, &answer) }
}

pub(super) fn users(client: &Client, action: Option<Users>) -> Done {
    match action.unwrap_or(Users::List) {
        Users::List => client.list(&["users"], &[("NAME", "/name"), ("TAGS", "/tags"), ("LIMITS", "/limits")]),
        Users::Add { name, tags, no_password } => {
            if rows(&client.get(&["users"])?).any(|user| user["name"] == name) {
                return Err(format!("the user {name:?} exists; `users password` and `users tags` change one").into());
            }
            let password = if no_password { String::new() } else { password()? };
            let added = format!("Added user '{name}'. `lockstep users grant` lets them into a virtual host.");
            put_user(client, &name, json!({ "password": password, "tags": tags }), &added)
        }
        Users::Password { name } => {
            let tags = client.get(&["users", &name])?["tags"].take();
            client.put(&["users", &name], json!({ "password": password()?, "tags": tags }))?;
            client.report(format!("Changed the password of '{name}'."))
        }
        Users::Tags { name, mut tags } => {
            tags.retain(|tag| !tag.is_empty());
            client.get(&["users", &name])?;
            put_user(client, &name, json!({ "tags": tags }), &format!("Changed the tags of '{name}'."))
        }
        Users::Delete { name } => {
            client.delete(&["users", &name]).and_then(|()| client.report(format!("Deleted user '{name}'.")))
        }
        Users::Permissions => {
            let columns = [
                ("USER", "/user"),
                ("VHOST", "/vhost"),
                ("CONFIGURE", "/configure"),
                ("WRITE", "/write"),
                ("READ", "/read"),
            ];
            client.list(&of_the_host(client, "permissions"), &columns)
        }
        Users::Grant { name, configure, write, read } => {
            let patterns = json!({ "configure": configure, "write": write, "read": read });
            client.put(&["permissions", client.home(), &name], patterns)?;
            client.report(format!("Set the permissions of '{name}' in vhost '{}'.", client.home()))
        }
        Users::Revoke { name } => {
            client.delete(&["permissions", client.home(), &name])?;
            client.report(format!("Removed the permissions of '{name}' in vhost '{}'.", client.home()))
        }
        Users::Limit(limit) => limit.set(client, "user-limits"),
    }
}

pub(super) fn virtual_hosts(client: &Client, action: Option<VirtualHosts>) -> Done {
    match action.unwrap_or(VirtualHosts::List) {
        VirtualHosts::List => {
            let columns = [
                ("NAME", "/name"),
                ("READY", "/messages_ready"),
                ("UNACKED", "/messages_unacknowledged"),
                ("REPLICAS", "/replicas"),
                ("QUEUE TYPE", "/default_queue_type"),
                ("DESCRIPTION", "/description"),
            ];
            client.list(&["vhosts"], &columns)
        }
        VirtualHosts::Add { name, description, default_queue_type, replicas } => {
            client.put(
                &["vhosts", &name],
                json!({ "description": description, "default_queue_type": default_queue_type, "replicas": replicas }),
            )?;
            match replicas.map(|_| super::cluster::wait_for_replicas(client, &name)).transpose()? {
                Some(nodes) if replicas.is_some_and(|wanted| nodes.len() < usize::from(wanted)) => {
                    client.report(format!(
                        "Vhost '{name}' is ready, on {}. It gets its other replicas as nodes join.",
                        nodes.join(", ")
                    ))
                }
                Some(nodes) => client.report(format!("Vhost '{name}' is ready, on {}.", nodes.join(", "))),
                None => client.report(format!("Vhost '{name}' is ready.")),
            }
        }
        VirtualHosts::Delete { name } => {
            client.delete(&["vhosts", &name]).and_then(|()| client.report(format!("Deleted vhost '{name}'.")))
        }
        VirtualHosts::Trace { name, state } => {
            client.get(&["vhosts", &name])?;
            client.put(&["vhosts", &name], json!({ "tracing": state == "on" }))?;
            client.report(format!("Tracing is {state} in vhost '{name}'."))
        }
        VirtualHosts::Limits => {
            client.list(&client.everywhere("vhost-limits"), &[("VHOST", "/vhost"), ("LIMITS", "/value")])
        }
        VirtualHosts::Limit(limit) => limit.set(client, "vhost-limits"),
    }
}

impl Limit {
    fn set(self, client: &Client, kind: &str) -> Done {
        client.put(&[kind, &self.name, &self.limit], json!({ "value": self.value }))?;
        client.report(format!("{} {} for '{}'.", if self.value < 0 { "Removed" } else { "Set" }, self.limit, self.name))
    }
}

pub(super) fn of_the_host<'a>(client: &'a Client, kind: &'a str) -> Vec<&'a str> {
    client.vhost.iter().flat_map(|name| ["vhosts", name]).chain([kind]).collect()
}

/// Reads a password from the terminal or standard input, since every user of the machine can see a command line.
fn password() -> Result<String, CliError> {
    let password = if stdin().is_terminal() {
        let terminal = console::Term::stderr();
        let ask = |prompt| terminal.write_str(prompt).and_then(|()| terminal.read_secure_line());
        let first = ask("Password: ")?;
        ask("Again: ")?.eq(&first).then_some(first).ok_or("the two passwords differ")?
    } else {
        super::read_stdin()?.trim_end_matches(['\r', '\n']).into()
    };
    if password.is_empty() {
        return Err("the password is empty; type it, or pipe it to standard input".into());
    }
    Ok(password)
}
