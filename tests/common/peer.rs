//! An AMQP 1.0 client with one session and no socket, which sends whatever it is told to.

use lockstep_protocol::selector::SELECTOR_FILTER;
use lockstep_protocol::wire::amqp10::*;

const FRAME_BYTES: u32 = 4096;

#[derive(Default)]
pub struct Peer {
    pub unsent: Vec<u8>,
    pub arrived: Vec<u8>,
    read_bytes: usize,
    /// What its next flow offers.
    pub window: u32,
    transfers_sent: u32,
    transfers_read: u32,
    deliveries_sent: u32,
    partial: Option<Received>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Heard {
    LoginRefused,
    Begun,
    Attached(u32),
    Flow {
        handle: u32,
        count: u32,
        credit: u32,
        is_drained: bool,
    },
    /// Whether the link is its queue's single active consumer.
    Turn(u32, bool),
    Message(Received),
    /// The outcome of these deliveries, with a rejection's error or a declared transaction's id.
    Settled(std::ops::RangeInclusive<u32>, Option<Descriptor>, Vec<u8>),
    /// These three have an error's condition and description, or nothing.
    Detached(u32, String),
    Ended(String),
    Closed(String),
    Heartbeat,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Received {
    pub handle: u32,
    pub id: u32,
    pub payload: Vec<u8>,
}

impl Received {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(Sections::checked(&self.payload).unwrap().body.as_binary().unwrap()).trim_end().into()
    }
}

pub fn encode(fill: impl FnOnce(&mut Writer)) -> Vec<u8> {
    let mut bytes = Vec::new();
    fill(&mut Writer::new(&mut bytes));
    bytes
}

/// Its text, less any padding, is also its id.
pub fn message(text: &str) -> Vec<u8> {
    encode(|sections| {
        sections.describe(Descriptor::Properties).list(|fields| _ = fields.string(text.trim_end()));
        sections.describe(Descriptor::Data).binary(text.as_bytes());
    })
}

impl Peer {
    /// It sends the whole handshake at once. The last answer to that is `Begun`. With no login, a certificate has to serve.
    pub fn new(login: &str, idle_millis: u32, window: u32) -> Self {
        let mut peer = Self { unsent: SASL_HEADER.to_vec(), window, ..Self::default() };
        let (mechanism, response) = match login {
            "" => ("EXTERNAL", String::new()),
            _ => ("PLAIN", format!("\0{}", login.replace(':', "\0"))),
        };
        peer.put(Descriptor::SaslInit, |fields| _ = fields.symbol(mechanism).binary(response.as_bytes()));
        peer.unsent.extend(PROTOCOL_HEADER);
        peer.put(Descriptor::Open, |fields| {
            _ = fields.string("peer").null().uint(FRAME_BYTES).null().uint(idle_millis)
        });
        peer.put(Descriptor::Begin, |fields| _ = fields.null().uint(0).uint(window).uint(u32::MAX));
        peer
    }

    pub fn put(&mut self, descriptor: Descriptor, fill: impl FnOnce(&mut Writer)) {
        put_frame(&mut self.unsent, 0, descriptor, fill);
    }

    /// `node` fills in the fields of the broker's terminus.
    pub fn attach(&mut self, handle: u32, kind: Descriptor, node: impl FnOnce(&mut Writer)) {
        self.put(Descriptor::Attach, |fields| {
            fields.string(format!("link {handle}")).uint(handle).bool(kind == Descriptor::Source).null().null();
            match kind {
                Descriptor::Source => fields.describe(kind).list(node).describe(Descriptor::Target).list(|_| {}),
                _ => fields.describe(Descriptor::Source).list(|_| {}).describe(kind).list(node).null().null().uint(0),
            };
        });
    }

    pub fn sender(&mut self, handle: u32, queue: &str) {
        self.attach(handle, Descriptor::Target, |fields| _ = fields.string(Address::of_queue(queue.as_bytes())));
    }

    pub fn receiver(&mut self, handle: u32, queue: &str) {
        self.attach(handle, Descriptor::Source, |fields| _ = fields.string(Address::of_queue(queue.as_bytes())));
    }

    /// Attaches a receiver with a JMS selector. `durability` is 2 for a durable subscription.
    pub fn select(&mut self, handle: u32, address: &str, selector: &str, durability: u32) {
        self.attach(handle, Descriptor::Source, |fields| {
            fields.string(address).uint(durability).null().null().null().null().null();
            fields.map(|filters| _ = filters.symbol("jms-selector").describe_as(SELECTOR_FILTER).string(selector));
        });
    }

    /// Gives a delivery back with one more annotation.
    pub fn annotate(&mut self, id: u32, name: &str) {
        self.put(Descriptor::Disposition, |fields| {
            fields.bool(true).uint(id).null().bool(true).describe(Descriptor::Modified);
            fields.list(|fields| _ = fields.null().null().map(|annotations| _ = annotations.symbol(name).uint(id)));
        });
    }

    /// `link` is a handle, the count of its deliveries, its credit, and whether that is to be drained.
    pub fn flow(&mut self, link: Option<(u32, u32, u32, bool)>) {
        let (read, window, sent) = (self.transfers_read, self.window, self.transfers_sent);
        self.put(Descriptor::Flow, |fields| {
            fields.uint(read).uint(window).uint(sent).uint(u32::MAX);
            if let Some((handle, count, credit, drain)) = link {
                fields.uint(handle).uint(count).uint(credit).null().bool(drain).bool(true);
            }
        });
    }

