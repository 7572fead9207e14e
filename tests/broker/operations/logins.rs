//! Passwords, and guessing them.

use super::{basic, ready_cluster, ready_node};
use crate::client::refusal;
use crate::process::{Node, files_under};
use serde_json::{Value, json};

#[tokio::test]
async fn a_password_is_kept_only_as_a_slow_hash_and_outlives_the_loss_of_its_node() {
    let [mut first, mut second, third] = ready_cluster().await;
    first.call("PUT", "users/ann", json!({ "password": "open-sesame", "tags": "management" })).await;
    first.grant("ann", [".*"; 3]).await;
    let shown = second.fetch("users/ann").await;
    assert_eq!(
        [&shown["hashing_algorithm"], &shown["password_hash"]],
        ["lockstep_password_hashing_argon2", "(hidden)"]
    );
    second.call("PUT", "users/ann", shown).await;
    first.kill();
    second.restart();
    second.ready().await.log_in("ann:open-sesame").await.unwrap();

    third.ready().await.call("PUT", "users/ann", json!({ "password": "barley" })).await;
    assert_eq!(refusal(second.log_in("ann:open-sesame").await).0, 403);
    assert_eq!(second.call_as("ann:barley", "GET", "whoami", Value::Null).await.1["tags"], json!(["management"]));
    let stored = files_under(&second.data_dir()).into_iter().flat_map(std::fs::read).flatten().collect::<Vec<_>>();
    assert!(!(String::from_utf8_lossy(&stored).into_owned() + &second.log()).contains("open-sesame"));
}

#[tokio::test]
async fn each_of_rabbitmqs_hashes_logs_in() {
    let node = ready_node().await;
    for (algorithm, hash) in [
        ("sha256", "c2FsdPzCin1J/uLR+dW/VR91VEmKX9ksfRYmsLReQyIehpDP"),
        ("sha512", "c2FsdMaUwKTjuojCKx25sGkPt6+93D8uFkMaLFRkcGyhELxNYgAYHZBHDjSUiVZbLVDf07/yxJzA3yOc8+rVyD3gpfc="),
        ("md5", "c2FsdFwyOt5T+UXgtb2hl+bxfoU="),
    ] {
        let user = json!({ "password_hash": hash, "hashing_algorithm": format!("rabbit_password_hashing_{algorithm}"), "tags": "management" });
        node.call("PUT", "users/ann", user).await;
        for (login, status) in [("ann:sesame", 200), ("ann:barley", 401)] {
            assert_eq!(node.call_as(login, "GET", "whoami", Value::Null).await.0, status, "{algorithm}");
        }
    }
    node.call("PUT", "users/ann", json!({ "password_hash": "" })).await;
    assert_eq!(node.call_as("ann:", "GET", "whoami", Value::Null).await.0, 401);
}

#[tokio::test]
async fn guessing_is_cut_off_and_troubles_nobody_who_has_a_password() {
    let node = ready_node().await;
    node.add_user("ann", "management").await;
    assert_eq!(node.call_as("ann:ann", "GET", "whoami", Value::Null).await.0, 200);
    let mut answered = 0;
    while node.call_as(&format!("ann:guess-{answered}"), "GET", "whoami", Value::Null).await.0 == 401 {
        answered += 1;
        assert!(answered < 100);
    }
    assert!(answered >= 10);
    node.log_in("guest:guest").await.unwrap();
    assert_eq!(node.call_as("ann:ann", "GET", "whoami", Value::Null).await.0, 200);
}

#[tokio::test]
async fn neither_an_import_nor_a_restore_brings_guest_back_and_no_proxy_makes_it_local() {
    let (old, mut node, file) = (ready_node().await, Node::new("solo"), tempfile::NamedTempFile::new().unwrap());
    let proxied = basic(super::ADMIN) + "X-Forwarded-For: 192.0.2.1\r\n";
    assert_eq!(old.request("GET", "/api/whoami", &proxied, b"").await.unwrap().0, 401);
    std::fs::write(&file, "root").unwrap();
    node.flags =
        ["--admin-user", "root", "--admin-password-file", file.path().to_str().unwrap()].map(String::from).into();
    node.start();
    let (status, answer) =
        node.ready().await.call_as("root:root", "POST", "definitions", old.fetch("definitions").await).await;
    assert!(status == 200 && answer["not_honoured"][0].as_str().unwrap().contains("'guest': left out"), "{answer}");
    let file = tempfile::NamedTempFile::new().unwrap();
    super::printed(old.cli(&["backup"]).arg(file.path()));
    let report =
        super::printed(node.cli(&["restore", "--url", &format!("http://root:root@{}", node.http)]).arg(file.path()));
    assert!(report.contains("'guest': left out"), "{report}");
    assert_eq!(refusal(node.log_in("guest:guest").await).0, 403);
}

#[tokio::test]
async fn the_first_administrator_takes_the_place_of_guest_once() {
    let (mut node, file) = (Node::new("solo"), tempfile::NamedTempFile::new().unwrap());
    node.flags =
        ["--admin-user", "root", "--admin-password-file", file.path().to_str().unwrap()].map(String::from).into();
    for password in ["first one\r\n", "second"] {
        std::fs::write(&file, password).unwrap();
        node.restart();
        node.ready().await.log_in("root:first%20one").await.unwrap();
        assert_eq!(refusal(node.log_in("guest:guest").await).0, 403);
        assert_eq!(node.call_as("root:first one", "GET", "users", Value::Null).await.0, 200);
    }
}

#[tokio::test]
async fn another_site_can_neither_change_anything_nor_be_guest() {
    let (node, login) = (ready_node().await, basic(super::ADMIN));
    for (headers, status) in [
        ("Sec-Fetch-Site: cross-site\r\n", 403),
        ("Sec-Fetch-Site: same-site\r\n", 403),
        ("Host: localhost:1\r\nOrigin: http://localhost:2\r\n", 403),
        ("Host: localhost:1\r\nOrigin: null\r\n", 403),
        ("Host: rebound.example\r\nSec-Fetch-Site: same-origin\r\n", 401),
        ("Host: localhost:1\r\nOrigin: http://localhost:1\r\n", 201),
    ] {
        assert_eq!(
            node.request("PUT", "/api/queues/%2F/q", &(login.clone() + headers), b"").await.unwrap().0,
            status,
            "{headers}"
        );
    }
}

#[tokio::test]
async fn the_last_administrator_stays() {
    let node = ready_node().await;
    let demotion = serde_json::json!({ "tags": "management" });
    let file = serde_json::json!({ "users": [{ "name": "guest", "tags": ["management"] }] });
    for (method, path, body) in [
        ("DELETE", "users/guest", Value::Null),
        ("PUT", "users/guest", demotion.clone()),
        ("POST", "definitions", file),
    ] {
        let (status, answer) = node.call_as(super::ADMIN, method, path, body).await;
        assert!(status == 400 && answer["reason"].as_str().unwrap().contains("no administrator"), "{answer}");
    }
    node.add_user("root", "administrator").await;
    node.call("PUT", "users/guest", demotion).await;
}

#[tokio::test]
async fn a_node_without_a_majority_names_the_members_that_it_misses() {
    let [mut node, ..] = Node::members();
    node.start();
    let (status, answer) =
        crate::eventually("HTTP", async || node.http_get("/api/nodes", crate::process::GUEST).await).await;
    assert!(status == 503 && answer["reason"].as_str().unwrap().contains("cannot reach n2, n3"), "{answer}");
}
