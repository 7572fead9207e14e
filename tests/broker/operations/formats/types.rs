//! The bytes of a stored type follow from its definition, also for the values that no recording has.
//!
//! `tests/formats/types-N.txt` lists the archived types and the kinds that came with version N.

use super::formats;
use crate::process::files_under;
use lockstep_protocol::VERSION;
use regex::Regex;
use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

#[test]
fn no_released_type_or_kind_has_changed_and_the_new_ones_are_listed() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let files = ["protocol/src", "storage/src"].into_iter().flat_map(|source| files_under(&root.join(source)));
    let present = BTreeSet::from_iter(files.flat_map(|file| definitions(&fs::read_to_string(file).unwrap())));
    let path = |version| formats().join(format!("types-{version}.txt"));
    let listed = |version| Vec::from_iter(fs::read_to_string(path(version)).unwrap().lines().map(String::from));
    if !path(VERSION).exists() {
        let earlier = BTreeSet::from_iter((1..VERSION).flat_map(listed));
        fs::write(path(VERSION), String::from_iter(present.difference(&earlier).map(|it| format!("{it}\n")))).unwrap();
        panic!("{:?} was missing, and has been recorded; commit it", path(VERSION));
    }
    let listed = BTreeSet::from_iter((1..=VERSION).flat_map(listed));
    let [gone, new] = [(&listed, &present), (&present, &listed)].map(|(all, but)| Vec::from_iter(all.difference(but)));
    assert!(listed == present, "a format has changed; see docs/formats.md\ngone: {gone:#?}\nnew: {new:#?}");
}

/// A line for each archived type and for each kind, without comments, visibility or the attributes that change no byte.
fn definitions(source: &str) -> Vec<String> {
    let [noise, archived, in_macro, variant] = [
        r#"(?s:#\[cfg\(test\)\]\nmod tests \{.*)|//.*|#\[default\]|\bpub(\(\w+\))? |#\[cfg\(feature = "next-version"\)\]\n.*"#,
        r"(?ms)^#\[derive\(Archive[^\n]*\n(?:#[^\n]*\n)*((?:struct|enum) (?:[^\n]*;|.*?^\}))|^(ids! \{.*?^\})",
        r"(?ms)^    enum (\w+) \{\n(.*?)^    \}",
        r"(?s)(\w.*? = \d+(?: since \d+)?),",
    ]
    .map(|pattern| Regex::new(pattern).unwrap());
    let source = noise.replace_all(source, "");
    let whole = archived.captures_iter(&source).map(|found| found.extract::<1>().1[0].to_owned());
    let mut lines = Vec::from_iter(whole);
    for (all, [name, variants]) in in_macro.captures_iter(&source).map(|found| found.extract()) {
        match variants.contains(" = ") {
            true => lines.extend(variant.captures_iter(variants).map(|it| format!("kind {name}::{}", &it[1]))),
            false => lines.push(all.into()),
        }
    }
    lines.iter().map(|line| Vec::from_iter(line.split_whitespace()).join(" ").replace(", }", " }")).collect()
}
