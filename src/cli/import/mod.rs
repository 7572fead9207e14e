//! `lockstep config import`: from `rabbitmq.conf` to the configuration file. It prints keys, and never a value.

mod conf;
mod draft;
mod logins;
mod node;
mod reasons;

use super::{CliError, admin::save};
use conf::Conf;
use draft::Draft;
use std::io::Write;
use std::path::PathBuf;

const FILE_BYTES_MAX: usize = 1 << 20;

#[derive(clap::Args)]
pub(super) struct ImportOptions {
    /// rabbitmq.conf, followed by any files of conf.d. A later key overrides an earlier one
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The file to write. Secrets go into files of their own beside it
    #[arg(long, short, value_name = "FILE", default_value = "lockstep.toml")]
    output: PathBuf,
    /// Replace the files that exist
    #[arg(long)]
    force: bool,
}

pub(super) fn run(ImportOptions { files, output, force }: ImportOptions) -> Result<(), CliError> {
    let mut conf = Conf::default();
    for path in &files {
        conf.add(&path.display().to_string(), &crate::text::read(path, FILE_BYTES_MAX)?)?;
    }
    let draft = translate(&mut conf, &output.file_stem().unwrap_or_default().to_string_lossy())?;
    let header = String::from_iter(draft.to_do.iter().map(|line| format!("# To do: {line}\n")));
    let secrets = draft.secrets.iter().map(|(name, secret)| (output.with_file_name(name), format!("{secret}\n")));
    let written = Vec::from_iter(secrets.chain([(output.clone(), format!("{header}{}", draft.table))]));
    if let Some((path, _)) = written.iter().find(|(path, _)| !force && path.symlink_metadata().is_ok()) {
        return Err(format!("{} exists; choose another --output, or replace it with --force", path.display()).into());
    }
    for (path, text) in &written {
        save(path, |file| Ok(file.write_all(text.as_bytes())?))?;
    }
    let (left_out, mut out) = (conf.left_out(reasons::reason), std::io::stdout().lock());
    left_out.iter().try_for_each(|line| writeln!(out, "Left out: {line}"))?;
    draft.to_do.iter().try_for_each(|line| writeln!(out, "To do: {line}"))?;
    let names = Vec::from_iter(written.iter().rev().map(|(path, _)| path.display().to_string())).join(", ");
    Ok(writeln!(out, "Wrote {names}. Keys taken: {}; left out: {}.", conf.used(), left_out.len())?)
}

