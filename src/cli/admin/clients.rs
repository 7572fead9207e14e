//! `lockstep connections`, `lockstep channels` and `lockstep consumers`.

use super::access::of_the_host;
use super::output::{Column, add_seconds, rows, since};
use super::{Client, Done};
use crate::client::api::encoded;
use hyper::Method;
use serde_json::{Value, json};

#[derive(clap::Subcommand)]
pub(in crate::cli) enum Connections {
    /// List them, which is the default
    List,
    /// List the links of one that speaks AMQP 1.0
    Links { name: String },
    /// Close one, by its name in the list or by the name that its client has given it
    Close {
        name: String,
        /// What the client is told
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
}

const HOLDING: [Column; 3] =
    [("PREFETCH", "/prefetch_count"), ("UNACKED", "/messages_unacknowledged"), ("HELD FOR S", "/held_for_seconds")];

pub(super) fn connections(client: &Client, action: Option<Connections>) -> Done {
    match action.unwrap_or(Connections::List) {
        Connections::List => {
            let columns = [
                ("NAME", "/name"),
                ("NODE", "/node"),
                ("USER", "/user"),
                ("VHOST", "/vhost"),
                ("PROTOCOL", "/protocol"),
                ("STATE", "/state"),
                ("TLS", "/ssl"),
                ("CHANNELS", "/channels"),
                ("CLIENT", "/user_provided_name"),
            ];
            client.list(&of_the_host(client, "connections"), &columns)
        }
        Connections::Links { name } => list_links(client, &name),
        Connections::Close { name, reason } => close(client, name, &reason.unwrap_or_default()),
    }
}

pub(super) fn channels(client: &Client) -> Done {
    let columns = [
        ("NAME", "/name"),
        ("CLIENT", "/connection_details/client_name"),
        ("USER", "/user"),
        ("VHOST", "/vhost"),
        ("CONFIRMS", "/confirm"),
        ("CONSUMERS", "/consumer_count"),
    ];
    show_holdings(client, &of_the_host(client, "channels"), &columns)
}

pub(super) fn consumers(client: &Client) -> Done {
    let columns = [
        ("VHOST", "/queue/vhost"),
        ("QUEUE", "/queue/name"),
        ("TAG", "/consumer_tag"),
        ("CONNECTION", "/channel_details/connection_name"),
        ("CLIENT", "/channel_details/client_name"),
        ("USER", "/channel_details/user"),
        ("ACTIVE", "/active"),
    ];
    show_holdings(client, &client.everywhere("consumers"), &columns)
}

fn show_holdings(client: &Client, path: &[&str], columns: &[Column]) -> Done {
    let mut list = client.get(path)?;
    add_seconds(&mut list, "held_for_seconds", |row| since(&row["unacknowledged_since"]));
    client.show(&list, &[columns, &HOLDING].concat())
}

fn close(client: &Client, name: String, reason: &str) -> Done {
    let all = client.call(Method::GET, &["connections"], &format!("search={}", encoded(&name)), Value::Null)?;
    let given =
        Vec::from_iter(rows(&all).filter(|it| it["user_provided_name"] == name).filter_map(|it| it["name"].as_str()));
    let name = match given[..] {
        _ if rows(&all).any(|it| it["name"] == name) => &name,
        [] => &name,
        [only] => only,
        _ => {
            return Err(format!(
                "{} connections have that client's name; give one's own name from the list",
                given.len()
            )
            .into());
        }
    };
    client.call(Method::DELETE, &["connections", name], &format!("reason={}", encoded(reason)), Value::Null)?;
    client.report(format!("Closed connection '{name}'."))
}

fn list_links(client: &Client, connection: &str) -> Done {
    let mut links = Vec::new();
    for session in rows(&client.get(&["connections", connection, "sessions"])?) {
        for (key, role, address) in
            [("incoming_links", "sender", "target_address"), ("outgoing_links", "receiver", "source_address")]
        {
            links.extend(rows(&session[key]).map(|link| {
                json!({
                    "session": session["channel_number"], "name": link["link_name"], "role": role, "address": link[address],
                    "delivery_count": link["delivery_count"], "credit": link["credit"],
                })
            }));
        }
    }
    let columns = [
        ("SESSION", "/session"),
        ("NAME", "/name"),
        ("ROLE", "/role"),
        ("ADDRESS", "/address"),
        ("DELIVERIES", "/delivery_count"),
        ("CREDIT", "/credit"),
    ];
    client.show(&links.into(), &columns)
}
