//! `lockstep cluster recover` and `lockstep cluster set-aside`, which say what may be lost and ask before they act.

use super::output::{self, cell};
use super::{Client, Done, POLL_INTERVAL};
use crate::client::api::encoded;
use hyper::Method;
use serde_json::Value;
use std::io::{IsTerminal, stdin};

#[derive(clap::Args)]
pub(in crate::cli) struct Repair {
    #[arg(value_name = "VHOST")]
    virtual_host: String,
    /// Do it without asking
    #[arg(long)]
    yes: bool,
}

/// `route` is the repair's name in the API.
pub(super) fn run(client: &Client, route: &str, Repair { virtual_host, yes }: Repair) -> Done {
    let path = ["vhosts", &virtual_host, route];
    let plan = client.get(&path)?;
    eprintln!("{}\n{}", cell(&plan["action"]), cell(&plan["loss"]));
    if !yes && !is_confirmed()? {
        return Err("nothing has been changed; give --yes to go ahead".into());
    }
    // The connection may have been closed while the question was open.
    client.hang_up();
    let done = client.call(Method::POST, &path, &format!("plan={}", encoded(&cell(&plan["plan"]))), Value::Null)?;
    let waiting = output::spinner("Waiting for the virtual host to serve, which goes on if this is interrupted");
    let is_served = |group: &Value| {
        let has_passed =
            |it: &Value| it["role"] == "leader" && it["last_applied"].as_u64() > plan["entry"].as_u64().or(Some(0));
        group["vhost"] == virtual_host && output::rows(&group["replicas"]).any(has_passed)
    };
    while !output::rows(&client.get(&["replicas"])?).any(is_served) {
        std::thread::sleep(POLL_INTERVAL);
    }
    drop(waiting);
    if client.wants_json { output::json(&done) } else { client.report(format!("Vhost '{virtual_host}' serves again.")) }
}

fn is_confirmed() -> std::io::Result<bool> {
    let terminal = console::Term::stderr();
    Ok(stdin().is_terminal()
        && terminal.write_str("Type yes to go ahead: ").and_then(|()| terminal.read_line())?.trim() == "yes")
}
