//! Every route, under the tag that it needs.

use super::login::Rank;
use super::{
    Api, Problem, backup, bindings, browse, clients, cluster, definitions, exchanges, features, findings, health,
    limits, links, load_test, login, messages, metrics, migration, mqtt, nodes, overview, page, parameters,
    permissions, policies, queues, repairs, replicas, restore, routing, single_sign_on, streams, users, virtual_hosts,
};
use axum::extract::DefaultBodyLimit;
use axum::http::{HeaderValue, header};
use axum::middleware::map_request;
use axum::response::Response;
use axum::routing::{MethodRouter, delete, get, post, put};
use axum::{Extension, Router, middleware};
use lockstep_protocol::Name;
use lockstep_protocol::log::PolicyKind;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use std::sync::Arc;

type Routes = Router<Arc<Api>>;

const POLICIES: [(&str, PolicyKind); 2] = [("policies", PolicyKind::User), ("operator-policies", PolicyKind::Operator)];

pub(super) fn all(api: &Arc<Api>) -> Router {
    let ranked = [
        (Rank::Management, management()),
        (Rank::Policymaker, policymaker()),
        (Rank::Monitoring, monitoring()),
        (Rank::Administrator, administrator()),
    ];
    let token = post(single_sign_on::token).layer(DefaultBodyLimit::max(single_sign_on::REQUEST_BYTES_MAX));
    let open = probes()
        .merge(page::routes())
        .route("/api/auth", get(single_sign_on::settings))
        .route("/api/auth/token", token);
    let guard = |rank| middleware::from_fn_with_state((api.clone(), rank), login::require);
    finish(ranked.into_iter().fold(open, |all, (rank, routes)| all.merge(routes.route_layer(guard(rank)))), api)
}

pub(super) fn for_metrics(api: &Arc<Api>) -> Router {
    finish(probes().merge(scrapes()), api)
}

fn finish(routes: Routes, api: &Arc<Api>) -> Router {
    let routes = routes.fallback(async || Problem::missing("Not Found"));
    let routes = routes.layer(middleware::map_response(with_safeguards)).with_state(api.clone());
    // RabbitMQ's clients often end a path with a slash, which has to go before a route is chosen.
    Router::new()
        .fallback_service(routes)
        .layer(map_request(without_final_slash))
        .layer(map_request(with_names_as_text))
}

fn probes() -> Routes {
    Router::new().route("/health/live", get(health::live)).route("/health/ready", get(health::ready))
}

fn scrapes() -> Routes {
    let paths = ["/metrics", "/metrics/per-object", "/metrics/detailed"];
    paths.into_iter().fold(Router::new(), |routes, path| routes.route(path, get(metrics::get)))
}

