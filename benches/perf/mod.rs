//! Running `lockstep perf`.

use std::process::{Command, Stdio};

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

pub const LOCKSTEP: &str = env!("CARGO_BIN_EXE_lockstep");

/// Messages a second, each of them confirmed and delivered.
pub fn rate(uris: &str, flags: &str) -> Result<f64> {
    let mut perf = Command::new(LOCKSTEP);
    perf.args(["perf", "--json"]).args(flags.split(' ')).env("LOCKSTEP_AMQP_URI", uris).stderr(Stdio::inherit());
    let totals: serde_json::Value = serde_json::from_slice(&perf.output()?.stdout).map_err(|_| "the run failed")?;
    if totals["received"] != totals["sent"] || totals["confirmed"] != totals["sent"] {
        return Err(format!("not all was confirmed and delivered: {totals}").into());
    }
    Ok(totals["received"].as_f64().zip(totals["seconds"].as_f64()).map_or(0.0, |(count, seconds)| count / seconds))
}
