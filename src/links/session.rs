//! Connecting a link's two ends, and agreeing with them on where to resume.

use super::ends::{At, Ending, Side, SideError, Site, unexpected};
use super::intake::{self, Binder};
use super::link::Link;
use super::outlet::{Drain, Start};
use super::plan::{Bindings, Kind, Plan, Queue, Target, name_at_source};
use super::relay::Relay;
use super::rewrite::Rewriter;
use super::status::State;
use super::uris::virtual_host_of;
use crate::client::{Client, Failure, Greeting};
use lockstep_protocol::log::Quota;
use lockstep_protocol::message::{Table, Value};
use lockstep_protocol::wire::amqp091::{FEED_IDS_CAPABILITY, FEEDS_CAPABILITY, Method, ORIGINALS_CAPABILITY};
use lockstep_protocol::{FeedId, Name};

/// A connection that has gone silent is given up after two and a half of these.
const HEARTBEAT_SECONDS: u16 = 5;

struct Attached {
    feed_id: FeedId,
    acknowledged: u64,
    last: u64,
    arguments: Table,
}

impl Link {
    pub async fn run_session(&mut self) -> Result<Ending, SideError> {
        use Side::{Destination, Source};
        let (plan, [from, to]) = (self.plan.clone(), self.status.lock().choices);
        let (source, destination) = tokio::join!(biased; self.connect(Source, from), self.connect(Destination, to));
        if self.is_superseded() {
            return Ok(Ending::Superseded);
        }
        let (mut source, source_site) = source?;
        // Other brokers ignore the argument, and would give every message.
        if plan.source.has_selector() && !source.broker_can(ORIGINALS_CAPABILITY) {
            return Err("a source with a selector has to be Lockstep 0.2 or later").at(Source);
        }
        // An exchange's messages are collected even while the destination is away.
        let waiting = declare_source(&plan, &mut source).await.at(Source)?;
        let (mut destination, site) = destination?;
        let bindings = self.jobs.borrow_and_update().as_ref().map(|job| job.bindings.clone()).unwrap_or_default();
        let binder = destination.beside(self.bind(&plan, [&source_site, &site], &mut source, &bindings)).await?;
        if let Target::Queue(queue) = &plan.target {
            source.beside(declare(queue, &mut destination)).await.at(Destination)?;
        }
        let start = match [&source, &destination].map(|end| end.broker_can(FEEDS_CAPABILITY)) {
            // A feed has every message of its queue.
            [true, true] if !plan.source.has_selector() => {
                self.resume([&mut source, &mut destination], &source_site).await?
            }
            _ if plan.id.kind == Kind::Mirror => Err("a mirror's source has to be Lockstep").at(Source)?,
            _ => self.begin_plainly([&mut source, &mut destination], waiting, source_site.is_same_host(&site)).await?,
        };
        {
            let mut status = self.status.lock();
            (status.state, status.is_exactly_once) = (State::Running, Some(start.is_feed));
        }
        tracing::info!("{plan} is running, from {} to {}", source_site.uri, site.uri);
        let rewriter = Rewriter::new(&plan, &source_site, &site);
        Relay::new(self, [source, destination], start, rewriter, binder).run().await
    }

