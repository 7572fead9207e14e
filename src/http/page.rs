//! The web page's files, which are built into the binary.

use super::Api;
use axum::{Router, http::header, routing::get};
use std::sync::Arc;

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        [$((concat!("/", $name), include_str!(concat!("../page/", $name)))),*]
    };
}

pub(super) fn routes() -> Router<Arc<Api>> {
    let files = files![
        "index.html",
        "style.css",
        "icon.svg",
        "api.js",
        "chart.js",
        "dom.js",
        "form.js",
        "format.js",
        "json.js",
        "main.js",
        "sign-on.js",
        "table.js",
        "vendor/dagre.js",
        "vendor/uplot.css",
        "vendor/uplot.js",
        "views/bindings.js",
        "views/cluster.js",
        "views/connections.js",
        "views/definitions.js",
        "views/exchanges.js",
        "views/limits.js",
        "views/links.js",
        "views/members.js",
        "views/message.js",
        "views/mqtt.js",
        "views/overview.js",
        "views/policies.js",
        "views/publish.js",
        "views/queues.js",
        "views/routing.js",
        "views/search.js",
        "views/streams.js",
        "views/tools.js",
        "views/users.js",
        "views/virtual-hosts.js",
    ];
    files.into_iter().fold(Router::new(), |routes, (path, text)| {
        let (path, kind) = match path.rsplit('.').next() {
            Some("html") => ("/", "text/html; charset=utf-8"),
            Some("css") => (path, "text/css; charset=utf-8"),
            Some("svg") => (path, "image/svg+xml"),
            _ => (path, "text/javascript; charset=utf-8"),
        };
        routes.route(path, get(move || async move { ([(header::CONTENT_TYPE, kind)], text) }))
    })
}
