//! The `lockstep` of a made-up next release, for the test of a rolling upgrade.
//!
//! Its format version 3 adds a field of a queue with a record for it, two commands, a peer frame and a changed behaviour.
//! `git grep next-version` shows all of them, which is also how a real version adds such things.

fn main() -> std::process::ExitCode {
    lockstep_actors::RUNS_NEXT_VERSION.store(true, std::sync::atomic::Ordering::Relaxed);
    lockstep::Cli::new().run()
}