    /// Binds as the feed's reader, which fences off earlier sessions: one's late deletion would take the new bindings.
    async fn bind<'a>(
        &self,
        plan: &'a Plan,
        sites: [&'a Site; 2],
        source: &mut Client,
        wanted: &Bindings,
    ) -> Result<Option<Binder<'a>>, SideError> {
        let can_fence = plan.id.kind == Kind::FederatedExchange && source.broker_can(FEEDS_CAPABILITY);
        if can_fence {
            self.attach(source, false).await?;
        }
        let binder = Binder::start(plan, sites, source, wanted).await.at(Side::Source)?;
        if can_fence {
            source.renew_channel().await.at(Side::Source)?;
        }
        Ok(binder)
    }

    async fn connect(&self, side: Side, choice: usize) -> Result<(Client, Site), SideError> {
        let (plan, author) = (&*self.plan, self.plan.parameter.author.as_deref());
        let uri = &plan.uris(side)[choice];
        let own = Name::from_text(&plan.parameter.virtual_host);
        let is_own_end = side == Side::Destination && plan.id.kind != Kind::Shovel;
        let virtual_host = &*if is_own_end { own } else { virtual_host_of(uri, &plan.parameter.component, &own) };
        let (product, capabilities, heartbeat) =
            ("Lockstep", &[FEEDS_CAPABILITY, ORIGINALS_CAPABILITY], HEARTBEAT_SECONDS);
        let greeting = Greeting {
            product,
            connection_name: plan.to_string(),
            capabilities,
            terminus: plan.terminus(side),
            heartbeat,
        };
        let (client, user) = match &uri.address {
            Some(address) => {
                (Client::connect(self.context.connect(address), uri, virtual_host, greeting).await, uri.user())
            }
            None => {
                let dial = std::future::ready(Ok(self.context.connect_as(author)));
                (Client::connect(dial, uri, virtual_host, greeting).await, author.unwrap_or_default().as_bytes())
            }
        };
        let mut client = client.at(side)?;
        let [cluster_id, cluster_name] = ["cluster_id", "cluster_name"].map(|name| client.broker_property(name));
        if cluster_id.is_empty() && client.broker_can(FEEDS_CAPABILITY) {
            return Err(format!("{uri} is still starting")).at(side);
        }
        // The password of `guest` is no secret, and it is let in only because the link connects from this machine.
        let may_be_guest = plan.parameter.is_privileged || author == Some("guest");
        if user == b"guest" && !may_be_guest && cluster_id == self.context.cluster_id().await {
            return Err("only an administrator's link may be guest in its own cluster; use amqp:// with no host")
                .at(side);
        }
        // An attach may declare a queue, so it waits for the check above.
        if client.speaks_amqp10() {
            client.call(&Method::ChannelOpen).await.at(side)?;
        }
        let (uri, virtual_host, user) = (uri.to_string(), virtual_host.into(), user.into());
        Ok((client, Site { uri, cluster_id, cluster_name, virtual_host, user }))
    }

    async fn attach(&self, source: &mut Client, flowing: bool) -> Result<Attached, SideError> {
        let (plan, cluster_id) = (&*self.plan, self.context.cluster_id().await);
        let own = plan.id.subject.as_ref().map_or(plan.id.name.clone(), |(own, _)| format!("{}:{own}", plan.id.name));
        let attach = Method::FeedAttach {
            queue: plan.source.queue.name.clone(),
            feed: name_at_source(plan.id.kind.word(), &cluster_id, &plan.parameter.virtual_host, &own),
            window: plan.pace.prefetch,
            takes: plan.id.kind != Kind::Mirror,
            priority: plan.source.consumer_arguments.get("x-priority").and_then(Value::as_integer).unwrap_or(0),
            quota: plan.source.quota.to_wire(),
            revision: plan.parameter.revision,
            flowing,
        };
        match source.call(&attach).await.at(Side::Source)? {
            Method::FeedAttachOk { feed_id, acknowledged, last, arguments } => {
                Ok(Attached { feed_id, acknowledged, last, arguments })
            }
            other => Err(unexpected(&other)).at(Side::Source),
        }
    }

    async fn resume(&self, [source, destination]: [&mut Client; 2], site: &Site) -> Result<Start, SideError> {
        let flowing = self.plan.id.kind != Kind::FederatedQueue;
        let Attached { feed_id, acknowledged, last, arguments } =
            destination.beside(self.attach(source, flowing)).await?;
        let resume = match &self.plan.target {
            Target::Copy(name) => {
                let queue = Queue { name: name.clone(), arguments: Some(arguments) };
                source.beside(declare(&queue, destination)).await.at(Side::Destination)?;
                let [component, parameter, origin] =
                    [&self.plan.parameter.component, &self.plan.parameter.name, &site.cluster_id]
                        .map(|it| it.as_str().into());
                Method::FeedResumeCopy { feed_id, acknowledged, queue: queue.name, component, parameter, origin }
            }
            _ => Method::FeedResume { feed_id, acknowledged },
        };
        match source.beside(destination.call(&resume)).await.at(Side::Destination)? {
            Method::FeedResumeOk { taken, lost: false } if taken >= acknowledged => {
                if self.plan.id.kind == Kind::Mirror && source.broker_can(FEED_IDS_CAPABILITY) {
                    source.send(&Method::FeedWatchIds);
                }
                Ok(Start { is_feed: true, is_flowing: flowing, acknowledged, taken, last, drain: Drain::No })
            }
            _ => {
                source.call(&Method::FeedRelease).await.at(Side::Source)?;
                Err("the copy lacks what it had been sent, so it is made afresh").at(Side::Destination)
            }
        }
    }

    /// Starts without a feed, when one end is not Lockstep. Nothing is remembered, so unacked messages come again.
    async fn begin_plainly(
        &mut self,
        [source, destination]: [&mut Client; 2],
        mut waiting: u64,
        may_come_back: bool,
    ) -> Result<Start, SideError> {
        if source.broker_can(FEEDS_CAPABILITY) {
            // The destination may have been Lockstep before.
            let Attached { acknowledged, last, .. } = self.attach(source, false).await?;
            // This count has the delayed messages too. It matters only for `queue-length`.
            waiting = last.saturating_sub(acknowledged);
            source.call(&Method::FeedRelease).await.at(Side::Source)?;
            source.renew_channel().await.at(Side::Source)?;
        }
        select_confirms(destination).await?;
        let seems_drained = std::mem::take(&mut self.seems_drained) && waiting == 0;
        let (last, drain) = match self.plan.source.quota {
            Quota::Unlimited => (u64::MAX, Drain::No),
            // A queue to which its messages can find their way back would never be empty.
            Quota::QueueLength if may_come_back && waiting > 0 => (*self.quota_left.get_or_insert(waiting), Drain::No),
            // A busy quorum queue gives its length as 0, so no count is trusted.
            Quota::QueueLength => (u64::MAX, if seems_drained { Drain::Confirming } else { Drain::Consuming }),
            Quota::Count(count) => (*self.quota_left.get_or_insert(count), Drain::No),
        };
        Ok(Start { is_feed: false, is_flowing: false, acknowledged: 0, taken: 0, last, drain })
    }

    /// Reconnects to the destination, for a session without a feed.
    pub async fn reopen_destination(&self) -> Result<Client, SideError> {
        let choice = self.status.lock().choices[Side::Destination as usize];
        let (mut client, _) = self.connect(Side::Destination, choice).await?;
        if let Target::Queue(queue) = &self.plan.target {
            declare(queue, &mut client).await.at(Side::Destination)?;
        }
        select_confirms(&mut client).await.map(|()| client)
    }

    /// Removes what the source keeps for the link, unless the next plan will use it.
    ///
    /// A link that `is_named` has been changed or cannot run, and has not been deleted, so its messages must stay.
    pub async fn clean_up(&self, next: Option<&Plan>, is_named: bool) -> Result<(), SideError> {
        let plan = &*self.plan;
        let has_same_queue = next.is_some_and(|next| next.source.queue.name == plan.source.queue.name);
        let reads_the_same =
            |next: &Plan| next.source_uris == plan.source_uris && next.source.intake == plan.source.intake;
        let has_same_source = has_same_queue && next.is_some_and(reads_the_same);
        let has_same_destination = next.is_some_and(|next| next.destination_uris == plan.destination_uris);
        let has_nothing_there = plan.source.intake.is_none() && self.status.lock().is_exactly_once == Some(false);
        let is_reused = has_same_source && has_same_destination || has_same_queue && plan.id.kind == Kind::Mirror;
        if is_reused || has_nothing_there || plan.source.is_address {
            return Ok(());
        }
        let is_read_on = has_same_queue && next.is_some_and(|next| next.source_uris == plan.source_uris);
        if plan.source.intake.is_some() && is_named && !is_read_on {
            let queue = &plan.source.queue.name;
            tracing::warn!(
                "{plan} leaves the queue '{queue}' at its source; delete that unless the link reads it again"
            );
        }
        let (source, destination) = tokio::join!(biased; self.connect_anywhere(Side::Source), async {
            tokio::time::timeout(std::time::Duration::from_secs(3), self.connect_anywhere(Side::Destination)).await
        });
        let (mut source, mut releases) = (source?, false);
        if source.broker_can(FEEDS_CAPABILITY)
            && source.finds(&plan.source.queue.declaration(true)).await.at(Side::Source)?
        {
            let Attached { feed_id, acknowledged, .. } = self.attach(&mut source, false).await?;
            let mut is_settled = false;
            if let Ok(Ok(mut destination)) = destination
                && destination.broker_can(FEEDS_CAPABILITY)
                && plan.id.kind != Kind::Mirror
                && let Ok(Method::FeedResumeOk { taken, .. }) =
                    destination.call(&Method::FeedResume { feed_id, acknowledged }).await
            {
                source.send(&Method::FeedAck { through: taken });
                is_settled = true;
            }
            // Other URIs may well lead to the same queue, where only the feed keeps messages from coming twice.
            releases = !has_same_queue || is_settled && !has_same_source;
        }
        // This is done as the feed's reader, so that a later link of the same name fences it off.
        let is_deleted = match next {
            Some(next) => intake::change(plan, next, &mut source).await.map(|()| false).at(Side::Source)?,
            None if is_named => intake::unbind(plan, &mut source).await.map(|()| false).at(Side::Source)?,
            None => intake::remove(plan, &mut source).await.at(Side::Source)?,
        };
        if releases && !is_deleted {
            source.call(&Method::FeedRelease).await.at(Side::Source)?;
        }
        match source.close().await {
            // The reader of a queue that is deleted loses its channel.
            Err(Failure::ChannelClosed { code: 404, .. }) if is_deleted => Ok(()),
            closed => closed.at(Side::Source),
        }
    }

    async fn connect_anywhere(&self, side: Side) -> Result<Client, SideError> {
        let count = self.plan.uris(side).len();
        let first = self.status.lock().choices[side as usize];
        let mut connected = self.connect(side, first).await;
        for choice in (first + 1..first + count).map(|choice| choice % count) {
            if connected.is_err() {
                connected = self.connect(side, choice).await;
            }
        }
        connected.map(|(client, _)| client)
    }
}

