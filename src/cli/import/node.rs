//! Translating the settings of the node itself: listeners, TLS, limits, the log and the cluster.

use super::conf::Conf;
use super::draft::Draft;
use lockstep_protocol::limits::MESSAGE_BYTES_MAX;
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

/// RabbitMQ listens on every interface unless it is given an address.
const EVERYWHERE: IpAddr = IpAddr::V4(std::net::Ipv4Addr::UNSPECIFIED);
const PEER_PORT: u32 = 7672;

pub(super) fn translate(conf: &mut Conf, draft: &mut Draft) -> Result<(), String> {
    listeners(conf, draft)?;
    tls(conf, draft)?;
    limits(conf, draft)?;
    log(conf, draft)?;
    peers(conf, draft);
    draft.set(&["product_name"], conf.take("product.name"));
    let definitions = conf.take_first(&["load_definitions", "definitions.local.path", "management.load_definitions"]);
    if definitions.as_ref().is_some_and(|path| std::path::Path::new(path).is_dir()) {
        draft.to_do.push("`definitions` names a directory, and Lockstep reads one file; export them into one");
    }
    draft.set(&["definitions"], definitions);
    if conf.peek("definitions.import_backend") == Some("local_filesystem") {
        conf.take("definitions.import_backend");
    }
    if conf.take_flag("proxy_protocol")? == Some(true) {
        conf.leave("proxy_protocol", "Lockstep takes PROXY headers only from the proxies that it is told of");
        draft.to_do.push("list your proxies' addresses, as in proxy_from = [\"10.0.0.0/8\"]");
    }
    Ok(())
}

fn listeners(conf: &mut Conf, draft: &mut Draft) -> Result<(), String> {
    let listener = |value: &str| {
        let (ip, port) = value.rsplit_once(':').unwrap_or(("0.0.0.0", value));
        let (ip, port) = (ip.trim_matches(['[', ']']), port.parse::<u16>().ok().filter(|_| !ip.is_empty())?);
        Some(if ip.contains(':') { format!("[{ip}]:{port}") } else { format!("{ip}:{port}") })
    };
    for (prefix, setting) in [
        ("listeners.tcp", "amqp_addr"),
        ("listeners.ssl", "amqps_addr"),
        ("stream.listeners.tcp", "stream_addr"),
        ("stream.listeners.ssl", "stream_tls_addr"),
        ("mqtt.listeners.tcp", "mqtt_addr"),
        ("mqtt.listeners.ssl", "mqtt_tls_addr"),
        ("stomp.listeners.tcp", "stomp_addr"),
        ("stomp.listeners.ssl", "stomp_tls_addr"),
    ] {
        for key in conf.under(prefix).iter().map(|name| format!("{prefix}.{name}")) {
            match draft.has(setting) {
                true => conf.leave(&key, "Lockstep has one listener of each kind, and an earlier key gave it"),
                false => draft.set(&[setting], conf.take_as(&key, "a port, or ADDRESS:PORT", listener)?),
            }
        }
    }
    if conf.peek("listeners.tcp").is_some_and(|value| value == "none") {
        draft.set(&["amqp_addr"], conf.take("listeners.tcp").map(|_| "off".to_owned()));
    }
    for absent in ["listeners.ssl", "stream.listeners.tcp", "stream.listeners.ssl"] {
        conf.take(absent);
    }
    draft.set(&["stream_advertised_host"], conf.take_first(&["stream.advertised_host", "stream.advertised_tls_host"]));
    draft.set(&["stream_advertised_port"], conf.take_port("stream.advertised_port")?.map(i64::from));
    draft.set(&["stream_tls_advertised_port"], conf.take_port("stream.advertised_tls_port")?.map(i64::from));
    let is_old_secure = conf.take_flag("management.listener.ssl")? == Some(true);
    for (prefix, setting, usual_port) in [
        ("management.tcp", "http_addr", 15672),
        ("management.ssl", "https_addr", 15671),
        ("management.listener", if is_old_secure { "https_addr" } else { "http_addr" }, 15672),
        ("prometheus.tcp", "metrics_addr", 15692),
        ("web_mqtt.tcp", "web_mqtt_addr", 15675),
        ("web_mqtt.ssl", "web_mqtt_tls_addr", 15676),
        ("web_stomp.tcp", "web_stomp_addr", 15674),
        ("web_stomp.ssl", "web_stomp_tls_addr", 15673),
    ] {
        let wants_login = setting == "metrics_addr" && conf.peek("prometheus.authentication.enabled") == Some("true");
        if draft.has(setting) || wants_login {
            continue;
        }
        let ip = conf.take_as(&format!("{prefix}.ip"), "an IP address", |value| value.parse::<IpAddr>().ok())?;
        let port = conf.take_port(&format!("{prefix}.port"))?;
        let address = SocketAddr::new(ip.unwrap_or(EVERYWHERE), port.unwrap_or(usual_port));
        draft.set(&[setting], (ip.is_some() || port.is_some()).then(|| address.to_string()));
    }
    if !draft.has("amqp_addr") && !conf.has("listeners.tcp") {
        draft.to_do.push(
            "set amqp_addr = \"0.0.0.0:5672\" for clients on other machines; the default is the loopback interface",
        );
    }
    Ok(())
}

