//! A request from a user who has logged in, and what handlers do on their behalf.

use super::history::Scope;
use super::login::{Caller, Rank};
use super::problem::{READ_TIMEOUT, committed, not_serving, served};
use super::statistics::{Figure, Statistics, Windows};
use super::{Api, Problem, Reply};
use axum::extract::{FromRequestParts, Path, Query};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::IntoResponse;
use lockstep_actors::operator::{Answers, ApiChannel};
use lockstep_protocol::channel::Request;
use lockstep_protocol::log::{Account, MetadataCommand};
use lockstep_protocol::machine::{Metadata, Placements, Subject, User, VirtualHost};
use lockstep_protocol::peer::{NodeReport, Status};
use lockstep_protocol::{GroupId, Name};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

pub(super) struct Call {
    pub api: Arc<Api>,
    pub caller: Caller,
    /// The members' reports from when the request came. This node has caught up with them.
    pub nodes: Answers<NodeReport>,
    pub metadata: Arc<Metadata>,
    pub query: BTreeMap<String, String>,
    pub windows: Windows,
    path: BTreeMap<String, String>,
    /// The virtual hosts that the answer leaves out, because they are not serving.
    pub left_out: Mutex<Vec<Name>>,
}

#[derive(Clone)]
pub(super) struct Host {
    pub name: Name,
    pub group: GroupId,
}

impl FromRequestParts<Arc<Api>> for Call {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Reply<Self> {
        let path = Path::<BTreeMap<String, String>>::from_request_parts(parts, api).await;
        let Path(path) = path.map_err(|error| Problem::invalid(error.body_text()))?;
        let Query(query) = Query::try_from_uri(&parts.uri).map_err(|error| Problem::invalid(error.body_text()))?;
        let too_long = path.iter().find(|(key, value)| Name::from_text(value).len() > 255 && *key != "properties_key");
        if let Some((key, _)) = too_long {
            return Err(Problem::invalid(format!("the {key} in the path is longer than 255 bytes")));
        }
        let (caller, nodes) = (parts.extensions.remove().expect("the route has a rank"), api.operator.nodes().await);
        let (metadata, windows) = (api.operator.metadata().await, Windows::parse(&query)?);
        Ok(Self { api: api.clone(), caller, nodes, metadata, query, windows, path, left_out: Mutex::default() })
    }
}

impl Call {
    /// Returns a parameter of the path, or `None` if this route lacks it.
    pub fn part(&self, key: &str) -> Option<&str> {
        self.path.get(key).map(String::as_str)
    }

    pub fn name(&self, key: &str) -> Name {
        Name::from_text(self.part(key).expect("the route has it"))
    }

    /// Whether the path lacks this parameter, or gives it this name.
    pub fn matches(&self, key: &str, name: &Name) -> bool {
        self.part(key).is_none_or(|wanted| Name::from_text(wanted) == *name)
    }

    pub fn exchange(&self, key: &str) -> Name {
        Some(self.name(key)).filter(|name| **name != *b"amq.default").unwrap_or_default()
    }

    /// Returns the user that the path names.
    pub fn user(&self) -> Reply<&User> {
        let name = self.name("user");
        self.metadata.users.get(&name).map(|user| &**user).ok_or_else(|| Problem::missing(format!("no user '{name}'")))
    }

    pub fn flag(&self, key: &str) -> bool {
        self.query.get(key).is_some_and(|value| value == "1" || value.eq_ignore_ascii_case("true"))
    }

    /// Returns the figures with their rates, and with the samples that the query asks for.
    pub fn statistics(&self, place: (Scope, u64), figures: &[Figure]) -> Statistics {
        self.api.rates.statistics(place, figures, &self.windows)
    }

    /// Returns the virtual host that the path names, if the caller may see it.
    pub async fn host(&self) -> Reply<Host> {
        let name = self.name("vhost");
        let group = self.metadata.group_of(&name).ok_or_else(|| Problem::missing(format!("no vhost '{name}'")))?;
        self.admit(&name).await.map(|()| Host { name, group })
    }

    /// Returns the virtual host that the path names, or else all that the caller may see.
    pub async fn hosts(&self) -> Reply<Vec<Host>> {
        self.hosts_seen_by(Rank::Administrator).await
    }

