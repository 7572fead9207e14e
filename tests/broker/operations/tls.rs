//! TLS for clients, HTTP and peers.

use super::amqp10::Wire;
use super::printed;
use crate::eventually;
use crate::peer::{Heard, Peer};
use crate::process::{Node, free_address, lockstep};
use crate::raw::{Raw, assert_closes_connection};
use crate::start_up::complaint;
use lockstep_protocol::message::Table;
use lockstep_protocol::wire::amqp091::Method;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::json;
use std::path::PathBuf;
use std::sync::Arc;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

struct Authority(CertifiedIssuer<'static, KeyPair>, tempfile::TempDir);

impl Authority {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = Self(
            CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap(),
            tempfile::tempdir().unwrap(),
        );
        authority.install(&authority);
        std::fs::write(authority.path("ca"), authority.0.pem()).unwrap();
        authority
    }

    fn path(&self, name: &str) -> PathBuf {
        self.1.path().join(name)
    }

    fn issue(&self, name: &str) -> (rcgen::Certificate, KeyPair) {
        let (mut params, key) =
            (CertificateParams::new(["localhost".to_owned()]).unwrap(), KeyPair::generate().unwrap());
        params.distinguished_name.push(DnType::CommonName, name);
        (params.signed_by(&key, &self.0).unwrap(), key)
    }

    /// Replaces the node's certificate among `owner`'s files.
    fn install(&self, owner: &Self) {
        let (certificate, key) = self.issue("node");
        std::fs::write(owner.path("cert"), certificate.pem()).unwrap();
        std::fs::write(owner.path("key"), key.serialize_pem()).unwrap();
    }

    fn flags(&self, more: &[&str]) -> Vec<String> {
        let files = ["cert", "key", "ca"].map(|name| format!("--tls-{name}={}", self.path(name).display()));
        files.into_iter().chain(more.iter().map(|flag| flag.to_string())).collect()
    }

    #[allow(deprecated)]
    async fn connect(
        &self,
        address: &str,
        identity: Option<(rcgen::Certificate, KeyPair)>,
    ) -> std::io::Result<TlsStream<TcpStream>> {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        let config = ClientConfig::builder().with_root_certificates(roots);
        let config = match identity {
            Some((certificate, key)) => config
                .with_client_auth_cert(
                    vec![certificate.der().clone()],
                    PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
                )
                .unwrap(),
            None => config.with_no_client_auth(),
        };
        TlsConnector::from(Arc::new(config))
            .connect("localhost".try_into().unwrap(), TcpStream::connect(address).await?)
            .await
    }
}

async fn start(flags: Vec<String>) -> Node {
    let mut node = Node::new("solo");
    node.flags = flags;
    node.start();
    node.ready().await;
    node
}

#[tokio::test]
async fn a_certificate_logs_its_user_in_and_large_messages_pass() {
    let (authority, address) = (Authority::new(), free_address());
    for (part, user) in [("common-name", "ann"), ("subject", "CN=ann")] {
        let node = start(authority.flags(&["--amqps-addr", &address, "--tls-user-from", part])).await;
        node.call("PUT", &format!("users/{user}"), json!({ "tags": "" })).await;
        node.grant(user, [".*"; 3]).await;
        node.call("PUT", "queues/%2F/q", json!({})).await;
        for (name, words) in [(None, "needs TLS, with a client certificate"), (Some("bob"), "names no user")] {
            let mut raw = Raw::over(authority.connect(&address, name.map(|name| authority.issue(name))).await.unwrap());
            assert_closes_connection(&raw.log_in("EXTERNAL", b"", Table::default()).await, 403, words);
        }
        let mut raw = Raw::over(authority.connect(&address, Some(authority.issue("ann"))).await.unwrap());
        raw.log_in("EXTERNAL", b"", Table::default()).await;
        assert_eq!(raw.tune_and_open(0, "/").await, Method::ConnectionOpenOk);
        raw.ask(1, Method::ChannelOpen).await;
        raw.publish("q", &vec![7; 8 << 20]).await;
        let get = || Method::BasicGet { queue: "q".into(), no_ack: true };
        assert!(matches!(raw.ask(1, get()).await, Method::BasicGetOk { .. }));
        assert_eq!(raw.ask(1, get()).await, Method::BasicGetEmpty);
        assert_eq!(
            node.fetch("connections?columns=user,ssl_protocol").await,
            json!([{ "user": user, "ssl_protocol": "tlsv1.3" }])
        );
    }
}

