//! The LDAP back end: a user logs in by binding to the directory, and has the tags and permissions of its groups.

mod client;

use super::remote::{Error, Remote, address_of, is_loopback, parse_url};
use super::{read_secret, unavailable};
use client::Client;
use hyper::Uri;
use lockstep_actors::{AuthBackend, BoxFuture, Refusal};
use lockstep_protocol::log::Pattern;
use lockstep_protocol::peer::{External, Right, Scope};
use serde::Deserialize;
use std::path::{Path, PathBuf};
use std::time::Duration;
use tokio::time::timeout;

/// After this long the next server is tried.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Config {
    servers: Vec<String>,
    starttls: Option<bool>,
    ca: Option<PathBuf>,
    user_dn_pattern: Option<String>,
    dn_lookup_base: Option<String>,
    dn_lookup_attribute: Option<String>,
    bind_dn: Option<String>,
    bind_password_file: Option<PathBuf>,
    group_lookup_base: Option<String>,
    nested_groups: bool,
    groups: Vec<Group>,
}

#[derive(Deserialize)]
struct Group {
    /// Without a name, it stands for every user of the directory.
    dn: Option<String>,
    #[serde(default)]
    tags: Vec<String>,
    #[serde(default)]
    permissions: Vec<Permissions>,
}

#[derive(Deserialize)]
struct Permissions {
    vhost: String,
    configure: Option<String>,
    write: Option<String>,
    read: Option<String>,
}

pub(super) struct Ldap {
    config: Config,
    remote: Remote,
    servers: Vec<Uri>,
    /// The name and password with which searches are made, in place of the user's own.
    service_account: Option<(String, String)>,
}

impl Ldap {
    pub fn new(config: Config, directory: &Path) -> Result<Self, String> {
        let servers = config.servers.iter().map(|text| parse_url("servers", text, ["ldaps", "ldap"]));
        let servers: Vec<_> = servers.collect::<Result<_, _>>()?;
        let password = config.bind_password_file.as_ref().map(|path| read_secret(&directory.join(path))).transpose()?;
        for pattern in config.groups.iter().flat_map(|group| &group.permissions).flat_map(Permissions::scopes) {
            Pattern::filled(&pattern.name, "", "")
                .check()
                .map_err(|cause| format!("a permission is not a pattern: {cause}"))?;
        }
        let mistake = if servers.is_empty() {
            "'servers' is missing"
        } else if config.dn_lookup_base.is_some() != config.dn_lookup_attribute.is_some() {
            "'dn_lookup_base' goes together with 'dn_lookup_attribute'"
        } else if config.bind_dn.is_some() != password.is_some() {
            "'bind_dn' goes together with a password in 'bind_password_file'"
        } else if config.user_dn_pattern.as_ref().is_some_and(|pattern| !pattern.contains("${username}")) {
            "'user_dn_pattern' has to contain ${username}"
        } else {
            let (remote, service_account) =
                (Remote::new(config.ca.clone(), directory)?, config.bind_dn.clone().zip(password));
            return Ok(Self { config, remote, servers, service_account });
        };
        Err(mistake.into())
    }

