//! Where a logged-in user's rights come from. This travels with a client that another node serves.

use crate::log::Pattern;
use rkyv::{Archive, Deserialize, Serialize};

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub enum Authority {
    /// The client is the broker itself, or a plugin let it in. Only plugins restrict it.
    #[default]
    Plugins,
    /// The user is one of the broker's own, and has what it has been granted.
    Internal,
    Backend(Box<External>),
}

/// What an authentication back end has said of a user.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct External {
    pub backend: String,
    pub tags: Vec<String>,
    /// All that the user may do. Without them, the back end is asked about each access.
    pub scopes: Option<Vec<Scope>>,
    /// When the login ends, in milliseconds since 1970.
    pub expires: Option<u64>,
}

/// One permission. In the patterns for names and keys, `{username}` and `{vhost}` stand for those names.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Scope {
    pub right: Right,
    pub virtual_host: Pattern,
    pub name: String,
    pub routing_key: Option<String>,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub enum Right {
    Configure,
    Write,
    Read,
}

impl Authority {
    /// Whether a back end has to be asked about each access.
    pub fn asks_backend(&self) -> bool {
        self.external().is_some_and(|external| external.scopes.is_none())
    }
    pub fn external(&self) -> Option<&External> {
        if let Self::Backend(external) = self { Some(external) } else { None }
    }
}