    /// Like [`Self::hosts`], for a view in which a caller of this rank sees every virtual host.
    pub async fn hosts_seen_by(&self, rank: Rank) -> Reply<Vec<Host>> {
        if self.part("vhost").is_some() {
            return Ok(vec![self.host().await?]);
        }
        let mut hosts = Vec::new();
        for (name, host) in &self.metadata.virtual_hosts {
            if self.caller.is(rank) || self.admit(name).await.is_ok() {
                hosts.push(Host { name: name.clone(), group: host.group });
            }
        }
        Ok(hosts)
    }

    async fn admit(&self, virtual_host: &Name) -> Reply<()> {
        if self.caller.is(Rank::Administrator) { Ok(()) } else { self.enter(virtual_host).await }
    }

    pub async fn enter(&self, virtual_host: &Name) -> Reply<()> {
        let admitted = self.api.operator.admit(&self.caller.authenticated, virtual_host).await;
        admitted.map_err(|refusal| Problem::denied(refusal.to_string()))
    }

    /// Returns the states of [`Self::hosts`] that are serving. Fails if none of them is.
    pub async fn states(&self, subject: Subject) -> Reply<Vec<(Host, VirtualHost)>> {
        let hosts = self.hosts().await?;
        let states = self.read_each(&hosts, |host| self.api.operator.look_at(host.group, subject.clone())).await;
        match hosts.first() {
            Some(first) if states.is_empty() => Err(unavailable(&first.name)),
            _ => Ok(states),
        }
    }

    /// Reads each virtual host that is serving, and adds the others to `left_out`.
    pub async fn read_each<T, F: Future<Output = Option<T>>>(
        &self,
        hosts: &[Host],
        read: impl Fn(&Host) -> F,
    ) -> Vec<(Host, T)> {
        let (mut found, mut remaining) = (Vec::new(), READ_TIMEOUT);
        for host in hosts {
            // A virtual host that serves elsewhere may be about to serve here. All of those share one timeout.
            let is_here = self.api.operator.is_serving(host.group);
            let is_worth_asking = hosts.len() == 1 || self.is_served_anywhere(host.group);
            let (began, limit) = (Instant::now(), if is_here { READ_TIMEOUT } else { remaining });
            let answer = if is_worth_asking { timeout(limit, read(host)).await.ok().flatten() } else { None };
            remaining = remaining.saturating_sub(if is_here { Duration::ZERO } else { began.elapsed() });
            match answer {
                Some(answer) => found.push((host.clone(), answer)),
                None => self.left_out.lock().push(host.name.clone()),
            }
        }
        found
    }

    pub fn is_served_anywhere(&self, group: GroupId) -> bool {
        self.statuses(group).iter().any(|(_, status)| status.is_some_and(|it| it.is_serving))
    }

    pub fn is_led(&self, group: GroupId) -> bool {
        leader_among(&self.statuses(group)).is_some()
    }

    pub fn statuses(&self, group: GroupId) -> Vec<(&str, Option<&Status>)> {
        statuses(&self.nodes, &self.metadata, group)
    }

    /// Returns the reports of the members that answered, with their names.
    pub fn reports(&self) -> impl Iterator<Item = (&String, &NodeReport)> {
        self.nodes.iter().filter_map(|(name, report)| Some((name, report.as_ref()?)))
    }

    pub async fn channel(&self, host: Host) -> Reply<ApiChannel> {
        self.enter(&host.name).await?;
        Ok(served(self.api.operator.channel(&self.caller.authenticated, host.name, host.group)).await??)
    }

    /// Performs a request with the same checks as for an AMQP client of the caller.
    pub async fn perform(&self, host: Host, request: Request) -> Reply<()> {
        Ok(committed(self.channel(host).await?.call(request)).await?.map(drop)?)
    }

    pub async fn register(&self, commands: &[MetadataCommand]) -> Reply<()> {
        self.confirm_rank().await?;
        keep_an_administrator(&self.metadata, commands)?;
        committed(self.api.operator.register_as(&self.caller.authenticated.user, commands)).await
    }

    /// Checks the caller's tags again, since they may have changed while a slow body arrived.
    pub async fn confirm_rank(&self) -> Reply<()> {
        let (Caller { authenticated, tags }, metadata) = (&self.caller, self.api.operator.metadata().await);
        let has_same_tags = metadata.users.get(&authenticated.user).is_some_and(|user| user.account.tags == *tags);
        match has_same_tags || self.caller.internal_name().is_none() {
            true => Ok(()),
            false => Err(Problem::denied("the user has been changed or deleted during this request")),
        }
    }
}

