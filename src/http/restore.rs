//! Restoring a backup, or a part of it, into a running cluster. A restore that has an id goes on where it stopped.

use super::body::next_piece;
use super::call::{Call, blocking, done};
use super::definitions::Scope;
use super::stalls::STALL_TIMEOUT;
use super::{Problem, Reply};
use crate::backup::{Part, Reader, Selection};
use crate::input::Object;
use axum::body::Body;
use lockstep_actors::operator::Import;
use lockstep_protocol::machine::{Metadata, SALVAGE_QUEUE, Subject};
use lockstep_protocol::{Epoch, Name};
use serde_json::json;
use std::collections::BTreeSet;
use uuid::Uuid;

struct Restore<'a> {
    call: &'a Call,
    id: Epoch,
    selection: Option<Selection>,
    /// The virtual hosts in which an earlier try has left messages, which stay.
    resumed: BTreeSet<Name>,
    /// The virtual hosts that messages have gone into.
    filled: Vec<Name>,
}

pub(super) async fn restore(call: Call, body: Body) -> Reply {
    let (mut upload, selection) = (Upload { body, reader: Reader::default() }, selection_in(&call)?);
    let Some(Part::Definitions { json, .. }) = upload.next().await? else {
        return Err(Problem::invalid("the backup does not begin with its definitions"));
    };
    let given = call.query.get("id").cloned().unwrap_or_else(|| Uuid::new_v4().to_string());
    let hash =
        ring::digest::digest(&ring::digest::SHA256, &[format!("{given:?} {selection:?}").as_bytes(), &json].concat());
    let id = Epoch(Uuid::from_slice(&hash.as_ref()[..16]).expect("it has that length"));
    let _turn = call.api.importing.lock().await;
    call.confirm_rank().await?;
    let mut file = blocking(move || Object::parse(&json)).await?;
    if let Some(selection) = &selection {
        let has_user = |name: &str| call.metadata.users.contains_key(&Name::from_text(name));
        selection.narrow_definitions(&mut file.0, has_user).map_err(Problem::invalid)?;
    }
    let touched = selection.as_ref().map(|it| it.destination().clone());
    let plan = call.api.plan(file, Scope { is_restore: true, touched, ..Scope::default() }).await?;
    let mut restore = Restore { call: &call, id, selection, resumed: BTreeSet::new(), filled: Vec::new() };
    restore.check_occupied(&plan.occupied).await?;
    let paused = plan.paused.clone();
    let mut not_honoured = call.api.apply(plan).await?;
    let advice = match call.query.contains_key("id") {
        true => "the restore stopped part of the way; repeat it, and it goes on from there",
        false => "the restore stopped part of the way, so purge its queues and delete its streams before the next try",
    };
    let messages = restore.put_messages(upload).await.map_err(|problem| problem.at(advice))?;
    // A caller whose login the backup has replaced could not come back to have the progress forgotten.
    let account = |it: &Metadata| Some(it.users.get(call.caller.internal_name()?)?.account.clone());
    let keeps = call.flag("keep") && account(&call.metadata) == account(&*call.api.operator.metadata().await);
    not_honoured.extend(restore.conclude(keeps).await?);
    let kept = restore
        .filled
        .iter()
        .filter(|_| keeps)
        .map(|host| json!({ "vhost": host.to_text(), "progress": id.0.to_string() }));
    call.one(json!({
        "messages": messages, "resumed": !restore.resumed.is_empty(), "paused": paused, "not_honoured": not_honoured,
        "kept": Vec::from_iter(kept),
    }))
}

/// Forgets the progress that a restore has kept, in case its answer were lost and it were repeated.
pub(super) async fn forget(call: Call) -> Reply {
    let id = call.part("progress").and_then(|text| Uuid::parse_str(text).ok());
    let id = id.ok_or_else(|| Problem::invalid("expected the 'progress' of a restore's answer"))?;
    unless_stalled(call.api.operator.forget_import(call.host().await?.group, Epoch(id))).await?;
    done()
}

fn selection_in(call: &Call) -> Reply<Option<Selection>> {
    let name = |key: &str| match call.query.get(key).map(|text| Name::from_text(text)) {
        Some(name) if !(1..=255).contains(&name.len()) => {
            Err(Problem::invalid(format!("'{key}' has to have 1 to 255 bytes")))
        }
        name => Ok(name),
    };
    match (name("vhost")?, name("queue")?, name("as")?) {
        (Some(virtual_host), queue, new_name) => Ok(Some(Selection { virtual_host, queue, new_name })),
        (None, None, None) => Ok(None),
        _ => Err(Problem::invalid("'queue' and 'as' need 'vhost'")),
    }
}

