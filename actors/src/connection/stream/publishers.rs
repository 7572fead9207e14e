//! A connection's publishers: their payloads become append records, and each record's outcome confirms its ids.

use super::questions::FollowUp;
use super::{Asker, FRAME_BYTES, StreamProtocol, name_of};
use lockstep_protocol::channel::Request;
use lockstep_protocol::log::{AppendDraft, Payload};
use lockstep_protocol::peer::PublisherReport;
use lockstep_protocol::reading::{Form, Reading};
use lockstep_protocol::wire::stream::{Code, Published, key, put_frame, syntax_error, unpack};
use lockstep_protocol::{Cause, Fault, Name};
use std::collections::{BTreeMap, VecDeque};

/// How much is unpacked before other connections get a turn.
const UNPACKED_BYTES_MAX: usize = 4 << 20;

/// The most ids in one append, so that its confirm fits a frame.
const IDS_MAX: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Publishers {
    by_id: BTreeMap<u8, Publisher>,
    draft: AppendDraft,
    /// Each append that awaits its outcome, with how many of the ids are its own.
    unconfirmed: VecDeque<(u8, usize)>,
    ids: VecDeque<u64>,
    /// Why the next append was refused.
    refusal: Option<Code>,
    unpacked_bytes: usize,
}

struct Publisher {
    stream: Name,
    name: Name,
    /// Whether its declaration has been answered.
    is_open: bool,
    published: u64,
    highest_confirmed: Option<u64>,
}

impl Publisher {
    /// Moves the ids that were confirmed before to the end, since one client drops the rest of a frame at such an id.
    fn put_duplicates_last(&mut self, ids: &mut Vec<u64>) {
        let duplicates = Vec::from_iter(ids.extract_if(.., |id| {
            let before = self.highest_confirmed;
            self.highest_confirmed = before.max(Some(*id));
            self.highest_confirmed == before
        }));
        ids.extend(duplicates);
    }
}

fn tag_of(publisher: u8) -> Name {
    format!("stream.pubid-{publisher}").into()
}

impl Publishers {
    pub fn describe(&self) -> Vec<PublisherReport> {
        let describe = |(id, it): (&u8, &Publisher)| PublisherReport {
            id: *id,
            stream: it.stream.clone(),
            name: it.name.clone(),
            published: it.published,
        };
        self.by_id.iter().map(describe).collect()
    }

    /// The stream of the publisher that has this tag.
    pub fn stream_of(&self, tag: &Name) -> Option<Name> {
        self.by_id.iter().find(|(id, it)| it.is_open && tag_of(**id) == *tag).map(|(_, it)| it.stream.clone())
    }
}

impl StreamProtocol {
    pub(super) fn declare_publisher(&mut self, asker: Asker, id: u8, name: &[u8], stream: &[u8]) -> Result<(), Code> {
        let (name, stream, all) = (name_of(name)?, name_of(stream)?, &mut self.publishers.by_id);
        if all.contains_key(&id)
            || !name.is_empty() && all.values().any(|it| (&it.name, &it.stream) == (&name, &stream))
        {
            return Err(Code::PreconditionFailed);
        }
        all.insert(
            id,
            Publisher { stream: stream.clone(), name, is_open: false, published: 0, highest_confirmed: None },
        );
        let watch = Request::read(stream, tag_of(id), Reading { form: Form::Nothing, ..Reading::default() });
        self.ask(asker, FollowUp::DeclarePublisher(id), [watch]);
        Ok(())
    }

    pub(super) fn open_publisher(&mut self, id: u8, is_accepted: bool) {
        match self.publishers.by_id.get_mut(&id) {
            Some(publisher) if is_accepted => publisher.is_open = true,
            _ => self.end_publishers(|other, _| other == id),
        }
    }

    pub(super) fn delete_publisher(&mut self, asker: Asker, id: u8) -> Result<(), Code> {
        self.publishers.by_id.remove(&id).ok_or(Code::NoPublisher)?;
        self.ask(asker, FollowUp::Respond, [Request::Cancel(tag_of(id))]);
        Ok(())
    }

    pub(super) fn end_publishers(&mut self, is_ended: impl Fn(u8, &Name) -> bool) {
        let ended = Vec::from_iter(self.publishers.by_id.extract_if(.., |id, it| is_ended(*id, &it.stream)));
        for (id, _) in ended {
            self.ask_unanswered(Request::Cancel(tag_of(id)));
        }
    }

