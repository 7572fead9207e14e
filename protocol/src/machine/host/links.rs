//! What the two ends of a link have in common.

use super::channel::LinkEnd;
use super::{Caller, VirtualHost};
use crate::log::LinkCommand;
use crate::machine::{Effect, Step};
use crate::{ChannelKey, Code, Fault, LogTime};

impl VirtualHost {
    pub(super) fn apply_link_command(
        &mut self,
        caller: Caller,
        command: LinkCommand,
        step: &mut Step,
    ) -> Result<(), Fault> {
        let key = caller.channel;
        let answer = match command {
            LinkCommand::Acknowledge(through) => {
                self.acknowledge(key, through);
                return Ok(());
            }
            LinkCommand::Flow(is_flowing) => {
                self.set_flow(key, is_flowing);
                return Ok(());
            }
            LinkCommand::Remove(serials) => {
                self.remove_copies(key, &serials, step);
                return Ok(());
            }
            LinkCommand::Remember(ids) => {
                self.copy_ids(key, &ids, step);
                return Ok(());
            }
            LinkCommand::WatchIds => {
                self.watch_ids(key);
                return Ok(());
            }
            LinkCommand::Count => self.count_unacknowledged(key),
            LinkCommand::Release => self.release_feed(key, step),
            _ if self.channels.get(key).is_some_and(|channel| channel.link_end.is_some()) => {
                return Err(Code::PreconditionFailed.because("the channel is the end of a link already"));
            }
            LinkCommand::Attach(attachment) => return self.attach(caller, attachment, step),
            LinkCommand::Resume { stream, acknowledged } => self.resume(key, stream, acknowledged, step),
            LinkCommand::ResumeCopy { stream, acknowledged, copy } => {
                self.resume_copy(caller, (stream, acknowledged), copy, step)?
            }
        };
        step.send(key, Effect::Answered(answer));
        Ok(())
    }

    /// The fence: whatever else the channel has asked for is ignored.
    pub(super) fn displace(&mut self, key: ChannelKey, step: &mut Step) {
        self.fail_channel(
            key,
            Code::ResourceLocked.because("another instance of the link has taken over"),
            false,
            step,
        );
    }

    pub(super) fn leave_link(&mut self, key: ChannelKey, now: LogTime) {
        match self.channels.get_mut(key).and_then(|channel| channel.link_end.take()) {
            Some(LinkEnd::Reads(id, name)) => {
                let Some(queue) = self.queues.get_mut(id) else { return };
                queue.stir(id, &mut self.stirred);
                queue
                    .feeds
                    .0
                    .get_mut(&name)
                    .into_iter()
                    .for_each(|feed| (feed.reader, feed.absent_since) = (None, now));
            }
            Some(LinkEnd::Writes(stream)) => self.streams.get_mut(&stream).into_iter().for_each(|it| it.writer = None),
            Some(LinkEnd::Copies(id)) => {
                let standby = self.queues.get_mut(id).and_then(|queue| queue.standby.as_mut());
                standby.into_iter().for_each(|standby| standby.progress.writer = None);
            }
            None => {}
        }
    }
}
