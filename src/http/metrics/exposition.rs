//! Prometheus's text format.

use lockstep_protocol::Name;
use std::fmt::{Display, Write};

/// A metric's name without the prefix, its help text, and its reader. A name that ends in `_total` is a counter.
pub(super) type Family<T> = (&'static str, &'static str, fn(&T) -> u64);

#[derive(Default)]
pub(super) struct Exposition {
    pub text: String,
    /// What the names that are written next begin with.
    pub prefix: &'static str,
}

impl Exposition {
    pub fn families<'a, T: 'a, I: Iterator<Item = (&'a str, &'a T)>>(
        &mut self,
        all: &[Family<T>],
        rows: impl Fn() -> I,
    ) {
        for (name, help, read) in all {
            self.head(name, help, if name.ends_with("_total") { "counter" } else { "gauge" });
            rows().for_each(|(labels, row)| self.sample(name, labels, read(row)));
        }
    }

    /// Writes the families of rows that have their labels with them.
    pub fn labelled<T>(&mut self, all: &[Family<T>], rows: &[(String, T)]) {
        self.families(all, || rows.iter().map(|(labels, row)| (&**labels, row)));
    }

    pub fn unlabelled<T>(&mut self, all: &[Family<T>], row: &T) {
        self.families(all, || [("", row)].into_iter());
    }

    /// Each bucket has its bound, and the count of all that were no larger.
    pub fn histogram(&mut self, name: &str, help: &str, buckets: impl Iterator<Item = (impl Display, u64)>, sum: f64) {
        self.head(name, help, "histogram");
        let mut all = 0;
        for (bound, count) in buckets {
            self.sample(&format!("{name}_bucket"), &format!("le=\"{bound}\""), count);
            all = count;
        }
        self.sample(&format!("{name}_sum"), "", sum);
        self.sample(&format!("{name}_count"), "", all);
    }

    pub fn head(&mut self, name: &str, help: &str, kind: &str) {
        let _ = writeln!(self.text, "# HELP {0}{name} {help}.\n# TYPE {0}{name} {kind}", self.prefix);
    }

    pub fn sample(&mut self, name: &str, labels: &str, value: impl Display) {
        let _ = match labels {
            "" => writeln!(self.text, "{}{name} {value}", self.prefix),
            _ => writeln!(self.text, "{}{name}{{{labels}}} {value}", self.prefix),
        };
    }
}

pub(super) fn label(name: &str, value: &[u8]) -> String {
    let text = Name::from(value).to_text();
    format!("{name}=\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
}
