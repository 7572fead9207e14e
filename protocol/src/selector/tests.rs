//! Selectors against the examples of their specifications, and against a plain model.

use super::*;
use crate::log::{Record, Records};
use crate::message::{Message, Past, Properties, Property, Table, Value};
use crate::wire::amqp10::{Address, Arrival, Descriptor, Writer};

fn parse(dialect: Dialect, text: &str) -> Result<Condition, String> {
    Condition::parse(&Selector { dialect, text: text.into() }).map_err(|fault| fault.text)
}

fn with_fields<T>(headers: &Table, read: impl FnOnce(&Fields) -> T) -> T {
    let properties = Properties::default()
        .with(Property::Headers, Some(headers.view().as_bytes()))
        .with(Property::DeliveryMode, Some(&[2]))
        .with(Property::CorrelationId, Some(b"c-1"))
        .with(Property::Kind, Some(b"car"))
        .to_bytes();
    let message = Message {
        past: Past::None,
        exchange: b"",
        routing_key: b"",
        properties: &properties,
        body: b"",
        original: None,
    };
    read(&Fields::of(&message, 5000))
}

/// True, false or unknown.
fn truth(dialect: Dialect, text: &str, fields: &Fields) -> Option<bool> {
    let holds = |text: &str| parse(dialect, text).unwrap().matches(fields, &mut 0);
    [true, false].into_iter().find(|it| holds(&format!("{} ({text})", if *it { "" } else { "NOT" })))
}

#[test]
fn jms_selectors_mean_what_the_specification_says() {
    let headers = Table::default().with_string("color", "blue").with_integer("weight", 2600).with_bool("used", true);
    let headers = headers.with_string("phone", "12993").with_string("word", "_löse").with_string("a-b", "it's");
    let cases = [
        ("JMSType = 'car' AND color = 'blue' and weight > 2500", Some(true)),
        ("JMSDeliveryMode = 'PERSISTENT' AND JMSPriority = 4 AND JMSCorrelationID = 'c-1'", Some(true)),
        ("weight BETWEEN 2600 AND 2.7e3 AND weight NOT BETWEEN -5 AND .5", Some(true)),
        ("color IN ('red', 'blue') AND color NOT IN ('Blue')", Some(true)),
        ("phone LIKE '12%3' AND word LIKE '_l_se' AND word LIKE '\\_%' ESCAPE '\\'", Some(true)),
        ("phone LIKE '\\_%' ESCAPE '\\'", Some(false)),
        ("\"a-b\" = 'it''s' AND used AND used = TRUE", Some(true)),
        ("weight / 1000 = 2 AND -weight + 2 * 1300L = 0 AND 0x10 = 020 AND 1.5f * 2 = 3.", Some(true)),
        ("Color = 'blue'", None),
        ("absent IS NULL AND color IS NOT NULL", Some(true)),
        ("absent NOT IN ('a')", None),
        ("absent NOT LIKE 'a'", None),
        ("absent + 1 > 0 OR used", Some(true)),
        ("absent > 0 AND NOT used", Some(false)),
        ("phone = 12993 OR phone <> 12993", Some(false)),
        ("weight / 0 = 1", None),
    ];
    for (text, expected) in cases {
        assert_eq!(with_fields(&headers, |fields| truth(Dialect::Jms, text, fields)), expected, "{text}");
    }
}

