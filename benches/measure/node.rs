//! Nodes as child processes, and what the kernel says of them.

use crate::perf::{Process, lockstep, with_slow_disk};
use crate::{Result, eventually};
use lapin::{Channel, Connection};
use serde_json::Value;
use std::ffi::OsString;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, process::Stdio};
use tempfile::TempDir;

pub const MIB: f64 = (1 << 20) as f64;

pub struct Node {
    pub name: String,
    pub amqp: String,
    pub http: String,
    pub stream: String,
    pub mqtt: String,
    /// What the next start runs.
    pub binary: PathBuf,
    arguments: Vec<OsString>,
    process: Option<Process>,
    directory: TempDir,
}

impl Node {
    /// Resolves once each of them serves.
    pub async fn cluster<const N: usize>() -> Result<[Self; N]> {
        Self::cluster_of(&lockstep()).await
    }

    pub async fn cluster_of<const N: usize>(binary: &Path) -> Result<[Self; N]> {
        Self::found(binary, async |address| Ok(address)).await
    }

    /// `lead_to` gives the address at which a node's peers reach the one on which it listens.
    pub async fn distant_cluster<const N: usize>(lead_to: impl AsyncFn(String) -> Result<String>) -> Result<[Self; N]> {
        Self::found(&lockstep(), lead_to).await
    }

    async fn found<const N: usize>(
        binary: &Path,
        lead_to: impl AsyncFn(String) -> Result<String>,
    ) -> Result<[Self; N]> {
        let addresses = free_addresses(5 * N)?;
        let (mut peers, mut nodes) = (Vec::new(), Vec::new());
        for number in 0..N {
            peers.push(format!("n{number}={}", lead_to(addresses[5 * number].clone()).await?));
        }
        for (number, own) in addresses.chunks(5).enumerate() {
            let (name, amqp, http) = (format!("n{number}"), own[1].clone(), own[2].clone());
            let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
            let flags = ["serve", "--log", "error", "--node", &name, "--amqp-addr", &amqp, "--http-addr", &http];
            let mut arguments = Vec::from(flags.map(OsString::from));
            arguments.extend(["--data-dir".into(), directory.path().into()]);
            if N > 1 {
                arguments.extend([
                    "--peers".into(),
                    peers.join(",").into(),
                    "--peer-addr".into(),
                    own[0].clone().into(),
                ]);
            }
            nodes.push(Self {
                name,
                amqp,
                http,
                stream: own[3].clone(),
                mqtt: own[4].clone(),
                binary: binary.into(),
                arguments,
                process: None,
                directory,
            });
        }
        nodes.iter_mut().try_for_each(Self::start)?;
        for node in &nodes {
            node.channel().await?;
        }
        Ok(nodes.try_into().map_err(|_| "there are N")?)
    }

    /// Starts a node that joins this one's cluster.
    pub fn admit(&self, name: &str) -> Result<Self> {
        let [peer, amqp, http, stream, mqtt] = free_addresses(5)?.try_into().map_err(|_| "there are five")?;
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        let flags = ["serve", "--log", "error", "--node", name, "--amqp-addr", &amqp, "--http-addr", &http];
        let mut arguments = Vec::from_iter(flags.iter().chain(&["--peer-addr", &peer]).map(OsString::from));
        let contact = self.arguments.last().ok_or("it has no peer address")?.clone();
        arguments.extend(["--data-dir".into(), directory.path().into(), "--join".into(), contact]);
        let (name, binary) = (name.into(), self.binary.clone());
        let mut node = Self { name, amqp, http, stream, mqtt, binary, arguments, process: None, directory };
        node.start().map(|()| node)
    }

