//! Copying the definitions, changed so that the copy doubles no message and locks nobody out.

use super::report::Report;
use super::source::Source;
use super::{Done, key_of, text};
use crate::client::api::{ApiClient, rows};
use crate::links::{COMPONENTS, UPSTREAM_SET};
use serde_json::{Value, json};
use std::collections::BTreeSet;

/// The protocols whose listeners are off unless they are asked for, as they occur in the names of RabbitMQ's listeners.
const PROTOCOLS: [&str; 2] = ["mqtt", "stomp"];

pub(super) fn copy(
    client: &ApiClient,
    source: &Source,
    mut file: Value,
    is_dry_run: bool,
    report: &mut Report,
) -> Done {
    let listeners = BTreeSet::from_iter(rows(&source.overview["listeners"]).map(|it| text(&it["protocol"])));
    for listener in listeners.iter().filter(|it| PROTOCOLS.iter().any(|protocol| it.contains(protocol))) {
        report.difference(format!(
            "listener '{listener}': Lockstep opens it only with a flag, and no retained message is moved"
        ));
    }
    let is_hashing = |exchange: &Value| matches!(text(&exchange["type"]), "x-consistent-hash" | "x-modulus-hash");
    for exchange in rows(&file["exchanges"]).filter(|it| is_hashing(it) && !source.is_lockstep()) {
        report.differs("exchange", &key_of(exchange), "its hash function differs, so keys will reach other queues");
    }
    section(&mut file, "global_parameters").retain(|it| it["name"] != "internal_cluster_id");
    leave_out_temporary_queues(&mut file, &source.estimate()?.into_iter().map(|it| it.row).collect(), report);
    pause_links(client, &mut file, report)?;
    keep_own_user(client, &mut file, report)?;

    report.check_listener()?;
    let route = if is_dry_run { "definitions-check" } else { "definitions" };
    let answer = client.upload(&[route], "", file.to_string().into());
    let answer = answer.map_err(|cause| format!("cannot import the definitions: {cause}"))?;
    rows(&answer["not_honoured"]).for_each(|line| report.difference(text(line).into()));
    report.copied(&file);
    Ok(())
}

/// Leaves out the queues that end with their clients. A copy would have no client to end it, and would fill for ever.
fn leave_out_temporary_queues(file: &mut Value, queues: &Value, report: &mut Report) {
    let is_temporary = |queue: &&Value| queue["auto_delete"] == true || queue["exclusive"] == true;
    let temporary = BTreeSet::from_iter(rows(queues).chain(rows(&file["queues"])).filter(is_temporary).map(key_of));
    section(file, "queues").retain(|queue| !temporary.contains(&key_of(queue)));
    section(file, "bindings").retain(|it| {
        let key = (text(&it["vhost"]).into(), text(&it["destination"]).into());
        it["destination_type"] != "queue" || !temporary.contains(&key)
    });
    if !temporary.is_empty() {
        let count = temporary.len();
        report.difference(format!(
            "exclusive and auto-delete queues ({count}): left out, since their clients declare them"
        ));
    }
}

/// Has the links imported as paused. RabbitMQ still runs them, so both brokers would get a copy of each message.
fn pause_links(client: &ApiClient, file: &mut Value, report: &mut Report) -> Done {
    let identity = |link: &Value| (key_of(link), link["component"].clone(), link["value"].clone());
    let known = client.get(&["parameters"])?;
    let running = Vec::from_iter(rows(&known).filter(|it| it["paused"] != true).map(identity));
    for link in section(file, "parameters") {
        let kind = text(&link["component"]).to_owned();
        if COMPONENTS.contains(&kind.as_str()) && kind != UPSTREAM_SET && !running.contains(&identity(link)) {
            link["paused"] = true.into();
            report.differs(&kind, &key_of(link), "it is paused; stop it in RabbitMQ, then use `lockstep links resume`");
        }
    }
    Ok(())
}

/// Keeps the import from changing the user who runs it, and lets that user into each virtual host.
fn keep_own_user(client: &ApiClient, file: &mut Value, report: &mut Report) -> Done {
    let caller = client.get(&["whoami"])?;
    if caller["is_internal_user"] == false {
        return Ok(());
    }
    let (name, granted) = (&caller["name"], client.get(&["users", text(&caller["name"]), "permissions"])?);
    if section(file, "users").extract_if(.., |user| user["name"] == *name).count() > 0 {
        let kept = "it keeps the password, tags and permissions that it has in Lockstep, since it runs this command";
        report.difference(format!("user '{}': {kept}", text(name)));
    }
    let lacking = rows(&file["vhosts"]).filter(|host| rows(&granted).all(|it| it["vhost"] != host["name"]));
    let grants = Vec::from_iter(lacking.map(|host| super::full_permission(text(name), text(&host["name"]))));
    section(file, "permissions").retain(|it| it["user"] != *name);
    section(file, "permissions").extend(grants);
    Ok(())
}

fn section<'a>(file: &'a mut Value, name: &str) -> &'a mut Vec<Value> {
    if !file[name].is_array() {
        file[name] = json!([]);
    }
    file[name].as_array_mut().expect("it was made so")
}
