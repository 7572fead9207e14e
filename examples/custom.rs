//! A `lockstep` binary with the whole command line, and a plugin of its own.
//!
//! `cargo run --example custom -- serve --config examples/custom.toml`

use lockstep::plugin::{Context, Hooks, Login, Plugin, Result};
use std::collections::BTreeMap;

fn main() -> std::process::ExitCode {
    lockstep::Cli::new().plugin::<Tokens>().run()
}

/// Lets services log in with the tokens in `[plugins.tokens]`.
#[derive(Clone, serde::Deserialize)]
struct Tokens {
    by_user: BTreeMap<String, String>,
}

impl Plugin for Tokens {
    const NAME: &str = "tokens";
    type Config = Self;

    fn hooks(hooks: &mut Hooks<Self>, _: &Self) {
        hooks.authenticate(Self::check);
    }

    async fn start(_: Context, config: Self) -> Result<Self> {
        Ok(config)
    }
}

impl Tokens {
    async fn check(&mut self, logins: &mut [Login]) -> Result {
        for login in logins {
            match self.by_user.get(login.user()) {
                Some(token) if login.has_password(token) => login.accept(),
                Some(_) => login.refuse("the token is wrong"),
                // The broker's own users are tried next.
                None => {}
            }
        }
        Ok(())
    }
}
