//! Checks a channel's requests against its user's rights, and adds the virtual host's settings to its declarations.

use super::{Channel, State};
use crate::auth::Rights;
use crate::shared::hooks::Need;
use lockstep_protocol::archive::Encode;
use lockstep_protocol::channel::Label;
use lockstep_protocol::log::{ChannelCommand, Counted, Holder, Limit, MqttCommand, QueueDefinition, Record, Records};

use lockstep_protocol::{Cause, Fault, Version};

impl Channel {
    /// Returns the command, or a `Refuse` command in its place, since a refusal too has to come in its turn.
    pub(super) fn screened(&self, command: ChannelCommand) -> Result<ChannelCommand, Fault> {
        match self.check_command(&command) {
            Err(fault) if self.client.login.outlives_errors => Ok(ChannelCommand::Refuse { fault, publishing: false }),
            verdict => verdict.map(|()| command),
        }
    }

    pub(super) fn check_command(&self, command: &ChannelCommand) -> Result<(), Fault> {
        // To wait for the upgrade would stall all that the client sends after this, perhaps for days.
        if !self.client.replica.runs(command.version()) {
            let release = Version::of(command.version()).needed_release();
            return Err(Cause::PreconditionFailed.because(format!("this needs {release} on every node of the cluster")));
        }
        let Some(rights) = self.client.rights() else { return Ok(()) };
        Need::of_command(command).iter().try_for_each(|need| rights.check(need))
    }

    /// Passes on the publishes up to the first that is not allowed.
    pub(super) fn publish_allowed(&mut self, mut records: Vec<u8>, has_replies: bool) -> Result<(), Fault> {
        let publish = if has_replies { Self::publish_with_replies } else { Self::publish };
        let Some(rights) = self.client.rights().filter(|rights| !rights.may_publish_anything()) else {
            return publish(self, records);
        };
        let (allowed_bytes, verdict) = check_publishes(&rights, &records);
        records.truncate(allowed_bytes);
        publish(self, records).and(verdict)
    }

    /// Fails the channel if a consumer, an open transaction or a feed needs a right that its user has lost.
    pub(super) fn review(&mut self) {
        let Some(rights) = self.client.rights().filter(|_| self.state == State::Open) else { return };
        let refusal = self.consumers.needs().find_map(|need| rights.check(&need).err());
        let refusal = refusal.or_else(|| check_publishes(&rights, &self.transaction.as_ref()?.records).1.err());
        let refusal = refusal.or_else(|| self.check_command(&self.feed_end.as_ref()?.opening).err());
        if let Some(fault) = refusal {
            self.fail(fault, Label::default());
        }
    }

    pub(super) fn with_defaults(&self, definition: QueueDefinition) -> QueueDefinition {
        let (context, virtual_host) = (&self.client.context, &self.client.login.virtual_host);
        let settings =
            context.read_metadata(|metadata| Some(metadata.virtual_hosts.get(virtual_host)?.settings.clone()));
        settings.flatten().unwrap_or_default().complete(definition)
    }

    /// Fills in what the command needs to know of the user and the virtual host.
    pub(super) fn completed(&self, mut command: MqttCommand) -> MqttCommand {
        match &mut command {
            MqttCommand::Connect { user, .. } => *user = self.client.login.user.clone(),
            MqttCommand::Subscribe { queues_max, .. } => *queues_max = self.queues_max(),
            _ => {}
        }
        command
    }

    pub(super) fn queues_max(&self) -> Option<u64> {
        let holder = Holder::VirtualHost(self.client.login.virtual_host.clone());
        self.client.context.limit(&Limit { holder, counted: Counted::Queues })
    }
}

/// Returns how many bytes of the records are allowed, and why the next record is not.
pub(crate) fn check_publishes(rights: &Rights, records: &[u8]) -> (usize, Result<(), Fault>) {
    let (mut unchecked, mut cleared, mut allowed_bytes) = (Records::new(records), None, 0);
    while let Some(Ok(record)) = unchecked.next() {
        let verdict = match record {
            Record::Publish(next) => rights.check_publish(&next.message, cleared.replace(next.message.exchange)),
            Record::Append(append) => rights.check(&Need::to_append(append.stream)),
            _ => break,
        };
        if verdict.is_err() {
            return (allowed_bytes, verdict);
        }
        allowed_bytes = unchecked.offset();
    }
    (allowed_bytes, Ok(()))
}
