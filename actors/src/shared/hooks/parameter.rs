//! A runtime parameter, as a plugin sees it.

use lockstep_protocol::log::{ParameterKey, Setting};
use lockstep_protocol::machine::Metadata;

/// What is set at `/api/parameters/{component}/{vhost}/{name}`. It is replicated.
#[derive(Clone, PartialEq)]
#[non_exhaustive]
pub struct Parameter {
    /// Where it was set.
    pub virtual_host: String,
    /// Its kind.
    pub component: String,
    /// Unique among those of its component in its virtual host.
    pub name: String,
    /// Its value.
    pub json: String,
    /// The user who set it. Absent if a node was started with it.
    pub author: Option<String>,
    /// Whether that is an administrator, or absent.
    pub is_privileged: bool,
    /// It is new whenever the value or the author has changed.
    pub revision: u64,
    /// Nothing is to act on it until an operator resumes it. A parameter is paused when it is restored from a backup.
    pub is_paused: bool,
    /// It was set in Lockstep 0.1.0, and so should go on meaning what it meant there.
    pub is_of_first_release: bool,
}

/// Why a [`Parameter`] cannot be acted on. The text is shown to users, so it must hold no secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Objection {
    /// It is wrong. It is refused, and so is a definitions file that has it.
    #[error("{0}")]
    Invalid(String),
    /// It asks for something that the plugin lacks. It is refused, but from a definitions file it is kept and listed.
    #[error("{0}")]
    Unsupported(String),
}

#[derive(Clone)]
pub(crate) struct Component {
    pub plugin: &'static str,
    pub name: String,
    pub check: fn(&Parameter) -> Result<(), Objection>,
}

impl Parameter {
    /// `None` for a global one.
    pub(crate) fn of(metadata: &Metadata, key: &ParameterKey, setting: &Setting, revision: u64) -> Option<Self> {
        let ParameterKey::OfHost { virtual_host, component, name } = key else { return None };
        let is_administrator = |user| metadata.users.get(user).is_some_and(|it| it.account.has_tag("administrator"));
        Some(Self {
            virtual_host: virtual_host.to_text(),
            component: component.to_text(),
            name: name.to_text(),
            json: setting.json.clone(),
            author: setting.author.as_ref().map(|author| author.to_text()),
            is_privileged: setting.author.as_ref().is_none_or(is_administrator),
            revision,
            is_paused: metadata.paused.contains(key),
            is_of_first_release: metadata.is_of_version_1(revision),
        })
    }
}

/// The value may hold a password.
impl std::fmt::Debug for Parameter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { component, name, .. } = self;
        f.debug_struct("Parameter").field("component", component).field("name", name).finish_non_exhaustive()
    }
}
