//! MQTT's sessions by client id, and when each next needs attention.

use crate::checkpoint::{HostRecord, MqttSession};
use crate::command::NEVER_EXPIRES;
use crate::machine::collections::{SharedMap, SharedSet};
use crate::message::MessageRef;
use crate::{LogTime, Name};
use std::sync::Arc;

#[derive(Clone, Debug, Default)]
pub struct MqttSessions {
    all: SharedMap<Name, Arc<MqttSession>>,
    deadlines: SharedSet<(LogTime, Name)>,
}

impl MqttSession {
    fn after(&self, seconds: u32) -> LogTime {
        let is_running = self.owner.is_none() && seconds != NEVER_EXPIRES;
        if is_running { self.disconnected_at.plus(1000 * u64::from(seconds)) } else { LogTime::NEVER }
    }

    pub fn ends(&self) -> LogTime {
        self.after(self.expiry)
    }

    /// A will waits for its delay, but no longer than its session lasts.
    pub fn will_is_due(&self) -> LogTime {
        self.will.map_or(LogTime::NEVER, |(_, delay)| self.after(delay.min(self.expiry)))
    }

    fn deadline(&self) -> Option<LogTime> {
        Some(self.ends().min(self.will_is_due())).filter(|time| *time != LogTime::NEVER)
    }
}

impl MqttSessions {
    pub fn count(&self) -> usize {
        self.all.len()
    }

    pub fn get(&self, client: &[u8]) -> Option<&MqttSession> {
        self.all.get(client).map(|session| &**session)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Name, &MqttSession)> {
        self.all.iter().map(|(client, session)| (client, &**session))
    }

    pub(in crate::machine) fn insert(&mut self, client: Name, session: MqttSession) {
        self.remove(&client);
        self.deadlines.extend(session.deadline().map(|time| (time, client.clone())));
        self.all.insert(client, session.into());
    }

    pub(in crate::machine) fn remove(&mut self, client: &Name) -> Option<Arc<MqttSession>> {
        let session = self.all.remove(client)?;
        if let Some(time) = session.deadline() {
            self.deadlines.remove(&(time, client.clone()));
        }
        Some(session)
    }

    pub(in crate::machine) fn change<T>(
        &mut self,
        client: &Name,
        change: impl FnOnce(&mut MqttSession) -> T,
    ) -> Option<T> {
        let session = Arc::make_mut(self.all.get_mut(client)?);
        if let Some(time) = session.deadline() {
            self.deadlines.remove(&(time, client.clone()));
        }
        let result = change(session);
        self.deadlines.extend(session.deadline().map(|time| (time, client.clone())));
        Some(result)
    }

    /// The session whose will or whose end comes first, and when that is.
    pub(in crate::machine) fn next_due(&self) -> Option<&(LogTime, Name)> {
        self.deadlines.keys().next()
    }

    pub(in crate::machine) fn wills(&self) -> impl Iterator<Item = MessageRef> {
        self.all.values().filter_map(|session| Some(session.will?.0))
    }

    pub(in crate::machine) fn drop_lost_wills(&mut self, is_lost: impl Fn(MessageRef) -> bool) {
        for (client, _) in self.clone().iter().filter(|(_, it)| it.will.is_some_and(|(will, _)| is_lost(will))) {
            self.change(client, |session| session.will = None);
        }
    }

    pub(in crate::machine) fn save(&self, out: &mut dyn FnMut(HostRecord)) {
        for (client, session) in self.iter() {
            out(HostRecord::MqttSession { client: client.clone(), session: session.clone() });
        }
    }
}
