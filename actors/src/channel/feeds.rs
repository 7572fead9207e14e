//! A channel as the reader or the writer of a feed, by which a shovel or a mirror copies between Lockstep clusters.

use super::Channel;
use super::requests::Expected;
use lockstep_protocol::log::{
    Attachment, ChannelCommand, CopyDefinition, Event, EventReader, FeedCommand, ParameterKey, put_command, put_copy,
};
use lockstep_protocol::message::{Message, Properties, Property};
use lockstep_protocol::wire::amqp10::without_user;
use lockstep_protocol::{Cause, ConsumerId, Fault, Name};

/// The most that a feed event may have beside its body.
const EVENT_OVERHEAD_MAX: usize = 1 << 20;

pub(super) struct FeedEnd {
    /// The command that opened the feed, to which the user has to keep the right.
    pub opening: ChannelCommand,
    /// The parser of incoming events, if the channel writes a mirror copy.
    events: Option<EventReader>,
}

impl Channel {
    /// Submits a feed command. Returns `None` for one that gets no reply.
    pub(super) fn take_feed_command(&mut self, mut command: FeedCommand) -> Result<Option<Expected>, Fault> {
        let events = match &mut command {
            FeedCommand::Attach(Attachment { feed_id, taking, .. }) => {
                taking.iter_mut().for_each(|taking| taking.consumer = ConsumerId(self.client.replica.new_id()));
                *feed_id = self.mint_epoch();
                None
            }
            FeedCommand::Resume { .. } => self.select_confirms().and(Ok(None))?,
            FeedCommand::ResumeCopy { copy: CopyDefinition { owner: (component, parameter), .. }, .. } => {
                self.check_owner(component, parameter)?;
                self.select_confirms().and(Ok(Some(EventReader::default())))?
            }
            _ if self.feed_end.is_none() => return Err(out_of_place()),
            FeedCommand::Count | FeedCommand::Release => {
                return self.ask(ChannelCommand::Feed(command.into())).map(Some);
            }
            FeedCommand::Acknowledge(_) | FeedCommand::Flow(_) | FeedCommand::WatchIds => {
                self.submission.command(ChannelCommand::Feed(command.into()));
                return Ok(None);
            }
            // These commands come only as events of a mirror copy.
            FeedCommand::Remove(_) | FeedCommand::Remember(_) => return Err(out_of_place()),
        };
        if self.feed_end.is_some() {
            return Err(Cause::PreconditionFailed.because("the channel has been the end of a feed already"));
        }
        let opening = ChannelCommand::Feed(command.into());
        (self.is_known_to_machine, self.feed_end) = (true, Some(FeedEnd { opening: opening.clone(), events }.into()));
        self.ask(opening).map(Some)
    }

    pub(super) fn skip(&mut self) -> Result<(), Fault> {
        if self.feed_end.is_none() || !self.submission.confirms() {
            return Err(out_of_place());
        }
        self.submission.command(ChannelCommand::Confirm);
        Ok(())
    }

    /// Checks that the user set this runtime parameter, since only its author may make a queue its mirror copy.
    fn check_owner(&self, component: &Name, name: &Name) -> Result<(), Fault> {
        let (login, component, name) = (&self.client.login, component.clone(), name.clone());
        let refusal = Cause::AccessRefused.because(format!("this user has set no {component} '{name}'"));
        let key = ParameterKey::OfHost { virtual_host: login.virtual_host.clone(), component, name };
        let author =
            self.client.context.read_metadata(|metadata| Some(metadata.parameters.get(&key)?.0.author.clone()));
        author.flatten().filter(|author| author.clone().unwrap_or_default() == login.user).map(drop).ok_or(refusal)
    }

    pub(super) fn copy_events(&mut self, bytes: Vec<u8>) -> Result<(), Fault> {
        let reader = self.feed_end.as_mut().and_then(|end| end.events.as_mut());
        let reader = reader.ok_or_else(|| Cause::CommandInvalid.because("the channel writes no copy"))?;
        // The user-id is dropped otherwise, or the mirror's source could pass a message off as any user's here.
        let keeps_user =
            self.client.may_impersonate() || self.client.rights().is_some_and(|rights| rights.may_administer());
        let mut records = Vec::new();
        reader.feed(bytes);
        while let Some((_, event)) = reader.take()? {
            match event {
                Event::Message(serial, stored) => {
                    let message = Message::parse(stored)?;
                    let properties = Properties::checked(message.properties)?;
                    let anonymous = properties.with(Property::UserId, None);
                    self.client.validate(&anonymous, message.body.len() as u64)?;
                    match (!keeps_user).then(|| without_user(&message)).flatten() {
                        Some(changed) => put_copy(&mut records, serial, &Message::parse(&changed)?),
                        None => put_copy(&mut records, serial, &message),
                    }
                }
                Event::Ids(ids) => put_command(&mut records, ChannelCommand::Feed(FeedCommand::Remember(ids).into())),
                Event::Removed(serials) => {
                    put_command(&mut records, ChannelCommand::Feed(FeedCommand::Remove(serials).into()));
                }
            }
        }
        let limit = self.client.context.settings.message_bytes_max;
        // A 1.0 message of several data sections is stored with a joined copy of them.
        if reader.pending_bytes() > 2 * limit + EVENT_OVERHEAD_MAX {
            let cause = format!("a message is larger than configured max size {limit}");
            return Err(Cause::PreconditionFailed.because(cause));
        }
        self.submission.charge(self.client.replica.publish_budget.take(records.len()));
        self.submission.publishes(records);
        Ok(())
    }
}

fn out_of_place() -> Fault {
    Cause::CommandInvalid.because("the channel is not that end of a feed")
}
