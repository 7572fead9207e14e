//! The HTTP API, in the shape of RabbitMQ's.

use crate::Broker;
use axum::extract::{ConnectInfo, Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::{
    Extension, Json, Router,
    routing::{get, put},
};
use base64::prelude::{BASE64_STANDARD, Engine};
use lockstep_protocol::Name;
use serde_json::{Value, json};
use std::{net::SocketAddr, time::Duration};
use tokio::{net::TcpListener, time::timeout};

/// How long a request waits for a node that has just started.
const SERVICE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
struct User(Vec<u8>);

enum Problem {
    BadRequest(String),
    Unauthorised,
    NotFound,
    Unavailable,
}

pub(crate) async fn serve(listener: TcpListener, broker: Broker) -> std::io::Result<()> {
    let routes = Router::new()
        .route("/api/queues/{vhost}/{name}", get(queue))
        .route("/api/vhosts/{name}", put(add_virtual_host))
        .fallback(async || Problem::NotFound)
        .layer(middleware::from_fn_with_state(broker.clone(), authenticate))
        .with_state(broker);
    axum::serve(listener, routes.into_make_service_with_connect_info::<SocketAddr>()).await
}

async fn authenticate(
    State(broker): State<Broker>,
    ConnectInfo(remote): ConnectInfo<SocketAddr>,
    mut request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let (user, password) = basic_credentials(&request).ok_or(Problem::Unauthorised)?;
    served(broker.node().knows_users()).await?;
    broker.node().authenticate(&user, &password, remote).await.map_err(|_| Problem::Unauthorised)?;
    request.extensions_mut().insert(User(user));
    Ok(next.run(request).await)
}

fn basic_credentials(request: &Request) -> Option<(Vec<u8>, Vec<u8>)> {
    let (scheme, encoded) = request.headers().get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let decoded = BASE64_STANDARD.decode(encoded.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    let colon = decoded.iter().position(|byte| *byte == b':')?;
    Some((decoded[..colon].into(), decoded[colon + 1..].into()))
}

async fn queue(
    State(broker): State<Broker>,
    ConnectInfo(remote): ConnectInfo<SocketAddr>,
    Extension(User(user)): Extension<User>,
    Path((vhost, name)): Path<(String, String)>,
) -> Result<Json<Value>, Problem> {
    let node = broker.node();
    node.authorize(&user, vhost.as_bytes(), remote).await.map_err(|_| Problem::Unauthorised)?;
    let group = served(node.group_of(vhost.as_bytes())).await?.ok_or(Problem::NotFound)?;
    let wanted = name.clone();
    let found = node.inspect(group, move |machine| machine.host()?.queue_info(wanted.as_bytes()));
    let queue = served(found).await?.ok_or(Problem::Unavailable)?.ok_or(Problem::NotFound)?;
    Ok(Json(json!({
        "name": name,
        "vhost": vhost,
        "type": Name::from(queue.definition.kind()).to_text(),
        "durable": queue.definition.durable,
        "exclusive": queue.definition.exclusive,
        "auto_delete": queue.definition.auto_delete,
        "leader": node.status(group).and_then(|status| status.leader),
        "members": node.members(),
        "consumers": queue.consumers,
        "messages": queue.ready + queue.unacked + queue.undelivered,
        "messages_ready": queue.ready,
        "messages_unacknowledged": queue.unacked,
    })))
}

async fn add_virtual_host(
    State(broker): State<Broker>,
    ConnectInfo(remote): ConnectInfo<SocketAddr>,
    Extension(User(user)): Extension<User>,
    Path(name): Path<String>,
) -> Result<StatusCode, Problem> {
    let node = broker.node();
    if !node.has_user(&user).await || node.authorize(&user, name.as_bytes(), remote).await.is_err() {
        return Err(Problem::Unauthorised);
    }
    let existed = served(node.group_of(name.as_bytes())).await?.is_some();
    served(node.add_virtual_host(name.into())).await?.map_err(|fault| Problem::BadRequest(fault.cause))?;
    Ok(if existed { StatusCode::NO_CONTENT } else { StatusCode::CREATED })
}

async fn served<T>(request: impl Future<Output = T>) -> Result<T, Problem> {
    timeout(SERVICE_TIMEOUT, request).await.map_err(|_| Problem::Unavailable)
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let body = |error, reason: &str| Json(json!({ "error": error, "reason": reason }));
        match self {
            Self::BadRequest(reason) => (StatusCode::BAD_REQUEST, body("bad_request", &reason)).into_response(),
            Self::Unauthorised => {
                let challenge = [(header::WWW_AUTHENTICATE, "Basic realm=\"Lockstep\"")];
                (StatusCode::UNAUTHORIZED, challenge, body("not_authorized", "Not_Authorized")).into_response()
            }
            Self::NotFound => (StatusCode::NOT_FOUND, body("Object Not Found", "Not Found")).into_response(),
            Self::Unavailable => {
                let reason = "this node is catching up, or cannot reach a majority of its cluster";
                (StatusCode::SERVICE_UNAVAILABLE, body("Service Unavailable", reason)).into_response()
            }
        }
    }
}
