//! Every route, without the right to it.

use super::{ADMIN, basic, ready_node};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// The tag (`either` of `policymaker` and `monitoring`), `in` if the user also has to be let into the virtual host, the methods, and the path below `/api`.
const ROUTES: &str = "
    management    -  GET            overview alarms whoami cluster-name feature-flags extensions health/checks/alarms vhosts
    management    -  GET            queues exchanges bindings consumers connections channels policies operator-policies
    management    -  GET            vhost-limits user-limits user-limits/victim connections/username/victim channels/c
    management    -  GET            connections/c/channels queues/detailed deprecated-features deprecated-features/used
    management    -  GET            connections/c/sessions version healthchecks/node
    management    -  GET            health/checks/quorum-queues-without-elected-leaders/all-vhosts
    management    in GET            health/checks/quorum-queues-without-elected-leaders/vhost/v/pattern/q
    management    -  GET,DELETE     connections/c
    management    in GET            aliveness-test/v queues/v exchanges/v bindings/v consumers/v vhost-limits/v
    management    in GET            policies/v policies/v/p operator-policies/v operator-policies/v/p
    management    in GET            queues/v/q/bindings queues/v/q/replicas queues/v/q/messages exchanges/v/x/bindings/source
    management    in GET            vhosts/v/connections vhosts/v/channels
    management    in GET,PUT,DELETE queues/v/q exchanges/v/x
    management    in DELETE         queues/v/q/contents
    management    -  GET            findings rights
    management    in GET            queues/v/q/routing exchanges/v/x/routing rights/v/q
    management    in POST           exchanges/v/x/trace policies/v/p/matches operator-policies/v/p/matches
    management    in PUT,DELETE     queues/v/q/offsets/r
    management    -  GET            stream/connections stream/publishers stream/consumers
    management    in GET            stream/connections/v stream/publishers/v stream/consumers/v stream/publishers/v/q
    management    in GET            stream/connections/v/c stream/connections/v/c/publishers stream/connections/v/c/consumers
    management    -  GET            mqtt/sessions mqtt/retained
    management    in GET            mqtt/sessions/v mqtt/retained/v
    management    in DELETE         mqtt/sessions/v/c mqtt/retained/v/t
    management    in POST           queues/v/q/get exchanges/v/x/publish queues/v/q/messages/delete queues/v/q/messages/redrive
    management    in GET,POST       bindings/v/e/x/q/q bindings/v/e/x/e/amq.direct
    management    in GET,DELETE     bindings/v/e/x/q/q/k
    policymaker   -  GET            parameters parameters/c global-parameters
    policymaker   -  GET,PUT,DELETE global-parameters/g
    policymaker   in GET            parameters/c/v
    policymaker   in GET,PUT,DELETE parameters/c/v/n
    policymaker   in PUT,DELETE     policies/v/p
    policymaker   in DELETE         shovels/vhost/v/s
    either        -  GET            links shovels federation-links
    either        in GET            links/v shovels/v shovels/vhost/v/s federation-links/v
    monitoring    -  GET            nodes nodes/solo cluster replicas plugin-reports/links ../metrics
    monitoring    -  GET            nodes/solo/memory nodes/solo/memory/relative ../metrics/per-object ../metrics/detailed
    administrator -  GET            users users/without-permissions permissions topic-permissions backup
    administrator -  GET            users/victim/permissions users/victim/topic-permissions
    administrator -  GET            vhosts/v/permissions vhosts/v/topic-permissions
    administrator -  GET,PUT,DELETE vhosts/v users/victim permissions/v/victim topic-permissions/v/victim
    administrator -  GET,POST       definitions definitions/v
    administrator -  POST           definitions-check
    administrator -  GET,POST       vhosts/v/recovery vhosts/v/set-aside
    administrator -  PUT            cluster-name feature-flags/quorum_queue/enable
    administrator -  PUT,DELETE     cluster/nodes/solo/drain replicas/v/solo
    administrator -  DELETE         cluster/nodes/solo
    administrator -  POST           cluster/rebalance rebalance/queues
    administrator -  PUT,DELETE     operator-policies/v/p vhost-limits/v/max-queues user-limits/victim/max-channels
    administrator -  POST           users/bulk-delete restore
    administrator -  POST,DELETE    vhosts/v/deletion/protection
    administrator -  DELETE         topic-permissions/v/victim/x connections/username/victim restore/v/p
";

const TAGS: [&str; 4] = ["none", "management", "policymaker", "monitoring"];

/// It would do for any route.
fn body() -> Value {
    json!({
        "name": "n", "value": 1, "pattern": "", "definition": {}, "configure": "", "write": "", "read": "", "exchange": "x",
        "routing_key": "k", "payload": "", "count": 1, "ackmode": "ack_requeue_false", "users": ["victim"], "type": "direct",
        "ids": ["1-1"], "offset": 1,
    })
}

