//! The configuration file, and the log's format.

use super::{printed, variants};
use crate::process::{Node, free_address, lockstep};
use crate::start_up::complaint;
use serde_json::Value;

#[tokio::test]
async fn a_file_sets_what_flags_and_variables_do_not_however_it_was_saved() {
    let (directory, unused) = (tempfile::tempdir().unwrap(), free_address());
    let file = directory.path().join("lockstep.toml");
    std::fs::write(directory.path().join("password"), "sesame").unwrap();
    let text = format!(
        "node = 'other'\nhttp-addr = '{unused}'\nlog_format = ' json '\nmemory_limit = '3GiB'\ndisk_free_limit = 4096\n\
         admin_user = 'root'\nadmin_password_file = 'password'\n"
    );
    for bytes in variants(&text) {
        std::fs::write(&file, bytes).unwrap();
        assert_eq!(printed(lockstep().args(["config", "check"]).arg(&file)), "The configuration is valid.\n");
        let node = Node::alone_with(&["--config", file.to_str().unwrap()]);
        let own = node.ready().await.call_as("root:sesame", "GET", "nodes/solo", Value::Null).await.1;
        assert_eq!([&own["mem_limit"], &own["disk_free_limit"]], [3u64 << 30, 4096]);
        node.logs("serving clients").await;
        assert!(
            node.log()
                .lines()
                .all(|line| serde_json::from_str::<Value>(line).is_ok_and(|it| it["message"].is_string()))
        );
    }
}

#[test]
fn a_wrong_key_or_value_is_named_and_the_right_key_suggested() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (text, cause) in [
        ("amqp_adr = '31337'", r#""amqp_adr" is not a setting; did you mean "amqp_addr"?"#),
        ("cluster_secret = '31337'", r#"did you mean "cluster_secret_file"?"#),
        ("amqp_addr = 31337", r#""amqp_addr": expected HOST:PORT"#),
        ("log_format = '31337'", "expected one of text, json"),
        ("peers = ['31337']", "expected NAME=HOST:PORT"),
        ("node = ['31337']", "it has to be a string"),
        ("node = \u{201c}31337\u{201d}", "a curly quote"),
        ("data-dir = 'a'\ndata_dir = 'b'", "twice"),
        ("peer_tls = true", "needs both --tls-cert and --tls-key"),
        ("[peers]\nlockstep = 'a:1'\nn2 = 'b:1'", "needs a secret"),
        ("definitions = 'missing.json'", "cannot read"),
    ] {
        std::fs::write(&file, text).unwrap();
        let text = complaint(lockstep().args(["config", "check"]).arg(file.path()));
        assert!(text.contains(cause) && !text.contains("31337"), "{text}");
    }
}

#[test]
fn definitions_are_checked_as_far_as_they_can_be_without_a_cluster() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let check = |text: &str| {
        std::fs::write(&file, text).unwrap();
        let mut command = lockstep();
        command.args(["config", "check", "--definitions"]).arg(file.path());
        command
    };
    for (text, cause) in [
        (r#"{"a": 1}"#, "not a definitions file"),
        (r#"{"queues": [{"vhost": "/", "name": "q", "arguments": {"x-message-ttl": "soon"}}]}"#, "queues[0]"),
        (r#"{"policies": [{"vhost": "/", "name": "p", "pattern": "(", "definition": {}}]}"#, "its pattern"),
        (r#"{"parameters": [{"vhost": "/", "component": "shovel", "name": "s", "value": {}}]}"#, "is missing"),
    ] {
        let text = complaint(&mut check(text));
        assert!(text.contains(cause), "{text}");
    }
    let report = printed(&mut check(
        r#"{"users": [{"name": "ann", "tags": "Management,ops"}],
        "policies": [{"vhost": "shop", "name": "p", "pattern": "", "priority": 1.0, "definition": {"max-length": 5.0}}]}"#,
    ));
    let lines = Vec::from_iter(report.lines());
    assert!(
        lines.len() == 3 && lines[0].contains("vhost 'shop'") && lines[1].contains("did you mean 'management'?"),
        "{report}"
    );
}

#[test]
fn rabbitmqs_file_is_imported_however_it_was_saved_and_no_secret_is_shown() {
    use std::os::unix::fs::PermissionsExt;
    let directory = tempfile::tempdir().unwrap();
    let [file, output, secret] = ["rabbitmq.conf", "n.toml", "n.admin_password"].map(|it| directory.path().join(it));
    let import = |bytes: &[u8], flags: &[&str]| {
        std::fs::write(&file, bytes).unwrap();
        let mut command = lockstep();
        command.args(["config", "import"]).arg(&file).arg("--output").arg(&output).args(flags);
        command
    };
    let text =
        "# Ours\nlisteners.tcp.default = 5673\ndefault_user=root\ndefault_pass = '31337#é'\nmqtt.vhost = 31337\n";
    for (bytes, cause) in [
        (&b"default_pass 31337"[..], "line 1: expected KEY = VALUE"),
        (b"\ndefault_pass = '31337", "line 2: the quote is not closed"),
        (b"listeners.tcp.1 = 31337x", "listeners.tcp.1 has to be a port"),
        (b"[{rabbit, [{default_pass, 31337}]}].", "Erlang terms"),
        (b"default_pass = 31337\xe9", "save it as UTF-8"),
        (&[b'#'; (1 << 20) + 1], "larger than the limit"),
    ] {
        let text = complaint(&mut import(bytes, &[]));
        assert!(text.contains(cause) && !text.contains("31337") && !output.exists(), "{text}");
    }
    for bytes in variants(text).into_iter().chain([text.replace('\n', "\r").into()]) {
        let report = printed(&mut import(&bytes, &["--force"]));
        assert!(
            report.contains("Left out: mqtt.vhost (") && report.contains("line 5): MQTT and STOMP have no"),
            "{report}"
        );
        assert!(!report.contains("31337"), "{report}");
        let expected =
            "admin_password_file = \"n.admin_password\"\nadmin_user = \"root\"\namqp_addr = \"0.0.0.0:5673\"\n";
        assert_eq!(std::fs::read_to_string(&output).unwrap(), expected);
        assert_eq!(std::fs::read_to_string(&secret).unwrap(), "31337#é\n");
        assert_eq!(secret.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
    assert_eq!(printed(lockstep().args(["config", "check"]).arg(&output)), "The configuration is valid.\n");
    assert!(complaint(&mut import(text.as_bytes(), &[])).contains("--force"));
    assert!(!printed(&mut import(b"listeners.tcp = none", &["--force"])).contains("Left out"));
    assert_eq!(std::fs::read_to_string(&output).unwrap(), "amqp_addr = \"off\"\n");
}