/// Turns confirms on. Lockstep is told that this is a link, so that no message overtakes one that it refuses.
async fn select_confirms(destination: &mut Client) -> Result<(), SideError> {
    if destination.speaks_amqp10() {
        return Ok(());
    }
    let confirms = match destination.broker_can(FEEDS_CAPABILITY) {
        true => Method::FeedResume { feed_id: FeedId::default(), acknowledged: 0 },
        false => Method::ConfirmSelect { no_wait: false },
    };
    destination.call(&confirms).await.map(drop).at(Side::Destination)
}

/// Declares and binds the source's queue, and returns the number of ready messages.
async fn declare_source(plan: &Plan, client: &mut Client) -> Result<u64, Failure> {
    let waiting = if plan.source.is_address { 0 } else { declare(&plan.source.queue, client).await? };
    intake::prepare(plan, client).await.map(|()| waiting)
}

/// Declares a queue if it is missing, and returns its length. One that exists is used whatever its arguments.
async fn declare(queue: &Queue, client: &mut Client) -> Result<u64, Failure> {
    let answer = match client.call(&queue.declaration(true)).await {
        Err(Failure::ChannelClosed { code: 404, .. }) if queue.arguments.is_some() => {
            client.call(&Method::ChannelOpen).await?;
            client.call(&queue.declaration(false)).await?
        }
        answer => answer?,
    };
    if let Method::QueueDeclareOk { messages, .. } = answer { Ok(messages.into()) } else { Err(unexpected(&answer)) }
}
