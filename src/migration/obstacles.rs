//! Why a queue's messages cannot be moved without loss, and what moving them changes.

use super::number;
use super::source::Queue;
use crate::text::messages;
use serde_json::Value;

pub(super) fn at_source(queue: &Queue) -> Option<String> {
    let reason = if queue.is_stream() {
        "it is a stream, whose messages would lose their offsets and times; it has been declared, and begins empty"
    } else if queue.is_exclusive() {
        "it is exclusive, so only its own connection can read it"
    } else if queue.row["auto_delete"] == true {
        "it is auto-delete, so a move that broke off would delete it with its messages"
    } else if queue.consumers > 0 && queue.row["arguments"]["x-single-active-consumer"] == true {
        "its single active consumer lets no other read; stop its consumers"
    } else {
        return queue.error.clone();
    };
    Some(reason.into())
}

/// Returns a reason if the target would drop or dead-letter messages to make room. One that only refuses loses none.
pub(super) fn overflow(queue: &Queue, target: &Value) -> Option<String> {
    if settings(target, "overflow").next().is_some_and(|it| it == "reject-publish") {
        return None;
    }
    let bytes = |row: &Value| number(&row["message_bytes_ready"]);
    let held = number(&target["messages_ready"]);
    let needs = [("max-length", queue.ready + held), ("max-length-bytes", bytes(&queue.row) + bytes(target))];
    needs.into_iter().find_map(|(key, needed)| {
        let limit = settings(target, key).filter_map(Value::as_u64).min().filter(|limit| needed > *limit)?;
        Some(format!("with the {} in Lockstep they would pass its {key} of {limit}; make room there", messages(held)))
    })
}

pub(super) fn effects(queue: &Queue) -> impl Iterator<Item = &'static str> {
    let effects = [
        ("message-ttl", "the TTL of each message starts again when it is moved"),
        ("expires", "it is deleted with the moved messages unless a client uses it before it expires"),
    ];
    let shared = "it has consumers, which take some of its messages during the move";
    let effects = effects.into_iter().filter(|(key, _)| settings(&queue.row, key).next().is_some());
    effects.map(|(_, effect)| effect).chain((queue.consumers > 0).then_some(shared))
}

/// Returns the values that a queue's argument and its policies give to a setting, in that order.
fn settings<'a>(row: &'a Value, key: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    [&row["arguments"][format!("x-{key}")], &row["effective_policy_definition"][key]]
        .into_iter()
        .filter(|it| !it.is_null())
}
