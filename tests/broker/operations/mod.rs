//! Users, TLS, the HTTP API and the commands that use it.

pub mod amqp10;
mod api;
mod backup;
mod commands;
mod configuration;
mod definitions;
mod fates;
mod findings;
mod formats;
mod identity;
mod limits;
mod links;
mod logins;
mod members;
mod migration;
mod monitoring;
mod quotas;
mod repairs;
mod rights;
mod routes;
mod routing;
mod scheduling;
mod search;
pub mod streams;
mod tls;

use crate::process::{Node, lockstep};
use crate::{eventually, soon};
use base64::prelude::{BASE64_STANDARD, Engine};
use lapin::{Channel, Connection};
use serde_json::{Value, json};
use std::process::Command;

const ADMIN: &str = "guest:guest";

/// Unless a test says otherwise, a user's password is its name.
impl Node {
    async fn ready(&self) -> &Self {
        eventually("readiness", async || self.request("GET", "/health/ready", "", b"").await.filter(|it| it.0 == 200))
            .await;
        self
    }

    async fn call_as(&self, login: &str, method: &str, path: &str, body: Value) -> (u16, Value) {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let (status, text) =
            self.request(method, &format!("/api/{path}"), &basic(login), body.as_bytes()).await.unwrap();
        (status, serde_json::from_str(&text).unwrap_or_default())
    }

    /// It has to succeed.
    async fn call(&self, method: &str, path: &str, body: Value) -> Value {
        let (status, answer) = self.call_as(ADMIN, method, path, body).await;
        assert!((200..300).contains(&status), "{method} {path}: {status} {answer}");
        answer
    }

    async fn fetch(&self, path: &str) -> Value {
        self.call("GET", path, Value::Null).await
    }

    async fn add_user(&self, name: &str, tags: &str) {
        self.call("PUT", &format!("users/{name}"), json!({ "password": name, "tags": tags })).await;
    }

    async fn grant(&self, user: &str, [configure, write, read]: [&str; 3]) {
        self.call(
            "PUT",
            &format!("permissions/%2F/{user}"),
            json!({ "configure": configure, "write": write, "read": read }),
        )
        .await;
    }

    async fn log_in(&self, login: &str) -> lapin::Result<Connection> {
        soon(Connection::connect(&format!("amqp://{login}@{}/%2f", self.amqp), Default::default())).await
    }

    async fn channel_of(&self, user: &str) -> (Connection, Channel) {
        let connection = self.log_in(&format!("{user}:{user}")).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        (connection, channel)
    }

    async fn holds(&self, queue: &str, count: usize) {
        self.queue_when(queue, |queue| queue["messages"] == count && queue["messages_unacknowledged"] == 0).await;
    }

    /// Faster than a get for each.
    async fn take_all(&self, queue: &str) -> Vec<String> {
        use crate::client::{Shorthand, body, next};
        let (_connection, channel) = self.channel().await;
        let (count, mut bodies) = (channel.count(queue).await.unwrap(), Vec::new());
        let mut consumer = channel.subscribe(queue).await;
        for _ in 0..count {
            bodies.push(body(&next(&mut consumer).await));
        }
        channel.basic_ack(0, lapin::options::BasicAckOptions { multiple: true }).await.unwrap();
        channel.close(200, "".into()).await.unwrap();
        bodies
    }

    fn cli(&self, arguments: &[&str]) -> Command {
        let mut command = lockstep();
        command.env("LOCKSTEP_URL", format!("http://{}", self.http)).args(arguments);
        command
    }

    /// Runs a command off the runtime's thread, so that a test's clients go on meanwhile.
    async fn run(&self, arguments: &[&str]) -> String {
        let mut command = self.cli(arguments);
        soon(tokio::task::spawn_blocking(move || printed(&mut command))).await.unwrap()
    }

    async fn run_for_json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.run(&[arguments, &["--json"]].concat()).await).unwrap()
    }
}

fn basic(login: &str) -> String {
    format!("Authorization: Basic {}\r\n", BASE64_STANDARD.encode(login))
}

/// What the command prints, which has to succeed.
#[track_caller]
fn printed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn column(rows: &Value, key: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[key].clone()).collect()
}

async fn ready_cluster() -> [Node; 3] {
    let nodes = Node::cluster();
    for node in &nodes {
        node.ready().await;
    }
    nodes
}

async fn ready_node() -> Node {
    let node = Node::alone();
    node.ready().await;
    node
}

/// As editors save it.
fn variants(text: &str) -> [Vec<u8>; 4] {
    let marked = format!("\u{feff}\t{}\r\n\r\n", text.replace('\n', "  \r\n  "));
    let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    [text.into(), marked.clone().into(), utf16(&marked, u16::to_le_bytes), utf16(&marked, u16::to_be_bytes)]
}
