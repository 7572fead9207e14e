//! Streams under random faults: one that is kept whole, one with retention and one that is compacted.
//!
//! Every reader has to see the same message at the same offset. Processors copy the whole stream to a queue in
//! transactions, which has to leave each message there once.

use super::Feature;
use crate::client::{Client, Delivery, Event, declare, declare_exchange, prefetch};
use crate::world::World;
use lockstep_protocol::message::{Properties, Property, Table};
use lockstep_protocol::wire::amqp091::Method;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

const STREAMS: [&str; 3] = ["whole", "trimmed", "compacted"];
const KEYS: usize = 7;

#[derive(Default)]
struct Reader {
    client: Option<Client>,
    stream: &'static str,
    /// The lowest offset that may come next.
    next: u64,
}

#[derive(Default)]
struct Run {
    is_ending: bool,
    publisher: Option<Client>,
    sent: usize,
    last_tag: u64,
    unconfirmed: VecDeque<(u64, usize)>,
    confirmed: BTreeSet<usize>,
    readers: Vec<Reader>,
    processors: Vec<Reader>,
    /// The message at each offset. One exchange feeds all of the streams, so their offsets agree too.
    seen: BTreeMap<u64, usize>,
}

fn is_over(event: &Event) -> bool {
    use Method::{BasicCancel, ChannelClose, ConnectionClose};
    matches!(
        event,
        Event::Hangup | Event::Method(ConnectionClose { .. } | ChannelClose { code: 406, .. } | BasicCancel { .. })
    )
}

fn read(stream: &str, arguments: Table) -> Method {
    let [no_local, no_ack, exclusive, no_wait] = [false; 4];
    Method::BasicConsume {
        queue: stream.into(),
        consumer_tag: stream.into(),
        no_local,
        no_ack,
        exclusive,
        no_wait,
        arguments,
    }
}

fn dial(world: &mut World, methods: impl IntoIterator<Item = Method>) -> Option<Client> {
    let host = world.random.usize(..world.hosts.len());
    let mut client = Client::dial(world, host)?;
    for method in methods {
        client.send(method);
    }
    Some(client)
}

impl Run {
    fn publish(&mut self, world: &mut World) {
        if self.publisher.is_none() {
            (self.publisher, self.last_tag) = (dial(world, [Method::ConfirmSelect { no_wait: true }]), 0);
            self.unconfirmed.clear();
        }
        let Some(client) = &mut self.publisher else { return };
        if !self.is_ending && self.unconfirmed.len() < 8 && world.random.u8(..3) == 0 {
            let headers = Table::default().with_integer("key", (self.sent % KEYS) as i64);
            let properties = Properties::default().with(Property::Headers, Some(headers.view().as_bytes()));
            let width = world.random.usize(..200);
            client.publish_with("to-streams", "", &properties, format!("{:<width$}", self.sent).as_bytes());
            self.last_tag += 1;
            self.unconfirmed.push_back((self.last_tag, self.sent));
            self.sent += 1;
        }
        while let Some(event) = client.poll() {
            if is_over(&event) {
                return self.publisher = None;
            } else if let Event::Method(method @ (Method::BasicAck { tag, .. } | Method::BasicNack { tag, .. })) = event
            {
                while let Some((_, number)) = self.unconfirmed.pop_front_if(|(sent, _)| *sent <= tag) {
                    self.confirmed.extend(matches!(method, Method::BasicAck { .. }).then_some(number));
                }
            }
        }
    }

    /// Notes a delivery, and returns its offset.
    fn see(&mut self, delivery: &Delivery) -> u64 {
        let offset = delivery.header("x-stream-offset").and_then(|it| it.as_integer()).unwrap() as u64;
        let number = delivery.text().parse().unwrap();
        assert_eq!(*self.seen.entry(offset).or_insert(number), number, "offset {offset} has had two messages");
        offset
    }

    fn follow(&mut self, world: &mut World, reader: &mut Reader) {
        if reader.client.is_none() || world.random.u8(..) < 2 {
            reader.next = world.random.u64(..=reader.next);
            let start = Table::default().with_integer("x-stream-offset", reader.next as i64);
            let window = prefetch(world.random.u16(1..50));
            reader.client = dial(world, [window, read(reader.stream, start)]);
        }
        while let Some(event) = reader.client.as_mut().and_then(Client::poll) {
            if let Event::Delivery(delivery) = &event {
                let offset = self.see(delivery);
                assert!(
                    offset == reader.next || offset > reader.next && reader.stream != "whole",
                    "{offset} is out of turn"
                );
                reader.next = offset + 1;
                reader.client.iter_mut().for_each(|client| client.ack(delivery.tag));
            }
            reader.client.take_if(|_| is_over(&event));
        }
    }

