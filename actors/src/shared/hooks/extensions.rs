//! What a node's plugins add to what can be defined.

use super::HookQueues;
use super::parameter::{Component, Objection, Parameter};
use lockstep_protocol::log::{ParameterKey, Setting};
use lockstep_protocol::machine::{BUILT_IN_EXCHANGE_TYPES, Metadata};

#[derive(Clone)]
pub struct Extensions {
    /// The built-in ones too.
    pub exchange_types: Vec<String>,
    /// How the keys that plugins read in policies begin.
    pub policy_prefixes: Vec<String>,
    components: Vec<Component>,
}

impl Extensions {
    pub(crate) fn of(hooks: &HookQueues) -> Self {
        let added = hooks.exchange_types.iter().map(|(kind, _)| &**kind);
        let exchange_types = BUILT_IN_EXCHANGE_TYPES.into_iter().chain(added).map(String::from).collect();
        Self { exchange_types, policy_prefixes: hooks.policy_prefixes.clone(), components: hooks.components.clone() }
    }

    /// `None` if no plugin acts on such a parameter.
    pub fn check_parameter(
        &self,
        metadata: &Metadata,
        key: &ParameterKey,
        setting: &Setting,
    ) -> Option<Result<(), Objection>> {
        let parameter = Parameter::of(metadata, key, setting, 0)?;
        let component = self.components.iter().find(|it| it.name == parameter.component)?;
        Some((component.check)(&parameter))
    }
}
