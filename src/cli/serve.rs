//! `lockstep serve`: one node, until a signal stops it.

use super::config::{Config, Configurable};
use super::{Complaint, options::ServeOptions};
use crate::{Builder, StartError};
use lockstep_storage::Error;
use std::io::{ErrorKind, Write};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// An eighth of the limit, within these bounds, is kept for segments, peers and HTTP.
const RESERVED_FILES: [u64; 2] = [512, 16_384];

pub(super) fn run(options: &ServeOptions, plugins: &[Configurable]) -> Result<(), Complaint> {
    // ractor wraps every line in a span with the number of its actor.
    let filter = Targets::new().with_default(options.log).with_target("ractor", LevelFilter::OFF);
    let lines =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).log_internal_errors(false).with_target(false);
    tracing_subscriber::registry().with(filter).with(lines).init();
    let mut builder = options.builder()?;
    builder.settings.plugins = Config::read(options.config.as_deref())?.plugins(plugins)?;
    // The usual soft limit of 1,024 files would be the limit on connections.
    if let Ok(files) = rlimit::increase_nofile_limit(u64::MAX) {
        let [least, most] = RESERVED_FILES;
        builder.settings.connections_max = (files - (files / 8).clamp(least, most).min(files / 2)) as usize;
    }
    tokio::runtime::Builder::new_multi_thread().enable_all().build()?.block_on(serve(options, builder))
}

async fn serve(options: &ServeOptions, builder: Builder) -> Result<(), Complaint> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let bound = builder.bind().await.map_err(|error| match &error {
        StartError::Listen { address, source } => {
            cannot_listen(address, if *address == options.amqp_addr { "--amqp-addr" } else { "--peer-addr" }, source)
        }
        _ => error.into(),
    })?;
    let http = crate::listen::listen(&options.http_addr).await;
    let http = http.map_err(|error| cannot_listen(&options.http_addr, "--http-addr", &error))?;
    let mut banner = format!("Lockstep {}, node {}\n", env!("CARGO_PKG_VERSION"), bound.settings.name);
    for (name, address) in [("amqp", bound.amqp_addr), ("http", Some(http.local_addr()?)), ("peers", bound.peer_addr)] {
        banner.extend(address.map(|address| format!("  {name:<6} {address}\n")));
    }
    banner += &format!("  data   {}\n", std::path::absolute(&bound.settings.data_dir)?.display());
    banner.extend(bound.settings.plugins.iter().map(|plugin| format!("  plugin {plugin:?}\n")));

    let broker = bound.launch().await.map_err(|error| advise(&error))?;
    let node = broker.node();
    // A closed stdout is no reason to stop.
    let _ = std::io::stdout().write_all(banner.as_bytes());
    let announce = async {
        node.serving().await;
        tracing::info!("serving clients");
        std::future::pending().await
    };
    let result = tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        error = node.failed() => Err(advise(&error)),
        result = crate::http::serve(http, broker.clone()) => result.map_err(Into::into),
        never = announce => never,
    };
    broker.shutdown().await;
    result.inspect(|()| tracing::info!("stopped"))
}

fn advise(error: &Error) -> Complaint {
    match error {
        Error::Damaged { .. } => format!("{error}; `lockstep repair` salvages the rest into a copy").into(),
        _ => error.to_string().into(),
    }
}

fn cannot_listen(address: &str, flag: &str, error: &std::io::Error) -> Complaint {
    match error.kind() {
        ErrorKind::AddrInUse => format!("{address} is in use; stop what is listening there, or choose another {flag}"),
        _ => format!("cannot listen on {address}: {error}; choose another {flag}"),
    }
    .into()
}