    /// Gives the delivery's id.
    pub fn send(&mut self, handle: u32, transaction: Option<&[u8]>, payload: &[u8]) -> u32 {
        let (id, parts) = (self.deliveries_sent, payload.chunks(FRAME_BYTES as usize));
        for (part, left) in parts.clone().zip((0..parts.len()).rev()) {
            self.transfer(handle, transaction, part, [left > 0, false]);
        }
        id
    }

    pub fn transfer(&mut self, handle: u32, transaction: Option<&[u8]>, part: &[u8], [more, aborted]: [bool; 2]) {
        let id = self.deliveries_sent;
        let fill = |fields: &mut Writer| {
            fields.uint(handle).uint(id).binary(b"t").uint(0).bool(false).bool(more).null();
            fields
                .maybe(transaction, |it, id| it.describe(Descriptor::TransactionalState).list(|it| _ = it.binary(id)));
            fields.null().bool(aborted);
        };
        put_frame_with(&mut self.unsent, 0, Descriptor::Transfer, fill, [part]);
        (self.transfers_sent, self.deliveries_sent) = (self.transfers_sent + 1, id + u32::from(!more));
    }

    pub fn settle(&mut self, id: u32, outcome: Descriptor, transaction: Option<&[u8]>) {
        let put_outcome = |fields: &mut Writer| _ = fields.describe(outcome).list(|_| {});
        self.put(Descriptor::Disposition, |fields| {
            fields.bool(true).uint(id).null().bool(true);
            match transaction {
                Some(id) => _ = fields.describe(Descriptor::TransactionalState).list(|it| put_outcome(it.binary(id))),
                None => put_outcome(fields),
            }
        });
    }

    pub fn declare(&mut self, coordinator: u32) -> u32 {
        let order = encode(|it| _ = it.describe(Descriptor::Value).describe(Descriptor::Declare).list(|_| {}));
        self.send(coordinator, None, &order)
    }

    pub fn discharge(&mut self, coordinator: u32, transaction: &[u8], fails: bool) -> u32 {
        let fill = |fields: &mut Writer| _ = fields.binary(transaction).bool(fails);
        let order = encode(|it| _ = it.describe(Descriptor::Value).describe(Descriptor::Discharge).list(fill));
        self.send(coordinator, None, &order)
    }

    pub fn detach(&mut self, handle: u32) {
        self.put(Descriptor::Detach, |fields| _ = fields.uint(handle).bool(true));
    }

    pub fn next(&mut self) -> Option<Heard> {
        loop {
            let unread = &self.arrived[self.read_bytes..];
            if unread.len() >= 8 && unread.starts_with(b"AMQP") {
                self.read_bytes += 8;
                continue;
            }
            let Some(frame) = Frame::parse(unread, FRAME_BYTES).unwrap() else {
                self.arrived.drain(..std::mem::take(&mut self.read_bytes));
                return None;
            };
            let bytes = unread[..frame.wire_len].to_vec();
            self.read_bytes += bytes.len();
            if let Some(heard) = self.take(Frame::parse(&bytes, FRAME_BYTES).unwrap()?) {
                return Some(heard);
            }
        }
    }

    fn take(&mut self, frame: Frame) -> Option<Heard> {
        if frame.body.is_empty() {
            return Some(Heard::Heartbeat);
        }
        let (descriptor, value, payload) = frame.split().unwrap();
        let [first, second, third, _, fifth] = value.fields().unwrap();
        match descriptor {
            Descriptor::SaslOutcome => (first.as_unsigned() != Some(0)).then_some(Heard::LoginRefused),
            Descriptor::Begin => Some(Heard::Begun),
            Descriptor::Attach => Some(Heard::Attached(second.required().unwrap())),
            Descriptor::Flow => {
                let flow = Flow::parse(value).unwrap();
                if let Some(is_active) = flow.properties.entry("rabbitmq:active").as_bool() {
                    return Some(Heard::Turn(flow.handle?, is_active));
                }
                Some(Heard::Flow {
                    handle: flow.handle?,
                    count: flow.delivery_count?,
                    credit: flow.credit,
                    is_drained: flow.drain,
                })
            }
            Descriptor::Transfer => {
                let Transfer { handle, delivery_id, has_more, .. } = Transfer::parse(value).unwrap();
                let begun = || Received { handle, id: delivery_id.unwrap(), payload: Vec::new() };
                self.partial.get_or_insert_with(begun).payload.extend(payload);
                self.transfers_read += 1;
                self.partial.take_if(|_| !has_more).map(Heard::Message)
            }
            Descriptor::Disposition => {
                let [detail] = fifth.fields().unwrap_or([Value::NULL]);
                let detail = detail.as_binary().map_or_else(|| error(detail).into_bytes(), Vec::from);
                Some(Heard::Settled(second.required().unwrap()..=third.required().unwrap(), fifth.descriptor(), detail))
            }
            Descriptor::Detach => {
                let handle = first.required().unwrap();
                self.partial.take_if(|partial| partial.handle == handle);
                Some(Heard::Detached(handle, error(third)))
            }
            Descriptor::End => Some(Heard::Ended(error(first))),
            Descriptor::Close => Some(Heard::Closed(error(first))),
            _ => None,
        }
    }
}

fn error(value: Value) -> String {
    let parts = value.fields::<2>().into_iter().flatten().filter_map(Value::as_text);
    Vec::from_iter(parts.map(String::from_utf8_lossy)).join(": ")
}
