//! No entry does much more work than its bytes allow, and no client sees work half done.

use super::tests::{NODE, host_with_allowance, try_apply};
use super::{Answer, Effect, Machine, Notice, VirtualHost};
use crate::limits::{ALLOWANCE_DEFAULT, PARKED_MAX, PARKED_REFUSALS_MAX, PARTITION_BINDINGS_MAX};
use crate::log::*;
use crate::message::{Message, Past, Properties, Property, Table};
use crate::{ChannelId, ConnectionId, ConsumerId, Epoch, Name};

const CLIENT: Sender =
    Sender { channel: ChannelId(1), connection: ConnectionId(1), confirms: false, outlives_errors: true };

struct Run {
    machine: Machine,
    /// The last records that came back.
    deferred: Vec<u8>,
    effects: Vec<Effect>,
}

impl Run {
    fn new() -> Self {
        Self { machine: host_with_allowance(ALLOWANCE_DEFAULT), deferred: Vec::new(), effects: Vec::new() }
    }

    fn host(&self) -> &VirtualHost {
        self.machine.host().unwrap()
    }

    fn ready(&self, queue: &str) -> u64 {
        self.host().queue_info(queue.as_bytes()).unwrap().ready
    }

    fn entry(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        let number = self.machine.applied_number(NODE) + 1;
        let effects = try_apply(&mut self.machine, number, write).unwrap();
        self.effects.extend(effects.channels.into_values().flatten());
        for notice in effects.notices {
            if let Notice::Deferred { records, .. } = notice {
                self.deferred.extend(records);
            }
        }
    }

    fn tick(&mut self) {
        try_apply(&mut self.machine, Origin::UNNUMBERED, |out| put_command(out, GroupCommand::Tick)).unwrap();
    }

    fn begin(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        self.entry(|out| {
            put_sender(out, CLIENT);
            write(out);
        });
    }

    /// Proposes what has come back, until nothing does. Gives the most by which `count` moved in one entry.
    fn finish(&mut self, count: impl Fn(&Self) -> u64) -> u64 {
        let mut most = 0;
        while !self.deferred.is_empty() {
            self.machine = Machine::read(&self.machine.to_bytes()[..]).unwrap();
            let (before, records) = (count(self), std::mem::take(&mut self.deferred));
            self.entry(|out| {
                [CLIENT.connection, ConnectionId::OPERATOR]
                    .into_iter()
                    .for_each(|it| put_command(out, HostCommand::Resume(it)));
                out.extend(records);
            });
            most = most.max(count(self).abs_diff(before));
            if self.host().next_deadline().is_some_and(|due| due <= self.machine.time()) {
                self.tick();
            }
        }
        assert_eq!(self.host().audit(), Ok(()));
        most
    }

    fn ask(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        self.begin(write);
        self.finish(|_| 0);
    }
}

fn declare(out: &mut Vec<u8>, name: &str, arguments: Table) {
    let definition = QueueDefinition { arguments, ..QueueDefinition::default() };
    put_command(
        out,
        ChannelCommand::DeclareQueue { name: name.into(), definition, generated: false, queues_max: None },
    );
}

fn bind(out: &mut Vec<u8>, queue: &str, source: &str, arguments: Table) {
    let (source, destination) = (source.into(), Destination::Queue(queue.into()));
    put_command(out, ChannelCommand::Bind(Binding { source, destination, key: Name::default(), arguments }.into()));
}

fn publish(out: &mut Vec<u8>, count: usize, exchange: &str, properties: Properties) {
    let (exchange, properties) = (exchange.as_bytes(), &properties.to_bytes());
    let message = Message { past: Past::None, exchange, routing_key: b"q", properties, body: b"", original: None };
    (0..count).for_each(|_| put_publish(out, false, &message));
}

fn get(out: &mut Vec<u8>) {
    put_command(out, ChannelCommand::Get { queue: "q".into(), epoch: Epoch::default(), no_ack: false });
}

fn consume(out: &mut Vec<u8>) {
    consume_from(out, "q", 1);
}

fn consume_from(out: &mut Vec<u8>, queue: &str, number: u64) {
    let (tag, [no_ack, exclusive]) = (Name::default(), [false; 2]);
    let subscription = Subscription {
        consumer: ConsumerId(number),
        tag,
        no_ack,
        prefetch: 0,
        exclusive,
        priority: 0,
        allowance: None,
    };
    let epoch = Epoch(uuid::Uuid::from_u128(number.into()));
    put_command(out, ChannelCommand::Consume { queue: queue.into(), epoch, subscription: subscription.into() });
}

fn with_fan_out(queues: usize) -> Run {
    with_fan_out_under(queues, Table::default())
}

