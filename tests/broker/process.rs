//! Nodes as child processes.

use crate::eventually;
use lapin::{Channel, Connection, ConnectionProperties};
use serde_json::Value;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicU32, Ordering};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

pub const GUEST: &str = "Z3Vlc3Q6Z3Vlc3Q=";

pub struct Node {
    pub name: String,
    pub amqp: String,
    pub http: String,
    pub peers: Option<String>,
    /// Where it takes peers, if it is not among `peers`.
    pub peer_addr: Option<String>,
    pub secret: String,
    pub flags: Vec<String>,
    pub program: PathBuf,
    /// Arguments for the shell's `ulimit`.
    pub caps: &'static [&'static str],
    directory: TempDir,
    process: Option<Child>,
}

/// Below the range from which the system picks, so that the port is still free when its node restarts.
pub fn free_address() -> String {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    loop {
        let port = 16_000 + (std::process::id() % 16 * 1000 + TAKEN.fetch_add(1, Ordering::Relaxed)) % 16_000;
        let address = format!("127.0.0.1:{port}");
        if std::net::TcpStream::connect(&address).is_err() {
            return address;
        }
    }
}

pub fn lockstep() -> Command {
    isolated(env!("CARGO_BIN_EXE_lockstep").as_ref())
}

pub fn example(name: &str) -> PathBuf {
    let program = Path::new(env!("CARGO_BIN_EXE_lockstep")).with_file_name("examples").join(name);
    // `cargo test` builds it, unless it is told to run only some of the tests.
    if !program.exists() {
        let profile = if cfg!(debug_assertions) { "dev" } else { "release" };
        let mut build = Command::new(env!("CARGO"));
        assert!(build.args(["build", "--example", name, "--profile", profile]).status().unwrap().success());
    }
    program
}

fn isolated(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("LOCKSTEP_PEERS", "");
    command
}

