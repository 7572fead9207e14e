//! What the API checks and hides of a link's parameter.

use super::Reply;
use super::call::Call;
use super::problem::Problem;
use crate::client::Uri;
use crate::links::{SHOVEL, uris_in, virtual_host_of};
use lockstep_protocol::log::{ParameterKey, Setting};
use serde_json::Value;

pub(super) fn hide_login(uri: &mut Value) {
    *uri = uri.as_str().and_then(|text| Uri::parse(text).ok()).map_or("(hidden)".into(), |uri| uri.to_string().into());
}

/// Checks that the author may enter the link's local virtual hosts, so that they learn of a refusal at once.
pub(super) async fn check_local_ends(call: &Call, key: &ParameterKey, setting: &Setting) -> Reply<()> {
    let (ParameterKey::OfHost { virtual_host: own, component, .. }, Ok(mut value)) =
        (key, serde_json::from_str(&setting.json))
    else {
        return Ok(());
    };
    let uris = uris_in(&mut value).filter_map(|uri| Uri::parse(uri.as_str()?).ok()).filter(|uri| uri.address.is_none());
    let mut hosts: Vec<_> = uris.map(|uri| virtual_host_of(&uri, &component.to_text(), own)).collect();
    hosts.extend((**component != *SHOVEL.as_bytes()).then(|| own.clone()));
    for host in hosts.iter().filter(|_| crate::links::COMPONENTS.contains(&&*component.to_text())) {
        if call.metadata.group_of(host).is_none() {
            return Err(Problem::invalid(format!("a URI names vhost '{host}', which does not exist")));
        }
        call.enter(host).await?;
    }
    Ok(())
}
