//! Binaries with plugins of their own: `examples/custom.rs` with its configuration file, and a plugin's policy keys.

use crate::process::{GUEST, Node, example};
use crate::start_up::complaint;
use std::fs;

const CONFIG: &str = "[plugins.tokens]\nby_user = { ann = \"pässword\" }\n";
const ANN: &str = "YW5uOnDDpHNzd29yZA==";
const ANN_WRONG: &str = "YW5uOm5v";

fn configured(contents: impl AsRef<[u8]>) -> Node {
    let mut node = Node::new("solo");
    node.program = example("custom");
    let path = node.data_dir().with_file_name("lockstep.toml");
    fs::write(&path, contents).unwrap();
    node.flags = vec!["--config".into(), path.to_str().unwrap().into()];
    node
}

#[tokio::test]
async fn its_plugin_gets_its_section_however_the_file_was_saved() {
    let marked = format!("\u{feff}{}", CONFIG.replace('\n', " \r\n"));
    for contents in [
        CONFIG.into(),
        marked.clone().into_bytes(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect::<Vec<_>>(),
    ] {
        let mut node = configured(contents);
        node.start();
        node.logs("serving clients").await;
        for (credentials, status) in [(ANN, 404), (ANN_WRONG, 401)] {
            assert_eq!(node.http_get("/api/queues/%2F/q", credentials).await.unwrap().0, status);
        }
        assert_eq!(node.http("PUT", "/api/vhosts/hers", ANN).await.unwrap().0, 401);
    }
}

#[test]
fn a_wrong_file_is_refused_with_the_place_and_without_the_value() {
    for (contents, expected) in [
        (&b""[..], "[plugins.tokens]: missing field `by_user`"),
        (b"[plugins.tokens]\nby_usr = { ann = '31337' }", "unknown key \"by_usr\""),
        (b"[plugins.tokens]\nby_user = { ann = 31337 }", "\"by_user.ann\" has to be a string"),
        (b"[plugins.tokens]\nby_user = { ann = '31337 }", "line 2 is not valid TOML"),
        (b"[plugins.token]", "there is no plugin \"token\"; this binary has tokens"),
        (b"[plugin.tokens]", "\"plugin\" is not a setting"),
        (b"# \xe4", "save it as UTF-8"),
        (b"#\0\n\0", "is not valid TOML"),
    ] {
        let node = configured(contents);
        let text = complaint(&mut node.command());
        assert!(text.contains("lockstep.toml") && text.contains(expected) && !text.contains("31337"), "{text}");
        assert!(!node.data_dir().exists());
    }
}

#[tokio::test]
async fn a_policy_may_have_the_keys_that_a_plugin_declares() {
    let mut node = Node::new("solo");
    node.program = example("next-version");
    node.start();
    node.logs("serving clients").await;
    let login = format!("Authorization: Basic {GUEST}\r\n");
    for (key, status) in [("audit-level", 201), ("audti-level", 400)] {
        let policy = serde_json::json!({ "pattern": "", "definition": { key: 1 } }).to_string();
        let answer = node.request("PUT", "/api/policies/%2F/p", &login, policy.as_bytes()).await.unwrap();
        assert_eq!(answer.0, status, "{}", answer.1);
    }
}
