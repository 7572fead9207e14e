use super::*;
use crate::archive::Cursor;
use crate::fuzzing::codecs::departure;
use crate::limits::TABLE_DEPTH_MAX;
use crate::log::{Record, Records};
use crate::message::{Message, Properties, Property};

fn written(fill: impl FnOnce(&mut Writer)) -> Vec<u8> {
    let mut out = Vec::new();
    fill(&mut Writer::new(&mut out));
    out
}

fn nest(writer: &mut Writer, depth: usize) {
    if depth > 0 {
        writer.list(|inner| nest(inner, depth - 1));
    }
}

fn record_of(payload: &[u8]) -> Result<Vec<u8>, Failure> {
    let (mut out, address) = (Vec::new(), Address::parse(b"q")?);
    Arrival::checked(payload)?.put_publish(&mut out, &address, b"c", || 1000, |_| Ok(()))?;
    Ok(out)
}

fn message_in(record: &[u8]) -> Message<'_> {
    let Some(Ok(Record::Publish(publish))) = Records::new(record).next() else { panic!("it is no publish") };
    publish.message
}

fn sample() -> Vec<u8> {
    written(|writer| {
        writer.describe(Descriptor::Header).list(|fields| _ = fields.bool(true).ubyte(7).uint(5000));
        writer.describe(Descriptor::DeliveryAnnotations).map(|entries| _ = entries.symbol("x-hop").null());
        writer.describe(Descriptor::MessageAnnotations).map(|entries| {
            entries.symbol("x-opt-delivery-time").timestamp(1250).symbol("x-list").symbols(&["a", "b"]);
        });
        writer.describe(Descriptor::Properties).list(|fields| _ = fields.ulong(17).null().null().string("subject"));
        writer.describe(Descriptor::ApplicationProperties).map(|entries| _ = entries.string("n").ushort(3));
        writer.describe(Descriptor::Data).binary(b"one ").describe(Descriptor::Data).binary(b"two");
        writer.describe(Descriptor::Footer).map(|entries| _ = entries.symbol("x-sum").uint(9));
    })
}

#[test]
fn a_stored_message_has_both_forms_and_keeps_them_when_it_is_written_again() {
    let (payload, mut stored) = (sample(), Vec::new());
    message_in(&record_of(&payload).unwrap()).write(&mut stored);
    let message = Message::parse(&stored).unwrap();
    let properties = Properties::checked(message.properties).unwrap();
    assert_eq!((message.body, properties.get(Property::MessageId)), (&b"one two"[..], Some(&b"17"[..])));
    assert_eq!(properties.headers().get("x-delay").unwrap().as_integer(), Some(250));
    let departed = departure(&message);
    assert_eq!(Sections::checked(&departed).unwrap().bare, Sections::checked(&payload).unwrap().bare);
    assert!(!departed.windows(5).any(|bytes| bytes == b"x-hop"));
}

#[test]
fn nesting_is_refused_just_past_the_limit_and_so_are_endless_descriptors_and_counts() {
    let check = |bytes: &[u8]| Value::read(&mut Cursor(bytes))?.check();
    assert_eq!(check(&written(|writer| nest(writer, TABLE_DEPTH_MAX))), Ok(()));
    assert!(check(&written(|writer| nest(writer, TABLE_DEPTH_MAX + 1))).is_err());
    assert!(check(&[b"\x00\x53\x01".repeat(1 << 20), vec![0x40]].concat()).is_err());
    assert!(check(b"\xf0\x00\x00\x00\x05\xff\xff\xff\xff\x40").is_err());
}

#[test]
fn whatever_a_damaged_message_is_taken_for_comes_out_well_formed_in_both_protocols() {
    let (mut random, mut taken) = (fastrand::Rng::with_seed(11), 0);
    for _ in 0..20_000 {
        let mut payload = sample();
        for _ in 0..random.usize(1..4) {
            let place = random.usize(..payload.len());
            payload[place] = random.u8(..);
        }
        let Ok(record) = record_of(&payload) else { continue };
        let message = message_in(&record);
        Properties::checked(message.properties).unwrap();
        for message in [message, Message { original: None, ..message }] {
            Sections::checked(&departure(&message)).unwrap();
        }
        taken += 1;
    }
    assert!(taken > 1000);
}

#[test]
fn addresses() {
    let parts = |text: &str| Address::parse(text.as_bytes()).ok().map(|it| (it.exchange.to_text(), it.key.to_text()));
    for (text, exchange, key) in [
        ("a/b%20", "", "a/b%20"),
        ("queue://q", "", "q"),
        ("topic://t", "amq.topic", "t"),
        ("/queues/a%2Fb", "", "a/b"),
        ("/exchanges/x", "x", ""),
        ("/exchanges/x/k%20", "x", "k "),
    ] {
        assert_eq!(parts(text), Some((exchange.into(), key.into())));
    }
    for text in ["", "/queues/", "/queues/a/b", "/exchanges//k", "/topic/t", "/management", &"q".repeat(256)] {
        assert_eq!(parts(text), None, "{text}");
    }
    assert_eq!(parts(&Address::of_queue("a/ ü".as_bytes())), Some(("".into(), "a/ ü".into())));
}

#[test]
fn a_user_id_is_removed_from_the_1_0_form_also_if_the_other_form_has_none() {
    let record = record_of(&written(|writer| {
        writer.describe(Descriptor::Properties).list(|fields| _ = fields.null().binary(b"admin"));
        writer.describe(Descriptor::Data).binary(b"body");
    }));
    let honest = message_in(record.as_ref().unwrap());
    let anonymous = honest.parsed_properties().with(Property::UserId, None).to_bytes();
    for message in [honest, Message { properties: &anonymous, ..honest }] {
        let stored = without_user(&message).unwrap();
        let message = Message::parse(&stored).unwrap();
        assert!(!stored.windows(5).any(|it| it == b"admin") && message.original.is_some() && message.body == b"body");
        assert_eq!(without_user(&message), None);
    }
}

#[test]
fn a_user_id_that_does_not_fit_is_refused() {
    let with_user = |user: &[u8]| {
        record_of(&written(|writer| {
            writer.describe(Descriptor::Properties).list(|fields| _ = fields.null().binary(user));
            writer.describe(Descriptor::Data).binary(b"");
        }))
    };
    assert!(with_user(&[b'u'; 255]).is_ok());
    assert_eq!(with_user(&[b'u'; 256]).unwrap_err().condition, Condition::INVALID_FIELD);
}
