//! `lockstep cluster` and `lockstep replicas`.

use super::output::{self, cell, rows};
use super::repairs::{self, Repair};
use super::{CliError, Client, Done, POLL_INTERVAL};
use hyper::Method;
use indicatif::{HumanBytes, ProgressBar};
use serde_json::{Value, json};
use std::io::{Write, stdout};

#[derive(clap::Subcommand)]
pub(in crate::cli) enum Members {
    /// List the members and the moves under way, which is the default
    List,
    /// Remove a live or a dead node for good, and wait until its replicas have moved
    Remove { name: String },
    /// Hand over a node's leaderships and close its connections. It takes no clients until it restarts or resumes
    Drain { name: String },
    /// End a node's drain
    Resume { name: String },
    /// Even out the replicas and the leaders, and wait until the replicas have moved
    Rebalance,
    /// Have a virtual host that has lost its majority for good serve again, from the best replica that is left
    ///
    /// It says what it will do and what may be lost, and asks first.
    Recover(Repair),
    /// Have every replica of a virtual host pass over the log entry at which they keep failing
    ///
    /// It says what it will do and what may be lost, and asks first.
    SetAside(Repair),
    /// Let members serve without a plugin that the cluster requires, so that it can be taken out one node at a time
    ///
    /// Clients of those members pass none of its hooks. The waiver ends when no member runs the plugin any more.
    WaivePlugin {
        name: String,
        /// Require it again
        #[arg(long)]
        undo: bool,
    },
}

#[derive(clap::Subcommand)]
pub(in crate::cli) enum Replicas {
    /// List them, which is the default
    List,
    /// Give a virtual host one more replica, and wait until it votes
    Add(Place),
    /// Give a virtual host one replica fewer
    Remove(Place),
}

#[derive(clap::Args)]
pub(in crate::cli) struct Place {
    #[arg(value_name = "VHOST")]
    virtual_host: String,
    node: String,
}

pub(super) fn members(client: &Client, action: Option<Members>) -> Done {
    match action.unwrap_or(Members::List) {
        Members::List => list(client),
        Members::Recover(repair) => repairs::run(client, "recovery", repair),
        Members::SetAside(repair) => repairs::run(client, "set-aside", repair),
        Members::Remove { name } => {
            client.delete(&["cluster", "nodes", &name])?;
            wait(client, |cluster| rows(&cluster["nodes"]).all(|node| node["name"] != name))?;
            client.report(format!("Removed node {name}."))
        }
        Members::Drain { name } => {
            client.put(&["cluster", "nodes", &name, "drain"], Value::Null)?;
            let cluster = client.get(&["cluster"])?;
            match rows(&cluster["nodes"]).find(|node| node["name"] == name).and_then(|node| node["leads"].as_u64()) {
                Some(count @ 1..) => Err(format!(
                    "node {name} is drained, but still leads {count} of the vhosts, which would stop with it; \
                     `lockstep replicas` shows them, and `lockstep cluster resume {name}` ends the drain"
                )
                .into()),
                _ => client.report(format!("Drained node {name}.")),
            }
        }
        Members::Resume { name } => {
            client.delete(&["cluster", "nodes", &name, "drain"])?;
            client.report(format!("Node {name} takes clients again."))
        }
        Members::WaivePlugin { name, undo } => {
            let (method, state) = if undo { (Method::DELETE, "no longer waived") } else { (Method::PUT, "waived") };
            client.call(method, &["cluster", "plugins", &name, "waiver"], "", Value::Null)?;
            client.report(format!("Plugin '{name}' is {state}."))
        }
        Members::Rebalance => {
            client.post(&["cluster", "rebalance"], Value::Null)?;
            wait(client, |cluster| rows(&cluster["moves"]).next().is_none())?;
            client.report("The replicas are spread evenly, and the leaders follow within seconds.")
        }
    }
}

pub(super) fn replicas(client: &Client, action: Option<Replicas>) -> Done {
    let (Place { virtual_host, node }, method) = match action.unwrap_or(Replicas::List) {
        Replicas::List => return list_replicas(client),
        Replicas::Add(place) => (place, Method::PUT),
        Replicas::Remove(place) => (place, Method::DELETE),
    };
    client.call(method.clone(), &["replicas", &virtual_host, &node], "", Value::Null)?;
    match (method == Method::PUT, wait_for_replicas(client, &virtual_host)?.contains(&node)) {
        (true, true) => client.report(format!("Vhost '{virtual_host}' has a replica on node {node}.")),
        (false, false) => client.report(format!("Vhost '{virtual_host}' has no replica on node {node}.")),
        _ => Err("the move was undone, since a node stayed away or another change overtook it".into()),
    }
}

