//! The commands of MQTT's clients. A session's messages are in its queue, and each subscription is a binding.

use super::{Caller, VirtualHost};
use crate::checkpoint::{MqttSession, Target};
use crate::command::{MqttCommand, RetainHandling, SessionState, SubscriptionOptions};
use crate::limits::{MQTT_SESSIONS_MAX, MQTT_SUBSCRIPTIONS_MAX};
use crate::log::{Binding, ChannelCommand, Command, Destination, QueueDefinition, Record, Records};
use crate::machine::mqtt::{MqttSessions, Retained};
use crate::machine::queue::Owner;
use crate::machine::step::Step;
use crate::machine::{Answer, Effect};
use crate::message::{MessageRef, Reason, Table};
use crate::topic::{self, TOPIC_EXCHANGE, is_shared, key_of, pattern_of, queue_of, session_queue};
use crate::{Cause, ChannelKey, Fault, LogTime, Name};

/// The work of sending a session's will, or of ending it.
const ENDING_WORK: u64 = 32;

/// How many times over the retained messages may wait in one session's queue.
const REPLAYS_MAX: usize = 8;

/// The binding of a subscription. A shared queue has one for each member, and is deleted with the last.
fn binding_of(client: &Name, filter: &[u8]) -> Binding {
    let member = is_shared(filter).then(|| Table::default().with_string("x-mqtt-client-id", &**client));
    Binding {
        source: TOPIC_EXCHANGE.into(),
        destination: Destination::Queue(queue_of(client, filter)),
        key: key_of(pattern_of(filter))[..].into(),
        arguments: member.unwrap_or_default(),
    }
}

/// The will and its delay, if that is what a transaction holds.
pub(super) fn will_in(mut records: Records, index: u64) -> Option<(MessageRef, u32)> {
    let Record::Command(Command::Channel(ChannelCommand::Mqtt(command))) = records.next()?.ok()? else { return None };
    let (MqttCommand::Will { delay }, Record::Publish(will)) = (*command, records.next()?.ok()?) else { return None };
    Some((will.reference(index), delay))
}

impl VirtualHost {
    pub fn mqtt_sessions(&self) -> &MqttSessions {
        &self.mqtt_sessions
    }

    pub fn retained(&self) -> &Retained {
        &self.retained
    }

    pub(super) fn apply_mqtt(&mut self, caller: Caller, command: MqttCommand, step: &mut Step) -> Result<(), Fault> {
        let key = caller.channel;
        let own = self.sessions.mqtt_client(key).cloned();
        let own = own.ok_or_else(|| Cause::NotAllowed.because("the channel has no MQTT session"));
        let answer = match command {
            MqttCommand::Connect { .. } if own.is_ok() => {
                return Err(Cause::NotAllowed.because("the channel has an MQTT session already"));
            }
            MqttCommand::Connect { client, user, is_clean, expiry, may_replace } => {
                self.check_connection(&client, &user, may_replace)?;
                let state = self.take_over(&client, &user, is_clean, step);
                let (owner, kept) = (Some(key), state.clone().unwrap_or_default());
                let session = MqttSession { user, owner, disconnected_at: LogTime(0), expiry, will: None, state: kept };
                self.mqtt_sessions.insert(client.clone(), session);
                self.sessions.set_mqtt_client(key, client);
                Answer::Session(state.map(Box::new))
            }
            MqttCommand::Subscribe { filter, options, queues_max, .. } => {
                self.subscribe(caller.owner, &own?, (filter, options), queues_max, step)?
            }
            MqttCommand::Replay { filter, from } => {
                self.replay_retained(caller.owner, &own?, (&filter, &from), step)?
            }
            MqttCommand::Unsubscribe(filter) => {
                let own = own?;
                let old = self.mqtt_sessions.change(&own, |it| it.state.change(&filter, None)).flatten();
                // The answer comes first, so that the client knows why its consumer of a shared queue may be cancelled.
                step.send(key, Effect::Answered(Answer::Removed(old.is_some().into())));
                if old.is_some() {
                    self.unbind_subscription(&own, &filter, step);
                }
                return Ok(());
            }
            command => {
                self.note_in_mqtt_session(key, &command);
                if !command.is_answered() {
                    return Ok(());
                }
                Answer::Done
            }
        };
        step.send(key, Effect::Answered(answer));
        Ok(())
    }