fn with_fan_out_under(queues: usize, arguments: Table) -> Run {
    let mut run = Run::new();
    run.ask(|out| {
        for queue in (0..queues).map(|number| format!("q{number}")) {
            declare(out, &queue, arguments.clone());
            bind(out, &queue, "amq.fanout", Table::default());
        }
    });
    run
}

#[test]
fn a_burst_into_many_queues_takes_many_entries_and_a_light_client_is_served_in_the_first() {
    let mut run = with_fan_out(1000);
    run.begin(|out| {
        publish(out, 200, "amq.fanout", Properties::default());
        put_sender(out, Sender { channel: ChannelId(2), connection: ConnectionId(2), ..CLIENT });
        declare(out, "q", Table::default());
        publish(out, 1, "", Properties::default());
    });
    assert!(run.ready("q0") <= 60 && run.ready("q") == 1);
    assert!(run.finish(|run| run.ready("q0")) <= 60);
    assert_eq!([run.ready("q0"), run.ready("q999")], [200; 2]);
}

#[test]
fn expiry_keeps_up_with_a_steady_fan_out_to_more_queues_than_an_entry_wakes() {
    // Each entry is a millisecond.
    let mut run = with_fan_out_under(1000, Table::default().with_integer("x-message-ttl", 5));
    (0..50).for_each(|_| run.begin(|out| publish(out, 1, "amq.fanout", Properties::default())));
    assert_eq!([run.ready("q0"), run.ready("q500"), run.ready("q999")], [5; 3]);
}

#[test]
fn a_fan_out_that_wakes_many_consumers_gives_each_several_messages_in_one_turn() {
    let mut run = with_fan_out(1000);
    run.ask(|out| (0..1000).for_each(|number| consume_from(out, &format!("q{number}"), number)));
    run.begin(|out| publish(out, 200, "amq.fanout", Properties::default()));
    let delivered = |run: &Run| run.host().queue_info(b"q999").unwrap().unacked;
    assert!((10..40).contains(&delivered(&run)), "{}", delivered(&run));
    assert!(run.finish(delivered) < 40 && delivered(&run) == 200);
}

#[test]
fn a_transaction_that_fans_out_past_the_limit_is_refused_whole() {
    let (mut run, mut records) = (with_fan_out(1000), Vec::new());
    publish(&mut records, 1002, "amq.fanout", Properties::default());
    run.ask(|out| put_transaction(out, &records));
    assert!(
        matches!(run.effects.last(), Some(Effect::Declined { fault, .. }) if fault.text.contains("1000000 copies"))
    );
    assert_eq!(run.ready("q0"), 0);
}

#[test]
fn header_bindings_that_do_not_match_cost_a_message_nothing() {
    let headers = |shop| Table::default().with_string("kind", "order").with_integer("shop", shop);
    let admitted_beside = |bindings| {
        let (mut run, matching) = (Run::new(), headers(7));
        run.ask(|out| {
            declare(out, "q", Table::default());
            (0..bindings).for_each(|shop| bind(out, "q", "amq.headers", headers(shop)));
        });
        let properties = Properties::default().with(Property::Headers, Some(matching.view().as_bytes()));
        run.begin(|out| publish(out, 1000, "amq.headers", properties));
        run.ready("q")
    };
    assert!(admitted_beside(8) >= 200);
    assert_eq!(admitted_beside(2000), admitted_beside(8));
}

#[test]
fn a_policy_reaches_many_queues_over_several_entries_and_all_by_the_time_that_it_is_answered() {
    let mut run = with_fan_out(2000);
    run.ask(|out| publish(out, 2, "amq.fanout", Properties::default()));
    let definition = Table::default().with_integer("max-length", 1);
    let policy = Some(Policy { pattern: "^q".into(), applies_to: AppliesTo::Queues, priority: 0, definition });
    run.entry(|out| {
        put_command(
            out,
            HostCommand::Define(Definition::Policy { kind: PolicyKind::User, name: "p".into(), policy }.into()),
        );
        put_command(out, HostCommand::AwaitPolicies);
    });
    assert_eq!([run.ready("q0"), run.ready("q1999")], [1, 2]);
    run.finish(|_| 0);
    assert_eq!(run.host().summary(false).totals.ready, 2000);
}

#[test]
fn a_get_waits_for_many_expiries_and_is_given_the_message_behind_them() {
    let mut run = Run::new();
    run.ask(|out| {
        declare(out, "q", Table::default());
        publish(out, 30_000, "", Properties::default().with(Property::Expiration, Some(b"1")));
        publish(out, 1, "", Properties::default());
    });
    run.entry(|_| {});
    run.begin(get);
    assert!(run.ready("q") > 20_000 && !run.deferred.is_empty());
    assert!(run.finish(|run| run.ready("q")) < 4200);
    assert!(matches!(run.effects.last(), Some(Effect::Answered(Answer::Got { remaining: 0, .. }))));
}