#[tokio::test]
async fn no_route_does_anything_for_a_user_without_the_right() {
    let node = ready_node().await;
    for path in ["vhosts/v", "queues/v/q", "exchanges/v/x", "policies/v/p", "operator-policies/v/p", "parameters/c/v/n"]
    {
        node.call("PUT", path, body()).await;
    }
    node.call("POST", "bindings/v/e/x/q/q", body()).await;
    node.call("POST", "exchanges/v/x/publish", body()).await;
    node.add_user("victim", "").await;
    for tag in TAGS {
        node.add_user(tag, tag).await;
    }
    let before = node.fetch("definitions").await;

    let mut tried = 0;
    for line in ROUTES.trim().lines() {
        let [needed, entry, methods, paths @ ..] = &Vec::from_iter(line.split_whitespace())[..] else { unreachable!() };
        for (method, path) in methods.split(',').flat_map(|method| paths.iter().map(move |path| (method, path))) {
            let path = format!("/api/{path}").replace("/api/..", "");
            let status_for = async |headers: String| {
                node.request(method, &path, &headers, body().to_string().as_bytes()).await.unwrap().0
            };
            assert_eq!(status_for(String::new()).await, 401, "{method} {path} with no login");
            assert_eq!(status_for(basic("guest:wrong")).await, 401, "{method} {path} with a wrong password");
            for tag in TAGS {
                let has_tag = tag == *needed
                    || *needed == "either" && ["policymaker", "monitoring"].contains(&tag)
                    || *needed == "management" && tag != "none";
                let lists_clients = ["/connections", "/channels", "/publishers"].iter().any(|it| path.contains(it));
                let monitors_clients = tag == "monitoring" && lists_clients && !path.ends_with("/consumers");
                if !has_tag || *entry == "in" && !monitors_clients {
                    assert_eq!(status_for(basic(&format!("{tag}:{tag}"))).await, 401, "{method} {path} as {tag}");
                } else if method == "GET" {
                    assert!([200, 404].contains(&status_for(basic(&format!("{tag}:{tag}"))).await), "{path} as {tag}");
                }
            }
            tried += 1;
        }
    }
    assert_eq!((node.fetch("definitions").await, &node.fetch("queues/v/q").await["messages"]), (before, &json!(1)));
    assert!(tried > 100);
}

#[tokio::test]
async fn a_user_is_held_to_the_permissions_and_sees_only_what_is_theirs() {
    let node = ready_node().await;
    node.call("PUT", "vhosts/v", Value::Null).await;
    for path in ["queues/v/hidden", "queues/%2F/q", "exchanges/%2F/x"] {
        node.call("PUT", path, body()).await;
    }
    node.call("POST", "bindings/%2F/e/x/q/q", body()).await;
    node.add_user("ann", "management").await;
    node.grant("ann", [""; 3]).await;
    for (method, path) in [
        ("PUT", "queues/%2F/q"),
        ("DELETE", "queues/%2F/q"),
        ("DELETE", "queues/%2F/q/contents"),
        ("POST", "queues/%2F/q/get"),
        ("PUT", "exchanges/%2F/x"),
        ("DELETE", "exchanges/%2F/x"),
        ("POST", "exchanges/%2F/x/publish"),
        ("POST", "bindings/%2F/e/x/q/q"),
        ("DELETE", "bindings/%2F/e/x/q/q/k"),
    ] {
        assert_eq!(node.call_as("ann:ann", method, path, body()).await.0, 401, "{method} {path}");
    }
    for host in ["%2F", "v"] {
        let path = format!("queues/{host}/q/messages/search");
        assert_eq!(node.call_as("ann:ann", "POST", &path, json!({})).await.0, 401);
    }
    let (_own, _another) = (node.log_in("ann:ann").await.unwrap(), node.log_in(ADMIN).await.unwrap());
    for (path, key, seen) in [("queues", "name", "q"), ("vhosts", "name", "/"), ("connections", "user", "ann")] {
        assert_eq!(super::column(&node.call_as("ann:ann", "GET", path, Value::Null).await.1, key), json!([seen]));
    }
    let name = node.fetch("connections/username/guest").await[0]["name"]
        .as_str()
        .unwrap()
        .replace(' ', "%20")
        .replace('>', "%3E");
    assert_eq!(node.call_as("ann:ann", "DELETE", &format!("connections/{name}"), Value::Null).await.0, 404);
    node.add_user("ann", "monitoring").await;
    assert_eq!(node.call_as("ann:ann", "DELETE", &format!("connections/{name}"), Value::Null).await.0, 401);
}

#[tokio::test]
async fn a_request_that_was_begun_before_its_user_was_deleted_changes_nothing() {
    let (node, body) = (ready_node().await, r#"{"tags":"administrator"}"#);
    node.add_user("ann", "administrator").await;
    let (mut socket, mut answer) = (tokio::net::TcpStream::connect(&node.http).await.unwrap(), [0; 25]);
    let head = format!(
        "PUT /api/users/heir HTTP/1.1\r\n{}Expect: 100-continue\r\nContent-Length: {}\r\n\r\n",
        basic("ann:ann"),
        body.len()
    );
    socket.write_all(head.as_bytes()).await.unwrap();
    socket.read_exact(&mut answer).await.unwrap();
    assert!(answer.starts_with(b"HTTP/1.1 100"));
    node.call("DELETE", "users/ann", Value::Null).await;
    socket.write_all(body.as_bytes()).await.unwrap();
    socket.read_exact(&mut answer).await.unwrap();
    assert!(answer.starts_with(b"HTTP/1.1 401"));
}

#[tokio::test]
async fn a_name_that_is_left_empty_does_not_widen_a_change() {
    let node = ready_node().await;
    node.call("PUT", "vhosts/v/", Value::Null).await;
    node.add_user("ann", "").await;
    node.call("PUT", "topic-permissions/v/ann", json!({ "exchange": "amq.topic", "write": "a", "read": "a" })).await;
    for (method, path) in [("DELETE", "topic-permissions/v/ann/"), ("POST", "definitions/?prune=true")] {
        assert_eq!(node.call_as(ADMIN, method, path, json!({ "vhosts": [] })).await.0, 404, "{path}");
    }
    assert_eq!(node.fetch("topic-permissions/v/ann/").await[0]["write"], "a");
    node.call("DELETE", "vhosts/v/", Value::Null).await;
}
