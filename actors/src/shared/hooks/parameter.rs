//! A runtime parameter, as a plugin sees it.

use lockstep_protocol::log::{ParameterKey, Setting};
use lockstep_protocol::machine::Metadata;

/// A runtime parameter, as it is set at `/api/parameters/{component}/{vhost}/{name}`. It is replicated.
#[derive(Clone, PartialEq)]
#[non_exhaustive]
pub struct Parameter {
    /// The virtual host in which the parameter was set.
    pub virtual_host: String,
    /// The kind of parameter, such as `shovel`.
    pub component: String,
    /// The name, which is unique within the component and the virtual host.
    pub name: String,
    /// The value, as JSON.
    pub json: String,
    /// The user who set the parameter. There is none if a node was started with it.
    pub author: Option<String>,
    /// Whether the author is an administrator, or there is no author.
    pub is_privileged: bool,
    /// A number that changes whenever the value or the author does.
    pub revision: u64,
    /// Whether to leave the parameter alone until an operator resumes it. One restored from a backup begins paused.
    pub is_paused: bool,
    /// Whether the parameter was set in Lockstep 0.1.0, and so should go on meaning what it meant there.
    pub is_of_first_release: bool,
}

/// Why a [`Parameter`] cannot be acted on. The text is shown to users, so it must hold no secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Objection {
    /// The parameter is wrong. It is refused, and so is a definitions file that has it.
    #[error("{0}")]
    Invalid(String),
    /// The plugin lacks what the parameter asks for. It is refused, but from a definitions file it is kept and listed.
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
    /// Returns `None` for a global parameter.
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

/// Leaves out the value, which may hold a password.
impl std::fmt::Debug for Parameter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { component, name, .. } = self;
        f.debug_struct("Parameter").field("component", component).field("name", name).finish_non_exhaustive()
    }
}