#[test]
fn a_message_of_amqp_1_0_is_read_as_it_was_sent() {
    let (mut payload, mut record) = (Vec::new(), Vec::new());
    let mut writer = Writer::new(&mut payload);
    writer.describe(Descriptor::Properties).list(|it| {
        it.ulong(7).null().string("here").string("news").null().binary(&[0xab, 1]).null().null().null().timestamp(4321);
    });
    writer
        .describe(Descriptor::ApplicationProperties)
        .map(|it| _ = it.string("a]b").timestamp(1500).string("n").uint(7));
    let address = Address::parse(b"q").unwrap();
    Arrival::checked(&payload).unwrap().put_publish(&mut record, &address, b"", || 0, |_| Ok(())).unwrap();
    let Some(Ok(Record::Publish(publish))) = Records::new(&record).next() else { panic!("it is a publish") };
    let fields = Fields::of(&publish.message, 5000);
    for (dialect, text) in [
        (Dialect::Sql, "p.subject = \"news\" AND properties.to LIKE 'h%' AND p.message_id = 7 AND h.priority = 4"),
        (Dialect::Sql, "p.correlation_id = 0xAB01 AND UTC() - p.creation_time = 679 AND [a]]b] = 1500"),
        (Dialect::Sql, "a.n / 2 = 3.5 AND n % 2 = 1 AND n != 'seven' AND p.subject > 'm' AND p.group_id IS NULL"),
        (Dialect::Jms, "JMSMessageID = 'ID:AMQP_ULONG:7' AND JMSCorrelationID = 'ID:AMQP_BINARY:AB01'"),
        (Dialect::Jms, "JMSType = 'news' AND JMSTimestamp = 4321 AND JMSDeliveryMode = 'NON_PERSISTENT'"),
    ] {
        assert_eq!(truth(dialect, text, &fields), Some(true), "{text}");
    }
}

#[test]
fn an_error_gives_its_position() {
    for (text, expected) in [
        ("größe >", "8: expected a name or a value"),
        ("a = 'b", "5: the closing ' is missing"),
        ("a = 1 b", "7: expected an operator, or the end"),
        ("a == 1", "4: expected a name or a value"),
        ("a = 1 AND 5", "11: expected a condition, and not a value"),
        ("a NOT NULL", "7: expected BETWEEN, IN or LIKE"),
        ("a LIKE 'b' ESCAPE 'cd'", "8: an ESCAPE is one character"),
        ("a = 1x", "5: '1x' is not a number"),
        ("a ? 1", "3: '?' has no meaning here"),
        ("JMSRedelivered", "1: a selector cannot name 'JMSRedelivered'"),
    ] {
        assert_eq!(parse(Dialect::Jms, text).unwrap_err(), format!("invalid selector at position {expected}"));
    }
}

#[test]
fn length_depth_and_work_are_limited() {
    let nested = |depth| format!("{}a{}", "(".repeat(depth), ")".repeat(depth));
    assert!(
        parse(Dialect::Jms, &nested(100)).is_ok() && parse(Dialect::Jms, &["a + 1 = 2"; 1000].join(" OR ")).is_ok()
    );
    let sums = (0..50).fold("1".to_owned(), |inner, _| format!("({inner}{})", "+1".repeat(49)));
    for text in [nested(101), "NOT ".repeat(101) + "a", "a = 1".to_owned() + &"+1".repeat(101), sums + "=1"] {
        assert!(parse(Dialect::Jms, &text).unwrap_err().contains("nested more than 100 deep"));
    }
    assert!(parse(Dialect::Jms, &"a".repeat(SELECTOR_BYTES_MAX + 1)).unwrap_err().contains("longer than the limit"));

    let slow = parse(Dialect::Jms, &vec![format!("a LIKE '%{}b'", "a".repeat(100)); 100].join(" OR ")).unwrap();
    let (headers, mut work) = (Table::default().with_string("a", "a".repeat(100_000)), 0);
    assert!(!with_fields(&headers, |fields| slow.matches(fields, &mut work)));
    assert!(work < 3 * crate::limits::SELECTOR_WORK_MAX);
}

/// A message of the model: two numbers and two strings, of which any may be absent.
struct Model {
    numbers: [Option<i64>; 2],
    strings: [Option<String>; 2],
    random: fastrand::Rng,
}

fn plainly_like(pattern: &[char], text: &[char]) -> bool {
    match pattern {
        [] => text.is_empty(),
        ['%', rest @ ..] => (0..=text.len()).any(|skip| plainly_like(rest, &text[skip..])),
        [first, rest @ ..] => {
            text.first().is_some_and(|it| *first == '_' || it == first) && plainly_like(rest, &text[1..])
        }
    }
}

/// Each method makes up a piece of a selector, and works out its value along with its text.
impl Model {
    fn word(random: &mut fastrand::Rng, letters: &[char]) -> String {
        (0..random.usize(..4)).map(|_| letters[random.usize(..letters.len())]).collect()
    }