impl Node {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            amqp: free_address(),
            http: free_address(),
            peers: None,
            peer_addr: None,
            secret: "a secret for tests".into(),
            flags: Vec::new(),
            program: env!("CARGO_BIN_EXE_lockstep").into(),
            caps: &[],
            directory: TempDir::new().unwrap(),
            process: None,
        }
    }

    pub fn alone() -> Self {
        Self::alone_with(&[])
    }

    pub fn alone_with(flags: &[&str]) -> Self {
        let mut node = Self::new("solo");
        node.flags = flags.iter().map(|flag| flag.to_string()).collect();
        node.start();
        node
    }

    /// Three members that have not been started.
    pub fn members() -> [Self; 3] {
        let names = ["n1", "n2", "n3"];
        let peers = names.map(|name| format!("{name}={}", free_address().replace("127.0.0.1", "localhost"))).join(",");
        names.map(|name| {
            let mut node = Self::new(name);
            node.peers = Some(peers.clone());
            node
        })
    }

    pub fn cluster() -> [Self; 3] {
        let mut nodes = Self::members();
        nodes.iter_mut().for_each(Self::start);
        nodes
    }

    pub fn data_dir(&self) -> PathBuf {
        self.directory.path().join("data")
    }

    pub fn command(&self) -> Command {
        let mut command = isolated(&self.program);
        if !self.caps.is_empty() {
            let caps = String::from_iter(self.caps.iter().map(|cap| format!("ulimit {cap}; ")));
            command = isolated("/bin/sh".as_ref());
            command.args(["-c", &format!(r#"{caps}exec "$0" "$@""#)]).arg(&self.program);
        }
        command.args(["serve", "--node", &self.name, "--amqp-addr", &self.amqp]).args(&self.flags);
        command.env("LOCKSTEP_HTTP_ADDR", &self.http).env("LOCKSTEP_DATA_DIR", self.data_dir());
        if let Some(peers) = &self.peers {
            command.args(["--peers", peers]).env("LOCKSTEP_CLUSTER_SECRET", &self.secret);
        }
        if let Some(address) = &self.peer_addr {
            command.args(["--peer-addr", address]).env("LOCKSTEP_CLUSTER_SECRET", &self.secret);
        }
        command
    }

    pub fn start(&mut self) {
        let log = File::options().create(true).append(true).open(self.directory.path().join("log")).unwrap();
        self.process = Some(self.command().stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    pub fn restart(&mut self) {
        self.kill();
        self.start();
    }

    pub fn signal(&self, name: &str) {
        let script = format!("kill -{name} {}", self.process.as_ref().unwrap().id());
        assert!(Command::new("/bin/sh").args(["-c", &script]).status().unwrap().success());
    }

    pub async fn exit(&mut self) -> ExitStatus {
        let status = eventually("the node to exit", async || self.process.as_mut().unwrap().try_wait().unwrap()).await;
        self.process = None;
        status
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.directory.path().join("log")).unwrap_or_default()
    }

    pub async fn logs(&self, text: &str) {
        eventually(text, async || self.log().contains(text).then_some(())).await;
    }

    pub fn disk_bytes(&self) -> u64 {
        files_under(&self.data_dir()).iter().map(|file| file.metadata().map_or(0, |it| it.len())).sum()
    }

    pub async fn connect(&self) -> Connection {
        self.connect_to("%2f").await
    }

    pub async fn connect_to(&self, virtual_host: &str) -> Connection {
        let url = format!("amqp://guest:guest@{}/{virtual_host}", self.amqp);
        eventually("a connection", async || Connection::connect(&url, ConnectionProperties::default()).await.ok()).await
    }

    /// A channel in confirm mode, on a connection of its own.
    pub async fn channel(&self) -> (Connection, Channel) {
        let connection = self.connect().await;
        let channel = connection.create_channel().await.unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        (connection, channel)
    }

    pub async fn http_get(&self, path: &str, credentials: &str) -> Option<(u16, Value)> {
        self.http("GET", path, credentials).await
    }

    pub async fn http(&self, method: &str, path: &str, credentials: &str) -> Option<(u16, Value)> {
        let (status, body) =
            self.request(method, path, &format!("Authorization: Basic {credentials}\r\n"), b"").await?;
        Some((status, serde_json::from_str(&body).unwrap_or_default()))
    }

    /// Each of the `headers` ends its line.
    pub async fn request(&self, method: &str, path: &str, headers: &str, body: &[u8]) -> Option<(u16, String)> {
        let (mut socket, mut response) = (tokio::net::TcpStream::connect(&self.http).await.ok()?, Vec::new());
        let head = format!("{method} {path} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n", body.len());
        // A refusal may come before all of it is written.
        let _ = socket.write_all(&[head.as_bytes(), body].concat()).await;
        let _ = socket.read_to_end(&mut response).await;
        let response = String::from_utf8_lossy(&response);
        Some((response.split(' ').nth(1)?.parse().ok()?, response.split_once("\r\n\r\n")?.1.into()))
    }

    /// Waits until the API's description of a queue passes `check`.
    pub async fn queue_when(&self, name: &str, check: impl Fn(&Value) -> bool) -> Value {
        let path = format!("/api/queues/%2F/{name}");
        let found = async || self.http_get(&path, GUEST).await.filter(|(status, body)| *status == 200 && check(body));
        eventually("the queue's state", found).await.1
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("--- the log of {} ---\n{}", self.name, self.log());
        }
    }
}

pub fn files_under(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files: Vec<_> =
        entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect();
    files.sort();
    files
}

/// Where the queue's leader stands among the nodes, as `nodes[asked]` sees it.
pub async fn leader_of(nodes: &[Node], asked: usize, queue: &str) -> usize {
    let queue = nodes[asked].queue_when(queue, |queue| queue["leader"].is_string()).await;
    nodes.iter().position(|node| queue["leader"] == node.name).unwrap()
}
