//! What operators do to a connection: change its rights, and look at it.

use super::Connection;
use super::link::Stage;
use super::session::{Link, Role, Session};
use crate::mailboxes::Description;
use crate::ports::Need;
use crate::replica::{Majority, NO_MAJORITY};
use lockstep_protocol::amqp10::{Condition, Failure};
use lockstep_protocol::peer::{ConnectionReport, LinkReport, SessionReport};

impl Connection {
    /// The channel looks at the consumers, and each publish is checked as it comes.
    pub(super) fn review(&mut self) -> Result<(), Failure> {
        if *self.shared.client.replica.majority.lock() == Majority::Lost {
            return Err(Condition::CONNECTION_FORCED.because(NO_MAJORITY));
        }
        self.shared.client.renew_rights().map_err(|cause| Condition::UNAUTHORIZED_ACCESS.because(cause))?;
        let Some(rights) = self.shared.client.rights() else { return Ok(()) };
        self.dispatch();
        self.shared.requests.channel.review();
        for link in self.sessions.values().flat_map(|session| session.links.values()) {
            if let Role::Outbound(outbound) = &link.role
                && let Some(browsing) = &outbound.browsing
            {
                rights.check(&Need::to_consume(&browsing.queue))?;
            }
        }
        self.shared.publishing_rights = Some(rights).filter(|rights| !rights.may_publish_anything());
        Ok(())
    }

    pub(super) fn describe(&self, with_channels: bool) -> Description {
        let sessions = || self.sessions.values().filter(|session| session.stage == Stage::Open);
        let report = ConnectionReport {
            facts: *self.shared.facts.clone(),
            is_blocked: self.shared.is_blocked || *self.shared.client.replica.majority.lock() != Majority::Present,
            bytes_received: self.incoming.total_bytes,
            bytes_sent: self.shared.outgoing.total_bytes,
            channel_count: sessions().count() as u64,
            channels: Vec::new(),
            sessions: sessions().filter(|_| with_channels).map(describe_session).collect(),
        };
        (report, with_channels.then(|| self.shared.requests.channel.describe()).into_iter().collect())
    }
}

fn describe_session(session: &Session) -> SessionReport {
    let describe = |(handle, link): (&u32, &Link)| {
        let (is_incoming, delivery_count, credit) = match &link.role {
            Role::Inbound(inbound) => (true, inbound.delivery_count, inbound.credit),
            Role::Outbound(outbound) => (false, outbound.delivery_count as u32, outbound.credit()),
        };
        LinkReport {
            handle: *handle,
            name: link.name.clone(),
            is_incoming,
            address: link.address.clone(),
            delivery_count,
            credit,
        }
    };
    SessionReport {
        channel: session.channel,
        remote_incoming_window: session.remote_window,
        unsettled: session.unsettled.len() as u64,
        links: session.links.iter().filter(|(_, link)| link.stage == Stage::Open).map(describe).collect(),
    }
}