    pub fn start(&mut self) -> Result {
        let mut command = with_slow_disk(&self.binary);
        // As variables, which a release without these protocols ignores.
        command
            .env("LOCKSTEP_STREAM_ADDR", &self.stream)
            .env("LOCKSTEP_MQTT_ADDR", &self.mqtt)
            .args(&self.arguments)
            .stdout(Stdio::null());
        if self.arguments.contains(&"--peer-addr".into()) {
            command.env("LOCKSTEP_CLUSTER_SECRET", "a secret for benchmarks");
        }
        self.process = Some(Process(command.spawn()?));
        Ok(())
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// SIGTERM.
    pub fn stop(&mut self) -> Result {
        let mut process = self.process.take().ok_or("it is down")?;
        process.signal("TERM")?;
        Ok(process.0.wait().map(drop)?)
    }

    pub fn uri(&self) -> String {
        format!("amqp://{}", self.amqp)
    }

    pub async fn channel(&self) -> Result<(Connection, Channel)> {
        channel(&self.uri()).await
    }

    pub fn http(&self, method: &str, path: &str) -> Result<Value> {
        self.send(method, path, "")
    }

    pub fn send(&self, method: &str, path: &str, body: &str) -> Result<Value> {
        request(&self.http, method, path, body)
    }

    /// Reads an answer without parsing it.
    pub fn download(&self, path: &str) -> Result {
        exchange(&self.http, "GET", path, "").map(drop)
    }

    pub async fn queue_when(&self, name: &str, check: impl Fn(&Value) -> bool) -> Result<Value> {
        eventually("a queue's state", async || {
            self.http("GET", &format!("queues/%2F/{name}?columns=consumers,leader,messages")).ok().filter(&check)
        })
        .await
    }

    pub fn pid(&self) -> Result<u32> {
        Ok(self.process.as_ref().ok_or("it is down")?.0.id())
    }

    pub fn signal(&self, name: &str) -> Result {
        self.process.as_ref().ok_or("it is down")?.signal(name)
    }

    /// The value of a metric, given with its labels.
    pub fn metric(&self, name: &str) -> Result<f64> {
        let all = exchange(&self.http, "GET", "/metrics", "")?;
        let value = all.lines().find_map(|line| line.strip_prefix("lockstep_")?.strip_prefix(name)?.strip_prefix(' '));
        Ok(value.ok_or(format!("there is no {name}"))?.parse()?)
    }

    pub fn resident_bytes(&self) -> Result<f64> {
        resident_bytes(self.pid()?)
    }

    pub fn peak_bytes(&self) -> Result<f64> {
        peak_bytes(self.pid()?)
    }

    pub fn written_bytes(&self) -> Result<f64> {
        kernel_says(self.pid()?, "io", "write_bytes:")
    }

    /// The percentage of a core that it uses in the next 10 s.
    pub async fn cpu_percent(&self) -> Result<f64> {
        let before = cpu_seconds(self.pid()?)?;
        tokio::time::sleep(Duration::from_secs(10)).await;
        Ok((cpu_seconds(self.pid()?)? - before) * 10.0)
    }

    /// Those of the virtual hosts.
    pub fn files(&self) -> Vec<PathBuf> {
        let entries = |path: &Path| fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
        let groups = entries(self.directory.path()).filter(|group| !group.ends_with("group-0"));
        groups.flat_map(|group| entries(&group)).collect()
    }

    /// It has to be down.
    pub fn remove_messages(&self) -> Result {
        Ok(self.files().iter().try_for_each(fs::remove_file)?)
    }

    pub fn disk_bytes(&self) -> f64 {
        self.files().iter().flat_map(fs::metadata).map(|file| file.blocks() as f64 * 512.0).sum()
    }
}

pub fn free_addresses(count: usize) -> Result<Vec<String>> {
    let listeners = (0..count).map(|_| TcpListener::bind("127.0.0.1:0")).collect::<std::io::Result<Vec<_>>>()?;
    Ok(listeners.iter().flat_map(|it| it.local_addr()).map(|it| it.to_string()).collect())
}

fn kernel_says(pid: u32, file: &str, label: &str) -> Result<f64> {
    let all = fs::read_to_string(format!("/proc/{pid}/{file}"))?;
    let value = all.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next());
    Ok(value.ok_or(format!("there is no {label}"))?.parse()?)
}

pub fn resident_bytes(pid: u32) -> Result<f64> {
    Ok(kernel_says(pid, "status", "VmRSS:")? * 1024.0)
}

pub fn peak_bytes(pid: u32) -> Result<f64> {
    Ok(kernel_says(pid, "status", "VmHWM:")? * 1024.0)
}

pub fn cpu_seconds(pid: u32) -> Result<f64> {
    let figures = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    Ok(figures.split(' ').skip(13).take(2).flat_map(str::parse::<f64>).sum::<f64>() / 100.0)
}

/// A channel on a connection of its own, as soon as the broker takes one.
pub async fn channel(uri: &str) -> Result<(Connection, Channel)> {
    let connection =
        eventually("a connection", async || Connection::connect(uri, Default::default()).await.ok()).await?;
    let channel = connection.create_channel().await?;
    Ok((connection, channel))
}

/// The body of a successful answer, as guest.
pub fn request(address: &str, method: &str, path: &str, body: &str) -> Result<Value> {
    Ok(serde_json::from_str(&exchange(address, method, &format!("/api/{path}"), body)?).unwrap_or_default())
}

fn exchange(address: &str, method: &str, path: &str, body: &str) -> Result<String> {
    let (mut socket, mut response) = (TcpStream::connect(address)?, String::new());
    let headers = format!(
        "Authorization: Basic Z3Vlc3Q6Z3Vlc3Q=\r\nContent-Type: application/json\r\nContent-Length: {}",
        body.len()
    );
    socket.write_all(format!("{method} {path} HTTP/1.0\r\n{headers}\r\n\r\n{body}").as_bytes())?;
    socket.read_to_string(&mut response)?;
    match response.split_once("\r\n\r\n") {
        Some((head, body)) if head.split(' ').nth(1).is_some_and(|status| status.starts_with('2')) => Ok(body.into()),
        _ => Err(response.into()),
    }
}
