//! A session's subscriptions, and the consumers of their queues.

use super::{Awaited, Done, Mqtt};
use lockstep_protocol::channel::{Reply, Request};
use lockstep_protocol::log::{MqttCommand, SubscriptionOptions};
use lockstep_protocol::topic::{is_filter, is_shared, matching, queue_of, session_queue};
use lockstep_protocol::wire::mqtt::{Reason, kind, put_results};
use lockstep_protocol::{Fault, Name};
use std::collections::BTreeMap;

/// The consumer of the session's own queue. That of a shared subscription is named by its filter.
const OWN_CONSUMER: &str = "mqtt";

/// How many messages a consumer holds at most. One of a shared queue takes few, so that the others get their share.
const OWN_PREFETCH: u16 = 2048;
const SHARED_PREFETCH: u16 = 128;

#[derive(Default)]
pub(super) struct Subscriptions {
    own: BTreeMap<Name, SubscriptionOptions>,
    pub shared: BTreeMap<Name, SubscriptionOptions>,
    has_own_consumer: bool,
    pub has_had_no_local: bool,
    /// The session's [`withdrawn_qos`](lockstep_protocol::log::SessionState::withdrawn_qos) when this connection began.
    pub withdrawn_qos: u8,
    /// The results so far of the packet that is next to be answered.
    pub results: Vec<Reason>,
    /// How many subscriptions have retained messages that are yet to be queued.
    replays: usize,
    /// The subscriptions that matched the last topic, which the next message often has too.
    last_match: (Vec<u8>, Vec<SubscriptionOptions>),
}

impl Subscriptions {
    /// The subscriptions that match, of those that are not shared.
    pub fn matching(&mut self, topic: &[u8]) -> &[SubscriptionOptions] {
        if self.last_match.0 != topic {
            self.last_match = (topic.into(), matching(&self.own, topic).into_iter().copied().collect());
        }
        &self.last_match.1
    }
}

impl Mqtt {
    pub(super) fn subscribe(&mut self, id: u16, filters: Vec<(&[u8], SubscriptionOptions)>) -> Done {
        for (filter, mut options) in filters {
            if !is_filter(filter) {
                let failure = Reason::INVALID_FILTER.because(format!("'{}' is not a valid filter", Name::from(filter)));
                let reason = self.note_refusal(failure);
                self.in_turn(Awaited::Result(reason));
                continue;
            } else if is_shared(filter) && options.no_local {
                return Err(Reason::PROTOCOL_ERROR.because("a shared subscription cannot have No Local"));
            } else if is_shared(filter) {
                // A message goes to another member when its own is lost, which QoS 2 does not allow.
                options.qos = options.qos.min(1);
            }
            self.subscriptions.has_had_no_local |= options.no_local;
            let (client, filter) = (self.connect.client.clone(), Name::from(filter));
            let command = MqttCommand::Subscribe { client, filter: filter.clone(), options, queues_max: None };
            self.ask_session(command, Awaited::Subscribe((filter, options).into()));
        }
        self.in_turn(Awaited::Results { kind: kind::SUBACK, id });
        Ok(())
    }

    pub(super) fn end_subscribe(
        &mut self,
        (filter, options): (Name, SubscriptionOptions),
        outcome: Result<Reply, Fault>,
    ) {
        match outcome {
            Ok(reply) => {
                self.subscriptions.results.push(Reason(options.qos));
                self.add_subscription(filter.clone(), options);
                self.go_on_replaying(filter, reply);
            }
            Err(fault) => self.note_failure(fault),
        }
    }

    /// A replay does not outlive its connection, so a client that has its SUBACK must have no need to subscribe again.
    pub(super) fn acknowledge_subscribe(&mut self, id: u16, results: Vec<Reason>) {
        if self.subscriptions.replays > 0 {
            return self.in_turn(Awaited::AfterReplays { id, results });
        }
        put_results(&mut self.io.output.bytes, self.connect.version, kind::SUBACK, id, &results);
    }

    fn note_failure(&mut self, fault: Fault) {
        let reason = self.note_refusal(fault.into());
        self.subscriptions.results.push(reason);
    }

    pub(super) fn end_replay_step(&mut self, filter: Name, reply: Reply) {
        self.subscriptions.replays -= 1;
        self.go_on_replaying(filter, reply);
    }

    fn go_on_replaying(&mut self, filter: Name, reply: Reply) {
        if let Reply::Replayed(Some(from)) = reply {
            self.subscriptions.replays += 1;
            self.ask_session(MqttCommand::Replay { filter: filter.clone(), from }, Awaited::Replay(filter));
        }
    }

    /// Notes a subscription that the session has, and starts its queue's consumer if there is none.
    pub(super) fn add_subscription(&mut self, filter: Name, options: SubscriptionOptions) {
        let all = &mut self.subscriptions;
        all.has_had_no_local |= options.no_local;
        if !is_shared(&filter) {
            all.own.insert(filter, options);
            all.last_match = Default::default();
            self.consume_own_queue();
        } else if all.shared.insert(filter.clone(), options).is_none() {
            self.consume(
                queue_of(&self.connect.client, &filter),
                filter,
                SHARED_PREFETCH.min(self.connect.receive_max),
            );
        }
    }

    pub(super) fn consume_own_queue(&mut self) {
        if !std::mem::replace(&mut self.subscriptions.has_own_consumer, true) {
            self.consume(session_queue(&self.connect.client), OWN_CONSUMER.into(), OWN_PREFETCH);
        }
    }

    fn consume(&mut self, queue: Name, consumer: Name, prefetch: u16) {
        self.ask(Request::Prefetch { count: prefetch, is_shared: false, resizes_consumers: false }, Awaited::Success);
        let awaited = Awaited::Consume(consumer.clone());
        let request = Request::Subscribe {
            queue,
            consumer,
            no_ack: false,
            exclusive: false,
            priority: 0,
            has_allowance: false,
            reading: None,
            selector: None,
        };
        self.ask(request, awaited);
    }

    pub(super) fn unsubscribe(&mut self, id: u16, filters: Vec<&[u8]>) -> Done {
        for filter in filters {
            match is_filter(filter) {
                true => self.ask_session(MqttCommand::Unsubscribe(filter.into()), Awaited::Unsubscribe(filter.into())),
                false => self.in_turn(Awaited::Result(Reason::INVALID_FILTER)),
            }
        }
        self.in_turn(Awaited::Results { kind: kind::UNSUBACK, id });
        Ok(())
    }

    pub(super) fn end_unsubscribe(&mut self, filter: Name, outcome: Result<Reply, Fault>) {
        let all = &mut self.subscriptions;
        match outcome {
            Ok(Reply::Removed(0)) => all.results.push(Reason::NO_SUBSCRIPTION_EXISTED),
            Ok(_) => {
                all.results.push(Reason::SUCCESS);
                all.own.remove(&filter);
                all.last_match = Default::default();
                if all.shared.remove(&filter).is_some() {
                    self.ask(Request::Cancel(filter), Awaited::Success);
                }
            }
            Err(fault) => self.note_failure(fault),
        }
    }

    /// Ends the connection, since MQTT cannot tell a client that a subscription has stopped.
    pub(super) fn lose_consumer(&mut self, consumer: &Name, cause: String) -> Done {
        match is_shared(consumer) && !self.subscriptions.shared.contains_key(consumer) {
            true => Ok(()),
            false => Err(Reason::IMPLEMENTATION_SPECIFIC.because(format!("a subscription has stopped: {cause}"))),
        }
    }
}
