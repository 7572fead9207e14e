//! `lockstep serve`: one node, until a signal stops it.

use super::CliError;
use super::options::{LogFormat, ServeOptions, unless_off};
use crate::auth::{Backends, OAuth2};
use crate::builder::Bound;
use crate::http::{Api, Port, Scope, definitions};
use crate::input::Object;
use crate::links::Links;
use crate::listen::{AMQPS, PEERS, listen};
use crate::start_error::StartError;
use crate::{Broker, Builder};
use lockstep_actors::plugin::Registered;
use lockstep_actors::{Acceptor, BoxFuture, ClientPort, Settings, Socket, Tls};
use lockstep_storage::Error;
use std::io::{ErrorKind, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::SetOnce;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// An eighth of the limit on open files, within these bounds, is kept for segments, peers and HTTP.
const RESERVED_FILES: [u64; 2] = [1024, 16_384];

pub(super) fn run(options: &ServeOptions, plugins: Vec<Registered>, backends: Backends) -> Result<(), CliError> {
    start_logging(options);
    let (mut builder, definitions) = prepare(options, plugins)?;
    builder.settings.auth_sources = backends.sources;
    // The usual soft limit of 1,024 files would be the limit on connections.
    if let Ok(files) = rlimit::increase_nofile_limit(u64::MAX) {
        let [least, most] = RESERVED_FILES;
        builder.settings.connections_max = (files - (files / 8).clamp(least, most).min(files / 2)) as usize;
    }
    tokio::runtime::Builder::new_multi_thread().enable_all().build()?.block_on(serve(
        options,
        builder,
        definitions,
        backends.oauth2,
    ))
}

pub(super) fn check(options: &ServeOptions, plugins: Vec<Registered>) -> Result<(), CliError> {
    start_logging(options);
    let (builder, file) = prepare(options, plugins)?;
    if let Some((path, file)) = options.definitions.as_ref().zip(file) {
        let checked = definitions::check(file, Registered::extensions(&builder.plugins));
        for line in checked.map_err(|problem| format!("{}: {problem}", path.display()))? {
            writeln!(std::io::stdout(), "{}: {line}", path.display())?;
        }
    }
    Ok(writeln!(std::io::stdout(), "The configuration is valid.")?)
}

fn start_logging(options: &ServeOptions) {
    // ractor wraps every line in a span with the number of its actor.
    let filter = Targets::new().with_default(options.log).with_target("ractor", LevelFilter::OFF);
    let lines =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).log_internal_errors(false).with_target(false);
    let lines = match options.log_format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(filter).with(lines).init();
}

fn prepare(options: &ServeOptions, plugins: Vec<Registered>) -> Result<(Builder, Option<Object>), CliError> {
    let mut builder = options.builder()?;
    builder.plugins = [Registered::new::<Links>(())].into_iter().chain(plugins).collect();
    builder.check()?;
    let read = |path: &std::path::Path| {
        let bytes = crate::text::read_bytes(path, definitions::FILE_BYTES_MAX)?;
        Object::parse(&bytes).map_err(|problem| format!("{}: {problem}", path.display()))
    };
    Ok((builder, options.definitions.as_deref().map(read).transpose()?))
}

async fn serve(
    options: &ServeOptions,
    builder: Builder,
    definitions: Option<Object>,
    oauth2: Option<Arc<OAuth2>>,
) -> Result<(), CliError> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let hangup = signal(SignalKind::hangup())?;
    let (mut bound, ports) = bind(options, builder).await.map_err(|error| explain(options, error))?;
    let (banner, is_open) = (banner(&bound.settings, &bound.plugins)?, Arc::new(SetOnce::new()));
    if definitions.is_some() {
        for ClientPort { acceptor, .. } in &mut bound.listeners.clients {
            *acceptor = Arc::new(Held(acceptor.clone(), is_open.clone()));
        }
    }
    let broker = bound.launch().await.map_err(|error| advise(&error))?;
    let api = Api::new(broker.node().operator(), oauth2);
    match options.log_format {
        // A closed stdout is no reason to stop.
        LogFormat::Text => drop(std::io::stdout().write_all(banner.as_bytes())),
        LogFormat::Json => tracing::info!("{}", Vec::from_iter(banner.lines().map(str::trim)).join("; ")),
    }
    let open = async {
        set_up(options, &broker, &api, definitions).await?;
        let _ = is_open.set(());
        tracing::info!("serving clients");
        std::future::pending().await
    };
    let result = tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        () = reload_on(hangup, api.operator.settings().tls.clone()) => Ok(()),
        result = failure(&broker) => result,
        () = api.clone().serve(ports) => Ok(()),
        result = open => result,
    };
    broker.shutdown().await;
    result.inspect(|()| tracing::info!("stopped"))
}

