//! What policies' patterns match. The machine runs them, so a library update that changes any of this would change what
//! a stored log means: it needs a new format version, and the old library kept for the old logs.

use crate::log::Pattern;

#[test]
fn patterns_match_the_names_that_they_did() {
    type Names<'a> = &'a [&'a [u8]];
    let cases: &[(&str, Names, Names)] = &[
        ("", &[b"", b"a"], &[]),
        ("orders", &[b"eu.orders.1"], &[b"Orders"]),
        (r"^orders\.", &[b"orders.1"], &[b"orders-1", b"x\norders.1"]),
        ("^a$", &[b"a"], &[b"a\n", b"b\na"]),
        ("(?m)^a$", &[b"a\n", b"b\na"], &[b"a\r\n"]),
        (r"\Aa\z", &[b"a"], &[b"a\n"]),
        (r"a\Z", &[b"a", b"a\n"], &[b"ab"]),
        ("^.$", &[b"\r", "é".as_bytes(), b"\xe9"], &[b"\n", b"\xe9\xe9", b""]),
        ("(?s)^.$", &[b"\n"], &[]),
        ("(?i)^straße-k$", &["STRAẞE-K".as_bytes(), "straße-\u{212a}".as_bytes()], &[b"strasse-k"]),
        ("(?x) a \\  b # comment", &[b"a b"], &[b"ab"]),
        (r"^(?!amq\.)", &[b"amq", b""], &[b"amq.gen-1"]),
        (r"(?<!dead-)letters$", &[b"letters"], &[b"dead-letters"]),
        (r"(?<=^eu\.)a(?=\d)", &[b"eu.a1"], &[b"eu.a", b"us.a1"]),
        (r"^(\w+)-\1$", &[b"ab-ab"], &[b"ab-a"]),
        (r"^(?<part>a+)-\k<part>$", &[b"aa-aa"], &[b"aa-a"]),
        ("^(?>a+)a|^b++b", &[], &[b"aaa", b"bbb"]),
        (r"\bjob\b", &[b"a.job-1"], &[b"a_job", "éjob".as_bytes()]),
        ("^[[:alpha:]]+$", &[b"abc"], &["é".as_bytes(), b"a1"]),
        ("^[a-c&&[^b]]$", &[b"a", b"c"], &[b"b", b"&"]),
        ("^a{2,3}$", &[b"aa", b"aaa"], &[b"a", b"aaaa"]),
        ("^a{,2}$", &[b"", b"aa"], &[b"a{,2}"]),
        ("^a{$", &[b"a{"], &[]),
        (r"^\h\x41\u0042$", &[b"fAB"], &[b" AB"]),
    ];
    for (text, matched, others) in cases {
        let pattern = Pattern::from(*text);
        assert_eq!(pattern.check(), Ok(()), "{text}");
        for (names, expected) in [(matched, true), (others, false)] {
            names.iter().for_each(|name| assert_eq!(pattern.matches(name), expected, "{text} on {name:?}"));
        }
    }
}

#[test]
fn the_same_patterns_are_refused() {
    for text in ["(", "a)", "[a", "*a", r"\", r"\q", r"\1", "[b-a]", r"\p{Nothing}", r"(?:\w{1000}){1000}"] {
        assert!(Pattern::from(text).check().is_err(), "{text}");
    }
}

/// The name matches in the end, unless the matcher has given up by then.
#[test]
fn backtracking_ends_where_it_did() {
    let longest = |text: &str| {
        let pattern = Pattern::from(text);
        (0..=255).take_while(|count| pattern.matches(format!("{}c", "a".repeat(*count)).as_bytes())).last()
    };
    assert_eq!([r"^(?:(?:a|a(?=.))*b|.*c)", r"^(?:(a*)a*\1b|.*c)"].map(longest), [Some(11), Some(138)]);
}

#[test]
fn the_classes_hold_the_characters_that_they_did() {
    let count = |class: &str| {
        let pattern = Pattern::from(class);
        ('\0'..'\u{34000}').filter(|it| pattern.matches(it.encode_utf8(&mut [0; 4]).as_bytes())).count()
    };
    assert_eq!([r"\w", r"\d", r"\s"].map(count), [144_427, 760, 25]);
}