fn translate(conf: &mut Conf, stem: &str) -> Result<Draft, String> {
    let mut draft = Draft::new(stem);
    node::translate(conf, &mut draft)?;
    logins::translate(conf, &mut draft)?;
    draft.to_do.dedup();
    Ok(draft)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the draft, which has to hold `expected` and nothing else, and the keys that were left out.
    #[track_caller]
    fn imported(text: &str, expected: &str) -> (Draft, Vec<String>) {
        let mut conf = Conf::default();
        conf.add("f", text).unwrap();
        let draft = translate(&mut conf, "x").unwrap();
        assert_eq!(draft.table.to_string().parse::<toml::Table>().unwrap(), expected.parse().unwrap());
        (draft, conf.left_out(reasons::reason).iter().map(|line| line.split(' ').next().unwrap().into()).collect())
    }

    #[test]
    fn listeners_sizes_and_peers_keep_their_meaning() {
        let text = "listeners.tcp.10 = 1\nlisteners.tcp.2 = ::1:5673\nlisteners.ssl.default = 5671 # usual
            management.tcp.ip = 10.0.0.1\nssl_options.certfile = c\nssl_options.keyfile = k\nssl_options.verify = verify_peer
            management.ssl.certfile = other\nmax_message_size = 536870912\ndisk_free_limit.absolute = 2GB
            vm_memory_high_watermark.absolute = 2G\nlog.file.level = warning\nproxy_protocol = true\ndefault_pass = $(PASS)
            cluster_formation.classic_config.nodes.1 = a@h\ncluster_formation.classic_config.nodes.2 = b@h";
        let expected = "amqp_addr = '[::1]:5673'\namqps_addr = '0.0.0.0:5671'\nhttp_addr = '10.0.0.1:15672'\ntls_cert = 'c'
            tls_key = 'k'\ntls_require_client_cert = true\ntls_user_from = 'subject'\nmax_message_size = 134217728
            disk_free_limit = 2000000000\nmemory_limit = 2147483648\nlog = 'warn'\npeers = { 'a@h' = 'h:7672', 'b@h' = 'h:7673' }";
        let (draft, left_out) = imported(text, expected);
        assert_eq!(left_out, ["listeners.tcp.10", "management.ssl.certfile", "proxy_protocol", "default_pass"]);
        assert!(draft.to_do.iter().any(|line| line.contains("proxy_from")));
    }

    #[test]
    fn the_back_ends_keep_their_order_and_their_secrets_go_to_files() {
        let text = r"auth_backends.10 = internal
            auth_backends.1 = rabbit_auth_backend_oauth2
            auth_backends.2 = cache
            auth_backends.3.authn = http
            auth_backends.3.authz = internal
            auth_backends.4.authn = internal
            auth_backends.4.authz = ldap
            auth_cache.cached_backend = ldap
            auth_cache.cache_ttl = 60000
            auth_oauth2.resource_server_id = mq
            auth_oauth2.issuer = https://idp
            auth_oauth2.jwks_url = https://idp/keys
            auth_oauth2.https.cacertfile = idp.pem
            auth_oauth2.algorithms.1 = RS256
            auth_oauth2.scope_prefix = ''
            auth_oauth2.additional_scopes_key = roles extra
            auth_oauth2.preferred_username_claims.1 = email
            auth_oauth2.verify_aud = false
            auth_oauth2.default_key = k.1
            auth_oauth2.signing_keys.k\.1 = k.pem
            auth_oauth2.scope_aliases.admin = tag:administrator read:*/*
            auth_oauth2.scope_aliases.1.alias = api://dev
            auth_oauth2.scope_aliases.1.scope = read:dev/*
            management.oauth_enabled = true
            management.oauth_client_id = page
            management.oauth_client_secret = 'a#b'
            management.oauth_scopes = openid profile
            auth_ldap.servers.1 = dc1
            auth_ldap.port = 636
            auth_ldap.use_ssl = true
            auth_ldap.user_dn_pattern = cn=${username},dc=x
            auth_ldap.dn_lookup_base = dc=x
            auth_ldap.dn_lookup_attribute = uid
            auth_ldap.dn_lookup_bind.user_dn = cn=mq
            auth_ldap.dn_lookup_bind.password = sesame
            auth_ldap.queries.tags = '''
                [{administrator, {constant, false}}]
            '''
            auth_http.user_path = https://auth/user";
        let expected = "auth_backends = ['oauth2', 'ldap', 'http+internal', 'internal']
            auth_cache_ttl = 60
            auth_http = { user_path = 'https://auth/user', http_method = 'get' }
            [oauth2]
            resource_server_id = 'mq'
            issuer = 'https://idp'
            jwks_uri = 'https://idp/keys'
            ca = 'idp.pem'
            algorithms = ['RS256']
            scope_prefix = ''
            additional_scopes_key = ['roles', 'extra']
            preferred_username_claims = ['email']
            verify_aud = false
            default_key = 'k.1'
            signing_keys = { 'k.1' = 'k.pem' }
            scope_aliases = { admin = 'tag:administrator read:*/*', 'api://dev' = 'read:dev/*' }
            client_id = 'page'
            client_secret_file = 'x.oauth2_client_secret'
            login_scopes = 'openid profile'
            [ldap]
            servers = ['ldaps://dc1:636']
            user_dn_pattern = 'cn=${username},dc=x'
            dn_lookup_base = 'dc=x'
            dn_lookup_attribute = 'uid'
            bind_dn = 'cn=mq'
            bind_password_file = 'x.ldap_bind_password'";
        let (draft, left_out) = imported(text, expected);
        assert_eq!(left_out, ["auth_backends.4.authn", "auth_backends.4.authz", "auth_ldap.queries.tags"]);
        assert_eq!(Vec::from_iter(draft.secrets.iter().map(|(_, secret)| secret)), ["a#b", "sesame"]);
        assert!(draft.to_do.iter().any(|line| line.contains("[[ldap.groups]]")));
    }
}