/// Reloads the certificates at each SIGHUP, since nothing else can change while a node runs. Never returns.
async fn reload_on(mut hangup: Signal, tls: Option<Arc<dyn Tls>>) {
    while hangup.recv().await.is_some() {
        tracing::info!("SIGHUP: reading any certificates again; other settings change at a restart");
        if let Some(tls) = tls.clone() {
            let _ = tokio::task::spawn_blocking(move || tls.reload()).await;
        }
    }
    std::future::pending().await
}

/// Waits for the node to fail. Removal is an orderly end, and the API stays up a moment for whoever waits on it.
async fn failure(broker: &Broker) -> Result<(), CliError> {
    match &*broker.node().failed().await {
        Error::Removed => tracing::info!("{}; its data directory can be deleted", Error::Removed),
        error => return Err(advise(error)),
    }
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    Ok(())
}

async fn bind(options: &ServeOptions, builder: Builder) -> Result<(Bound, Vec<Port>), StartError> {
    let (mut bound, mut ports) = (builder.bind().await?, Vec::new());
    let addresses = [
        ("http", unless_off(&options.http_addr)),
        ("https", options.tls.https_addr.as_ref()),
        ("http/prometheus", options.metrics_addr.as_ref()),
    ];
    for (protocol, address) in addresses.into_iter().filter_map(|(protocol, address)| Some((protocol, address?))) {
        let listener = listen(protocol, address.clone(), &mut bound.settings).await?;
        let tls = bound.settings.tls.clone().filter(|_| protocol == "https");
        ports.push(Port { listener, tls, is_for_metrics: protocol == "http/prometheus" });
    }
    Ok((bound, ports))
}

async fn set_up(options: &ServeOptions, broker: &Broker, api: &Api, file: Option<Object>) -> Result<(), CliError> {
    broker.node().serving().await;
    if let Some((path, file)) = options.definitions.as_ref().zip(file) {
        while let Err(problem) = api.import(file.clone(), Scope::default()).await {
            if !problem.status.is_server_error() {
                return Err(format!("{}: {problem}", path.display()).into());
            }
            tracing::warn!("cannot import {} yet: {problem}", path.display());
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        }
        tracing::info!("imported {}", path.display());
    }
    if let Some((user, _)) = &api.operator.settings().administrator
        && !api.operator.metadata().await.users.contains_key(user.as_bytes())
    {
        tracing::warn!("there is no user {user:?}: --admin-user counts only when a cluster first starts");
    }
    api.is_set_up.store(true, Ordering::Relaxed);
    Ok(())
}

/// An acceptor that keeps clients waiting until the definitions have been imported.
struct Held(Arc<dyn Acceptor>, Arc<SetOnce<()>>);

impl Acceptor for Held {
    fn accept(&self) -> BoxFuture<'_, std::io::Result<Socket>> {
        Box::pin(async {
            self.1.wait().await;
            self.0.accept().await
        })
    }
}

fn banner(settings: &Settings, plugins: &[Registered]) -> std::io::Result<String> {
    let mut banner = format!("Lockstep {}, node {}\n", env!("CARGO_PKG_VERSION"), settings.name);
    for (protocol, address) in &settings.listeners {
        let name = match protocol.as_str() {
            AMQPS => "amqps",
            PEERS => "peers",
            "http/prometheus" => "metrics",
            other => other,
        };
        banner += &format!("  {name:<7} {address}\n");
    }
    banner += &format!("  data    {}\n", std::path::absolute(&settings.data_dir)?.display());
    banner.extend(plugins.iter().skip(1).map(|plugin| format!("  plugin  {plugin:?}\n")));
    Ok(banner)
}

fn advise(error: &Error) -> CliError {
    match error {
        Error::Damaged { .. } => format!("{error}; `lockstep repair` salvages the rest into a copy").into(),
        _ => error.to_string().into(),
    }
}

fn explain(options: &ServeOptions, error: StartError) -> CliError {
    let StartError::Listen { address, source } = &error else { return error.into() };
    let flags = [
        ("--amqp-addr", Some(&options.amqp_addr)),
        ("--http-addr", Some(&options.http_addr)),
        ("--https-addr", options.tls.https_addr.as_ref()),
        ("--metrics-addr", options.metrics_addr.as_ref()),
    ];
    let further = options.further_listeners().map(|(flag, _, given)| (flag, Some(given)));
    let flag = flags
        .into_iter()
        .chain(further)
        .filter(|(_, given)| *given == Some(address))
        .last()
        .map_or("--peer-addr", |(flag, _)| flag);
    match source.kind() {
        ErrorKind::AddrInUse => format!("{address} is in use; stop what is listening there, or choose another {flag}"),
        _ => format!("cannot listen on {address}: {source}; choose another {flag}"),
    }
    .into()
}
