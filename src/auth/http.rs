//! RabbitMQ's HTTP back end: a service that answers `allow` or `deny` to each login and each access.

use super::remote::{Remote, parse_url};
use super::unavailable;
use crate::plugin::Permission;
use hyper::Uri;
use lockstep_actors::plugin::{Access, Resource};
use lockstep_actors::{AuthBackend, BoxFuture, Refusal};
use lockstep_protocol::peer::External;
use serde::Deserialize;
use std::path::{Path, PathBuf};

#[derive(Deserialize)]
pub(super) struct Config {
    user_path: String,
    vhost_path: Option<String>,
    resource_path: Option<String>,
    topic_path: Option<String>,
    #[serde(default)]
    http_method: Method,
    ca: Option<PathBuf>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Method {
    /// This is RabbitMQ's default, and so the method that existing services expect.
    #[default]
    Get,
    Post,
}

pub(super) struct Service {
    remote: Remote,
    method: Method,
    for_users: Uri,
    for_virtual_hosts: Option<Uri>,
    for_resources: Option<Uri>,
    for_topics: Option<Uri>,
}

impl Service {
    pub fn new(config: Config, directory: &Path) -> Result<Self, String> {
        let url = |key, text: &str| parse_url(key, text, ["https", "http"]);
        let optional = |key, text: Option<String>| text.map(|text| url(key, &text)).transpose();
        Ok(Self {
            remote: Remote::new(config.ca, directory)?,
            method: config.http_method,
            for_users: url("user_path", &config.user_path)?,
            for_virtual_hosts: optional("vhost_path", config.vhost_path)?,
            for_resources: optional("resource_path", config.resource_path)?,
            for_topics: optional("topic_path", config.topic_path)?,
        })
    }

    /// Returns the words after `allow`, or `None` for `deny`. Without a URL to ask, the answer is `deny`.
    async fn ask(&self, url: Option<&Uri>, form: &[(&str, &str)]) -> Result<Option<Vec<String>>, Refusal> {
        let Some(url) = url else { return Ok(None) };
        let failed = |cause: String| unavailable(self.name(), cause);
        let answer = self.remote.request(url, form, self.method == Method::Post).await;
        let (status, body) = answer.map_err(|error| failed(error.to_string()))?;
        let text = String::from_utf8_lossy(&body).to_lowercase();
        let mut words = text.split_whitespace();
        match (status.as_u16(), words.next()) {
            (200 | 201, Some("allow")) => Ok(Some(words.map(String::from).collect())),
            (200 | 201, Some("deny")) => Ok(None),
            _ => Err(failed(format!("{} answers with status {status}, and neither 'allow' nor 'deny'", url.path()))),
        }
    }
}

impl AuthBackend for Service {
    fn name(&self) -> &'static str {
        "http"
    }

    fn authenticate<'a>(
        &'a self,
        user: &'a str,
        password: &'a [u8],
    ) -> BoxFuture<'a, Result<(String, External), Refusal>> {
        Box::pin(async move {
            let password = std::str::from_utf8(password).map_err(|_| Refusal::WrongCredentials)?;
            let tags = self.ask(Some(&self.for_users), &[("username", user), ("password", password)]).await?;
            let tags = tags.ok_or(Refusal::WrongCredentials)?;
            Ok((user.into(), External { backend: self.name().into(), tags, scopes: None, expires: None }))
        })
    }

    fn allows<'a>(
        &'a self,
        access: &'a Access,
        tags: &'a [String],
        is_topic: bool,
    ) -> BoxFuture<'a, Result<bool, Refusal>> {
        Box::pin(async move {
            let (user, virtual_host, tags) = (access.user(), access.virtual_host(), tags.join(" "));
            let ask = async |url: &Option<Uri>, more: &[(&str, &str)]| {
                let form = [&[("username", user), ("vhost", virtual_host), ("tags", &*tags)], more].concat();
                self.ask(url.as_ref(), &form).await.map(|answer| answer.is_some())
            };
            let (kind, name) = match access.resource() {
                Resource::Queue(name) => ("queue", &**name),
                Resource::Exchange(name) => ("exchange", if name.is_empty() { "amq.default" } else { name }),
                _ => {
                    let address = access.remote().map(|remote| remote.ip().to_string()).unwrap_or_default();
                    return ask(&self.for_virtual_hosts, &[("ip", &address)]).await;
                }
            };
            let permission = format!("{:?}", access.permission()).to_lowercase();
            let about = |kind| [("resource", kind), ("name", name), ("permission", &*permission)];
            let is_allowed = ask(&self.for_resources, &about(kind)).await?;
            // A message that is passed on from elsewhere could have any routing key.
            let any_key = (access.permission() == Permission::Write).then_some("#");
            let Some(key) =
                access.routing_key().or(any_key).filter(|_| is_allowed && is_topic && self.for_topics.is_some())
            else {
                return Ok(is_allowed);
            };
            let variables =
                [("routing_key", key), ("variable_map.username", user), ("variable_map.vhost", virtual_host)];
            ask(&self.for_topics, &[about("topic"), variables].concat()).await
        })
    }
}
