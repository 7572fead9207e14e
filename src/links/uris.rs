//! The URIs in a link's parameter, and the default virtual host of a URI that names none.

use super::{SHOVEL, UPSTREAM};
use crate::client::Uri;
use lockstep_protocol::Name;
use serde_json::Value;

pub(crate) fn uris_in(value: &mut Value) -> impl Iterator<Item = &mut Value> {
    let given = value.as_object_mut().into_iter().flatten().filter(|(key, _)| key.ends_with("uri"));
    given.flat_map(|(_, uris)| match uris {
        Value::Array(list) => list.iter_mut(),
        one => std::slice::from_mut(one).iter_mut(),
    })
}

/// Returns the virtual host that a URI leads to, for a link set in `own`. Shovels and federation follow RabbitMQ.
pub(crate) fn virtual_host_of(uri: &Uri, component: &str, own: &Name) -> Name {
    match (&uri.virtual_host, component) {
        (Some(name), _) => name[..].into(),
        (None, SHOVEL) => "/".into(),
        (None, UPSTREAM) => own.clone(),
        (None, _) => in_first_release(uri, own),
    }
}

fn in_first_release(uri: &Uri, own: &Name) -> Name {
    if uri.address.is_some() { "/".into() } else { own.clone() }
}

/// Rewrites a value from Lockstep 0.1.0 to name its virtual hosts wherever the default has changed since.
pub(crate) fn with_ends_of_first_release(json: &str, component: &str, own: &Name) -> String {
    let Ok(mut value) = serde_json::from_str::<Value>(json) else { return json.into() };
    name_virtual_hosts(&mut value, |uri| {
        Some(in_first_release(uri, own)).filter(|then| *then != virtual_host_of(uri, component, own))
    });
    value.to_string()
}

/// Adds the virtual host that `choose` returns, if any, to each URI that names none.
pub(crate) fn name_virtual_hosts(value: &mut Value, choose: impl Fn(&Uri) -> Option<Name>) {
    set_virtual_hosts(value, |uri| choose(uri).filter(|_| uri.virtual_host.is_none()));
}

/// Has the ends of a link that are in its own virtual host follow that virtual host to a new name.
pub(crate) fn rename_own_ends(value: &mut Value, component: &str, own: &Name, new: &Name) {
    let is_own = |uri: &Uri| uri.address.is_none() && virtual_host_of(uri, component, own) == *own;
    set_virtual_hosts(value, |uri| is_own(uri).then(|| new.clone()));
}

fn set_virtual_hosts(value: &mut Value, choose: impl Fn(&Uri) -> Option<Name>) {
    for given in uris_in(value) {
        if let Some(text) = given.as_str()
            && let Some(name) = Uri::parse(text).ok().and_then(|uri| choose(&uri))
        {
            *given = Uri::text_with_virtual_host(text, &name).into();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn what_the_first_release_stored_keeps_its_ends() {
        let upgraded = |component, value: Value| -> Value {
            serde_json::from_str(&with_ends_of_first_release(&value.to_string(), component, &"a b".into())).unwrap()
        };
        let shovel = json!({ "src-uri": ["amqp://u:p@far", "amqp:///other"], "dest-uri": "amqp://?heartbeat=3" });
        let expected = json!({ "src-uri": shovel["src-uri"], "dest-uri": "amqp:///a%20b?heartbeat=3" });
        assert_eq!(upgraded(SHOVEL, shovel), expected);
        let upstream = json!({ "uri": ["amqp://u:p@far/", "amqp://"] });
        assert_eq!(upgraded(UPSTREAM, upstream), json!({ "uri": ["amqp://u:p@far/%2F", "amqp://"] }));
    }

    #[test]
    fn only_the_ends_in_a_links_own_virtual_host_follow_it_to_a_new_name() {
        for (own, uri, renamed) in [
            ("shop", "amqp:///shop?heartbeat=3", "amqp:///drill?heartbeat=3"),
            ("shop", "amqp://", "amqp://"),
            ("shop", "amqp://far/shop", "amqp://far/shop"),
            ("/", "amqp://", "amqp:///drill"),
            ("/", "amqp:///%2f", "amqp:///drill"),
        ] {
            let mut shovel = json!({ "src-uri": uri, "dest-uri": [uri] });
            rename_own_ends(&mut shovel, SHOVEL, &own.into(), &"drill".into());
            assert_eq!(shovel, json!({ "src-uri": renamed, "dest-uri": [renamed] }));
        }
    }
}