fn management() -> Routes {
    let one_binding = "/api/bindings/{vhost}/e/{source}/{kind}/{destination}";
    let routes = Router::new()
        .route("/api/overview", get(overview::get))
        .route("/api/alarms", get(health::summary))
        .route("/api/findings", get(findings::list))
        .route("/api/whoami", get(users::whoami))
        .route("/api/rights", get(permissions::own))
        .route("/api/rights/{vhost}/{name}", get(permissions::own))
        .route("/api/cluster-name", get(overview::cluster_name))
        .route("/api/version", get(overview::version))
        .route("/api/feature-flags", get(features::flags))
        .route("/api/deprecated-features", get(features::deprecated))
        .route("/api/healthchecks/node", get(health::ready))
        .route("/api/deprecated-features/used", get(overview::nothing))
        .route("/api/queues/detailed", get(queues::list))
        .route("/api/extensions", get(overview::nothing))
        .route("/api/aliveness-test/{vhost}", get(health::aliveness))
        .route("/api/health/checks/{*check}", get(health::check))
        .route("/api/vhosts", get(virtual_hosts::list))
        .route("/api/queues/{vhost}/{name}", get(queues::get).put(queues::put).delete(queues::delete))
        .route("/api/queues/{vhost}/{name}/contents", delete(queues::purge))
        .route("/api/queues/{vhost}/{name}/get", post(messages::get))
        .route("/api/queues/{vhost}/{name}/settle", post(messages::settle))
        .route("/api/queues/{vhost}/{name}/bindings", get(bindings::of_queue))
        .route("/api/queues/{vhost}/{name}/replicas", get(queues::replicas))
        .route("/api/exchanges/{vhost}/{name}", get(exchanges::get).put(exchanges::put).delete(exchanges::delete))
        .route("/api/queues/{vhost}/{name}/messages", get(browse::list))
        .route("/api/queues/{vhost}/{name}/messages/search", post(browse::search))
        .route("/api/queues/{vhost}/{name}/routing", get(routing::around_queue))
        .route("/api/exchanges/{vhost}/{name}/routing", get(routing::around_exchange))
        .route("/api/exchanges/{vhost}/{name}/trace", post(routing::trace))
        .route("/api/queues/{vhost}/{name}/messages/delete", post(browse::discard))
        .route("/api/queues/{vhost}/{name}/messages/redrive", post(browse::redrive))
        .route("/api/queues/{vhost}/{name}/offsets/{reader}", put(streams::store_offset).delete(streams::forget_offset))
        .route("/api/stream/connections/{vhost}/{name}", get(streams::connections))
        .route("/api/stream/connections/{vhost}/{name}/publishers", get(streams::publishers))
        .route("/api/stream/connections/{vhost}/{name}/consumers", get(streams::consumers))
        .route("/api/mqtt/sessions/{vhost}/{name}", delete(mqtt::delete_session))
        .route("/api/mqtt/retained/{vhost}/{name}", delete(mqtt::clear_retained))
        .route("/api/stream/publishers/{vhost}/{stream}", get(streams::publishers))
        .route("/api/exchanges/{vhost}/{name}/publish", post(messages::publish))
        .route("/api/exchanges/{vhost}/{name}/bindings/{end}", get(bindings::of_exchange))
        .route(one_binding, get(bindings::between).post(bindings::post))
        .route(&format!("{one_binding}/{{properties_key}}"), get(bindings::get).delete(bindings::delete))
        .route("/api/connections", get(clients::connections))
        .route("/api/connections/{name}", get(clients::connection).delete(clients::close))
        .route("/api/connections/{name}/channels", get(clients::channels))
        .route("/api/connections/{name}/sessions", get(clients::sessions))
        .route("/api/connections/username/{user}", get(clients::connections).delete(clients::close))
        .route("/api/vhosts/{vhost}/connections", get(clients::connections))
        .route("/api/vhosts/{vhost}/channels", get(clients::channels))
        .route("/api/shovels/vhost/{vhost}/{name}", get(links::shovel))
        .route("/api/channels", get(clients::channels))
        .route("/api/channels/{channel}", get(clients::channel))
        .route("/api/user-limits", get(limits::of_users))
        .route("/api/user-limits/{user}", get(limits::of_users));
    let scopes = ["all-vhosts", "all-vhosts/pattern/{pattern}", "vhost/{vhost}", "vhost/{vhost}/pattern/{pattern}"];
    let routes = scopes.into_iter().fold(routes, |routes, scope| {
        routes.route(&format!("/api/health/checks/quorum-queues-without-elected-leaders/{scope}"), get(health::leaders))
    });
    let lists = [
        ("queues", get(queues::list)),
        ("exchanges", get(exchanges::list)),
        ("bindings", get(bindings::list)),
        ("consumers", get(clients::consumers)),
        ("stream/connections", get(streams::connections)),
        ("stream/publishers", get(streams::publishers)),
        ("stream/consumers", get(streams::consumers)),
        ("mqtt/sessions", get(mqtt::sessions)),
        ("mqtt/retained", get(mqtt::retained)),
        ("vhost-limits", get(limits::of_hosts)),
        ("links", get(links::list)),
        ("shovels", get(links::shovels)),
        ("federation-links", get(links::federation)),
    ];
    let routes = lists.into_iter().fold(routes, |routes, (path, list)| for_all_or_one_host(routes, path, list));
    POLICIES.into_iter().fold(routes, |routes, (path, kind)| {
        for_all_or_one_host(routes, path, get(policies::list).layer(Extension(kind)))
            .route(&format!("/api/{path}/{{vhost}}/{{name}}"), get(policies::get).layer(Extension(kind)))
    })
}

fn policymaker() -> Routes {
    let routes = Router::new()
        .route("/api/parameters", get(parameters::list))
        .route("/api/parameters/{component}", get(parameters::list))
        .route("/api/parameters/{component}/{vhost}", get(parameters::list))
        .route(
            "/api/parameters/{component}/{vhost}/{name}",
            get(parameters::get).put(parameters::put).delete(parameters::delete),
        )
        .route("/api/parameters/{component}/{vhost}/{name}/resume", post(parameters::resume))
        .route("/api/shovels/vhost/{vhost}/{name}", delete(links::delete_shovel))
        .route("/api/global-parameters", get(parameters::list_global))
        .route("/api/global-parameters/{name}", get(parameters::get).put(parameters::put).delete(parameters::delete));
    changing_policies(routes, POLICIES[0])
}

fn monitoring() -> Routes {
    scrapes()
        .route("/api/nodes", get(nodes::list))
        .route("/api/nodes/{name}", get(nodes::get))
        .route("/api/nodes/{name}/memory", get(nodes::memory))
        .route("/api/nodes/{name}/memory/relative", get(nodes::relative_memory))
        .route("/api/plugin-reports/{name}", get(links::plugin_reports))
        .route("/api/replicas", get(replicas::list))
        .route("/api/cluster", get(cluster::get))
}

