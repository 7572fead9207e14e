//! The listeners for MQTT, STOMP and AMQP over WebSocket, each of which is a cargo feature.

use crate::{Broker, Builder, listen};
use std::net::SocketAddr;

macro_rules! listeners {
    ($(#[cfg($features:meta)] $method:ident $protocol:ident $clients:literal;)*) => {$(
        #[cfg($features)]
        impl Builder {
            #[doc = concat!("Listens for ", $clients, " at `HOST:PORT`.")]
            pub fn $method(mut self, address: impl Into<String>) -> Self {
                self.addresses.insert(listen::$protocol, address.into());
                self
            }
        }

        #[cfg($features)]
        impl Broker {
            #[doc = concat!("Where it listens for ", $clients, ", if it does.")]
            pub fn $method(&self) -> Option<SocketAddr> {
                self.address_of(listen::$protocol)
            }
        }
    )*};
}

listeners! {
    #[cfg(feature = "mqtt")] mqtt_addr MQTT "MQTT clients";
    #[cfg(feature = "mqtt")] web_mqtt_addr WEB_MQTT "MQTT clients over WebSocket";
    #[cfg(all(feature = "mqtt", feature = "tls"))] mqtt_tls_addr MQTT_TLS "MQTT clients over TLS";
    #[cfg(all(feature = "mqtt", feature = "tls"))] web_mqtt_tls_addr WEB_MQTT_TLS "MQTT clients over WebSocket and TLS";
    #[cfg(feature = "stomp")] stomp_addr STOMP "STOMP clients";
    #[cfg(feature = "stomp")] web_stomp_addr WEB_STOMP "STOMP clients over WebSocket";
    #[cfg(all(feature = "stomp", feature = "tls"))] stomp_tls_addr STOMP_TLS "STOMP clients over TLS";
    #[cfg(all(feature = "stomp", feature = "tls"))] web_stomp_tls_addr WEB_STOMP_TLS "STOMP clients over WebSocket and TLS";
    #[cfg(feature = "web-amqp")] web_amqp_addr WEB_AMQP "AMQP 1.0 clients over WebSocket";
    #[cfg(all(feature = "web-amqp", feature = "tls"))] web_amqp_tls_addr WEB_AMQP_TLS "AMQP 1.0 clients over WebSocket and TLS";
}

impl Builder {
    /// Lets the pages of this origin, such as `https://shop.example`, open a WebSocket. `*` is any origin.
    ///
    /// A page from the host that it connects to needs no such leave.
    pub fn web_origin(mut self, origin: impl Into<String>) -> Self {
        self.settings.web_origins.push(origin.into());
        self
    }
}
