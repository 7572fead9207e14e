//! Any record that concerns MQTT.

use super::dice::Dice;
use crate::log::*;
use crate::message::{Message, Past, Properties, Property, Table};
use crate::topic::{RETAIN_HEADER, TOPIC_EXCHANGE, session_queue};

impl Dice<'_> {
    pub fn put_mqtt_record(&mut self, out: &mut Vec<u8>) {
        let (client, id) = (self.name(), self.number() as u16);
        let filter = self.pick(&["a", "#", "+/b", "$share/g/a", "$share/g/#", "", "$share/"]).into();
        let command = match self.below(16) {
            0..3 => {
                let (is_clean, expiry, may_replace) = (self.flag(), self.seconds(), self.flag());
                MqttCommand::Connect { client, user: self.pick(&["u", "u", "v"]).into(), is_clean, expiry, may_replace }
            }
            3..6 => MqttCommand::Subscribe {
                client,
                filter,
                options: Default::default(),
                queues_max: self.maybe(Self::number),
            },
            6 => MqttCommand::Unsubscribe(filter),
            7 => MqttCommand::Replay { filter, from: self.name() },
            8 => MqttCommand::Disconnect { keeps_will: self.flag(), expiry: self.maybe(Self::seconds) },
            9 if self.flag() => MqttCommand::Released(id),
            9 => MqttCommand::Completed(id),
            10 => {
                let name = session_queue(&client);
                return put_command(out, ChannelCommand::DeleteQueue { name, if_unused: false, if_empty: false });
            }
            11..13 => return self.put_retained(out),
            _ => {
                let (mut records, delay) = (Vec::new(), self.seconds());
                let first = [MqttCommand::Will { delay }, MqttCommand::Received(id), MqttCommand::Releasing(id)];
                put_command(&mut records, ChannelCommand::from(first[self.below(3)].clone()));
                self.put_retained(&mut records);
                return put_transaction(out, &records);
            }
        };
        put_command(out, ChannelCommand::from(command));
    }

    fn seconds(&mut self) -> u32 {
        self.pick(&[0, 0, 1, NEVER_EXPIRES - 1, NEVER_EXPIRES])
    }

    fn put_retained(&mut self, out: &mut Vec<u8>) {
        let (headers, expiration) = (Table::default().with_bool(RETAIN_HEADER, true), self.number().to_string());
        let properties = Properties::default()
            .with(Property::Headers, Some(headers.view().as_bytes()))
            .with(Property::Expiration, self.one_in(3).then_some(expiration.as_bytes()));
        let (exchange, routing_key, body) =
            (TOPIC_EXCHANGE.as_bytes(), self.key().as_bytes(), &b"body"[..self.below(5)]);
        let properties = &properties.to_bytes();
        put_publish(out, false, &Message { past: Past::None, exchange, routing_key, properties, body, original: None });
    }
}
