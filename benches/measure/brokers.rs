//! Fresh clusters of Lockstep and of RabbitMQ, for measuring one beside the other.
//!
//! RabbitMQ is taken from `RABBITMQ_PREFIX`, which is a conda environment with `rabbitmq-server`.

use crate::Result;
use crate::node::{Node, channel, free_addresses};
use crate::perf::{Process, with_slow_disk};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};
use tempfile::TempDir;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Broker {
    Lockstep,
    RabbitMQ,
}

pub struct Cluster {
    pub uris: Vec<String>,
    pub pids: Vec<u32>,
    _nodes: Vec<Node>,
    _processes: Vec<Process>,
    _directory: Option<TempDir>,
}

impl Broker {
    /// Those that can be started here.
    pub fn all() -> Vec<Self> {
        [Self::Lockstep].into_iter().chain(env::var_os("RABBITMQ_PREFIX").map(|_| Self::RabbitMQ)).collect()
    }

    /// Starts one node or three, and resolves once each of them serves.
    pub async fn start(self, count: usize) -> Result<Cluster> {
        let nodes = match (self, count) {
            (Self::RabbitMQ, _) => return rabbitmq(&PathBuf::from(env::var("RABBITMQ_PREFIX")?), count).await,
            (_, 1) => Vec::from(Node::cluster::<1>().await?),
            _ => Vec::from(Node::cluster::<3>().await?),
        };
        let uris = nodes.iter().map(|node| format!("amqp://guest:guest@{}", node.amqp)).collect();
        let pids = nodes.iter().map(Node::pid).collect::<Result<_>>()?;
        Ok(Cluster { uris, pids, _nodes: nodes, _processes: Vec::new(), _directory: None })
    }
}

impl Cluster {
    /// Adds up a figure of each node's process.
    pub fn total(&self, figure: impl Fn(u32) -> Result<f64>) -> Result<f64> {
        self.pids.iter().map(|pid| figure(*pid)).sum()
    }
}

async fn rabbitmq(prefix: &Path, count: usize) -> Result<Cluster> {
    let (directory, addresses) = (tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?, free_addresses(2 * count + 1)?);
    let port = |number: usize| addresses[number].rsplit(':').next().unwrap_or_default();
    let mut epmd = Command::new(prefix.join("bin/epmd"));
    let mut processes = vec![Process(epmd.args(["-address", "127.0.0.1", "-port", port(2 * count)]).spawn()?)];
    let members = String::from_iter(
        (0..count).map(|it| format!("cluster_formation.classic_config.nodes.{it} = n{it}@localhost\n")),
    );
    for (number, address) in addresses.iter().enumerate().take(count) {
        let home = directory.path().join(number.to_string());
        let settings =
            format!("listeners.tcp.1 = {address}\ncluster_formation.peer_discovery_backend = classic_config\n");
        fs::create_dir(&home)?;
        fs::write(home.join("rabbitmq.conf"), settings + &members)?;
        let mut server = with_slow_disk(&prefix.join("lib/rabbitmq/sbin/rabbitmq-server"));
        for (name, file) in [
            ("CONFIG_FILE", "rabbitmq.conf"),
            ("ENABLED_PLUGINS_FILE", "plugins"),
            ("MNESIA_BASE", "data"),
            ("LOG_BASE", ""),
        ] {
            server.env(format!("RABBITMQ_{name}"), home.join(file));
        }
        server.env("PATH", format!("{}/bin:{}", prefix.display(), env::var("PATH")?)).env("HOME", &home);
        server.env("RABBITMQ_NODENAME", format!("n{number}@localhost")).env("RABBITMQ_DIST_PORT", port(count + number));
        // With input allowed, the script becomes the broker's process.
        server.env("ERL_EPMD_PORT", port(2 * count)).env("RABBITMQ_ALLOW_INPUT", "true");
        server.env(
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS",
            "-noinput -start_epmd false -setcookie benchmark -kernel inet_dist_use_interface {127,0,0,1}",
        );
        processes.push(Process(server.stdout(Stdio::null()).spawn()?));
    }
    let uris = Vec::from_iter(addresses[..count].iter().map(|address| format!("amqp://guest:guest@{address}")));
    for uri in &uris {
        channel(uri).await?;
    }
    let pids = processes[1..].iter().map(|process| process.0.id()).collect();
    Ok(Cluster { uris, pids, _nodes: Vec::new(), _processes: processes, _directory: Some(directory) })
}
