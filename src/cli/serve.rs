//! `lockstep serve`: one node, until a signal stops it.

use super::{Complaint, options::ServeOptions};
use lockstep_actors::{Acceptor, Listeners, Node, OsPlatform, Settings};
use lockstep_storage::{Error, OsDisk};
use std::io::{ErrorKind, Write};
use std::sync::Arc;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// For segments, peers and HTTP.
const RESERVED_FILES: u64 = 512;

pub(super) fn run(options: &ServeOptions) -> Result<(), Complaint> {
    // ractor wraps every line in a span with the number of its actor.
    let filter = Targets::new().with_default(options.log).with_target("ractor", LevelFilter::OFF);
    let lines =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).log_internal_errors(false).with_target(false);
    tracing_subscriber::registry().with(filter).with(lines).init();
    let mut settings = options.settings()?;
    // The usual soft limit of 1,024 files would be the limit on connections.
    if let Ok(files) = rlimit::increase_nofile_limit(u64::MAX) {
        settings.connections_max = (files - RESERVED_FILES.min(files / 2)) as usize;
    }
    tokio::runtime::Builder::new_multi_thread().enable_all().build()?.block_on(serve(options, settings))
}

async fn serve(options: &ServeOptions, settings: Settings) -> Result<(), Complaint> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let amqp = listen(&options.amqp_addr, "--amqp-addr").await?;
    let http = listen(&options.http_addr, "--http-addr").await?;
    let mut banner = format!("Lockstep {}, node {}\n", env!("CARGO_PKG_VERSION"), settings.name);
    banner += &format!("  amqp   {}\n  http   {}\n", amqp.local_addr()?, http.local_addr()?);
    let mut peers: Option<Arc<dyn Acceptor>> = None;
    if let Some(address) = settings.own_address().map(|own| options.peer_addr.as_deref().unwrap_or(own)) {
        let listener = listen(address, "--peer-addr").await?;
        banner += &format!("  peers  {}\n", listener.local_addr()?);
        peers = Some(Arc::new(listener));
    }
    banner += &format!("  data   {}\n", std::path::absolute(&settings.data_dir)?.display());

    let listeners = Listeners { amqp: Some(Arc::new(amqp)), peers };
    let node = Arc::new(
        Node::start(settings, Arc::new(OsPlatform::default()), Arc::new(OsDisk), listeners)
            .await
            .map_err(|error| advise(&error))?,
    );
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
        result = crate::http::serve(http, node.clone()) => result.map_err(Into::into),
        never = announce => never,
    };
    node.shutdown().await;
    result.inspect(|()| tracing::info!("stopped"))
}

fn advise(error: &Error) -> Complaint {
    match error {
        Error::Damaged { .. } => format!("{error}; `lockstep repair` salvages the rest into a copy").into(),
        _ => error.to_string().into(),
    }
}

async fn listen(address: &str, flag: &str) -> Result<TcpListener, Complaint> {
    crate::listen::listen(address).await.map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => {
            format!("{address} is in use; stop what is listening there, or choose another {flag}").into()
        }
        _ => format!("cannot listen on {address}: {error}; choose another {flag}").into(),
    })
}
