//! AMQP URIs. One holds a password, so no complaint quotes it.

use percent_encoding::percent_decode_str;

#[derive(Clone)]
pub(super) struct Uri {
    pub address: String,
    pub user: Vec<u8>,
    pub password: Vec<u8>,
    pub virtual_host: Vec<u8>,
}

impl Uri {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let rest =
            text.trim().strip_prefix("amqp://").ok_or("a URI has to begin with amqp://; TLS is not supported")?;
        let rest = rest.split_once('?').map_or(rest, |(rest, _)| rest);
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (credentials, host) = authority.rsplit_once('@').unwrap_or(("guest:guest", authority));
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        let (host, port) = host.rsplit_once(':').filter(|_| !host.ends_with(']')).unwrap_or((host, "5672"));
        let port: u16 = port.parse().ok().filter(|_| !path.contains('@')).ok_or(
            "a URI has the form amqp://USER:PASSWORD@HOST:PORT/VHOST, with any / ? or @ in its parts percent-encoded",
        )?;
        let decode = |text| percent_decode_str(text).collect();
        Ok(Self {
            address: format!("{}:{port}", if host.is_empty() { "localhost" } else { host }),
            user: decode(user),
            password: decode(password),
            virtual_host: decode(if path.is_empty() { "/" } else { path }),
        })
    }
}