fn tls(conf: &mut Conf, draft: &mut Draft) -> Result<(), String> {
    let has_twin =
        ["stream", "mqtt", "web_mqtt", "stomp", "web_stomp"].iter().any(|it| draft.has(&format!("{it}_tls_addr")));
    if !has_twin && !draft.has("amqps_addr") && !draft.has("https_addr") {
        conf.leave_under("ssl_options", "no listener uses TLS");
        return Ok(());
    }
    let prefixes = ["ssl_options", "management.ssl", "management.listener.ssl_opts"];
    for (name, setting) in [("certfile", "tls_cert"), ("keyfile", "tls_key"), ("cacertfile", "tls_ca")] {
        let keys = prefixes.map(|prefix| format!("{prefix}.{name}"));
        draft.set(&[setting], conf.take_first(&keys.each_ref().map(String::as_str)));
    }
    if !draft.has("tls_cert") || !draft.has("tls_key") {
        draft.to_do.push("set tls_cert and tls_key, which the TLS listeners need");
    }
    for key in prefixes.map(|prefix| format!("{prefix}.password")) {
        if conf.has(&key) {
            conf.leave(&key, "Lockstep reads only an unencrypted key");
            draft.to_do.push("decrypt the key with `openssl pkey`, and name the result in tls_key");
        }
    }
    let verifies = conf.take("ssl_options.verify").is_some_and(|value| value == "verify_peer");
    // Since Erlang/OTP 26, a server that verifies its clients requires a certificate unless it is told otherwise.
    let requires = conf.take_flag("ssl_options.fail_if_no_peer_cert")?.unwrap_or(true);
    draft.set(&["tls_require_client_cert"], (verifies && requires).then_some(true));
    let part = match conf.take("ssl_cert_login_from").as_deref() {
        Some("common_name") => "common-name",
        None | Some("distinguished_name") => "subject",
        Some(_) => {
            conf.leave("ssl_cert_login_from", "a user is named by the subject or the common name, and by nothing else");
            draft.to_do.push("choose tls_user_from, and name the users with certificates to match");
            "subject"
        }
    };
    draft.set(&["tls_user_from"], draft.has("amqps_addr").then_some(part));
    Ok(())
}

fn limits(conf: &mut Conf, draft: &mut Draft) -> Result<(), String> {
    let mut take_size = |key| conf.take_as(key, "a size, such as 512MiB or 2GB", size);
    let message_bytes = take_size("max_message_size")?;
    if message_bytes.is_some_and(|bytes| bytes > MESSAGE_BYTES_MAX as i64) {
        draft.to_do.push("check that no message is larger than 128 MiB, to which max_message_size was lowered");
    }
    draft.set(&["max_message_size"], message_bytes.map(|bytes| bytes.min(MESSAGE_BYTES_MAX as i64)));
    draft.set(&["disk_free_limit"], take_size("disk_free_limit.absolute")?);
    draft.set(&["memory_limit"], take_size("vm_memory_high_watermark.absolute")?);
    Ok(())
}

/// Reads one of RabbitMQ's sizes, in which a lone `k`, `M` or `G` is a power of 1,024.
fn size(value: &str) -> Option<i64> {
    let unit = if value.ends_with(['k', 'K', 'M', 'G', 'T']) { "i" } else { "" };
    parse_size::parse_size(format!("{value}{unit}")).ok()?.try_into().ok()
}

fn log(conf: &mut Conf, draft: &mut Draft) -> Result<(), String> {
    let level = |value: &str| match value {
        "debug" => Some("debug"),
        "info" | "notice" => Some("info"),
        "warning" => Some("warn"),
        "error" | "critical" | "alert" | "emergency" | "none" => Some("error"),
        _ => None,
    };
    for key in ["log.console.level", "log.file.level", "log.default.level"] {
        if !draft.has("log") {
            draft.set(&["log"], conf.take_as(key, "a level, such as info", level)?);
        }
    }
    let formatter = conf.take_first(&["log.console.formatter", "log.file.formatter"]);
    draft.set(&["log_format"], formatter.filter(|value| value == "json"));
    Ok(())
}

/// Names the peers after RabbitMQ's nodes. Those on one host get consecutive ports.
fn peers(conf: &mut Conf, draft: &mut Draft) {
    let (prefix, mut ports) = ("cluster_formation.classic_config.nodes", BTreeMap::new());
    for node in conf.take_list(prefix) {
        let host = node.rsplit('@').next().unwrap_or_default().to_owned();
        let port = ports.entry(host.clone()).and_modify(|port| *port += 1).or_insert(PEER_PORT);
        draft.set(&["peers", &node], Some(format!("{host}:{port}")));
    }
    if draft.has("peers") {
        conf.take("cluster_formation.peer_discovery_backend");
        draft.to_do.push("on each node, set `node` to its name in [peers], and give all the same cluster_secret_file");
    } else if conf.has("cluster_formation.peer_discovery_backend") {
        draft.to_do.push("for a cluster, list its nodes in [peers], and set `node` and cluster_secret_file");
    }
}