    /// Applies a command that changes only the session's record.
    pub(super) fn note_in_mqtt_session(&mut self, key: ChannelKey, command: &MqttCommand) {
        self.change_mqtt_session(key, |session| match *command {
            MqttCommand::Received(id) => _ = session.state.received.insert(id),
            MqttCommand::Released(id) => _ = session.state.received.remove(&id),
            MqttCommand::Releasing(id) => _ = session.state.releasing.insert(id),
            MqttCommand::Completed(id) => _ = session.state.releasing.remove(&id),
            MqttCommand::Disconnect { keeps_will, expiry } => {
                session.will.take_if(|_| !keeps_will);
                session.expiry = expiry.unwrap_or(session.expiry);
            }
            _ => {}
        });
    }

    pub(super) fn change_mqtt_session(&mut self, key: ChannelKey, change: impl FnOnce(&mut MqttSession)) {
        if let Some(client) = self.sessions.mqtt_client(key) {
            self.mqtt_sessions.change(client, change);
        }
    }

    fn check_connection(&self, client: &Name, user: &Name, may_replace: bool) -> Result<(), Fault> {
        let session = self.mqtt_sessions.get(client);
        let is_anothers = session.map_or(self.queues.id_of(&session_queue(client)).is_some(), |it| it.user != *user);
        if is_anothers && !may_replace {
            Err(Cause::AccessRefused.because(format!("the session of client '{client}' is another user's")))
        } else if session.is_none() && self.mqtt_sessions.count() >= MQTT_SESSIONS_MAX {
            Err(Cause::PreconditionFailed.because(format!("a vhost has at most {MQTT_SESSIONS_MAX} MQTT sessions")))
        } else {
            Ok(())
        }
    }

    /// Takes a session from the channel that has it. Returns its state, unless there is none or it has to end.
    fn take_over(&mut self, client: &Name, user: &Name, is_clean: bool, step: &mut Step) -> Option<SessionState> {
        if let Some(old) = self.mqtt_sessions.get(client).and_then(|session| session.owner) {
            let fault = Cause::ResourceLocked.because(format!("another connection has the client id '{client}'"));
            self.dismiss_channel(old, fault, step);
        }
        self.attend_to_mqtt_session(client, step);
        // A session is never handed to another user, who may not be allowed what it has subscribed to.
        if is_clean || self.mqtt_sessions.get(client).is_some_and(|session| session.user != *user) {
            self.end_mqtt_session(client, step);
        }
        let Some(session) = self.mqtt_sessions.get(client) else { return self.state_of_queue(client) };
        let mut state = session.state.clone();
        state.subscriptions.retain(|filter, _| self.queues.id_of(&queue_of(client, filter)).is_some());
        step.cost += 4 * state.subscriptions.len() as u64;
        Some(state)
    }

    /// The session that a queue and its bindings stand for, when they have come from definitions or a backup.
    fn state_of_queue(&self, client: &Name) -> Option<SessionState> {
        let bindings = self.topology.bindings_to(&Target::Queue(self.queues.id_of(&session_queue(client))?));
        let keys = bindings.filter(|(source, ..)| **source == *TOPIC_EXCHANGE.as_bytes()).map(|(_, key, _)| key);
        let filters = keys.map(|key| topic::topic_of(key)).filter(|it| topic::is_filter(it) && !is_shared(it));
        let options = SubscriptionOptions { qos: 1, ..Default::default() };
        let subscriptions = filters.take(MQTT_SUBSCRIPTIONS_MAX).map(|filter| (filter[..].into(), options)).collect();
        Some(SessionState { subscriptions, ..Default::default() })
    }

    fn subscribe(
        &mut self,
        asker: Owner,
        client: &Name,
        (filter, options): (Name, SubscriptionOptions),
        queues_max: Option<u64>,
        step: &mut Step,
    ) -> Result<Answer, Fault> {
        let all = self.mqtt_sessions.get(client).map(|session| &session.state.subscriptions);
        let is_new = all.is_none_or(|all| !all.contains_key(&filter));
        if is_new && all.is_some_and(|all| all.len() >= MQTT_SUBSCRIPTIONS_MAX) {
            let cause = format!("a session has at most {MQTT_SUBSCRIPTIONS_MAX} subscriptions");
            return Err(Cause::PreconditionFailed.because(cause));
        }
        let replays = match options.retain_handling {
            RetainHandling::Always => !is_shared(&filter),
            RetainHandling::IfNew => !is_shared(&filter) && is_new,
            RetainHandling::Never => false,
        };
        if replays {
            self.check_room_to_replay(client)?;
        }
        let queue = queue_of(client, &filter);
        if self.queues.id_of(&queue).is_none() {
            self.check_room_for_queue(&queue, queues_max)?;
            let definition = QueueDefinition { durable: true, ..Default::default() };
            self.declare_queue(asker, queue.clone(), definition, false, step)?;
        }
        self.queues.consumable(asker, &queue)?;
        self.topology.bind(&self.queues, asker, binding_of(client, &filter))?;
        self.mqtt_sessions.change(client, |session| session.state.change(&filter, Some(options)));
        if replays { self.replay_retained(asker, client, (&filter, b""), step) } else { Ok(Answer::Replayed(None)) }
    }

