//! A channel as one end of a link from or to another Lockstep cluster.

use super::requests::{Request, unexpected};
use super::{Channel, Reply};
use lockstep_protocol::amqp091::{Method, Properties, Property};
use lockstep_protocol::log::{
    Attachment, ChannelCommand, CopyDefinition, Event, EventReader, LinkCommand, Message, ParameterKey, Quota, Taking,
    put_command, put_copy,
};
use lockstep_protocol::{Code, ConsumerId, Fault, Name};

/// What an event may have beside its body.
const EVENT_OVERHEAD_MAX: usize = 1 << 20;

pub(super) struct LinkEnd {
    /// Its user has to keep the right to this.
    pub opening: ChannelCommand,
    /// Present if it writes a copy.
    events: Option<EventReader>,
}

impl Channel {
    /// `None` if the method has no reply.
    pub(super) fn link_request(&mut self, method: Method) -> Result<Option<Request>, Fault> {
        let link = |command: LinkCommand| ChannelCommand::Link(command.into());
        let command = match method {
            Method::LinkAttach { queue, feed, window, takes, flowing, priority, quota, revision } => {
                let (consumer, quota) = (ConsumerId(self.client.replica.new_id()), Quota::from_wire(quota));
                let taking = takes.then_some(Taking { consumer, priority, is_flowing: flowing, quota, revision });
                let attachment = Attachment { queue, feed, stream: self.mint_epoch(), window, taking };
                return self.open_link(link(LinkCommand::Attach(attachment)), None);
            }
            Method::LinkResume { stream, acknowledged } => {
                self.select_confirms()?;
                return self.open_link(link(LinkCommand::Resume { stream, acknowledged }), None);
            }
            Method::LinkResumeCopy { stream, acknowledged, queue, component, parameter, origin } => {
                self.check_owner(&component, &parameter)?;
                self.select_confirms()?;
                let copy = CopyDefinition { queue, owner: (component, parameter), origin };
                let command = link(LinkCommand::ResumeCopy { stream, acknowledged, copy });
                return self.open_link(command, Some(EventReader::default()));
            }
            method if self.link_end.is_none() => return Err(unexpected(&method)),
            Method::LinkCount => return Ok(Some(Request::Command(link(LinkCommand::Count), Reply::Link))),
            Method::LinkRelease => {
                return Ok(Some(Request::Command(link(LinkCommand::Release), Reply::Fixed(Method::LinkReleaseOk))));
            }
            Method::LinkEvents { bytes } => return self.copy_events(bytes).map(|()| None),
            Method::LinkAck { through } => link(LinkCommand::Acknowledge(through)),
            Method::LinkFlow { active } => link(LinkCommand::Flow(active)),
            Method::LinkWatchIds => link(LinkCommand::WatchIds),
            Method::LinkSkip if self.submission.confirms() => ChannelCommand::Confirm,
            other => return Err(unexpected(&other)),
        };
        self.submission.command(command);
        Ok(None)
    }

    fn open_link(&mut self, opening: ChannelCommand, events: Option<EventReader>) -> Result<Option<Request>, Fault> {
        if self.link_end.is_some() {
            return Err(Code::PreconditionFailed.because("the channel has been the end of a link already"));
        }
        self.is_known_to_machine = true;
        self.link_end = Some(LinkEnd { opening: opening.clone(), events }.into());
        Ok(Some(Request::Command(opening, Reply::Link)))
    }

    /// Only what acts on a parameter may make a queue its copy.
    fn check_owner(&self, component: &Name, name: &Name) -> Result<(), Fault> {
        let (login, component, name) = (&self.client.login, component.clone(), name.clone());
        let refusal = Code::AccessRefused.because(format!("this user has set no {component} '{name}'"));
        let key = ParameterKey::OfHost { virtual_host: login.virtual_host.clone(), component, name };
        let author = self.client.context.registered(|registry| Some(registry.parameters.get(&key)?.0.author.clone()));
        author.flatten().filter(|author| author.clone().unwrap_or_default() == login.user).map(drop).ok_or(refusal)
    }

    fn copy_events(&mut self, bytes: Vec<u8>) -> Result<(), Fault> {
        let reader = self.link_end.as_mut().and_then(|end| end.events.as_mut());
        let reader = reader.ok_or_else(|| Code::CommandInvalid.because("the channel writes no copy"))?;
        // Otherwise its source could pass a message off as any user's here.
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
                    self.client.vet(&anonymous, message.body.len() as u64)?;
                    match properties.get(Property::UserId).filter(|_| !keeps_user) {
                        Some(_) => put_copy(
                            &mut records,
                            serial,
                            &Message { properties: &anonymous.to_bytes(), original: None, ..message },
                        ),
                        None => put_copy(&mut records, serial, &message),
                    }
                }
                Event::Ids(ids) => put_command(&mut records, ChannelCommand::Link(LinkCommand::Remember(ids).into())),
                Event::Removed(serials) => {
                    put_command(&mut records, ChannelCommand::Link(LinkCommand::Remove(serials).into()));
                }
            }
        }
        let limit = self.client.context.settings.message_bytes_max;
        // A 1.0 message of several data sections is stored with a joined copy of them.
        if reader.pending_bytes() > 2 * limit + EVENT_OVERHEAD_MAX {
            return Err(
                Code::PreconditionFailed.because(format!("a message is larger than configured max size {limit}"))
            );
        }
        self.submission.charge(self.client.replica.publish_budget.take(records.len()));
        self.submission.publishes(records);
        Ok(())
    }
}
