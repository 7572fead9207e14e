//! `lockstep links`.

use super::output::rows;
use super::{Client, Done, pair};
use crate::links::name_virtual_hosts;
use clap::{Subcommand, ValueEnum};
use lockstep_protocol::Name;
use serde_json::{Value, json};

#[derive(Subcommand)]
pub(in crate::cli) enum Links {
    /// Show each link's state, lag and last error
    List,
    /// Add a link, or replace the one of that name
    Set {
        kind: Kind,
        name: String,
        /// Each as KEY=VALUE, or all as one JSON value, or - to read that from standard input
        #[arg(required = true, value_name = "SETTINGS")]
        settings: Vec<String>,
    },
    /// Stop a link and delete it
    Delete { kind: Kind, name: String },
    /// Start links that a restore has left paused
    Resume {
        #[arg(required_unless_present = "all", requires = "name")]
        kind: Option<Kind>,
        name: Option<String>,
        /// All of them, in every virtual host unless --vhost names one
        #[arg(long, conflicts_with = "kind")]
        all: bool,
    },
    /// End a mirror, and make its copy an ordinary queue
    Promote {
        /// The mirror, or its copy
        name: String,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub(in crate::cli) enum Kind {
    Shovel,
    Mirror,
    #[value(alias = "federation")]
    FederationUpstream,
    FederationUpstreamSet,
}

pub(super) fn run(client: &Client, action: Option<Links>) -> Done {
    let word = |kind: Kind| kind.to_possible_value().expect("none is skipped").get_name().to_owned();
    match action.unwrap_or(Links::List) {
        Links::List => list(client),
        Links::Set { kind, name, settings } => {
            let mut value = value_of(&settings)?;
            // To the API, as to RabbitMQ, a shovel's `amqp://` is the virtual host `/`.
            if let (Kind::Shovel, Some(own)) = (kind, client.vhost.as_deref().filter(|name| *name != "/")) {
                name_virtual_hosts(&mut value, |uri| uri.address.is_none().then(|| Name::from_text(own)));
            }
            client.put(&["parameters", &word(kind), client.home(), &name], json!({ "value": value }))?;
            client.report(format!("Set {} '{name}'.", word(kind)))
        }
        Links::Resume { kind: Some(kind), name: Some(name), .. } => resume(client, [&word(kind), client.home(), &name]),
        Links::Resume { .. } => resume_all(client),
        Links::Delete { kind, name } => {
            client.delete(&["parameters", &word(kind), client.home(), &name])?;
            client.report(format!("Deleted {} '{name}'.", word(kind)))
        }
        Links::Promote { name } => {
            let links = client.get(&["links", client.home()])?;
            let mirrors = || rows(&links).filter(|link| link["kind"] == "mirror");
            let mirror =
                mirrors().find(|it| it["name"] == name).or_else(|| mirrors().find(|it| it["dest_queue"] == name));
            let mirror =
                mirror.and_then(|it| it["name"].as_str()).ok_or("there is no such mirror, and no such copy")?;
            client.delete(&["parameters", "mirror", client.home(), mirror])?;
            client.report(format!("Ended mirror '{mirror}'. Its copy is an ordinary queue now."))
        }
    }
}

fn resume(client: &Client, [component, virtual_host, name]: [&str; 3]) -> Done {
    client.post(&["parameters", component, virtual_host, name, "resume"], Value::Null)?;
    client.report(format!("Resumed {component} '{name}' in vhost '{virtual_host}'."))
}

fn resume_all(client: &Client) -> Done {
    let parameters = client.get(&["parameters"])?;
    let is_wanted = |it: &&Value| it["paused"] == true && client.vhost.as_ref().is_none_or(|name| it["vhost"] == *name);
    match Vec::from_iter(rows(&parameters).filter(is_wanted)) {
        paused if paused.is_empty() => client.report("No link is paused."),
        paused => paused.iter().try_for_each(|it| {
            resume(client, ["component", "vhost", "name"].map(|key| it[key].as_str().unwrap_or_default()))
        }),
    }
}

fn list(client: &Client) -> Done {
    let mut links = client.get(&client.everywhere("links"))?;
    for link in links.as_array_mut().into_iter().flatten().filter(|_| !client.wants_json) {
        for end in ["src", "dest"] {
            let parts = ["uri", "queue", "exchange"].map(|key| link[format!("{end}_{key}")].as_str());
            link[end] = Vec::from_iter(parts.into_iter().flatten()).join(" ").into();
        }
    }
    let columns = [
        ("VHOST", "/vhost"),
        ("KIND", "/kind"),
        ("NAME", "/name"),
        ("FROM", "/src"),
        ("TO", "/dest"),
        ("NODE", "/node"),
        ("STATE", "/state"),
        ("LAG", "/lag"),
        ("FORWARDED", "/forwarded"),
        ("LAST ERROR", "/last_error"),
    ];
    client.show(&links, &columns)
}

/// Parses a link's settings. No error quotes them, since they may hold a password.
fn value_of(settings: &[String]) -> Result<Value, super::CliError> {
    let parse =
        |text: &str| serde_json::from_str(text).map_err(|error| format!("the settings are not JSON: {error}").into());
    match settings {
        [one] if one == "-" => parse(&super::read_stdin()?),
        [one] if one.trim_start().starts_with(['{', '[']) => parse(one),
        pairs => {
            // A queue may be called 2024, and the keys that are numbers take a string too.
            let as_text = |(key, value): (String, Value)| match value {
                Value::Number(_) | Value::Bool(_) | Value::Null => (key, value.to_string().into()),
                value => (key, value),
            };
            Ok(pairs.iter().map(|text| pair(text).map(as_text)).collect::<Result<_, _>>()?)
        }
    }
}