/// Waits until a virtual host has stopped moving, and returns the nodes that have a replica of it.
pub(super) fn wait_for_replicas(client: &Client, virtual_host: &str) -> Result<Vec<String>, CliError> {
    wait(client, |cluster| rows(&cluster["moves"]).all(|it| it["vhost"] != virtual_host))?;
    let groups = client.get(&["replicas"])?;
    let replicas = rows(&groups).filter(|it| it["vhost"] == virtual_host).flat_map(|it| rows(&it["replicas"]));
    Ok(replicas.map(|replica| cell(&replica["node"])).collect())
}

fn list(client: &Client) -> Done {
    let cluster = client.get(&["cluster"])?;
    if client.wants_json {
        return output::json(&cluster);
    }
    let columns = [
        ("NODE", "/name"),
        ("STATE", "/state"),
        ("ADDRESS", "/address"),
        ("REPLICAS", "/replicas"),
        ("LEADS", "/leads"),
        ("CONNECTIONS", "/connections"),
        ("RELAYED", "/relayed"),
        ("MACHINE", "/machine_version"),
    ];
    client.show(&cluster["nodes"], &columns)?;
    if rows(&cluster["required_plugins"]).next().is_some() {
        writeln!(stdout(), "Required plugins: {}", cell(&cluster["required_plugins"]))?;
    }
    Ok(rows(&cluster["moves"]).try_for_each(|it| writeln!(stdout(), "Moving {}", progress(it)))?)
}

fn list_replicas(client: &Client) -> Done {
    let groups = client.get(&["replicas"])?;
    let is_wanted = |group: &&Value| {
        group["vhost"].as_str().is_some_and(|it| client.vhost.as_deref().is_none_or(|wanted| wanted == it))
    };
    let listed = rows(&groups).filter(is_wanted).map(|group| {
        let nodes = |key: &str, value: &str| {
            Value::from_iter(rows(&group["replicas"]).filter(|it| it[key] == value).map(|it| it["node"].clone()))
        };
        json!({
            "vhost": group["vhost"], "leader": nodes("role", "leader")[0], "voters": nodes("membership", "voter"),
            "learners": nodes("membership", "learner"), "down": nodes("role", "unreachable"),
        })
    });
    let columns = [
        ("VHOST", "/vhost"),
        ("LEADER", "/leader"),
        ("VOTERS", "/voters"),
        ("LEARNERS", "/learners"),
        ("DOWN", "/down"),
    ];
    client.show(&listed.collect(), &columns)
}

fn progress(of: &Value) -> String {
    let arriving = rows(&of["to"]).map(|to| {
        let how_far = match (to["fetched_bytes"].as_u64().zip(to["snapshot_bytes"].as_u64()), to["lag"].as_u64()) {
            (Some((done, total)), _) => format!("{} of {}", HumanBytes(done), HumanBytes(total)),
            (None, Some(lag)) => format!("{lag} entries behind"),
            (None, None) => "not answering".into(),
        };
        format!(" to {} ({how_far})", cell(&to["node"]))
    });
    let leaving = rows(&of["from"]).map(|from| format!(" off {}", cell(from)));
    let what =
        if of["vhost"].is_null() { "users and settings".into() } else { format!("vhost '{}'", cell(&of["vhost"])) };
    what + &Vec::from_iter(arriving.chain(leaving)).join(",")
}

/// Shows progress until `is_done`. The change goes on if the wait is interrupted.
fn wait(client: &Client, is_done: impl Fn(&Value) -> bool) -> Done {
    let spinner = ProgressBar::new_spinner();
    loop {
        let cluster = client.get(&["cluster"]).map_err(|error| format!("{error}; the change goes on by itself"))?;
        if is_done(&cluster) {
            spinner.finish_and_clear();
            return Ok(());
        }
        let mut moves = rows(&cluster["moves"]);
        let (first, more) = (moves.next().map(progress).unwrap_or_default(), moves.count());
        let more = if more == 0 { String::new() } else { format!(", and {more} more") };
        spinner.set_message(format!("Moving {first}{more}"));
        std::thread::sleep(POLL_INTERVAL);
    }
}
