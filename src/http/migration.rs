//! A migration that this node runs. It acts through the API with its caller's login, as the command does.

use super::call::Call;
use super::definitions::FILE_BYTES_MAX;
use super::jobs::Job;
use super::server::{Loopback, Remote};
use super::{Problem, Reply};
use crate::client::api::{ApiClient, Handling};
use crate::input::{Flag, Integer, Object};
use crate::migration::{self, Options, Step, TIMEOUT_SECONDS};
use axum::Extension;
use axum::extract::Request;
use axum::http::{HeaderMap, header};
use clap::ValueEnum;
use hyper::service::Service;

const HANDLING: Handling = Handling { warn: |warning| tracing::warn!("{warning}"), bytes_max: FILE_BYTES_MAX };

pub(super) async fn run(
    call: Call,
    Extension(Loopback(router)): Extension<Loopback>,
    Extension(remote): Extension<Remote>,
    headers: HeaderMap,
    body: Object,
) -> Reply {
    let options = options_in(&body)?;
    let ((job, answer), runtime) = (Job::begin(&call.api)?, tokio::runtime::Handle::current());
    let login = headers.get(header::AUTHORIZATION).expect("the caller has logged in").clone();
    let serve = move |mut request: Request| {
        request.headers_mut().insert(header::AUTHORIZATION, login.clone());
        request.extensions_mut().insert(remote);
        let response = router.call(request);
        runtime.spawn(async { response.await.unwrap_or_else(|never| match never {}) })
    };
    // A runtime waits for its blocking tasks, so one of those would hold up the node's shutdown.
    let spawned = std::thread::Builder::new().name("migration".into()).spawn(move || {
        let result = ApiClient::local(Box::new(serve), HANDLING)
            .and_then(|it| migration::run(&it, options, &mut |update| job.tell(update)));
        job.end(result);
    });
    spawned.map_err(|error| Problem::unavailable(format!("cannot start the migration: {error}")))?;
    answer.await
}

fn options_in(body: &Object) -> Reply<Options> {
    let only = body.get::<String>("only")?.map(|step| Step::from_str(&step, false)).transpose();
    let timeout = body.get("timeout")?.map_or(Some(TIMEOUT_SECONDS), |Integer(seconds)| seconds.try_into().ok());
    Ok(Options {
        from: body.require("from")?,
        from_password: body.get("from_password")?,
        from_amqp: body.get("from_amqp")?,
        from_ca: body.get("from_ca")?,
        vhost: body.get("vhost")?,
        dry_run: body.get("dry_run")? == Some(Flag(true)),
        only: only.map_err(|_| Problem::invalid("'only' has to be definitions or messages"))?,
        timeout: timeout.filter(|it| *it > 0).ok_or_else(|| Problem::invalid("'timeout' has to be 1 s or more"))?,
    })
}