fn administrator() -> Routes {
    let routes = Router::new()
        .route("/api/cluster-name", put(overview::rename))
        .route("/api/cluster/nodes/{name}", delete(cluster::remove))
        .route("/api/cluster/nodes/{name}/drain", put(cluster::drain).delete(cluster::drain))
        .route("/api/cluster/rebalance", post(cluster::rebalance))
        .route("/api/vhosts/{vhost}/recovery", get(repairs::recover).post(repairs::recover))
        .route("/api/vhosts/{vhost}/set-aside", get(repairs::set_aside).post(repairs::set_aside))
        .route("/api/rebalance/queues", post(cluster::rebalance))
        .route("/api/feature-flags/{name}/enable", put(features::enable))
        .route("/api/cluster/plugins/{name}/waiver", put(cluster::waive).delete(cluster::waive))
        .route("/api/replicas/{vhost}/{name}", put(cluster::place).delete(cluster::place))
        .route("/api/vhosts/{vhost}", get(virtual_hosts::get).put(virtual_hosts::put).delete(virtual_hosts::delete))
        .route("/api/vhosts/{vhost}/deletion/protection", post(virtual_hosts::protect).delete(virtual_hosts::protect))
        .route("/api/users", get(users::list))
        .route("/api/users/without-permissions", get(users::without_permissions))
        .route("/api/users/bulk-delete", post(users::delete_many))
        .route("/api/users/{user}", get(users::get).put(users::put).delete(users::delete))
        .route(
            "/api/permissions/{vhost}/{user}",
            get(permissions::get).put(permissions::put).delete(permissions::delete),
        )
        .route(
            "/api/topic-permissions/{vhost}/{user}",
            get(permissions::list_topics).put(permissions::put_topic).delete(permissions::delete_topics),
        )
        .route("/api/topic-permissions/{vhost}/{user}/{exchange}", delete(permissions::delete_topics))
        .route("/api/vhost-limits/{vhost}/{name}", put(limits::put).delete(limits::delete))
        .route("/api/user-limits/{user}/{name}", put(limits::put).delete(limits::delete))
        .route("/api/definitions-check", post(definitions::try_out))
        .route("/api/backup", get(backup::take))
        .route("/api/migration", post(migration::run))
        .route("/api/load-test/{vhost}", post(load_test::run))
        .route("/api/restore", post(restore::restore))
        .route("/api/restore/{vhost}/{progress}", delete(restore::forget));
    let routes = ["/api", "/api/users/{user}", "/api/vhosts/{vhost}"].into_iter().fold(routes, |routes, owner| {
        routes
            .route(&format!("{owner}/permissions"), get(permissions::list))
            .route(&format!("{owner}/topic-permissions"), get(permissions::list_topics))
    });
    let routes = for_all_or_one_host(routes, "definitions", get(definitions::get).post(definitions::post));
    changing_policies(routes, POLICIES[1])
}

fn for_all_or_one_host(routes: Routes, path: &str, handlers: MethodRouter<Arc<Api>>) -> Routes {
    routes.route(&format!("/api/{path}"), handlers.clone()).route(&format!("/api/{path}/{{vhost}}"), handlers)
}

fn changing_policies(routes: Routes, (path, kind): (&str, PolicyKind)) -> Routes {
    let handlers = put(policies::put).delete(policies::delete).layer(Extension(kind));
    routes
        .route(&format!("/api/{path}/{{vhost}}/{{name}}"), handlers)
        .route(&format!("/api/{path}/{{vhost}}/{{name}}/matches"), post(policies::matches).layer(Extension(kind)))
}

/// As in RabbitMQ, a slash at the end means nothing.
async fn without_final_slash(mut request: axum::extract::Request) -> axum::extract::Request {
    let (path, query) = (request.uri().path(), request.uri().query().unwrap_or_default());
    // After a name that was left empty, a change must not reach the route for all of them.
    let is_of_one = matches!(path.split('/').nth(2), Some("vhosts" | "users" | "queues" | "exchanges"));
    if let Some(path) = path.strip_suffix('/').filter(|path| !path.is_empty())
        && (request.method().is_safe() || is_of_one)
        && let Ok(uri) = format!("{path}?{query}").parse()
    {
        *request.uri_mut() = uri;
    }
    request
}

/// Rewrites names in the path that are raw bytes and not UTF-8 into their text form, which handlers expect.
async fn with_names_as_text(mut request: axum::extract::Request) -> axum::extract::Request {
    let (path, query) = (request.uri().path(), request.uri().query().unwrap_or_default());
    let as_text = |part: &str| match percent_decode_str(part).decode_utf8() {
        Ok(_) => part.into(),
        Err(_) => {
            let name = Name::from(&Vec::from_iter(percent_decode_str(part))[..]);
            utf8_percent_encode(&name.to_text(), NON_ALPHANUMERIC).to_string()
        }
    };
    if let Ok(uri) = format!("{}?{query}", Vec::from_iter(path.split('/').map(as_text)).join("/")).parse() {
        *request.uri_mut() = uri;
    }
    request
}

async fn with_safeguards(mut response: Response) -> Response {
    let sources = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                   frame-ancestors 'none'; form-action 'none'; base-uri 'none'";
    let safeguards = [
        (header::CONTENT_SECURITY_POLICY, sources),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(safeguards.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
