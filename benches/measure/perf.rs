//! Running `lockstep perf`.

use crate::Result;
use serde_json::Value;
use std::io::Read;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

/// The binary that is measured.
pub fn lockstep() -> std::path::PathBuf {
    std::env::var_os("LOCKSTEP_BIN").unwrap_or(env!("CARGO_BIN_EXE_lockstep").into()).into()
}

/// It is killed when this is dropped.
pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Process {
    pub fn signal(&self, name: &str) -> Result {
        let sent = Command::new("/bin/sh").args(["-c", &format!("kill -{name} {}", self.0.id())]).status()?;
        if sent.success() { Ok(()) } else { Err(format!("cannot send SIG{name}").into()) }
    }

    /// Waits for its end.
    pub fn output(mut self) -> Result<String> {
        let mut output = String::new();
        self.0.stdout.take().ok_or("it has no output")?.read_to_string(&mut output)?;
        if self.0.wait()?.success() { Ok(output) } else { Err("the load failed".into()) }
    }
}

/// A command whose every sync takes `SYNC_DELAY_MS` longer, if that is set.
pub fn with_slow_disk(program: &Path) -> Command {
    static LIBRARY: LazyLock<&str> = LazyLock::new(|| {
        let library = concat!(env!("CARGO_TARGET_TMPDIR"), "/slow_sync.so");
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/measure/preload/slow_sync.rs");
        let built =
            Command::new("rustc").args(["-O", "--edition=2024", "--crate-type=cdylib", source, "-o", library]).status();
        assert!(built.is_ok_and(|status| status.success()), "cannot build {source}");
        library
    });
    let mut command = Command::new(program);
    command.envs(std::env::var_os("SYNC_DELAY_MS").map(|_| ("LD_PRELOAD", *LIBRARY)));
    command
}

pub fn start(uris: &str, flags: &str) -> Result<Process> {
    let mut perf = Command::new(lockstep());
    Ok(Process(perf.arg("perf").args(flags.split(' ')).env("LOCKSTEP_AMQP_URI", uris).stdout(Stdio::piped()).spawn()?))
}

/// The totals of a run in which all was confirmed.
pub fn totals(load: Process) -> Result<Value> {
    let totals: Value = serde_json::from_str(&load.output()?)?;
    if totals["confirmed"] == totals["sent"] {
        Ok(totals)
    } else {
        Err(format!("not all was confirmed: {totals}").into())
    }
}

/// Messages a second, each of them confirmed, and delivered if there is a consumer.
pub fn rate(uris: &str, flags: &str) -> Result<f64> {
    let totals = totals(start(uris, &format!("--json {flags}"))?)?;
    Ok(totals["sent"].as_f64().zip(totals["seconds"].as_f64()).map_or(0.0, |(count, seconds)| count / seconds))
}