impl Restore<'_> {
    async fn import(&self, host: &Name) -> Reply<Import> {
        let group = self.call.api.operator.metadata().await.group_of(host);
        let group =
            group.ok_or_else(|| Problem::invalid(format!("vhost '{host}' is neither here nor in the backup")))?;
        Ok(unless_stalled(self.call.api.operator.import(group, self.id)).await??)
    }

    /// Refuses to add to messages that are not an earlier try's, since a second restore would double every message.
    async fn check_occupied(&mut self, occupied: &[(Name, Name, bool)]) -> Reply<()> {
        for host in BTreeSet::from_iter(occupied.iter().map(|(host, ..)| host)) {
            if self.import(host).await?.is_resumed() {
                self.resumed.insert(host.clone());
            }
        }
        let may_append = self.call.flag("append");
        let mut obstacles =
            occupied.iter().filter(|(host, _, is_stream)| !self.resumed.contains(host) && (*is_stream || !may_append));
        if let Some((host, stream, _)) = obstacles.clone().find(|(.., is_stream)| *is_stream) {
            return Err(Problem::invalid(format!(
                "stream '{stream}' in vhost '{host}' has had messages, so it cannot take the backup's offsets; \
                 delete it first, or restore under another name"
            )));
        }
        let Some((host, queue, _)) = obstacles.next() else { return Ok(()) };
        Err(Problem::invalid(format!(
            "there are messages in {} of the backup's queues or delaying exchanges, such as '{queue}' in vhost '{host}'; \
             purge or delete them first, give --append, or restore under another name",
            obstacles.count() + 1
        )))
    }

    async fn put_messages(&mut self, mut upload: Upload) -> Reply<u64> {
        let (mut import, mut has_host, mut total) = (None::<Import>, false, 0u64);
        while let Some(part) = upload.next().await? {
            let next_host = match part {
                Part::Messages { count, records } if has_host => {
                    let Some(import) = &mut import else { continue };
                    let (count, records) = match self.selection.as_ref().filter(|it| it.queue.is_some()) {
                        Some(selection) => {
                            selection.narrow_records(records).map(|it| (crate::backup::count_messages(&it), it))?
                        }
                        None => (count, records),
                    };
                    unless_stalled(import.put(records)).await??;
                    total = total.saturating_add(count);
                    continue;
                }
                Part::Host(name) => match &self.selection {
                    Some(selection) => (selection.virtual_host == name).then(|| selection.destination().clone()),
                    None => Some(name),
                },
                Part::End => None,
                _ => return Err(Problem::invalid("the backup's parts are out of order")),
            };
            has_host = true;
            if let Some(import) = import.take() {
                unless_stalled(import.finish()).await??;
            }
            if let Some(host) = next_host {
                import = Some(self.begin(host).await?);
            }
        }
        Ok(total)
    }

    async fn begin(&mut self, host: Name) -> Reply<Import> {
        let import = self.import(&host).await?;
        self.resumed.extend(import.is_resumed().then(|| host.clone()));
        self.filled.push(host);
        Ok(import)
    }

    /// Forgets the restore's progress unless that is to be kept, and returns a line for each virtual host that has salvaged messages.
    async fn conclude(&self, keeps: bool) -> Reply<Vec<String>> {
        let (metadata, mut lines) = (self.call.api.operator.metadata().await, Vec::new());
        for (name, group) in self.filled.iter().filter_map(|name| Some((name, metadata.group_of(name)?))) {
            if !keeps {
                unless_stalled(self.call.api.operator.forget_import(group, self.id)).await?;
            }
            let state = self.call.api.state(group, Subject::TheseQueues(vec![SALVAGE_QUEUE.into()])).await;
            if let Some(queue) = state.ok().and_then(|state| state.queue_info(SALVAGE_QUEUE.as_bytes())) {
                let messages = crate::text::messages(queue.messages());
                lines.push(format!("{messages} whose queue was not there went to '{SALVAGE_QUEUE}' in vhost '{name}'"));
            }
        }
        Ok(lines)
    }
}

async fn unless_stalled<T>(step: impl Future<Output = T>) -> Reply<T> {
    let stalled = |_| Problem::unavailable("the cluster has no majority, or is short of disk or memory");
    tokio::time::timeout(STALL_TIMEOUT, step).await.map_err(stalled)
}

struct Upload {
    body: Body,
    reader: Reader,
}

impl Upload {
    async fn next(&mut self) -> Reply<Option<Part>> {
        loop {
            if let Some(part) = self.reader.next().map_err(Problem::invalid)? {
                return Ok(Some(part));
            }
            match next_piece(&mut self.body).await? {
                Some(piece) => self.reader.feed(&piece),
                None => return self.reader.finish().map(|()| None).map_err(Problem::invalid),
            }
        }
    }
}
