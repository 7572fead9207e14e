//! Fuzz targets for what is read from a socket.

use crate::archive::{Cursor, Decode, Encode};
use crate::log::{Content, Dialect, Item, Payload, Record, Records, Selector};
use crate::message::{Death, Message, Past, Properties, Property, Reason, Table, TableRef, check_scheduling};
use crate::peer;
use crate::peer::{ChannelInput, ChannelOutput, ConnectionReport, ForwardedRequest, Hello, NodeReport, Shown};
use crate::selector::{Condition, Field, Fields};
use crate::wire::amqp10::{Address, Arrival, Sections, put_departure};
use crate::wire::amqp091::{ContentHeader, Method, PublishMethod};
use crate::wire::{amqp10, amqp091, mqtt, stomp, stream};

pub fn amqp091(bytes: &[u8]) {
    if let Ok(Some(frame)) = amqp091::Frame::parse(bytes, 4096) {
        assert!(frame.wire_len() <= bytes.len());
    }
    if let Ok(method) = Method::parse(bytes) {
        let mut written = Vec::new();
        method.write(&mut written);
        assert_eq!(Method::parse(&written), Ok(method));
    }
    let _ = (PublishMethod::parse(bytes), ContentHeader::parse(bytes));
    for (_, value) in TableRef::checked(bytes).iter().flat_map(|table| table.iter()) {
        let _ = (value.to_string(), value.as_number(), value.equivalent(value));
    }
    if let Ok(properties) = Properties::checked(bytes) {
        let _ = check_scheduling(properties.headers());
        let (exchange, routing_key, body) = (&b"x"[..], &b"k"[..], &b"body"[..]);
        follow(&Message { past: Past::None, exchange, routing_key, properties: bytes, body, original: None });
    }
}

pub fn amqp10(bytes: &[u8]) {
    use amqp10::{Attach, Begin, Disposition, Flow, Frame, Open, Terminus, Transfer};
    if let Ok(Some(frame)) = Frame::parse(bytes, 4096) {
        assert!(frame.wire_len <= bytes.len());
    }
    if let Ok((_, fields, _)) = (Frame { is_sasl: false, channel: 0, body: bytes, wire_len: 0 }).split() {
        let _ = (Begin::parse(fields), Flow::parse(fields), Transfer::parse(fields), Disposition::parse(fields));
        let _ = Open::parse(fields)
            .map(|open| TableRef::checked(open.properties.to_table().view().as_bytes()).map(drop).unwrap());
        for terminus in Attach::parse(fields).into_iter().flat_map(|attach| [attach.source, attach.target]) {
            let _ = Terminus::parse(terminus).map(|terminus| crate::selector::Filters::parse(terminus.filters, b"c"));
        }
    }
    let _ = (Address::parse(bytes), Sections::parse(bytes).map(|it| amqp10::Control::parse(it.body)));
    let _ = amqp10::management::parse(bytes);
    let (mut record, address) = (Vec::new(), Address::parse(b"q").unwrap());
    let stored = Arrival::checked(bytes).and_then(|it| it.put_publish(&mut record, &address, b"c", || 1, |_| Ok(())));
    if stored.is_ok() {
        let Some(Ok(Record::Publish(publish))) = Records::new(&record).next() else { panic!("it is no publish") };
        follow(&publish.message);
        let departed = departure(&publish.message);
        assert_eq!(Sections::checked(&departed).unwrap().bare, Sections::checked(bytes).unwrap().bare);
        let annotated = amqp10::annotated(&publish.message, Sections::parse(bytes).unwrap().application_properties);
        let shovelled = amqp091::stored_of_whole(&Message { body: &departed, original: None, ..publish.message });
        for stored in annotated.into_iter().chain(shovelled) {
            let passed_on = departure(&Message::parse(&stored).unwrap());
            assert_eq!(
                Sections::checked(&passed_on).unwrap().encoded_body,
                Sections::checked(bytes).unwrap().encoded_body
            );
        }
    }
}

/// A selector that parses is judged, and what it matches has to meet the requirement by which it is indexed.
pub fn selector(bytes: &[u8]) {
    let headers = Table::default().with_integer("a", 1).with_string("b", "text").with_bool("c", true);
    let properties = &Properties::default().with(Property::Headers, Some(headers.view().as_bytes())).to_bytes();
    let message = Message { past: Past::None, exchange: b"", routing_key: b"", properties, body: b"", original: None };
    let fields = Fields::of(&message, 1);
    for dialect in [Dialect::Jms, Dialect::Sql] {
        if let Ok(condition) = Condition::parse(&Selector { dialect, text: String::from_utf8_lossy(bytes).into() })
            && condition.matches(&fields, &mut 0)
            && let Some((field, keys)) = condition.requirement()
        {
            assert!(keys.contains(&fields.get(field).key().unwrap()));
        }
    }
}

pub fn stream(bytes: &[u8]) {
    let frame = [&(bytes.len() as u32).to_be_bytes(), bytes].concat();
    if let Ok(Some(frame)) = stream::Frame::parse(&frame, 4096)
        && let Ok((_, stream::Command::Publish { payloads, .. })) = stream::Command::parse(frame)
    {
        let _ = payloads.check();
    }
    // A connection takes no sub-batch that announces more than a message may have.
    let is_allowed = |payload: &Payload| !payload.open().is_err_and(|batch| batch.unpacked_len > 1 << 20);
    if let Some(payload) = Payload::read(&mut Cursor(bytes)).ok().filter(is_allowed) {
        let item = Item { offset: 0, time: 0, content: Content::Payload { payload, filter: b"" } };
        stream::for_each_message(item, |it| {
            follow(&Message::parse(&stream::stored_of(it.content, &"s".into())).unwrap())
        });
    }
}