    /// Each subscription could otherwise add all retained messages once more, for a client that takes none.
    fn check_room_to_replay(&self, client: &Name) -> Result<(), Fault> {
        let waiting = self.queues.named(&session_queue(client)).map_or(0, |queue| queue.retained_count());
        match waiting > REPLAYS_MAX * self.retained.count().max(1000) {
            true => Err(Cause::ResourceError.because("the session has yet to take its earlier retained messages")),
            false => Ok(()),
        }
    }

    fn replay_retained(
        &mut self,
        asker: Owner,
        client: &Name,
        (filter, from): (&Name, &[u8]),
        step: &mut Step,
    ) -> Result<Answer, Fault> {
        if !self.mqtt_sessions.get(client).is_some_and(|session| session.state.subscriptions.contains_key(filter)) {
            return Ok(Answer::Replayed(None));
        }
        self.check_room_to_replay(client)?;
        let id = self.queues.consumable(asker, &session_queue(client))?;
        let (found, next) = self.retained.search(filter, from, &mut step.cost);
        let Some(queue) = self.queues.change(id).filter(|_| !found.is_empty()) else {
            return Ok(Answer::Replayed(next));
        };

        step.enqueued(found.len() as u64);
        for retained in found {
            queue.push_retained(retained);
        }
        Ok(Answer::Replayed(next))
    }

    fn unbind_subscription(&mut self, client: &Name, filter: &[u8], step: &mut Step) {
        let _ = self.topology.unbind(&self.queues, Owner::OPERATOR, binding_of(client, filter));
        if is_shared(filter)
            && let Some(id) = self.queues.id_of(&queue_of(client, filter))
            && self.topology.bindings_to(&Target::Queue(id)).next().is_none()
        {
            self.remove_queue(id, step);
        }
    }

    /// Notes that the channel of a session has ended, which is when its will and its expiry begin to count.
    pub(super) fn leave_mqtt_session(&mut self, client: &Name, step: &mut Step) {
        self.mqtt_sessions.change(client, |session| (session.owner, session.disconnected_at) = (None, step.now));
        self.attend_to_mqtt_sessions(step);
    }

    /// Sends the wills and ends the sessions that are due, for as long as the step's work lasts.
    pub(super) fn attend_to_mqtt_sessions(&mut self, step: &mut Step) {
        while let Some((_, client)) = self.mqtt_sessions.next_due().filter(|(time, _)| *time <= step.now).cloned()
            && step.has_work()
            && self.dead_letters.len() < self.dead_letters.len_max(step)
        {
            self.attend_to_mqtt_session(&client, step);
            step.goes_on_after(ENDING_WORK);
        }
    }

    fn attend_to_mqtt_session(&mut self, client: &Name, step: &mut Step) {
        let Some(session) = self.mqtt_sessions.get(client) else { return };
        if session.ends() <= step.now {
            self.end_mqtt_session(client, step);
        } else if session.will_is_due() <= step.now {
            let will = self.mqtt_sessions.change(client, |session| session.will.take());
            self.send_will(will.flatten());
        }
    }

    /// The machine cannot route a body that it no longer sees, so a will goes the way of a delayed message.
    fn send_will(&mut self, will: Option<(MessageRef, u32)>) {
        if let Some((will, _)) = will {
            self.dead_letters.park((&Name::default(), Reason::Due, &TOPIC_EXCHANGE.into(), None), will);
        }
    }

    /// Ends a session, with its connection, its queue and its places in shared subscriptions.
    pub(super) fn end_mqtt_session(&mut self, client: &Name, step: &mut Step) {
        if let Some(session) = self.mqtt_sessions.remove(client) {
            if let Some(owner) = session.owner {
                self.dismiss_channel(owner, Cause::ConnectionForced.because("its session has been deleted"), step);
            }
            self.send_will(session.will);
            for filter in session.state.subscriptions.keys().filter(|filter| is_shared(filter)) {
                self.unbind_subscription(client, filter, step);
            }
        }
        if let Some(id) = self.queues.id_of(&session_queue(client)) {
            self.remove_queue(id, step);
        }
    }
}
