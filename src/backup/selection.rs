//! Narrowing a backup to one virtual host or one queue, perhaps under another name.

use crate::links::{COMPONENTS, rename_own_ends};
use lockstep_protocol::log::{
    Command, HostCommand, MessageStatus, Record, Records, RewriteDraft, StreamUpkeep, put_command, put_enqueue,
};
use lockstep_protocol::message::MessageRef;
use lockstep_protocol::{Fault, Name};
use serde_json::{Map, Value};

#[derive(Clone, Debug)]
pub(crate) struct Selection {
    pub virtual_host: Name,
    pub queue: Option<Name>,
    /// The queue's new name, or without a queue the virtual host's.
    pub new_name: Option<Name>,
}

impl Selection {
    /// The virtual host that the messages go into.
    pub fn destination(&self) -> &Name {
        self.new_name.as_ref().filter(|_| self.queue.is_none()).unwrap_or(&self.virtual_host)
    }

    /// Keeps the selected definitions. Users are left alone, so only those for whom `has_user` holds get permissions.
    pub fn narrow_definitions(
        &self,
        file: &mut Map<String, Value>,
        has_user: impl Fn(&str) -> bool,
    ) -> Result<(), String> {
        let (host, queue) = (self.virtual_host.to_text(), self.queue.as_ref().map(Name::to_text));
        for (section, items) in
            file.iter_mut().filter_map(|(section, items)| Some((section.as_str(), items.as_array_mut()?)))
        {
            let key = if section == "vhosts" { "name" } else { "vhost" };
            items.retain(|item| {
                item[key] == host
                    && match (section, &queue) {
                        ("permissions" | "topic_permissions", None) => item["user"].as_str().is_some_and(&has_user),
                        ("queues", Some(queue)) => item["name"] == *queue,
                        // A copy under another name must not take the messages that are meant for the queue.
                        ("bindings", Some(queue)) => {
                            self.new_name.is_none()
                                && item["destination_type"] == "queue"
                                && item["destination"] == *queue
                        }
                        _ => queue.is_none(),
                    }
            });
            let Some(name) = &self.new_name else { continue };
            for item in items {
                item[if queue.is_some() { "name" } else { key }] = name.to_text().into();
                // A link in the copy must not take the messages of the original.
                if let Some(component) = COMPONENTS.into_iter().find(|it| item["component"] == *it) {
                    rename_own_ends(&mut item["value"], component, &self.virtual_host, name);
                }
            }
        }
        let has_any = |section| file.get(section).and_then(Value::as_array).is_some_and(|items| !items.is_empty());
        match &self.queue {
            None if !has_any("vhosts") => Err(format!("the backup has no vhost '{}'", self.virtual_host)),
            Some(queue) if !has_any("queues") => {
                Err(format!("the backup has no queue '{queue}' in vhost '{}'", self.virtual_host))
            }
            _ => Ok(()),
        }
    }

    /// Keeps the selected queue's part of the selected virtual host's records.
    pub fn narrow_records(&self, records: Vec<u8>) -> Result<Vec<u8>, Fault> {
        let Some(old) = &self.queue else { return Ok(records) };
        let (new, mut records, mut out) = (self.new_name.as_ref().unwrap_or(old), Records::new(&records), Vec::new());
        while let Some((record, bytes)) = records.next_with_bytes() {
            match record? {
                Record::Enqueue(mut enqueue) => {
                    if let Some(status) = enqueue.placements.find(|it| it.queue == &**old && !it.is_exchange) {
                        // What expired in a copy would be dead-lettered to where the original's messages have gone.
                        let time_left = if new == old { status.time_left } else { u64::MAX };
                        put_enqueue(
                            &mut out,
                            std::iter::once(MessageStatus { queue: new, time_left, ..status }),
                            enqueue.publish.stored,
                        );
                    }
                }
                Record::Rewrite(rewrite) if rewrite.head.stream == *old => {
                    let mut draft = RewriteDraft::default();
                    rewrite
                        .head
                        .chunk(MessageRef { index: 0, offset: 0, len: 0 })
                        .items(bytes)
                        .for_each(|item| draft.push(item));
                    draft.head.stream = new.clone();
                    draft.finish(&mut out);
                }
                Record::Command(Command::Host(HostCommand::Remember { queue, ids })) if queue == *old => {
                    put_command(&mut out, HostCommand::Remember { queue: new.clone(), ids });
                }
                Record::Command(Command::Host(HostCommand::Stream(mut upkeep))) => {
                    if let StreamUpkeep::Restore { stream, .. } = &mut *upkeep
                        && stream == old
                    {
                        *stream = new.clone();
                        put_command(&mut out, HostCommand::Stream(upkeep));
                    }
                }
                _ => {}
            }
        }
        Ok(out)
    }
}
