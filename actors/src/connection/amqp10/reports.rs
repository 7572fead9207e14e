//! A session and its links, as the management API shows them.

use super::link::Stage;
use super::session::{Link, Role, Session};
use lockstep_protocol::peer::{LinkReport, SessionReport};

pub(super) fn describe_session(session: &Session) -> SessionReport {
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