    /// Connects to the first server that answers. A password crosses a network in the clear only if that is asked for.
    async fn connect(&self) -> Result<Client, Error> {
        let mut failures = Vec::new();
        for url in &self.servers {
            let connect = async {
                let mut client = Client::new(self.remote.connect(url).await?);
                if url.scheme_str() == Some("ldap") && self.config.starttls.unwrap_or(!is_loopback(url)) {
                    client.ask_for_tls().await?;
                    client.stream = self.remote.secure(url, client.stream).await?;
                }
                Ok::<_, Error>(client)
            };
            match timeout(CONNECT_TIMEOUT, connect).await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Ok(client) => return Ok(client),
                Err(error) => failures.push(format!("{}: {error}", address_of(url))),
            }
        }
        Err(failures.join("; ").into())
    }

    /// Returns the groups of the configuration that the user is in, or `None` if the password is wrong.
    async fn log_in(&self, user: &str, password: &[u8]) -> Result<Option<Vec<&Group>>, Error> {
        let (mut client, Config { user_dn_pattern, dn_lookup_base, dn_lookup_attribute, groups, .. }) =
            (self.connect().await?, &self.config);
        let lookup = dn_lookup_base.as_ref().zip(dn_lookup_attribute.as_ref());
        let mut name = user_dn_pattern.as_deref().unwrap_or("${username}").replace("${username}", &escaped(user));
        // Without a service account the user binds first, as Active Directory allows by a name that is no DN.
        let binds_first =
            lookup.is_none() || !self.bind_service_account(&mut client).await? && user_dn_pattern.is_some();
        if binds_first && !client.bind(&name, password).await? {
            return Ok(None);
        }
        if let Some((base, attribute)) = lookup {
            let Ok([found]) = <[_; 1]>::try_from(client.search(base, &[(attribute, user)]).await?) else {
                return Ok(None);
            };
            if !client.bind(&found, password).await? {
                return Ok(None);
            }
            name = found;
        }
        self.bind_service_account(&mut client).await?;
        let mut own = Vec::new();
        for group in groups {
            let is_in = match &group.dn {
                Some(group) => self.is_member(&mut client, group, user, &name).await?,
                None => true,
            };
            own.extend(is_in.then_some(group));
        }
        Ok(Some(own))
    }

    /// Returns whether there is such an account.
    async fn bind_service_account(&self, client: &mut Client) -> Result<bool, Error> {
        let Some((name, password)) = &self.service_account else { return Ok(false) };
        if client.bind(name, password.as_bytes()).await? {
            Ok(true)
        } else {
            Err("it refuses 'bind_dn' with the password in 'bind_password_file'".into())
        }
    }

    /// Whether the group lists the user, or with `nested_groups` a group that the user is in.
    async fn is_member(&self, client: &mut Client, group: &str, user: &str, name: &str) -> Result<bool, Error> {
        let (mut members, mut seen) = (vec![name.to_owned()], 0);
        while seen < members.len() {
            let mut filter =
                Vec::from_iter(members[seen..].iter().flat_map(|it| [("member", &**it), ("uniqueMember", it)]));
            let is_uid = self.config.dn_lookup_attribute.as_ref().is_none_or(|it| it.eq_ignore_ascii_case("uid"));
            filter.extend((seen == 0 && is_uid).then_some(("memberUid", user)));
            // The server compares the names, but an entry below the group is not the group.
            if client.search(group, &filter).await?.iter().any(|found| depth(found) == depth(group)) {
                return Ok(true);
            }
            let Some(base) = self.config.group_lookup_base.as_ref().filter(|_| self.config.nested_groups) else {
                break;
            };
            let mut parents = client.search(base, &filter).await?;
            parents.retain(|parent| !members.contains(parent));
            seen = members.len();
            members.extend(parents);
        }
        Ok(false)
    }
}

impl AuthBackend for Ldap {
    fn name(&self) -> &'static str {
        "ldap"
    }

    fn authenticate<'a>(
        &'a self,
        user: &'a str,
        password: &'a [u8],
    ) -> BoxFuture<'a, Result<(String, External), Refusal>> {
        Box::pin(async move {
            // A directory ignores case and spare spaces, and one entry must not count as several users.
            let user = &*Vec::from_iter(user.split_whitespace()).join(" ").to_lowercase();
            // A server takes a bind with an empty password for an anonymous one, and accepts it.
            if user.is_empty() || password.is_empty() {
                return Err(Refusal::WrongCredentials);
            }
            let groups = self.log_in(user, password).await.map_err(|error| unavailable(self.name(), error))?;
            let groups = groups.ok_or(Refusal::WrongCredentials)?;
            let tags = groups.iter().flat_map(|group| group.tags.clone()).collect();
            let scopes =
                Some(groups.iter().flat_map(|group| &group.permissions).flat_map(Permissions::scopes).collect());
            Ok((user.into(), External { backend: self.name().into(), tags, scopes, expires: None }))
        })
    }
}

impl Permissions {
    fn scopes(&self) -> impl Iterator<Item = Scope> {
        let virtual_host = if self.vhost == "*" { ".*".into() } else { format!("^{}$", regex::escape(&self.vhost)) };
        let all = [(Right::Configure, &self.configure), (Right::Write, &self.write), (Right::Read, &self.read)];
        all.into_iter().filter_map(move |(right, name)| {
            Some(Scope { right, virtual_host: virtual_host.as_str().into(), name: name.clone()?, routing_key: None })
        })
    }
}

/// Escapes a value for a DN, as RFC 4514 has it.
fn escaped(value: &str) -> String {
    let escape = |(place, letter): (usize, char)| match letter {
        ' ' if place > 0 && place + 1 < value.len() => letter.to_string(),
        ' ' | '"' | '#' | '+' | ',' | ';' | '<' | '=' | '>' | '\\' | '\0' => format!("\\{:02x}", letter as u8),
        _ => letter.to_string(),
    };
    value.char_indices().map(escape).collect()
}

/// The number of commas that separate the parts of a DN.
fn depth(name: &str) -> usize {
    name.replace(r"\\", "").replace(r"\,", "").matches(',').count()
}