/// A message that was taken has to be well formed in both protocols, also as a dead letter and once it is redriven.
fn follow(message: &Message) {
    depart_by_mqtt_and_stomp(message);
    let fields = Fields::of(message, 1);
    let _ = [Field::JmsMessageId, Field::JmsCorrelationId, Field::JmsType, Field::Property(9)]
        .map(|it| fields.get(&it).key());
    let death = Death { queue: "q".into(), reason: Reason::Expired, exchange: "d".into(), routing_key: None };
    let mut letter = Vec::new();
    death.write_letter(message, 1, &mut letter);
    let letter = Message::parse(&letter).unwrap();
    let redriven = letter.redriven();
    for message in [*message, letter, Message::parse(&redriven).unwrap()] {
        Properties::checked(message.properties).unwrap();
        let _ = (message.would_cycle(b"q"), message.revived(), message.copy_keys("CC").count());
        Sections::checked(&departure(&message)).unwrap();
    }
}

/// The whole payload that an AMQP 1.0 receiver gets.
pub fn departure(message: &Message) -> Vec<u8> {
    let mut out = Vec::new();
    let rest = put_departure(&mut out, message, false);
    [&out, rest].concat()
}

pub fn peer_frames(bytes: &[u8]) {
    let frame = [&crc32fast::hash(bytes).to_be_bytes(), bytes].concat();
    let _ = peer::Frame::parse(&frame.into());
    reopen::<peer::Head>(bytes);
    reopen::<Hello>(bytes);
    reopen::<ForwardedRequest>(bytes);
    reopen::<ChannelInput>(bytes);
    reopen::<crate::List<ChannelOutput>>(bytes);
    reopen::<Vec<Shown>>(bytes);
    reopen::<NodeReport>(bytes);
    reopen::<Vec<ConnectionReport>>(bytes);
}

fn reopen<T: Decode + Encode>(bytes: &[u8]) {
    if let Ok(value) = T::decode(bytes) {
        let again: T = peer::unseal(&peer::seal(&value)[4..]).unwrap();
        assert_eq!(again.encode(), value.encode());
    }
}

pub fn mqtt(bytes: &[u8]) {
    let _ = mqtt::Frame::parse(bytes, 4096);
    let [version, first, fields @ ..] = bytes else { return };
    let frame = mqtt::Frame { first: *first, fields, wire_len: bytes.len() };
    let publish = match mqtt::Packet::parse(frame, 3 + version % 3) {
        Ok(mqtt::Packet::Publish(publish)) => Some(publish),
        _ => mqtt::Connect::parse(frame, &mut 0).ok().and_then(|connect| connect.will),
    };
    let mut record = Vec::new();
    if let Some(sent) = publish.filter(|it| it.put_record(&mut record, Default::default(), |_, _| Ok(())).is_ok()) {
        let Some(Ok(Record::Publish(publish))) = Records::new(&record).next() else { panic!("it is no publish") };
        let departure = mqtt::Departure::of(&publish.message);
        assert_eq!((departure.qos, departure.retain, publish.message.body), (sent.qos, sent.retain, sent.payload));
        assert_eq!(crate::topic::topic_of(publish.message.routing_key), sent.topic);
        follow(&publish.message);
    }
}

pub fn stomp(mut bytes: &[u8]) {
    let Ok(Some(parts)) = stomp::Scanner::default().find(&mut bytes, 4096) else { return };
    for frame in (0..=2).filter_map(|minor| stomp::Frame::parse(parts, minor).ok()) {
        let (mut record, destination) = (Vec::new(), frame.get("destination").unwrap_or(b"/queue/q"));
        if let Ok(destination) = stomp::Destination::parse(destination)
            && stomp::put_send(&mut record, &frame, (&destination, None), |_, _| Ok(())).is_ok()
        {
            let Some(Ok(Record::Publish(publish))) = Records::new(&record).next() else { panic!("it is no publish") };
            follow(&publish.message);
        }
    }
}

/// Whatever a stored message has, it leaves as one frame of STOMP, and as a PUBLISH whose properties are well formed.
fn depart_by_mqtt_and_stomp(message: &Message) {
    let (mut frame, mut packet) = (Vec::new(), Vec::new());
    stomp::Writer::begin(&mut frame, 2, "MESSAGE").finish_message(message);
    assert_eq!(stomp::written_len(&frame), Some(frame.len()));
    mqtt::put_packet(&mut packet, mqtt::kind::PUBLISH, message.body, |fields| {
        fields.bytes(b"t").properties(5, |properties| mqtt::Departure::of(message).put_properties(properties, || 0));
    });
    let parsed = mqtt::Packet::parse(mqtt::Frame::parse(&packet, usize::MAX).unwrap().unwrap(), 5);
    assert!(parsed.err().is_none_or(|failure| failure.reason == mqtt::Reason::TOO_LARGE));
}
