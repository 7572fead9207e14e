//! Runtime parameters, by which operators give a plugin its work while the cluster runs.

use super::Context;
use crate::shared::context::Directory;
use crate::shared::hooks::Parameter;
use lockstep_protocol::Name;
use lockstep_protocol::log::{MetadataCommand, ParameterKey};

impl Context {
    /// The parameters of this plugin's [components](super::Hooks::parameters) in all virtual hosts, once they are not `known`.
    pub async fn parameters(&self, known: &[Parameter]) -> Vec<Parameter> {
        let (node, mut seen) = (&self.opener.context, None);
        let is_own = |parameter: &Parameter| {
            node.plugins.hooks.components.iter().any(|it| it.plugin == self.name && it.name == parameter.component)
        };
        loop {
            let is_new = |metadata: &_| seen.as_ref().is_none_or(|seen| !std::sync::Arc::ptr_eq(seen, metadata));
            let metadata = node.directory.wait(|directory: &Directory| directory.metadata.clone().filter(is_new)).await;
            let all = metadata.parameters.iter();
            let all = all.filter_map(|(key, (setting, revision))| Parameter::of(&metadata, key, setting, *revision));
            let found: Vec<_> = all.filter(is_own).collect();
            if found != known {
                return found;
            }
            seen = Some(metadata);
        }
    }

    /// Deletes the parameter from the cluster, unless it has been changed since it was read.
    pub async fn delete_parameter(&self, Parameter { virtual_host, component, name, revision, .. }: &Parameter) {
        let [virtual_host, component, name] = [virtual_host, component, name].map(|text| Name::from_text(text));
        let (node, key) = (&self.opener.context, ParameterKey::OfHost { virtual_host, component, name });
        node.register(&[MetadataCommand::Withdraw { key, revision: *revision }]).await;
    }
}