impl Api {
    /// Returns a copy of the state, which may hold only the subject. Reading it does not block the virtual host.
    pub(super) async fn state(&self, group: GroupId, subject: Subject) -> Reply<VirtualHost> {
        match served(self.operator.look_at(group, subject)).await {
            Ok(Some(state)) => Ok(state),
            _ => Err(self.operator.metadata().await.name_of(group).map_or_else(not_serving, unavailable)),
        }
    }
}

fn unavailable(name: &Name) -> Problem {
    Problem::unavailable(format!("vhost '{name}' is catching up or has no majority; see `lockstep replicas`"))
}

/// Refuses to remove the last administrator, which only a restart with definitions could undo.
pub(super) fn keep_an_administrator(metadata: &Metadata, commands: &[MetadataCommand]) -> Reply<()> {
    let can_administer = |account: &Account| account.has_tag("administrator") && account.password.is_some();
    let mut users: BTreeMap<_, _> =
        metadata.users.iter().map(|(name, it)| (name, can_administer(&it.account))).collect();
    let had_one = users.values().any(|can| *can);
    for command in commands {
        if let MetadataCommand::User { name, account } = command {
            users.insert(name, account.as_ref().is_some_and(can_administer));
        }
    }
    match had_one && !users.values().any(|can| *can) {
        true => Err(Problem::invalid("this would leave no administrator who has a password; add another one first")),
        false => Ok(()),
    }
}

/// Runs work that grows with the number of queues on a blocking thread, so that it does not hold up traffic.
pub(super) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    // Such work takes memory in proportion and goes on if its client leaves, so few run at once.
    static TURNS: Semaphore = Semaphore::const_new(2);
    let turn = TURNS.acquire().await;
    tokio::task::spawn_blocking(move || (work(), turn)).await.expect("it does not panic").0
}

pub(super) fn saved(existed: bool) -> Reply {
    Ok(if existed { StatusCode::NO_CONTENT } else { StatusCode::CREATED }.into_response())
}

/// Like [`saved`], but lists what has no effect. That needs status 201, since 204 cannot carry a body.
pub(super) fn saved_but(existed: bool, not_honoured: Vec<String>) -> Reply {
    if not_honoured.is_empty() {
        return saved(existed);
    }
    Ok((StatusCode::CREATED, axum::Json(serde_json::json!({ "not_honoured": not_honoured }))).into_response())
}

pub(super) fn done() -> Reply {
    Ok(StatusCode::NO_CONTENT.into_response())
}

/// Returns each member that holds the Raft group, with its replica's status if it has reported one.
pub(super) fn statuses<'a>(
    nodes: &'a Answers<NodeReport>,
    metadata: &Metadata,
    group: GroupId,
) -> Vec<(&'a str, Option<&'a Status>)> {
    let find = |replicas: &'_ [(GroupId, Status)]| replicas.binary_search_by_key(&group, |(group, _)| *group).ok();
    let Placements { members, groups: placements, .. } = &metadata.placements;
    let holders = placements.get(&group).map(|it| Vec::from_iter(it.holders.iter().map(|node| members.label(*node))));
    nodes
        .iter()
        .filter(|(node, _)| holders.as_ref().is_none_or(|holders| holders.contains(node)))
        .map(|(node, report)| (&**node, report.as_ref().and_then(|it| Some(&it.replicas[find(&it.replicas)?].1))))
        .collect()
}

pub(super) fn leader_among<'a>(statuses: &[(&str, Option<&'a Status>)]) -> Option<&'a Status> {
    statuses.iter().find_map(|(node, status)| status.filter(|it| it.leader.as_deref() == Some(node)))
}

/// Whether the cluster can change nothing for want of members, so that only `lockstep recover` could do without them.
pub(super) fn are_most_members_down(nodes: &Answers<NodeReport>, metadata: &Metadata) -> bool {
    2 * nodes.iter().filter(|(_, report)| report.is_some()).count() <= nodes.len()
        && leader_among(&statuses(nodes, metadata, GroupId::METADATA)).is_none()
}
