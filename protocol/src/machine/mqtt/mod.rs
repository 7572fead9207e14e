//! What MQTT keeps beside queues and bindings: its clients' sessions, and the retained messages.

mod retained;
mod sessions;

pub use retained::Retained;
pub use sessions::MqttSessions;
