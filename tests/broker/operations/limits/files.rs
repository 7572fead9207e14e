use super::CAPS;
use crate::process::{Node, lockstep};

fn complaint(flags: &[&str]) -> String {
    let mut node = Node::new("n0");
    (node.caps, node.flags) = (CAPS, flags.iter().map(|flag| flag.to_string()).collect());
    let output = node.command().env("LOCKSTEP_CLUSTER_SECRET", "").output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{flags:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_file_is_read_up_to_its_limit_and_an_endless_one_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let path = |name: &str| directory.path().join(name).display().to_string();
    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let (key, empty, full) = (path("key"), path("empty"), path("full"));
    std::fs::write(&key, identity.signing_key.serialize_pem()).and(std::fs::write(&empty, "")).unwrap();
    let cases: [(&[&str], &str, usize); _] = [
        (&["--config"], "", 16 << 20),
        (&["--definitions"], r#"{"users": []}"#, 128 << 20),
        (&["--admin-user", "admin", "--admin-password-file"], "a password", 64 << 10),
        (&["--tls-key", &key, "--amqps-addr", "127.0.0.1:0", "--tls-cert"], &identity.cert.pem(), 4 << 20),
    ];
    for (flags, start, limit) in cases {
        std::fs::write(&full, start.to_owned() + &"\n".repeat(limit - start.len())).unwrap();
        let arguments = if flags == ["--config"] { vec![&*full] } else { [&[&*empty], flags, &[&full]].concat() };
        super::super::printed(lockstep().args(["config", "check"]).args(arguments));
        let complaint = complaint(&[flags, &["/dev/zero"]].concat());
        assert!(complaint.contains(&format!("limit of {limit} bytes")), "{complaint}");
    }
}

#[test]
fn a_setting_past_its_limit_keeps_the_node_from_starting() {
    let check = |flag: &str, value: &str| {
        let mut command = lockstep();
        command.env("LOCKSTEP_CLUSTER_SECRET", "a secret for tests").env("LOCKSTEP_NODE", "n0");
        let output = command.args(["config", "check", "/dev/null", flag, value]).output().unwrap();
        if output.status.success() { Ok(()) } else { Err(String::from_utf8(output.stderr).unwrap()) }
    };
    let peers = |count| Vec::from_iter((0..count).map(|it| format!("n{it}=127.0.0.1:{}", 7000 + it))).join(",");
    for (flag, most, far_more, word) in [
        ("--peers", peers(15), peers(1000), "15"),
        ("--node", "n".repeat(128), "n".repeat(10_000), "128"),
        ("--max-message-size", "128MiB".into(), "1TiB".into(), "134217728"),
        ("--node-timeout", "86400".into(), "99999999".into(), "86400"),
    ] {
        check(flag, &most).unwrap();
        let complaint = check(flag, &far_more).unwrap_err();
        assert!(complaint.contains(word), "{complaint}");
    }
}