    pub(super) fn publish(&mut self, id: u8, mut payloads: Published) -> Result<(), Fault> {
        let (mut refused, mut count, mut last_id) = (Vec::new(), 0, 0);
        let is_named = self.publishers.by_id.get(&id).map(|publisher| !publisher.name.is_empty());
        let (limit, unpacked_before) = (self.io.broker.message_bytes_max(), self.publishers.unpacked_bytes);
        // A fault ends the connection, and must leave no half append behind.
        payloads.clone().check().map_err(syntax_error)?;
        while let Some((publishing_id, filter, payload)) = payloads.read()? {
            let room = (limit + FRAME_BYTES as usize).saturating_sub(self.publishers.unpacked_bytes - unpacked_before);
            let verdict = match is_named {
                None => Err(Cause::NotFound.because("")),
                Some(_) => self.check(payload, filter, (limit, room)),
            };
            if let Err(fault) = verdict {
                refused.push((publishing_id, is_named.map_or(Code::NoPublisher, |_| Code::PreconditionFailed)));
                if refused.len() == 1 {
                    self.code_of(&fault);
                }
                continue;
            }
            if count == IDS_MAX || self.publishers.draft.is_full() {
                self.end_append(id, std::mem::take(&mut count));
            }
            // The machine takes a named producer's duplicates off the front of an append, so the others are left out here.
            let named_id = (is_named == Some(true)).then_some(publishing_id);
            if count == 0 || named_id.is_none_or(|id| id > last_id) {
                self.publishers.draft.push(named_id, filter, payload);
                last_id = publishing_id;
            }
            self.publishers.ids.push_back(publishing_id);
            count += 1;
        }
        self.end_append(id, count);
        for refused in refused.chunks(IDS_MAX) {
            self.put(key::PUBLISH_ERROR, |fields| {
                _ = fields.u8(id).array(refused, |it, (id, code)| it.u64(*id).u16(*code as u16))
            });
        }
        Ok(())
    }

    /// `room` is how much more the frame's sub-batches may unpack to.
    #[inline]
    fn check(&mut self, payload: Payload, filter: &[u8], (limit, room): (usize, usize)) -> Result<(), Fault> {
        let refuse = |cause: String| Err(Cause::PreconditionFailed.because(cause));
        match payload.open() {
            _ if filter.len() > u8::MAX.into() => refuse("a filter value is longer than 255 bytes".into()),
            Ok(message) if message.len() > limit => {
                refuse(format!("a message is larger than the limit of {limit} bytes"))
            }
            Ok(_) => Ok(()),
            Err(batch) if batch.unpacked_len as usize > limit.min(room) => {
                refuse(format!("a frame's sub-batches unpack to more than the limit of {limit} bytes"))
            }
            Err(batch) => {
                self.publishers.unpacked_bytes += batch.unpacked_len as usize;
                Ok(unpack(&batch).map(drop)?)
            }
        }
    }

    fn end_append(&mut self, id: u8, count: usize) {
        if let Some(publisher) = self.publishers.by_id.get_mut(&id).filter(|_| count > 0) {
            self.publishers.draft.finish(self.requests.records(), &publisher.stream, &publisher.name);
            self.publishers.unconfirmed.push_back((id, count));
            publisher.published += count as u64;
        }
    }

    /// Whether so much has been unpacked that reading has to wait for an event, which this then makes sure of.
    pub(super) fn should_rest(&mut self) -> bool {
        let should_rest = self.publishers.unpacked_bytes >= UNPACKED_BYTES_MAX;
        if should_rest {
            self.publishers.unpacked_bytes = 0;
            self.ask_unanswered(Request::Flush);
        }
        should_rest
    }

    pub(super) fn note_refusal(&mut self, fault: Fault) {
        self.publishers.refusal = Some(self.code_of(&fault));
    }

    /// Reports the outcome of the next `left` appends.
    pub(super) fn confirm(&mut self, mut left: u64, is_taken: bool) {
        let Publishers { by_id, unconfirmed, ids, refusal, .. } = &mut self.publishers;
        let code = refusal.take().unwrap_or(Code::InternalError) as u16;
        while left > 0
            && let Some(&(publisher, _)) = unconfirmed.front()
        {
            let mut count = 0;
            while left > 0
                && count < IDS_MAX
                && let Some((_, more)) = unconfirmed.pop_front_if(|(next, _)| *next == publisher)
            {
                (count, left) = (count + more, left - 1);
            }
            let mut ids = Vec::from_iter(ids.drain(..count));
            if let Some(named) = by_id.get_mut(&publisher).filter(|it| is_taken && !it.name.is_empty()) {
                named.put_duplicates_last(&mut ids);
            }
            let key = if is_taken { key::PUBLISH_CONFIRM } else { key::PUBLISH_ERROR };
            self.io.output.put_unbudgeted(|out| {
                put_frame(out, key, |fields| {
                    fields.u8(publisher).array(ids, |it, id| if is_taken { it.u64(id) } else { it.u64(id).u16(code) });
                })
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_that_was_confirmed_before_goes_last_in_its_frame() {
        let mut publisher =
            Publisher { stream: "s".into(), name: "p".into(), is_open: true, published: 0, highest_confirmed: None };
        for (mut ids, expected) in [(vec![0, 0, 1, 1], vec![0, 1, 0, 1]), (vec![1, 2, 0, 3], vec![2, 3, 1, 0])] {
            publisher.put_duplicates_last(&mut ids);
            assert_eq!(ids, expected);
        }
    }
}