#[tokio::test]
async fn a_certificate_logs_a_client_of_1_0_in() {
    let (authority, address) = (Authority::new(), free_address());
    let node = start(authority.flags(&["--amqps-addr", &address, "--tls-user-from", "common-name"])).await;
    for (name, answer) in
        [(None, Heard::LoginRefused), (Some("bob"), Heard::LoginRefused), (Some("guest"), Heard::Begun)]
    {
        let socket = authority.connect(&address, name.map(|name| authority.issue(name))).await.unwrap();
        let mut wire = Wire { socket, peer: Peer::new("", 0, 1) };
        assert_eq!(wire.hear().await, answer);
        if answer == Heard::Begun {
            let listed = node.fetch("connections?columns=user,auth_mechanism").await;
            assert_eq!(listed, json!([{ "user": "guest", "auth_mechanism": "EXTERNAL" }]));
        }
    }
}

#[tokio::test]
async fn a_client_without_a_trusted_certificate_can_be_kept_out() {
    let (authority, address) = (Authority::new(), free_address());
    let node = start(authority.flags(&["--amqps-addr", &address, "--tls-require-client-cert"])).await;
    for identity in [None, Some(Authority::new().issue("guest"))] {
        let mut stream = authority.connect(&address, identity).await.unwrap();
        let _ = stream.write_all(b"AMQP\0\0\x09\x01").await;
        assert!(stream.read_u8().await.is_err());
    }
    node.logs("TLS failed").await;
}

#[tokio::test]
async fn https_takes_a_new_certificate_without_a_restart_and_keeps_the_old_one_over_a_broken_one() {
    let (old, new, address) = (Authority::new(), Authority::new(), free_address());
    let node = start(old.flags(&["--https-addr", &address])).await;
    let status = |trusted: &Authority| {
        let mut command = lockstep();
        command
            .args(["status", "--url", &address.replace("127.0.0.1", "https://localhost"), "--ca"])
            .arg(trusted.path("ca"));
        command
    };
    printed(&mut status(&old));
    for (years, status) in [(1, 200), (9000, 503)] {
        let path = format!("health/checks/certificate-expiration/{years}/years");
        assert_eq!(node.call_as(super::ADMIN, "GET", &path, json!(null)).await.0, status);
    }
    assert!(complaint(&mut status(&new)).contains("certificate"));

    std::fs::copy(new.path("key"), old.path("key")).unwrap();
    eventually("a complaint", async || {
        (old.connect(&address, None).await.is_ok() && node.log().contains("does not go with")).then_some(())
    })
    .await;
    new.install(&old);
    eventually("the new certificate", async || new.connect(&address, None).await.ok()).await;
    printed(&mut status(&new));
}

#[tokio::test]
async fn members_speak_tls_and_one_with_a_strange_certificate_stays_out() {
    let (authority, stranger, mut nodes) = (Authority::new(), Authority::new(), Node::members());
    std::fs::copy(authority.path("ca"), stranger.path("ca")).unwrap();
    for (node, files) in nodes.iter_mut().zip([&authority, &authority, &stranger]) {
        node.flags = files.flags(&["--peer-tls"]);
        node.start();
    }
    nodes[0].logs("no connection to node n3: TLS failed").await;
    authority.install(&stranger);
    nodes[0].ready().await.call("PUT", "queues/%2F/q", json!({ "durable": true })).await;
    nodes[2].ready().await.fetch("queues/%2F/q").await;
}

#[tokio::test]
async fn an_embedded_broker_has_tls_and_an_administrator() {
    let authority = Authority::new();
    let builder = lockstep::Broker::builder().amqps_addr("127.0.0.1:0").administrator("root", "sesame");
    assert!(builder.clone().start().await.unwrap_err().to_string().contains("needs a certificate"));
    let broker = builder.tls(lockstep::Tls::new(authority.path("cert"), authority.path("key"))).start().await.unwrap();
    let mut raw = Raw::over(authority.connect(&broker.amqps_addr().unwrap().to_string(), None).await.unwrap());
    assert_eq!(raw.enter_as(b"\0root\0sesame", "/").await, Method::ConnectionOpenOk);
    broker.shutdown().await;
}

