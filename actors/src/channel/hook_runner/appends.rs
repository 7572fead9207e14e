//! Shows the messages of the stream protocol to the plugins that intercept. An append is refused whole or not at all.

use super::HookRunner;
use super::items::{Content, Item, Refusal, append_in};
use crate::shared::hooks::{HookQueue, Publish};
use bytes::Bytes;
use lockstep_protocol::Name;
use lockstep_protocol::archive::Cursor;
use lockstep_protocol::limits::TRANSACTION_BYTES_MAX;
use lockstep_protocol::log::{self, AppendDraft, Payload};
use lockstep_protocol::wire::stream::{for_each_message, put_payload, stored_of};

impl HookRunner {
    pub(super) async fn intercept_appends(&self, hook_queue: &HookQueue<Publish>, items: &mut [Item]) {
        for item in items.iter_mut().filter(|item| item.refusal.is_none()) {
            let Content::Append(record) = &mut item.content else { continue };
            match self.intercept_append(hook_queue, record).await {
                Ok(None) => {}
                Ok(Some(changed)) => *record = changed.into(),
                Err(refusal) => item.refuse(refusal),
            }
        }
    }

    /// Returns a new record if the plugin has changed a message.
    async fn intercept_append(
        &self,
        hook_queue: &HookQueue<Publish>,
        record: &[u8],
    ) -> Result<Option<Vec<u8>>, Refusal> {
        let (append, mut messages) = (append_in(record), Vec::new());
        let (stream, mut ids) = (Name::from(append.stream), append.ids());
        for (payload, filter) in append.iter() {
            let (id, content) = (ids.next(), log::Content::Payload { payload, filter });
            for_each_message(log::Item { offset: 0, time: 0, content }, |log::Item { content, .. }| {
                let log::Content::Payload { payload, .. } = content else { return };
                let stored = Bytes::from(stored_of(content, &stream).into_owned());
                messages.push((id, filter, payload.as_bytes().to_vec(), stored));
            });
        }
        let shown = messages.iter().map(|(.., stored)| Publish::new(self.principal.clone(), stored.clone())).collect();
        let (mut draft, mut is_changed) = (AppendDraft::default(), false);
        for (answer, (id, filter, mut payload, stored)) in hook_queue.call_all(shown).await.zip(messages) {
            let changed = self.verdict_on(answer, hook_queue.plugin())?;
            if changed != stored {
                (payload, is_changed) = (Vec::new(), true);
                put_payload(&mut payload, &changed);
            }
            draft.push(id, filter, Payload::read(&mut Cursor(&payload)).expect("it was read or written above"));
        }
        if !is_changed {
            return Ok(None);
        }
        let mut record = Vec::new();
        draft.finish(&mut record, append.stream, append.producer);
        match record.len() {
            ..=TRANSACTION_BYTES_MAX => Ok(Some(record)),
            _ => Err(Refusal::Refused(format!("plugins made the batch larger than {TRANSACTION_BYTES_MAX} bytes"))),
        }
    }
}
