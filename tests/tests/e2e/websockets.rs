//! Watches that are asked for as WebSockets, as fabric8 asks for them.

use base64::prelude::*;
use futures::{SinkExt, StreamExt};
use holdfast_tests::api::{Answer, Api, version};
use holdfast_tests::objects::{CONFIGMAPS, rule};
use holdfast_tests::world::access;
use holdfast_tests::{World, until};
use reqwest::{Method, RequestBuilder, Upgraded};
use serde_json::{Value, json};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::Role;

fn offer(api: &Api, path: &str, origin: &str) -> RequestBuilder {
    let headers = [
        ("connection", "Upgrade"),
        ("upgrade", "websocket"),
        ("sec-websocket-version", "13"),
        ("sec-websocket-key", "dGhlIHNhbXBsZSBub25jZQ=="),
        ("origin", origin),
    ];
    let request = api.request(Method::GET, path).version(http::Version::HTTP_11);
    headers.into_iter().fold(request, |request, (name, value)| request.header(name, value))
}

async fn open(offer: RequestBuilder) -> WebSocketStream<Upgraded> {
    let response = offer.send().await.unwrap();
    assert_eq!(response.status(), 101);
    assert_eq!(response.headers()["sec-websocket-accept"], "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=");
    WebSocketStream::from_raw_socket(response.upgrade().await.unwrap(), Role::Client, None).await
}

/// The first messages of a watch.
async fn events(api: &Api, path: &str, count: usize) -> Vec<Message> {
    open(offer(api, path, &api.base)).await.map(Result::unwrap).take(count).collect().await
}

#[tokio::test]
async fn a_watch_over_a_websocket_is_that_of_the_apiserver() {
    const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases";
    let rules = [rule("", "configmaps", "*"), rule("coordination.k8s.io", "leases", "*")];
    let world = World::with(&access(&rules), &[]).await;
    let mut edge = world.edge("a").await;
    let from = version(&edge.api.get(CONFIGMAPS).await.ok());
    let watch = format!("{CONFIGMAPS}?watch=true&resourceVersion={from}");
    let mut live = open(offer(&edge.api, &watch, &edge.api.base)).await;
    live.send(Message::Ping("there?".into())).await.unwrap();
    assert_eq!(live.next().await.unwrap().unwrap(), Message::Pong("there?".into()));
    world.create(&["one"]).await;
    world.create_bulky(1, 200_000).await;
    let expected = events(&world.admin, &watch, 2).await;
    assert!(live.by_ref().map(Result::unwrap).take(2).collect::<Vec<_>>().await == expected);

    // Leases are forwarded.
    world.admin.post(LEASES, &json!({ "metadata": { "name": "one" } })).await.ok();
    let leases = format!("{LEASES}?watch=1");
    assert_eq!(events(&edge.api, &leases, 1).await, events(&world.admin, &leases, 1).await);
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", edge.process.id())).unwrap().count();
    let open_now = descriptors();
    live.close(None).await.unwrap();
    until("the watch has ended", async || descriptors() < open_now).await;

    let own = |path| offer(&edge.api, path, &edge.api.base);
    Answer::of(own("/api/v1/secrets?watch=1")).await.expect(403);
    let token = |token| {
        format!("base64url.bearer.authorization.k8s.io.{}, base64.binary.k8s.io", BASE64_URL_SAFE_NO_PAD.encode(token))
    };
    Answer::of(own(&watch).header("sec-websocket-protocol", token("forged"))).await.expect(401);
    let accepted = own(&watch).header("sec-websocket-protocol", token(&world.cluster.token)).send().await.unwrap();
    assert_eq!(accepted.headers()["sec-websocket-protocol"], "base64.binary.k8s.io");

    edge.restart_offline().await;
    let all = events(&edge.api, &format!("{watch}&timeoutSeconds=1"), 9).await;
    assert!(all.len() == 3 && all[..2] == expected && all[2].is_close());
    let expired = events(&edge.api, &format!("{CONFIGMAPS}?watch=1&resourceVersion=1"), 1).await;
    assert_eq!(serde_json::from_str::<Value>(expired[0].to_text().unwrap()).unwrap()["object"]["code"], 410);
    assert_eq!(Answer::of(offer(&edge.api, CONFIGMAPS, &edge.api.base)).await.ok()["kind"], "ConfigMapList");
    for page in ["http://example.com", "http://127.0.0.1:1", "http://localhost", "null"] {
        Answer::of(offer(&edge.api, &watch, page)).await.expect(403);
    }
}
