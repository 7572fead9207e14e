//! RabbitMQ's grammar of scopes: `PREFIXtag:TAG` and `PREFIXPERMISSION:VHOST/NAME[/KEY]`, in which `*` matches anything.

use super::Config;
use lockstep_protocol::peer::{Right, Scope};
use percent_encoding::percent_decode_str;
use serde_json::Value;
use std::collections::BTreeSet;

/// RabbitMQ has the same limit.
const SCOPES_MAX: usize = 2048;

/// Returns the tags and the permissions that a token's claims give. A scope that cannot be read gives nothing.
pub(super) fn of(claims: &Value, config: &Config) -> Result<(Vec<String>, Vec<Scope>), String> {
    let (id, mut all) = (&config.resource_server_id, BTreeSet::new());
    // The second is where Keycloak puts them.
    for path in ["scope", "authorization.permissions.scopes"]
        .into_iter()
        .chain(config.additional_scopes_key.iter().map(String::as_str))
    {
        for value in claims.get(path).map_or_else(|| at_path(claims, path), |value| vec![value]) {
            match value.get(id) {
                Some(own) => all.extend(words(own).map(|scope| format!("{id}.{scope}"))),
                None => all.extend(words(value).map(String::from)),
            }
        }
    }
    let aliased =
        all.iter().filter_map(|scope| config.scope_aliases.get(scope)).flat_map(|scopes| scopes.split_whitespace());
    let prefix = config.scope_prefix.clone().unwrap_or_else(|| format!("{id}."));
    let own = BTreeSet::from_iter(
        all.iter().map(String::as_str).chain(aliased).filter_map(|scope| scope.strip_prefix(&prefix)),
    );
    if own.len() > SCOPES_MAX {
        return Err(format!("it has more than the limit of {SCOPES_MAX} scopes"));
    }
    let tags = own.iter().filter_map(|scope| scope.strip_prefix("tag:")).map(String::from);
    Ok((tags.collect(), own.iter().filter_map(|scope| permission(scope, claims)).collect()))
}

/// The values at a path of keys with dots between them. A list on the way stands for each of its items.
fn at_path<'a>(claims: &'a Value, path: &str) -> Vec<&'a Value> {
    let items = |value: &'a Value| value.as_array().map_or(std::slice::from_ref(value), |items| items);
    path.split('.')
        .fold(vec![claims], |found, key| found.into_iter().flat_map(items).filter_map(|it| it.get(key)).collect())
}

fn words(value: &Value) -> impl Iterator<Item = &str> {
    let listed = value.as_array().into_iter().flatten().filter_map(Value::as_str);
    value.as_str().into_iter().flat_map(str::split_whitespace).chain(listed)
}

fn permission(scope: &str, claims: &Value) -> Option<Scope> {
    let (right, resource) = match scope.split_once(':')? {
        ("configure", resource) => (Right::Configure, resource),
        ("write", resource) => (Right::Write, resource),
        ("read", resource) => (Right::Read, resource),
        _ => return None,
    };
    let mut patterns = resource.split('/').map(|wildcard| pattern(wildcard, claims));
    let (virtual_host, name, routing_key) = (patterns.next()??, patterns.next()??, patterns.next());
    let routing_key = if let Some(pattern) = routing_key { Some(pattern?) } else { None };
    let virtual_host = virtual_host.replace("{vhost}", ".*").as_str().into();
    patterns.next().is_none().then_some(Scope { right, virtual_host, name, routing_key })
}

/// Turns a wildcard into a regular expression. `{CLAIM}` stands for a claim's text, and `{vhost}` is filled in later.
fn pattern(mut wildcard: &str, claims: &Value) -> Option<String> {
    if wildcard == "*" {
        return Some(".*".into());
    }
    let literal = |text: &str| {
        Vec::from_iter(text.split('*').map(|part| regex::escape(&percent_decode_str(part).decode_utf8_lossy())))
            .join(".*")
    };
    let mut pattern = String::from("(?s)^");
    while let Some((before, (variable, rest))) =
        wildcard.split_once('{').and_then(|(before, it)| Some((before, it.split_once('}')?)))
    {
        let value = if variable == "vhost" { "{vhost}".into() } else { regex::escape(claims[variable].as_str()?) };
        (pattern, wildcard) = (pattern + &literal(before) + &value, rest);
    }
    Some(pattern + &literal(wildcard) + "$")
}

#[cfg(test)]
mod tests {
    use super::*;
    use lockstep_protocol::log::Pattern;
    use serde_json::json;

    #[test]
    fn scopes_come_from_every_place_that_rabbitmq_looks_in() {
        let config = json!({
            "resource_server_id": "mq",
            "additional_scopes_key": ["realm.roles", "https://example.test/roles"],
            "scope_aliases": { "admin": "mq.tag:aliased mq.read:*/*" },
        });
        let claims = json!({
            "scope": "mq.tag:plain other.tag:foreign tag:bare",
            "realm": [{ "roles": ["admin"] }],
            "https://example.test/roles": { "mq": ["tag:mapped"], "other": ["tag:foreign"] },
            "authorization": { "permissions": [{ "scopes": ["mq.tag:keycloak", "mq.write:too/many/parts/here"] }] },
        });
        let (tags, scopes) = of(&claims, &serde_json::from_value(config).unwrap()).unwrap();
        assert_eq!((tags.join(" "), scopes.len()), ("aliased keycloak mapped plain".into(), 1));
    }

    #[test]
    fn only_a_star_in_the_scope_itself_is_a_wildcard() {
        let claims = json!({ "sub": "a*.{vhost}" });
        let matches = |wildcard, name: &str| {
            Pattern::filled(&pattern(wildcard, &claims).unwrap(), "", "v").matches(name.as_bytes())
        };
        assert!(matches("a.*", "a.b\nc") && !matches("a.*", "axb") && !matches("b", "abc"));
        assert!(matches("%2F%2A", "/*") && !matches("%2F%2A", "/x"));
        assert!(matches("{vhost}-{sub}-*", "v-a*.{vhost}-x") && !matches("{sub}", "ab.v"));
        assert_eq!(pattern("{absent}", &claims), None);
    }
}
