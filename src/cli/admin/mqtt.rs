//! `lockstep mqtt`.

use super::{Client, Done};
use clap::Subcommand;

#[derive(Subcommand)]
pub(in crate::cli) enum Mqtt {
    /// List the sessions, which is the default
    Sessions,
    /// End a session, with its connection and its messages
    DeleteSession { client_id: String },
    /// List the topics that have a retained message
    Retained,
    /// Remove a topic's retained message, by publishing an empty one
    Clear { topic: String },
}

pub(super) fn run(client: &Client, action: Option<Mqtt>) -> Done {
    let list = |kind| client.get(&[&["mqtt"][..], &client.everywhere(kind)].concat());
    match action.unwrap_or(Mqtt::Sessions) {
        Mqtt::Sessions => {
            let columns = [
                ("VHOST", "/vhost"),
                ("CLIENT ID", "/name"),
                ("USER", "/user"),
                ("CONNECTED", "/connected"),
                ("SUBSCRIPTIONS", "/subscription_count"),
                ("MESSAGES", "/messages"),
                ("EXPIRY IN S", "/expiry_interval"),
            ];
            client.show(&list("sessions")?, &columns)
        }
        Mqtt::DeleteSession { client_id } => {
            client.delete(&["mqtt", "sessions", client.home(), &client_id])?;
            client.report(format!("Deleted the session of '{client_id}'."))
        }
        Mqtt::Retained => {
            client.show(&list("retained")?, &[("VHOST", "/vhost"), ("TOPIC", "/name"), ("BYTES", "/payload_bytes")])
        }
        Mqtt::Clear { topic } => {
            client.delete(&["mqtt", "retained", client.home(), &topic])?;
            client.report(format!("'{topic}' has no retained message now."))
        }
    }
}
