//! `lockstep queues`, `lockstep exchanges` and `lockstep policies`.

use super::output::{Column, add_seconds};
use super::{Client, Done, pair};
use crate::client::api::encoded;
use clap::{Args, Subcommand};
use hyper::Method;
use serde_json::{Value, json};

#[derive(Subcommand)]
pub(in crate::cli) enum Queues {
    /// List them, which is the default
    List {
        /// Only those with this in their names
        filter: Option<String>,
    },
    /// Create a durable queue, unless it exists
    Declare {
        name: String,
        #[command(flatten)]
        arguments: Arguments,
    },
    /// Delete a queue, with its messages
    Delete {
        name: String,
        /// Only if it has no ready messages
        #[arg(long)]
        if_empty: bool,
        /// Only if it has no consumers
        #[arg(long)]
        if_unused: bool,
    },
}

#[derive(Subcommand)]
pub(in crate::cli) enum Exchanges {
    /// List them, which is the default
    List,
    /// Create a durable exchange, unless it exists
    Declare {
        name: String,
        #[arg(long = "type", value_name = "TYPE", default_value = "direct")]
        kind: String,
        #[command(flatten)]
        arguments: Arguments,
    },
    /// Delete an exchange, with its bindings
    Delete { name: String },
    /// List the bindings
    Bindings,
    /// Have an exchange route to a queue
    Bind(Binding),
    /// Remove such a binding
    Unbind(Binding),
}

#[derive(Args)]
pub(in crate::cli) struct Binding {
    exchange: String,
    queue: String,
    #[arg(default_value = "")]
    key: String,
    #[command(flatten)]
    arguments: Arguments,
}

#[derive(Args)]
pub(in crate::cli) struct Arguments {
    /// An argument, such as x-max-length=1000. It can be repeated
    #[arg(long = "arg", value_name = "KEY=VALUE", value_parser = pair)]
    pairs: Vec<(String, Value)>,
}

#[derive(Subcommand)]
pub(in crate::cli) enum Policies {
    /// List them, which is the default
    List(Whose),
    /// Set a policy
    Set {
        name: String,
        /// A regular expression for the names that it applies to
        pattern: String,
        /// Such as '{"max-length": 1000}'
        #[arg(value_parser = |text: &str| serde_json::from_str::<Value>(text))]
        definition: Value,
        /// all, queues, classic_queues, quorum_queues, streams or exchanges
        #[arg(long, value_name = "WHAT", default_value = "all")]
        apply_to: String,
        /// Of those that match a name, only the highest applies
        #[arg(long, default_value_t, allow_negative_numbers = true)]
        priority: i64,
        #[command(flatten)]
        whose: Whose,
    },
    /// Delete a policy
    Delete {
        name: String,
        #[command(flatten)]
        whose: Whose,
    },
}

#[derive(Args, Default)]
pub(in crate::cli) struct Whose {
    /// Operator policies, which limit the others
    #[arg(long)]
    operator: bool,
}

const PLACE: [Column; 2] = [("VHOST", "/vhost"), ("NAME", "/name")];

pub(super) const QUEUE_COLUMNS: [Column; 12] = [
    PLACE[0],
    PLACE[1],
    ("TYPE", "/type"),
    ("READY", "/messages_ready"),
    ("DELAYED", "/messages_delayed"),
    ("UNACKED", "/messages_unacknowledged"),
    ("DEAD", "/messages_dlx"),
    ("CONSUMERS", "/consumers"),
    ("IN/S", "/message_stats/publish_details/rate"),
    ("OUT/S", "/message_stats/deliver_details/rate"),
    ("POLICY", "/policy"),
    ("OLDEST S", "/oldest_message_seconds"),
];

pub(super) fn add_ages(queues: &mut Value) {
    add_seconds(queues, "oldest_message_seconds", |queue| queue["oldest_message_age"].as_u64());
}

/// Declares a queue or an exchange, and names any argument that looks misspelt.
fn declare(client: &Client, kind: &str, name: &str, fields: Value) -> Done {
    let answer = client.call(Method::PUT, &[&format!("{kind}s"), client.home(), name], "", fields)?;
    let sentence = format!("Declared {kind} '{name}'.");
    if answer.is_null() { client.report(sentence) } else { super::definitions::conclude(client, &sentence, &answer) }
}