    /// The processors share a name, so a commit fails if the other has had the message.
    fn process(&mut self, world: &mut World, processor: &mut Reader) {
        if processor.client.is_none() {
            let named =
                Table::default().with_string("x-stream-offset", "first").with_string("x-stream-reader-name", "copier");
            *processor = Reader {
                client: dial(world, [Method::TxSelect, prefetch(8), read("whole", named)]),
                ..Reader::default()
            };
        }
        let mut has_work = false;
        while let Some(event) = processor.client.as_mut().and_then(Client::poll) {
            if let (Event::Delivery(delivery), Some(client)) = (&event, &mut processor.client) {
                client.publish("", "copies", self.see(delivery).to_string());
                client.ack(delivery.tag);
                has_work = true;
            }
            processor.client.take_if(|_| is_over(&event));
        }
        processor.client.iter_mut().filter(|_| has_work).for_each(|client| client.send(Method::TxCommit));
    }

    /// Reads a stream up to this offset, and returns the offsets that it has.
    fn replay(&mut self, world: &mut World, host: usize, stream: &str, end: u64) -> Vec<u64> {
        let (mut client, mut offsets) = (world.client(host), Vec::new());
        world.ask(&mut client, read(stream, Table::default().with_string("x-stream-offset", "first")));
        while offsets.last().map_or(0, |last| last + 1) < end {
            offsets.push(self.see(&world.delivery(&mut client)));
        }
        offsets
    }
}

pub(super) fn begin(world: &mut World) -> Box<dyn Feature> {
    let stream = || Table::default().with_string("x-queue-type", "stream");
    let arguments =
        [stream(), stream().with_integer("x-max-length-bytes", 2000), stream().with_string("x-compaction-key", "key")];
    let mut client = world.client(0);
    world.ask(&mut client, declare_exchange("to-streams", "fanout", Table::default()));
    world.ask(&mut client, declare("copies", false, Table::default()));
    for (name, arguments) in STREAMS.into_iter().zip(arguments) {
        world.ask(&mut client, declare(name, false, arguments));
        let (queue, exchange, routing_key) = (name.into(), "to-streams".into(), "".into());
        world.ask(
            &mut client,
            Method::QueueBind { queue, exchange, routing_key, no_wait: false, arguments: Table::default() },
        );
    }
    let readers = STREAMS.map(|stream| Reader { stream, ..Reader::default() }).into();
    Box::new(Run { readers, processors: <[Reader; 2]>::default().into(), ..Run::default() })
}

impl Feature for Run {
    fn step(&mut self, world: &mut World) {
        self.publish(world);
        let (mut readers, mut processors) = (std::mem::take(&mut self.readers), std::mem::take(&mut self.processors));
        readers.iter_mut().for_each(|reader| self.follow(world, reader));
        processors.iter_mut().for_each(|processor| self.process(world, processor));
        (self.readers, self.processors) = (readers, processors);
    }

    fn judge(mut self: Box<Self>, world: &mut World) {
        self.is_ending = true;
        self.readers.clear();
        // A publish whose client has gone may still be on its way, and the exchange's deletion keeps it out.
        let (host, exchange) = (world.whole_host(), "to-streams".into());
        world.run_until("the last confirms", |world| {
            self.publish(world);
            self.unconfirmed.is_empty()
        });
        let mut client = world.client(host);
        world.ask(&mut client, Method::ExchangeDelete { exchange, if_unused: false, no_wait: false });
        let end = world.find("the stream", |world| world.queue(host, "whole")).stream.unwrap().next;

        let mut processor = self.processors.swap_remove(0);
        self.processors.clear();
        let mut turns = (0..20).cycle();
        world.run_until("every message to be copied", |world| {
            self.process(world, &mut processor);
            turns.next() == Some(0) && world.queue(host, "copies").is_some_and(|copies| copies.messages() >= end)
        });
        assert_eq!(world.drain(host, "copies"), Vec::from_iter((0..end).map(|offset| offset.to_string())));

        assert_eq!(self.replay(world, host, "whole", end), Vec::from_iter(0..end));
        let numbers = BTreeSet::from_iter(self.seen.values().copied());
        assert!(numbers.len() as u64 == end && numbers.is_superset(&self.confirmed), "a message is lost or doubled");
        let trimmed = self.replay(world, host, "trimmed", end);
        assert!(trimmed.len() < 100 && trimmed.len() as u64 == end - trimmed.first().unwrap_or(&0), "{trimmed:?}");
        let latest = BTreeMap::from_iter(self.seen.iter().map(|(offset, number)| (number % KEYS, *offset)));
        let kept = self.replay(world, host, "compacted", end);
        assert!(latest.values().all(|offset| kept.contains(offset)), "compaction has dropped a key's last message");
        world.delete_queues(host, &[&STREAMS[..], &["copies"]].concat());
    }
}
