//! The `lockstep` of a made-up next release, for the test of a rolling upgrade.
//!
//! Its format version 3 adds a field of a queue with a record for it, two commands, a peer frame and a changed behaviour.
//! `git grep next-version` shows all of them, which is also how a real version adds such things.

use lockstep::plugin::{Context, Hooks, Plugin, Result};

fn main() -> std::process::ExitCode {
    lockstep_actors::RUNS_NEXT_VERSION.store(true, std::sync::atomic::Ordering::Relaxed);
    lockstep::Cli::new().plugin::<Audit>().run()
}

/// A plugin with policy keys of its own, which only a binary's HTTP API can show.
struct Audit;

impl Plugin for Audit {
    const NAME: &str = "audit";
    type Config = ();

    fn hooks(hooks: &mut Hooks<Self>, (): &()) {
        hooks.policy_keys("audit-");
    }

    async fn start(_: Context, (): ()) -> Result<Self> {
        Ok(Self)
    }
}
