//! Translating the settings of the first user and of the auth back ends.

use super::conf::Conf;
use super::draft::Draft;

const CACHE_MILLIS_DEFAULT: u32 = 15_000;

type Section = fn(&mut Conf, &mut Draft) -> Result<(), String>;

pub(super) fn translate(conf: &mut Conf, draft: &mut Draft) -> Result<(), String> {
    first_user(conf, draft);
    let backends = backends(conf, draft)?;
    let sections: [(&str, Section); 3] = [("oauth2", oauth2), ("ldap", ldap), ("http", http)];
    for (name, section) in sections {
        match backends.iter().any(|backend| backend.starts_with(name)) {
            true => section(conf, draft)?,
            false => {
                conf.leave_under(&format!("auth_{name}"), "no auth_backends key that was taken names this back end")
            }
        }
    }
    if backends.iter().any(|backend| backend == "ldap") {
        draft
            .to_do
            .push("write [[ldap.groups]], which give LDAP users their tags and permissions; until then they have none");
    }
    draft.set_list(&["auth_backends"], backends);
    Ok(())
}

fn first_user(conf: &mut Conf, draft: &mut Draft) {
    let user = conf.peek("default_user").or((!conf.has("default_user")).then_some("guest")).map(String::from);
    if user.is_some() && conf.peek("default_pass").is_some_and(|password| !["guest", ""].contains(&password)) {
        conf.take("default_user");
        draft.set(&["admin_user"], user);
        draft.set_secret(&["admin_password_file"], conf.take("default_pass"));
    } else if conf.has("default_user") || conf.has("default_pass") {
        for key in ["default_user", "default_pass"] {
            conf.leave(key, "the first user needs both a name and a password that is not the well-known one");
        }
        draft.to_do.push(
            "set admin_user and admin_password_file; otherwise the first user is guest, on the loopback interface only",
        );
    }
}

fn backends(conf: &mut Conf, draft: &mut Draft) -> Result<Vec<String>, String> {
    let mut places =
        Vec::from_iter(conf.under("auth_backends").iter().filter_map(|it| Some(it.split('.').next()?.to_owned())));
    places.dedup();
    let mut backends = Vec::new();
    for key in places.iter().map(|place| format!("auth_backends.{place}")) {
        let mut halves = halves_of(conf, &key);
        if halves.iter().any(|half| half == "cache") {
            let cached = halves_of(conf, "auth_cache.cached_backend");
            halves
                .iter_mut()
                .zip(cached)
                .filter(|(half, _)| *half == "cache")
                .for_each(|(half, cached)| *half = cached);
            let millis = conf.take_as("auth_cache.cache_ttl", "a number of milliseconds", |it| it.parse().ok())?;
            draft.set(&["auth_cache_ttl"], Some(millis.unwrap_or(CACHE_MILLIS_DEFAULT) / 1000));
        }
        let backend = match halves.each_ref().map(String::as_str) {
            [name @ ("internal" | "oauth2" | "ldap" | "http"), other] if name == other => name.to_owned(),
            [name @ ("ldap" | "http"), "internal"] => format!("{name}+internal"),
            _ => {
                let reason = "Lockstep has internal, oauth2, ldap and http, and only ldap or http goes with internal permissions";
                conf.leave(&key, reason);
                conf.leave_under(&key, reason);
                draft.to_do.push("check auth_backends, which lacks a back end; without the key, internal users log in");
                continue;
            }
        };
        backends.extend(Some(backend).filter(|backend| !backends.contains(backend)));
    }
    Ok(backends)
}

/// Takes the back ends that authenticate and that authorise. One that is not named is like the other.
fn halves_of(conf: &mut Conf, key: &str) -> [String; 2] {
    let [both, authn, authz] = ["", ".authn", ".authz"].map(|suffix| conf.take(&format!("{key}{suffix}")));
    let authn = authn.or(both.clone());
    [authn.clone(), authz.or(both).or(authn)].map(|name| {
        match name.unwrap_or_default().trim_start_matches("rabbit_auth_backend_") {
            "oauth" => "oauth2".into(),
            name => name.into(),
        }
    })
}

