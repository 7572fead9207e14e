//! Routes that browse a queue's messages, and delete or redrive chosen ones.

use super::call::Call;
use super::json::joined;
use super::problem::committed;
use super::{Problem, Reply, messages};
use crate::input::{Object, Short, lenient};
use axum::Json;
use axum::response::IntoResponse;
use lockstep_actors::operator::BROWSED_BYTES_MAX;
use lockstep_protocol::log::Serial;
use lockstep_protocol::machine::MessageState;
use lockstep_protocol::message::Message;
use lockstep_protocol::peer::{Selection, Shown};
use lockstep_protocol::{Fault, Name};
use serde_json::json;

const PAGE_DEFAULT: u64 = 100;

/// The most messages in one page, or in one delete or redrive.
const MESSAGES_MAX: u64 = 1000;

const STATES: [(&str, MessageState); 4] = [
    ("ready", MessageState::Ready),
    ("delayed", MessageState::Delayed),
    ("unacked", MessageState::Unacked),
    ("dead", MessageState::Undelivered),
];

pub(super) async fn list(call: Call) -> Reply {
    let number = |key: &str, default: u64, max: u64| match call.query.get(key).map(|text| text.parse::<u64>()) {
        None => Ok(default),
        Some(Ok(number)) if number <= max => Ok(number),
        _ => Err(Problem::invalid(format!("'{key}' has to be a number from 0 to {max}"))),
    };
    let (offset, count) = (number("offset", 0, u64::MAX)?, number("count", PAGE_DEFAULT, MESSAGES_MAX)?);
    let shown_max = number("truncate", u32::MAX.into(), u32::MAX.into())? as usize;
    let is_wanted = |(name, _): &&(&str, _)| call.query.get("state").is_none_or(|wanted| wanted == name);
    let states = Vec::from_iter(STATES.iter().filter(is_wanted).map(|(_, state)| *state));
    if states.is_empty() {
        return Err(Problem::invalid("'state' has to be ready, delayed, unacked or dead"));
    }
    let describe = |Shown { facts, wait, place, stored }: Shown| {
        if let Some((offset, time)) = place {
            return Ok(joined(
                messages::describe(&stored, true, shown_max)?,
                json!({ "offset": offset, "appended_at": time }),
            ));
        }
        let state = STATES.iter().find(|(_, state)| *state == facts.state).map(|(name, _)| name);
        let origin = parse(&stored)?.revived().map(|(queue, _)| Name::from(queue).to_text());
        let facts = json!({
            "id": Serial::from(facts.message).to_string(), "state": state, "returns": facts.returns, "due_in": wait,
            "dead_lettered_from": origin,
        });
        Ok(joined(messages::describe(&stored, true, shown_max)?, facts))
    };
    let selection = match call.query.get("from").map(|text| text.parse()) {
        None => Selection::Page { states, offset, count },
        Some(start) => {
            Selection::From { start: start.map_err(|cause| Problem::invalid(format!("'from': {cause}")))?, count }
        }
    };
    let shown = read(&call, selection).await?;
    Ok(Json(shown.into_iter().map(describe).collect::<Reply<Vec<_>>>()?).into_response())
}

pub(super) async fn discard(call: Call, body: Object) -> Reply {
    let (Ids(ids), mut channel) = (body.require("ids")?, call.channel(call.host().await?).await?);
    let count = ids.len();
    committed(channel.withdraw(call.name("name"), ids, &[])).await??;
    call.one(json!({ "deleted": count }))
}

pub(super) async fn redrive(call: Call, body: Object) -> Reply {
    let (Ids(ids), destination) = (body.require("ids")?, body.get("to")?.map(|Short(queue)| queue));
    let shown = read(&call, Selection::These(ids.clone())).await?;
    if let Some(id) = ids.iter().find(|id| shown.iter().all(|it| Serial::from(it.facts.message) != **id)) {
        return Err(Problem::invalid(match shown.iter().map(|it| it.stored.len()).sum() {
            BROWSED_BYTES_MAX.. => {
                format!("the messages come to more than {BROWSED_BYTES_MAX} bytes; move fewer at once")
            }
            _ => format!("message {id} is not waiting in queue '{}'", call.name("name")),
        }));
    }
    let mut moved = Vec::new();
    for Shown { facts, stored, .. } in &shown {
        let (message, id) = (parse(stored)?, Serial::from(facts.message));
        let revived = || message.revived().map(|(queue, message)| (Name::from(queue), message));
        let own = (facts.state == MessageState::Undelivered).then(|| call.name("name"));
        let found = destination.clone().or(own).map(|queue| (queue, message)).or_else(revived);
        moved.push(found.ok_or_else(|| {
            Problem::invalid(format!("message {id} was never dead-lettered, so it needs a queue to go 'to'"))
        })?);
    }
    committed(call.channel(call.host().await?).await?.withdraw(call.name("name"), ids, &moved)).await??;
    call.one(json!({ "moved": moved.len() }))
}

/// Reads the selected messages. The empty withdrawal checks that the caller may read the queue.
async fn read(call: &Call, selection: Selection) -> Reply<Vec<Shown>> {
    let host = call.host().await?;
    committed(call.channel(host.clone()).await?.withdraw(call.name("name"), Vec::new(), &[])).await??;
    Ok(committed(call.api.operator.browse(host.group, call.name("name"), selection)).await??)
}

fn parse(stored: &[u8]) -> Reply<Message<'_>> {
    Ok(Message::parse(stored).map_err(Fault::from)?)
}

/// Message ids, sorted and without repeats.
struct Ids(Vec<Serial>);

lenient!(Ids, format!("a list of 1 to {MESSAGES_MAX} ids as browsing shows them, such as \"1042-57\""), |value| {
    let listed = value.as_array().filter(|ids| (1..=MESSAGES_MAX).contains(&(ids.len() as u64)))?;
    let ids: std::collections::BTreeSet<_> =
        listed.iter().map(|id| id.as_str()?.parse().ok()).collect::<Option<_>>()?;
    Some(Self(Vec::from_iter(ids)))
});