#[test]
fn a_certificate_that_the_peers_would_refuse_is_refused_at_the_start() {
    let (authority, [mut node, ..]) = (Authority::new(), Node::members());
    node.flags = authority.flags(&["--peer-tls"]);
    let mut for_servers = CertificateParams::new(["localhost".to_owned()]).unwrap();
    for_servers.extended_key_usages.push(rcgen::ExtendedKeyUsagePurpose::ServerAuth);
    let elsewhere = CertificateParams::new(["elsewhere.example".to_owned()]).unwrap();
    for (params, expected) in [(for_servers, "clientAuth"), (elsewhere, "does not name the host")] {
        let key = KeyPair::generate().unwrap();
        std::fs::write(authority.path("cert"), params.signed_by(&key, &authority.0).unwrap().pem()).unwrap();
        std::fs::write(authority.path("key"), key.serialize_pem()).unwrap();
        let text = complaint(&mut node.command());
        assert!(text.contains(expected), "{text}");
    }
}

#[tokio::test]
async fn a_reload_keeps_the_old_certificate_over_an_unfit_one_and_raises_an_alarm() {
    let (authority, mut node, address) = (Authority::new(), Node::new("n1"), free_address());
    (node.peer_addr, node.flags) = (
        Some(free_address().replace("127.0.0.1", "localhost")),
        authority.flags(&["--peer-tls", "--amqps-addr", &address]),
    );
    node.start();
    let expiry = node.ready().await.fetch("nodes/n1").await["certificate_expiry"].as_u64().unwrap();
    let [mut for_servers, mut expired, elsewhere] =
        ["localhost", "localhost", "elsewhere.example"].map(|host| CertificateParams::new([host.to_owned()]).unwrap());
    for_servers.extended_key_usages.push(rcgen::ExtendedKeyUsagePurpose::ServerAuth);
    expired.not_after = rcgen::date_time_ymd(2020, 1, 1);
    for (params, expected) in
        [(for_servers, "clientAuth"), (elsewhere, "does not name the host"), (expired, "has expired")]
    {
        let key = KeyPair::generate().unwrap();
        std::fs::write(authority.path("cert"), params.signed_by(&key, &authority.0).unwrap().pem()).unwrap();
        std::fs::write(authority.path("key"), key.serialize_pem()).unwrap();
        eventually(expected, async || {
            node.fetch("alarms").await["alarms"][0]["reason"].as_str()?.contains(expected).then_some(())
        })
        .await;
        authority.connect(&address, None).await.unwrap();
    }
    let metrics = node.request("GET", "/metrics", &super::basic(super::ADMIN), b"").await.unwrap().1;
    assert!(
        metrics.contains("resource=\"certificate\"} 1")
            && metrics.contains(&format!("certificate_expiry_seconds {expiry}"))
    );
    authority.install(&authority);
    eventually("the alarm to end", async || (node.fetch("alarms").await["alarms"] == json!([])).then_some(())).await;
}

#[tokio::test]
async fn a_link_speaks_tls_to_a_source_that_it_trusts() {
    let (authority, address) = (Authority::new(), free_address());
    let (source, node) = (start(authority.flags(&["--amqps-addr", &address])).await, start(Vec::new()).await);
    let uri = format!("amqps://{}", address.replace("127.0.0.1", "localhost"));
    let trusting = format!("{uri}?cacertfile={}", authority.path("ca").display());
    for (uri, key, expected) in [(uri, "last_error", "UnknownIssuer"), (trusting, "state", "running")] {
        let value = json!({ "src-uri": uri, "src-queue": "q", "dest-uri": "amqp://", "dest-queue": "q" });
        node.call("PUT", "parameters/shovel/%2F/s", json!({ "value": value })).await;
        eventually(expected, async || node.fetch("links").await[0][key].as_str()?.contains(expected).then_some(()))
            .await;
    }
    assert_eq!(source.fetch("connections").await[0]["ssl"], true);
}
