//! The records of MQTT's sessions and retained messages.

use crate::command::SessionState;
use crate::message::MessageRef;
use crate::{ChannelKey, LogTime, Name};
use rkyv::{Archive, Deserialize, Serialize};

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default)]
pub struct MqttSession {
    pub user: Name,
    /// The channel of the client's connection, while it has one.
    pub owner: Option<ChannelKey>,
    pub disconnected_at: LogTime,
    /// For how many seconds the session outlasts its connection.
    pub expiry: u32,
    /// The will, with its delay in seconds.
    pub will: Option<(MessageRef, u32)>,
    pub state: SessionState,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug)]
pub struct RetainedMessage {
    pub message: MessageRef,
    pub body_len: u32,
    pub expires: LogTime,
}
