//! The route that searches a queue or a stream, and perhaps moves or deletes what it finds.
//!
//! It answers with a line of JSON for each message and each step of progress, and a last one with a summary or an error.

use super::bulk::{Action, Bulk};
use super::description::{Describer, states_named};
use super::{PAGE_DEFAULT, check_read, start_named};
use crate::http::call::Call;
use crate::http::json::joined;
use crate::http::problem::committed;
use crate::http::{Problem, Reply, queues};
use crate::input::{Integer, Object, Short, keys_of};
use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::IntoResponse;
use http_body_util::channel::{Channel, Sender};
use lockstep_actors::operator::Searching;
use lockstep_protocol::Name;
use lockstep_protocol::log::Selector;
use lockstep_protocol::machine::MessageState;
use lockstep_protocol::peer::{Criteria, Found, Search};
use serde_json::{Value, json};
use std::collections::BTreeMap;

/// The most pairs of a queue and a reason by which dead letters are grouped.
const DEATH_GROUPS_MAX: usize = 1000;

/// The most headers that are looked for in each message.
const HEADERS_MAX: usize = 32;

#[derive(Default, serde::Deserialize)]
#[serde(default)]
struct SearchKeys {
    state: Option<String>,
    from: Option<String>,
    message: Option<String>,
    id: Option<String>,
    headers: Object,
    text: Option<String>,
    selector: Option<String>,
    died_in: Option<Short>,
    reason: Option<Short>,
    returns_min: Integer,
    as_of: Option<Integer>,
    offset: Integer,
    count: Option<Integer>,
    truncate: Option<Integer>,
    action: Option<String>,
    to: Option<Short>,
}

pub(in crate::http) async fn search(call: Call, body: Object) -> Reply {
    // A misspelt criterion would match every message, which an action would then take.
    if let Some(key) = body.0.keys().find(|key| !keys_of::<SearchKeys>().contains(&key.as_str())) {
        let known = keys_of::<SearchKeys>().join(", ");
        return Err(Problem::invalid(format!("a search has no key {key:?}; it has {known}")));
    }
    let (mut keys, host) = (body.read::<SearchKeys>()?, call.host().await?);
    let action = match (keys.action.as_deref(), keys.to.take()) {
        (None, None) => None,
        (Some("redrive"), to) => Some(Action::Redrive(to.map(|Short(queue)| queue))),
        (Some("delete"), None) => Some(Action::Delete),
        _ => return Err(Problem::invalid("'action' has to be redrive or delete, and 'to' goes with redrive")),
    };
    let describer = Describer::new(keys.truncate.take().and_then(|it| it.0.try_into().ok()).unwrap_or(usize::MAX));
    let search = parse(keys, call.name("name"), action.is_some())?;
    check_read(&call).await?;
    if action.is_some() && queues::find(&call, &host).await?.stream.is_some() {
        return Err(Problem::invalid("a stream's messages cannot be moved or deleted"));
    }
    let mut searching = committed(call.api.operator.search(host.group, search)).await?;
    // What is wrong from the start gets a status of its own.
    let first = searching.next().await?;
    let (mut sender, lines) = Channel::<Bytes>::new(2);
    tokio::spawn(async move {
        let (bulk, deaths, progress) = (action.map(Bulk::new), BTreeMap::new(), json!({}));
        let mut answer = Answer { call, describer, bulk, deaths, progress };
        let result = answer.write(first, searching, &mut sender).await;
        let error = result.err().map_or(json!({}), |problem| json!({ "error": problem.to_string() }));
        let _ = sender.send_data(format!("{}\n", joined(json!({ "summary": answer.summary() }), error)).into()).await;
    });
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], Body::new(lines)).into_response())
}