fn oauth2(conf: &mut Conf, draft: &mut Draft) -> Result<(), String> {
    let words = |text: String| Vec::from_iter(text.split_whitespace().map(String::from));
    for key in ["resource_server_id", "scope_prefix"] {
        draft.set(&["oauth2", key], conf.take(&format!("auth_oauth2.{key}")));
    }
    draft.set(&["oauth2", "verify_aud"], conf.take_flag("auth_oauth2.verify_aud")?);
    draft.set(&["oauth2", "additional_scopes_key"], conf.take("auth_oauth2.additional_scopes_key").map(words));
    draft.set_list(&["oauth2", "preferred_username_claims"], conf.take_list("auth_oauth2.preferred_username_claims"));
    for name in conf.under("auth_oauth2.scope_aliases") {
        let key = format!("auth_oauth2.scope_aliases.{name}");
        let (alias, key) = match key.strip_suffix(".alias") {
            Some(start) if conf.has(&format!("{start}.scope")) => (conf.take(&key), format!("{start}.scope")),
            _ if name.replace("\\.", "").contains('.') => continue,
            _ => (Some(name.replace("\\.", ".")), key),
        };
        if let Some(alias) = alias {
            draft.set(&["oauth2", "scope_aliases", &alias], conf.take(&key));
        }
    }

    let provider = conf.take("auth_oauth2.default_oauth_provider");
    let provider = provider.map_or("auth_oauth2".into(), |name| format!("auth_oauth2.oauth_providers.{name}"));
    let of_provider = |key: &str| format!("{provider}.{key}");
    for (key, setting) in [("issuer", "issuer"), ("default_key", "default_key"), ("https.cacertfile", "ca")] {
        draft.set(&["oauth2", setting], conf.take(&of_provider(key)));
    }
    draft.set(&["oauth2", "jwks_uri"], conf.take_first(&[&of_provider("jwks_uri"), &of_provider("jwks_url")]));
    draft.set_list(&["oauth2", "algorithms"], conf.take_list(&of_provider("algorithms")));
    for id in conf.under(&of_provider("signing_keys")) {
        let file = conf.take(&of_provider(&format!("signing_keys.{id}")));
        draft.set(&["oauth2", "signing_keys", &id.replace("\\.", ".")], file);
    }

    if conf.take_flag("management.oauth_enabled")? == Some(true) {
        let issuer = conf.take("management.oauth_provider_url");
        match (draft.table.get("oauth2").is_some_and(|it| it.get("issuer").is_some()), issuer) {
            (false, None) => draft.to_do.push("set issuer in [oauth2], which the page's login needs"),
            (false, issuer) => draft.set(&["oauth2", "issuer"], issuer),
            (true, _) => {}
        }
        draft.set(&["oauth2", "client_id"], conf.take("management.oauth_client_id"));
        draft.set(&["oauth2", "login_scopes"], conf.take("management.oauth_scopes"));
        draft.set_secret(&["oauth2", "client_secret_file"], conf.take("management.oauth_client_secret"));
    }
    Ok(())
}

fn ldap(conf: &mut Conf, draft: &mut Draft) -> Result<(), String> {
    let scheme = if conf.take_flag("auth_ldap.use_ssl")? == Some(true) { "ldaps" } else { "ldap" };
    let port = conf.take_port("auth_ldap.port")?.unwrap_or(389);
    let url = |host: String| match host.contains(':') {
        true => format!("{scheme}://[{host}]:{port}"),
        false => format!("{scheme}://{host}:{port}"),
    };
    draft.set_list(&["ldap", "servers"], conf.take_list("auth_ldap.servers").into_iter().map(url).collect());
    let starts_tls = conf.take_flag("auth_ldap.use_starttls")?;
    if scheme == "ldap" && starts_tls.is_none() {
        draft.to_do.push("check that the LDAP servers offer StartTLS, or else set starttls = false in [ldap]");
    }
    draft.set(&["ldap", "starttls"], starts_tls);
    if conf.peek("auth_ldap.group_lookup_base").is_some_and(|base| base != "none") {
        draft.to_do.push("set nested_groups = true in [ldap] if your queries use in_group_nested");
    }
    draft.set(&["ldap", "ca"], conf.take("auth_ldap.ssl_options.cacertfile"));
    for key in ["dn_lookup_base", "dn_lookup_attribute", "group_lookup_base"] {
        draft.set(&["ldap", key], conf.take(&format!("auth_ldap.{key}")).filter(|value| value != "none"));
    }
    let dn = conf.take_first(&["auth_ldap.dn_lookup_bind.user_dn", "auth_ldap.other_bind.user_dn"]);
    let patterns = ["auth_ldap.user_bind_pattern", "auth_ldap.user_dn_pattern"];
    for key in patterns {
        if conf.peek(key).is_some_and(|pattern| pattern.replace("${username}", "").contains("${")) {
            conf.leave(key, "the only variable in a pattern is ${username}");
            draft.to_do.push("write user_dn_pattern in [ldap] with ${username} alone");
        }
    }
    let is_default = dn.is_none() && !patterns.iter().any(|key| conf.has(key));
    draft.set(&["ldap", "user_dn_pattern"], conf.take_first(&patterns).or(is_default.then(|| "${username}".into())));
    draft.set(&["ldap", "bind_dn"], dn);
    let password = conf.take_first(&["auth_ldap.dn_lookup_bind.password", "auth_ldap.other_bind.password"]);
    draft.set_secret(&["ldap", "bind_password_file"], password);
    Ok(())
}

fn http(conf: &mut Conf, draft: &mut Draft) -> Result<(), String> {
    for key in ["user_path", "vhost_path", "resource_path", "topic_path"] {
        draft.set(&["auth_http", key], conf.take(&format!("auth_http.{key}")));
    }
    let known = |value: &str| ["get", "post"].into_iter().find(|method| value.eq_ignore_ascii_case(method));
    let method = conf.take_as("auth_http.http_method", "get or post", known)?;
    draft.set(&["auth_http", "http_method"], method.or(Some("get")));
    draft.set(&["auth_http", "ca"], conf.take("auth_http.ssl_options.cacertfile"));
    Ok(())
}