#[test]
fn a_light_clients_entry_does_little_of_a_long_job() {
    let mut run = Run::new();
    run.ask(|out| {
        declare(out, "q", Table::default().with_integer("x-message-ttl", 1));
        publish(out, 10_000, "", Properties::default());
    });
    let before = run.ready("q");
    run.entry(|_| {});
    assert!(before > 5000 && (1..200).contains(&(before - run.ready("q"))));
}

#[test]
fn a_close_returns_many_messages_over_several_entries_and_none_is_delivered_out_of_its_place() {
    let mut run = Run::new();

    run.ask(|out| {
        declare(out, "q", Table::default());
        publish(out, 30_000, "", Properties::default());
        consume(out);
    });
    let first = run.host().browse(b"q", super::MessageState::Unacked).unwrap().next().unwrap().message;
    assert_eq!(run.ready("q"), 0);
    run.begin(|out| {
        put_command(out, ChannelCommand::Close);
        get(out);
    });
    assert!((1..4200).contains(&run.ready("q")) && !run.deferred.is_empty());
    run.finish(|_| 0);
    let Some(Effect::Answered(Answer::Got { checkout, remaining: 29_999 })) = run.effects.last() else { panic!() };
    assert_eq!(checkout.messages[0].message, first);
}

#[test]
fn dead_letters_wait_in_their_queue_while_too_many_are_parked() {
    let mut run = Run::new();
    run.ask(|out| {
        declare(
            out,
            "q",
            Table::default().with_string("x-dead-letter-exchange", "amq.fanout").with_integer("x-message-ttl", 1),
        );
        publish(out, 70_000, "", Properties::default());
    });
    (0..60).for_each(|_| run.tick());
    let parked = run.host().summary(false).parked;
    assert!((PARKED_MAX / 2..=PARKED_MAX).contains(&parked) && parked + run.ready("q") == 70_000);
}

#[test]
fn a_dead_letter_that_is_being_tried_again_does_not_outlive_a_purge() {
    let mut run = Run::new();
    let arguments = [
        ("x-dead-letter-exchange", "missing"),
        ("x-dead-letter-strategy", "at-least-once"),
        ("x-overflow", "reject-publish"),
    ];
    let arguments = arguments.into_iter().fold(Table::default(), |all, (key, value)| all.with_string(key, value));
    run.ask(|out| {
        declare(out, "q", arguments.with_integer("x-message-ttl", 0));
        publish(out, 1, "", Properties::default());
    });
    let await_parked = |run: &mut Run| {
        let is_parked = |_| (run.tick(), run.host().summary(false).parked > 0).1;
        assert!((0..100_000).any(is_parked));
    };
    let try_letter = |run: &mut Run, id| {
        let letter = Message {
            past: Past::None,
            exchange: b"missing",
            routing_key: b"",
            properties: b"\0\0",
            body: b"",
            original: None,
        };
        run.entry(|out| put_dead_letter(out, id, |out| letter.write(out)));
        run.host().queue_info(b"q").unwrap().undelivered
    };
    await_parked(&mut run);
    assert_eq!(try_letter(&mut run, 1), 1);
    await_parked(&mut run);
    let listed = run.host().browse(b"q", super::MessageState::Undelivered).unwrap();
    assert_eq!(Vec::from_iter(listed.map(|it| it.reason)), [Some(crate::message::Reason::Expired)]);
    run.ask(|out| put_command(out, ChannelCommand::Purge("q".into())));
    assert_eq!((try_letter(&mut run, 2), run.host().summary(false).parked), (0, 0));
}

#[test]
fn messages_that_were_rejected_are_dead_lettered_though_their_queue_goes_before_they_are_settled() {
    let mut run = Run::new();
    let arguments = Table::default().with_string("x-dead-letter-exchange", "amq.fanout");
    let definition = QueueDefinition { arguments, auto_delete: true, ..QueueDefinition::default() };
    run.ask(|out| {
        put_command(
            out,
            ChannelCommand::DeclareQueue { name: "q".into(), definition, generated: false, queues_max: None },
        );
        publish(out, 10_000, "", Properties::default());
        consume(out);
    });
    let Some(Effect::Delivered(_, checkout)) = run.effects.last() else { panic!() };
    let (epoch, runs) = (Epoch(uuid::Uuid::from_u128(1)), vec![(checkout.first_number, 10_000)]);
    run.begin(|out| {
        put_command(out, ChannelCommand::Settle(Settlement { epoch, outcome: Outcome::Discard, runs }));
        put_command(out, ChannelCommand::Cancel(ConsumerId(1)));
    });
    assert_eq!((run.host().queue_info(b"q").is_none(), run.host().summary(false).parked), (true, 10_000));
}