pub(super) fn queues(client: &Client, action: Option<Queues>) -> Done {
    match action.unwrap_or(Queues::List { filter: None }) {
        Queues::List { filter } => {
            let query = format!("name={}", encoded(&filter.unwrap_or_default()));
            let mut queues = client.call(Method::GET, &client.everywhere("queues"), &query, Value::Null)?;
            add_ages(&mut queues);
            client.show(&queues, &QUEUE_COLUMNS)
        }
        Queues::Declare { name, arguments } => {
            declare(client, "queue", &name, json!({ "durable": true, "arguments": arguments.object() }))
        }
        Queues::Delete { name, if_empty, if_unused } => {
            let conditions = format!("if-empty={if_empty}&if-unused={if_unused}");
            client.call(Method::DELETE, &["queues", client.home(), &name], &conditions, Value::Null)?;
            client.report(format!("Deleted queue '{name}'."))
        }
    }
}

pub(super) fn exchanges(client: &Client, action: Option<Exchanges>) -> Done {
    match action.unwrap_or(Exchanges::List) {
        Exchanges::List => {
            let columns = [
                ("TYPE", "/type"),
                ("DURABLE", "/durable"),
                ("INTERNAL", "/internal"),
                ("POLICY", "/policy"),
                ("DELAYED", "/messages_delayed"),
            ];
            client.list(&client.everywhere("exchanges"), &[&PLACE[..], &columns].concat())
        }
        Exchanges::Declare { name, kind, arguments } => {
            let exchange = json!({ "type": kind, "durable": true, "arguments": arguments.object() });
            declare(client, "exchange", &name, exchange)
        }
        Exchanges::Delete { name } => {
            client.delete(&["exchanges", client.home(), &name])?;
            client.report(format!("Deleted exchange '{name}'."))
        }
        Exchanges::Bindings => {
            let columns = [
                PLACE[0],
                ("SOURCE", "/source"),
                ("TO", "/destination_type"),
                ("DESTINATION", "/destination"),
                ("KEY", "/routing_key"),
                ("ARGUMENTS", "/arguments"),
            ];
            client.list(&client.everywhere("bindings"), &columns)
        }
        Exchanges::Bind(Binding { exchange, queue, key, arguments }) => {
            let binding = json!({ "routing_key": key, "arguments": arguments.object() });
            client.post(&["bindings", client.home(), "e", &exchange, "q", &queue], binding)?;
            client.report(format!("Bound queue '{queue}' to exchange '{exchange}'."))
        }
        Exchanges::Unbind(Binding { exchange, queue, key, arguments }) => {
            let path = ["bindings", client.home(), "e", &exchange, "q", &queue];
            let (all, arguments) = (client.get(&path)?, arguments.object());
            let found = super::output::rows(&all).find(|it| it["routing_key"] == key && it["arguments"] == arguments);
            let id = found.and_then(|binding| binding["properties_key"].as_str()).ok_or("there is no such binding")?;
            client.delete(&[&path[..], &[id]].concat())?;
            client.report(format!("Unbound queue '{queue}' from exchange '{exchange}'."))
        }
    }
}

pub(super) fn policies(client: &Client, action: Option<Policies>) -> Done {
    match action.unwrap_or(Policies::List(Whose::default())) {
        Policies::List(whose) => {
            let columns = [
                ("PATTERN", "/pattern"),
                ("APPLY TO", "/apply-to"),
                ("PRIORITY", "/priority"),
                ("DEFINITION", "/definition"),
                ("WITHOUT EFFECT", "/keys_without_effect"),
            ];
            client.list(&client.everywhere(whose.path()), &[&PLACE[..], &columns].concat())
        }
        Policies::Set { name, pattern, definition, apply_to, priority, whose } => {
            let policy =
                json!({ "pattern": pattern, "definition": definition, "apply-to": apply_to, "priority": priority });
            let answer = client.call(Method::PUT, &[whose.path(), client.home(), &name], "", policy)?;
            super::definitions::conclude(client, &format!("Set policy '{name}'."), &answer)
        }
        Policies::Delete { name, whose } => {
            client.delete(&[whose.path(), client.home(), &name])?;
            client.report(format!("Deleted policy '{name}'."))
        }
    }
}

impl Arguments {
    fn object(self) -> Value {
        self.pairs.into_iter().collect()
    }
}

impl Whose {
    fn path(&self) -> &'static str {
        if self.operator { "operator-policies" } else { "policies" }
    }
}