    fn number(&mut self, depth: u32) -> (String, Option<i64>) {
        let (choice, small) = (self.random.usize(..if depth == 0 { 3 } else { 7 }), self.random.i64(-2..3));
        if choice < 3 {
            return self.numbers.get(choice).map_or((small.to_string(), Some(small)), |it| (format!("n{choice}"), *it));
        }
        let ((left, a), (right, b)) = (self.number(depth - 1), self.number(depth - 1));
        let value = a.zip(b).and_then(|(a, b)| [Some(a + b), Some(a - b), Some(a * b), a.checked_div(b)][choice - 3]);
        (format!("({left} {} {right})", ["+", "-", "*", "/"][choice - 3]), value)
    }

    fn condition(&mut self, depth: u32) -> (String, Option<bool>) {
        let (which, choice) = (self.random.usize(..2), self.random.usize(..if depth == 0 { 6 } else { 12 }));
        let (string, word) = (self.strings[which].clone(), Self::word(&mut self.random, &['a', 'é']));
        // Unknown lies between false and true, so that AND is the least and OR the greatest.
        let rank = |it: Option<bool>| it.map_or(1, |it| 2 * usize::from(it));
        let of_rank = |rank: usize| [Some(false), None, Some(true)][rank];
        let ((left, a), (right, b)) = (self.number(depth.min(2)), self.number(depth.min(1)));
        match choice {
            0 => (format!("{left} = {right}"), a.zip(b).map(|(a, b)| a == b)),
            1 => (format!("{left} < {right}"), a.zip(b).map(|(a, b)| a < b)),
            2 => {
                let sides = [a.zip(b).map(|(a, b)| a >= b), a.map(|a| a <= 1)];
                (format!("{left} BETWEEN {right} AND 1"), of_rank(rank(sides[0]).min(rank(sides[1]))))
            }
            3 => (format!("s{which} IN ('a', '{word}')"), string.map(|it| it == "a" || it == word)),
            4 => (format!("s{which} IS NOT NULL"), Some(string.is_some())),
            5 => {
                let pattern = Self::word(&mut self.random, &['a', 'é', '%', '_']) + &word;
                let characters = |text: &str| Vec::from_iter(text.chars());
                (
                    format!("s{which} LIKE '{pattern}'"),
                    string.map(|it| plainly_like(&characters(&pattern), &characters(&it))),
                )
            }
            _ => {
                let [(first, a), (second, b), (third, c)] = [(); 3].map(|()| self.condition(depth - 1));
                match choice % 3 {
                    0 => (format!("(NOT {first} AND {second})"), of_rank((2 - rank(a)).min(rank(b)))),
                    1 => (format!("({first} OR {second})"), of_rank(rank(a).max(rank(b)))),
                    _ => (format!("({first} OR {second} AND {third})"), of_rank(rank(a).max(rank(b).min(rank(c))))),
                }
            }
        }
    }
}

#[test]
fn selectors_agree_with_a_plain_model_and_a_match_meets_its_requirement() {
    let mut required = 0;
    for seed in 0..4000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let numbers = [(); 2].map(|()| Some(random.i64(-2..4)).filter(|it| *it < 3));
        let strings = [(); 2].map(|()| Some(Model::word(&mut random, &['a', 'é'])).filter(|_| random.u8(..5) > 0));
        let mut headers = Table::default().with("n0 ", Value::string(b"another name"));
        for (place, (number, string)) in numbers.iter().zip(&strings).enumerate() {
            headers = number.iter().fold(headers, |all, it| all.with_integer(&format!("n{place}"), *it));
            headers = string.iter().fold(headers, |all, it| all.with_string(&format!("s{place}"), it));
        }
        let (text, expected) = Model { numbers, strings, random }.condition(seed as u32 % 4);
        with_fields(&headers, |fields| {
            assert_eq!(truth(Dialect::Jms, &text, fields), expected, "seed {seed}: {text}");
            if let (Some((field, keys)), Some(true)) = (parse(Dialect::Jms, &text).unwrap().requirement(), expected) {
                assert!(keys.contains(&fields.get(field).key().unwrap()), "seed {seed}: {text}");
                required += 1;
            }
        });
    }
    assert!(required > 50);
}