#[test]
fn a_transaction_is_looked_through_only_as_far_as_its_limit() {
    let (mut run, mut records) = (with_fan_out(1000), Vec::new());
    run.ask(|out| {
        declare(out, "q", Table::default().with_integer("x-message-ttl", 1));
        publish(out, 10_000, "", Properties::default());
    });
    publish(&mut records, 1002, "amq.fanout", Properties::default());
    // It would have to wait for the expiries, were it reached.
    get(&mut records);
    run.begin(|out| put_transaction(out, &records));
    assert!(run.deferred.is_empty() && run.ready("q") > 0);
    assert!(matches!(run.effects.last(), Some(Effect::Declined { .. })));
}

impl Run {
    /// Answers the parked letters as the leader does, until none is left. Returns the most that were parked.
    fn move_letters(&mut self, original: &Message, count_max: u64) -> u64 {
        let mut most = 0;
        while self.host().dead_letters().len() > 0 && self.host().dead_letters().last_moved() < count_max {
            let mut records = Vec::new();
            put_command(&mut records, HostCommand::Resume(ConnectionId::DEAD_LETTERS));
            for (id, death, _) in self.host().dead_letters().parked().take(50) {
                put_dead_letter(&mut records, id, |out| death.write_letter(original, 0, out));
            }
            self.entry(|out| out.extend(records));
            most = most.max(self.host().dead_letters().len());
        }
        most
    }
}

const EMPTY: Message =
    Message { past: Past::None, exchange: b"", routing_key: b"q", properties: b"\0\0", body: b"", original: None };

#[test]
fn a_backlog_of_kept_dead_letters_clears_without_taking_the_room_of_others() {
    let mut run = Run::new();
    let arguments =
        Table::default().with_string("x-dead-letter-exchange", "amq.fanout").with_integer("x-message-ttl", 0);
    let arguments = arguments.with_string("x-dead-letter-strategy", "at-least-once");
    run.ask(|out| declare(out, "q", arguments.with_string("x-overflow", "reject-publish")));
    for _ in 0..20 {
        run.ask(|out| publish(out, 1000, "", Properties::default()));
        run.tick();
        run.move_letters(&EMPTY, u64::MAX);
    }
    run.ask(|out| {
        declare(out, "target", Table::default());
        bind(out, "target", "amq.fanout", Table::default());
    });
    let mut most = 0;
    while run.ready("target") < 20_000 {
        run.tick();
        most = most.max(run.move_letters(&EMPTY, u64::MAX));
    }
    assert!((1000..=PARKED_MAX / 8).contains(&most), "{most}");
}

#[test]
fn full_queues_that_refuse_each_others_dead_letters_park_only_so_many() {
    let mut run = Run::new();
    let arguments =
        Table::default().with_string("x-dead-letter-exchange", "amq.fanout").with_integer("x-max-length", 0);
    for name in (0..1000).map(|number| number.to_string()) {
        run.ask(|out| {
            declare(out, &name, arguments.clone().with_string("x-overflow", "reject-publish-dlx"));
            bind(out, &name, "amq.fanout", Table::default());
        });
    }
    run.ask(|out| publish(out, 1, "amq.fanout", Properties::default()));
    assert_eq!(run.move_letters(&EMPTY, 300), PARKED_REFUSALS_MAX);
}

#[test]
fn an_exchange_with_too_many_bindings_is_not_searched_for_partitions() {
    let mut run = Run::new();
    run.ask(|out| declare(out, "q", Table::default()));
    for (numbers, is_refused) in [(0..PARTITION_BINDINGS_MAX as i64, false), (-1..0, true)] {
        run.ask(|out| {
            numbers.for_each(|number| bind(out, "q", "amq.direct", Table::default().with_integer("n", number)))
        });
        run.ask(|out| put_command(out, ChannelCommand::from(StreamCommand::Partitions("amq.direct".into()))));
        assert_eq!(matches!(run.effects.last(), Some(Effect::Declined { .. })), is_refused);
    }
}

#[test]
fn a_chunk_whose_stream_has_gone_comes_under_the_retention_of_the_stream_that_adopts_it() {
    let (mut run, name) = (Run::new(), Name::from(super::SALVAGE_STREAM));
    let arguments = Table::default().with_string("x-queue-type", "stream").with_string("x-max-age", "1s");
    let definition = QueueDefinition { durable: true, arguments, ..QueueDefinition::default() };
    run.ask(|out| {
        put_command(out, ChannelCommand::DeclareQueue { name, definition, generated: false, queues_max: None })
    });
    let mut draft = RewriteDraft::default();
    draft.push(Item { offset: 0, time: 0, content: Content::Stored(b"") });
    run.entry(|out| draft.finish(out));
    assert_eq!(run.ready(super::SALVAGE_STREAM), 1);
    assert!(run.host().next_deadline().is_some());
}
