//! What an import would add, change and leave over, found by comparing exports from before and after it.

use super::export;
use lockstep_protocol::Name;
use lockstep_protocol::machine::{Metadata, VirtualHost};
use serde_json::{Map, Value, json};
use std::collections::{BTreeMap, BTreeSet};

/// Each section with the keys that tell its items apart, in the order in which surplus items are deleted.
const SECTIONS: [(&str, &[&str]); 10] = [
    ("parameters", &["vhost", "component", "name"]),
    ("queues", &["vhost", "name"]),
    ("bindings", &["vhost", "source", "destination_type", "destination", "routing_key", "arguments"]),
    ("exchanges", &["vhost", "name"]),
    ("policies", &["vhost", "name"]),
    ("global_parameters", &["name"]),
    ("topic_permissions", &["vhost", "user", "exchange"]),
    ("permissions", &["vhost", "user"]),
    ("vhosts", &["name"]),
    ("users", &["name"]),
];

/// An item's section, by its place among [`SECTIONS`], and the values of its keys.
pub(super) type Identity = (usize, Vec<String>);

/// The items of a definitions file.
pub(super) struct Items(pub BTreeMap<Identity, Value>);

/// Which items a file has, and for which sections it speaks.
pub(super) struct Mentions {
    sections: BTreeSet<usize>,
    items: BTreeSet<Identity>,
}

impl Items {
    pub fn of(metadata: &Metadata, states: &BTreeMap<Name, VirtualHost>, only: Option<&Name>) -> Self {
        let Value::Object(file) = export(metadata, states.iter(), only.is_none()) else { unreachable!("it is a file") };
        let placed = |item: &Value| {
            only.map_or(item.clone(), |it| crate::json::joined(item.clone(), json!({ "vhost": it.to_text() })))
        };
        Self(items_in(&file, only).map(|(identity, item)| (identity, placed(item))).collect())
    }

    /// Describes each item of `after` that is new or differs.
    pub fn changes_to(&self, after: &Self) -> Vec<Value> {
        let change = |(identity, item): (&Identity, &Value)| match self.0.get(identity) {
            None => Some(describe("add", identity, item)),
            Some(old) => {
                let fields =
                    item.as_object()?.iter().filter(|(key, value)| old[key] != **value).map(|(key, _)| key.as_str());
                let fields = Vec::from_iter(fields).join(", ");
                (!fields.is_empty())
                    .then(|| crate::json::joined(describe("change", identity, item), json!({ "detail": fields })))
            }
        };
        after.0.iter().rev().filter_map(change).collect()
    }
}

impl Mentions {
    pub fn of(file: &Map<String, Value>, only: Option<&Name>) -> Self {
        let sections = (0..SECTIONS.len()).filter(|place| file.get(SECTIONS[*place].0).is_some_and(Value::is_array));
        let mut items = BTreeSet::from_iter(items_in(file, only).map(|(identity, _)| identity));
        // A file may name a virtual host only in what it puts there, and give its limits only with the host.
        let hosts = BTreeSet::from_iter(
            items.iter().filter(|(place, _)| SECTIONS[*place].1[0] == "vhost").map(|(_, keys)| keys[0].clone()),
        );
        items.extend(hosts.into_iter().map(|host| (place_of("vhosts"), vec![host])));
        let listed = file.get("vhosts").and_then(Value::as_array).into_iter().flatten();
        let limited = listed.filter(|host| host.get("limits").is_some()).map(|host| text(&host["name"]));
        let limited = limited.chain(only.filter(|_| file.contains_key("limits")).map(Name::to_text));
        items.extend(limited.map(|host| (place_of("parameters"), vec![host, "vhost-limits".into(), "limits".into()])));
        Self { sections: sections.collect(), items }
    }

    /// Whether the file has the item's section, and not the item.
    pub fn lacks(&self, identity: &Identity) -> bool {
        self.sections.contains(&identity.0) && !self.items.contains(identity)
    }

    pub fn lacks_host(&self, host: &Name) -> bool {
        self.lacks(&(place_of("vhosts"), vec![host.to_text()]))
    }

    pub fn lacks_queue(&self, host: &Name, queue: &Name) -> bool {
        self.lacks(&(place_of("queues"), vec![host.to_text(), queue.to_text()]))
    }
}

pub(super) fn section_of((place, _): &Identity) -> &'static str {
    SECTIONS[*place].0
}

/// Names an item, and shows none of its values, which may be secrets.
pub(super) fn describe(action: &str, identity: &Identity, item: &Value) -> Value {
    let [name, user, source, destination, key, component, exchange] =
        ["name", "user", "source", "destination", "routing_key", "component", "exchange"].map(|key| text(&item[key]));
    let name = match section_of(identity) {
        "bindings" => format!("{source} to {destination} by '{key}'"),
        "parameters" => format!("{component} {name}"),
        "permissions" => user,
        "topic_permissions" => format!("{user} on {exchange}"),
        _ => name,
    };
    json!({ "action": action, "section": section_of(identity), "vhost": item.get("vhost"), "name": name })
}

fn items_in<'a>(file: &'a Map<String, Value>, only: Option<&'a Name>) -> impl Iterator<Item = (Identity, &'a Value)> {
    SECTIONS.iter().enumerate().flat_map(move |(place, (section, keys))| {
        file.get(*section).and_then(Value::as_array).into_iter().flatten().map(move |item| {
            let value = |key: &&str| only.filter(|_| *key == "vhost").map_or_else(|| text(&item[key]), Name::to_text);
            ((place, keys.iter().map(value).collect()), item)
        })
    })
}

fn place_of(wanted: &str) -> usize {
    SECTIONS.iter().position(|(section, _)| *section == wanted).expect("it is one of them")
}

/// Arguments go through a table, so that every spelling of the same ones gives one text.
fn text(value: &Value) -> String {
    let table = || serde_json::from_value::<crate::input::Object>(value.clone()).ok()?.into_arguments().ok();
    match value {
        Value::String(text) => text.clone(),
        _ => table()
            .filter(|it| !it.view().as_bytes().is_empty())
            .map_or_else(String::new, |it| crate::json::of_arguments(it.sorted().view()).to_string()),
    }
}
