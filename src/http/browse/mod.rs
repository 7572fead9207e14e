//! Routes that browse and search a queue's messages, and delete or redrive them.

mod bulk;
mod description;
mod search;

pub(super) use search::search;

use super::call::Call;
use super::problem::committed;
use super::{Problem, Reply};
use crate::input::{Object, Short, lenient};
use axum::Json;
use axum::response::IntoResponse;
use description::{Describer, parse, states_named};
use lockstep_actors::operator::BROWSED_BYTES_MAX;
use lockstep_protocol::log::Serial;
use lockstep_protocol::machine::MessageState;
use lockstep_protocol::message::Message;
use lockstep_protocol::peer::{Selection, Shown};
use lockstep_protocol::reading::Start;
use lockstep_protocol::{Fault, Name};
use serde_json::json;
use std::time::Duration;
use tokio::time::{Instant, sleep};

const PAGE_DEFAULT: u64 = 100;

/// The most messages in one page, or in one delete or redrive.
const MESSAGES_MAX: u64 = 1000;

/// A queue's try of its dead letters takes one round of the log, unless a flood of others is ahead.
const RETRY_PAUSE: Duration = Duration::from_millis(20);
const RETRY_WAIT_MAX: Duration = Duration::from_secs(5);

pub(super) async fn list(call: Call) -> Reply {
    let number = |key: &str, default: u64, max: u64| match call.query.get(key).map(|text| text.parse::<u64>()) {
        None => Ok(default),
        Some(Ok(number)) if number <= max => Ok(number),
        _ => Err(Problem::invalid(format!("'{key}' has to be a number from 0 to {max}"))),
    };
    let (offset, count) = (number("offset", 0, u64::MAX)?, number("count", PAGE_DEFAULT, MESSAGES_MAX)?);
    let mut describer = Describer::new(number("truncate", u32::MAX.into(), u32::MAX.into())? as usize);
    let states = states_named(call.query.get("state").map(String::as_str))?;
    let selection = match call.query.get("from") {
        None => Selection::Page { states, offset, count },
        Some(text) => Selection::From { start: start_named(text)?, count },
    };
    check_read(&call).await?;
    let shown = read(&call, selection).await?;
    Ok(Json(describer.describe(&call, &shown).await?).into_response())
}

pub(super) async fn discard(call: Call, body: Object) -> Reply {
    let Ids(ids) = body.require("ids")?;
    withdraw(&call, &ids, &[]).await??;
    call.one(json!({ "deleted": ids.len() }))
}

pub(super) async fn redrive(call: Call, body: Object) -> Reply {
    let (Ids(ids), to, queue) = (body.require("ids")?, body.get("to")?.map(|Short(queue)| queue), call.name("name"));
    check_read(&call).await?;
    let shown = read(&call, Selection::These(ids.clone())).await?;
    if let Some(id) = ids.iter().find(|id| shown.iter().all(|it| Serial::from(it.facts.message) != **id)) {
        return Err(Problem::invalid(match shown.iter().map(|it| it.stored.len()).sum() {
            BROWSED_BYTES_MAX.. => {
                format!("the messages come to more than {BROWSED_BYTES_MAX} bytes; move fewer at once")
            }
            _ => format!("message {id} is not waiting in queue '{queue}'"),
        }));
    }
    let mut moved = Vec::new();
    for it in &shown {
        let id = Serial::from(it.facts.message);
        moved.push(redriven(it, &queue, to.as_ref())?.ok_or_else(|| {
            Problem::invalid(format!("message {id} was never dead-lettered, so it needs a queue to go 'to'"))
        })?);
    }
    withdraw(&call, &ids, &moved).await??;
    call.one(json!({ "moved": moved.len() }))
}

/// Returns the queue to which a message of `queue` is moved, and the message as it is to be there.
fn redriven<'a>(shown: &'a Shown, queue: &Name, to: Option<&Name>) -> Reply<Option<(Name, Message<'a>)>> {
    let message = parse(&shown.stored)?;
    let own = (shown.facts.state == MessageState::Undelivered).then_some(queue);
    let revived = || message.revived().map(|(queue, message)| (Name::from(queue), message));
    Ok(to.or(own).map(|queue| (queue.clone(), message)).or_else(revived))
}

/// Takes messages out of the queue. A dead letter cannot be taken while its queue tries it again, so that is waited for.
async fn withdraw(call: &Call, ids: &[Serial], moved: &[(Name, Message<'_>)]) -> Reply<Result<(), Fault>> {
    let deadline = Instant::now() + RETRY_WAIT_MAX;
    while Instant::now() < deadline {
        let mut channel = call.channel(call.host().await?).await?;
        let outcome = committed(channel.withdraw(call.name("name"), ids.into(), moved)).await?;
        let missing = outcome.as_ref().err().and_then(|fault| ids.iter().find(|id| is_about(fault, id)));
        let Some(id) = missing else { return Ok(outcome) };
        let listed = read(call, Selection::These(vec![*id])).await?;
        if !listed.iter().any(|it| it.facts.state == MessageState::Undelivered) {
            return Ok(outcome);
        }
        sleep(RETRY_PAUSE).await;
    }
    Err(Problem::unavailable("the queue is still trying these dead letters again; repeat the request"))
}

/// Whether a withdrawal was refused because this message was not waiting.
fn is_about(fault: &Fault, id: &Serial) -> bool {
    fault.text.starts_with(&format!("message {id} "))
}

/// The empty withdrawal checks that the caller may read the queue.
async fn check_read(call: &Call) -> Reply<()> {
    Ok(withdraw(call, &[], &[]).await??)
}

async fn read(call: &Call, selection: Selection) -> Reply<Vec<Shown>> {
    Ok(committed(call.api.operator.browse(call.host().await?.group, call.name("name"), selection)).await??)
}

fn start_named(text: &str) -> Reply<Start> {
    text.parse().map_err(|cause| Problem::invalid(format!("'from': {cause}")))
}

/// Message ids, sorted and without repeats.
struct Ids(Vec<Serial>);

lenient!(Ids, format!("a list of 1 to {MESSAGES_MAX} ids as browsing shows them, such as \"1042-57\""), |value| {
    let listed = value.as_array().filter(|ids| (1..=MESSAGES_MAX).contains(&(ids.len() as u64)))?;
    let ids: std::collections::BTreeSet<_> =
        listed.iter().map(|id| id.as_str()?.parse().ok()).collect::<Option<_>>()?;
    Some(Self(Vec::from_iter(ids)))
});
