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
        "main.js",
        "api.js",
        "sign-on.js",
        "dom.js",
        "format.js",
        "json.js",
        "table.js",
        "chart.js",
        "form.js",
        "views/overview.js",
        "views/cluster.js",
        "views/queues.js",
        "views/exchanges.js",
        "views/messages.js",
        "views/mqtt.js",
        "views/streams.js",
        "views/connections.js",
        "views/links.js",
        "views/users.js",
        "views/policies.js",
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