fn parse(keys: SearchKeys, queue: Name, has_action: bool) -> Reply<Search> {
    let mut states = states_named(keys.state.as_deref())?;
    if has_action && keys.state.is_some() && states.contains(&MessageState::Unacked) {
        return Err(Problem::invalid("'state': an unacked message cannot be moved or deleted; close its connection"));
    } else if has_action && [&keys.text, &keys.selector].into_iter().flatten().any(|text| text.trim().is_empty()) {
        return Err(Problem::invalid("an empty 'text' or 'selector' would match every message; leave it out"));
    } else if keys.headers.0.len() > HEADERS_MAX {
        return Err(Problem::invalid(format!("'headers' has more than the limit of {HEADERS_MAX}")));
    }
    states.retain(|state| !has_action || *state != MessageState::Unacked);
    let header = |(name, value): (String, Value)| {
        let text = value.as_str().map(String::from).or((!value.is_null()).then(|| value.to_string()));
        (Name::from_text(&name), text)
    };
    let not_an_id = |_| Problem::invalid("'message' has to be an id as browsing shows it, such as \"1042-57\"");
    let criteria = Criteria {
        serial: keys.message.map(|id| id.parse()).transpose().map_err(not_an_id)?,
        id: keys.id,
        headers: keys.headers.0.into_iter().map(header).collect(),
        text: keys.text,
        selector: Selector::jms(keys.selector.unwrap_or_default().as_bytes())?,
        died_in: keys.died_in.map(|Short(name)| name),
        reason: keys.reason.map(|Short(name)| name),
        returns_min: keys.returns_min.0.clamp(0, u32::MAX.into()) as u32,
        index_max: keys.as_of.map(|Integer(index)| index.max(0) as u64),
    };
    let usual_count = if has_action { u64::MAX } else { PAGE_DEFAULT };
    let count = keys.count.map_or(usual_count, |Integer(count)| count.try_into().unwrap_or(u64::MAX));
    let offset = keys.offset.0.try_into().map_err(|_| Problem::invalid("'offset' cannot be negative"))?;
    Ok(Search { queue, states, start: keys.from.as_deref().map(start_named).transpose()?, criteria, offset, count })
}

struct Answer {
    call: Call,
    describer: Describer,
    bulk: Option<Bulk>,
    deaths: BTreeMap<(Name, Name), u64>,
    progress: Value,
}

impl Answer {
    async fn write(
        &mut self,
        mut next: Option<Found>,
        mut searching: Searching,
        sender: &mut Sender<Bytes>,
    ) -> Reply<()> {
        while let Some(Found { index, scanned, total, matched, shown, deaths }) = next {
            for (queue, reason, count) in deaths {
                let group = (queue, reason);
                if self.deaths.len() < DEATH_GROUPS_MAX || self.deaths.contains_key(&group) {
                    *self.deaths.entry(group).or_default() += count;
                }
            }
            self.progress = json!({ "as_of": index, "scanned": scanned, "total": total, "matched": matched });
            let messages = match &mut self.bulk {
                Some(bulk) => bulk.take(&self.call, shown).await.map(|()| Vec::new())?,
                None => self.describer.describe(&self.call, &shown).await?,
            };
            let progress =
                json!({ "progress": joined(self.progress.clone(), self.bulk.as_ref().map_or(json!({}), Bulk::count)) });
            let lines = messages.into_iter().map(|message| json!({ "message": message })).chain([progress]);
            let text = String::from_iter(lines.map(|line| format!("{line}\n")));
            sender.send_data(text.into()).await.map_err(|_| Problem::invalid("the client has left"))?;
            next = searching.next().await?;
        }
        Ok(())
    }

    fn summary(self) -> Value {
        let mut deaths = Vec::from_iter(self.deaths);
        deaths.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        let deaths = deaths.iter().map(
            |((queue, reason), count)| json!({ "queue": queue.to_text(), "reason": reason.to_text(), "count": count }),
        );
        let summary = joined(self.progress, json!({ "deaths": Value::from_iter(deaths) }));
        self.bulk.into_iter().map(Bulk::summary).fold(summary, joined)
    }
}
