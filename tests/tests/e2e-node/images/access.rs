//! Who gets an image, and when containerd goes to a registry by itself.

use holdfast_proto::images::Digest;
use holdfast_proto::wire::pulls::{Answer, Cause, Wish};
use holdfast_proto::wire::{Body, LayerWish, Pull};
use holdfast_tests::api::name;
use holdfast_tests::cloud::{Cloud, join_token};
use holdfast_tests::images::registry::{Kind, LOGIN, PULL_SECRET, basic};
use holdfast_tests::images::shop::{Shop, world};
use holdfast_tests::images::{ARCHITECTURE, Image};
use holdfast_tests::raw::{self, Identity};
use holdfast_tests::relay::Mode;
use holdfast_tests::released::LAST;
use holdfast_tests::until;
use http::Method;
use serde_json::json;

use super::{registry, until_pulled};

const SECRETS: &str = "/api/v1/namespaces/default/secrets";

#[tokio::test]
async fn a_private_image_needs_credentials_that_the_registry_has_accepted() {
    let world = world(&["--log-level=debug"]).await;
    let (registry, shop) =
        (registry(&world, Kind::Tokens).await, Shop::open(&world, "a", &["--log-level=debug"]).await);
    let image = Image::of(&[b"private"]);
    let (private, public) =
        (registry.push("till:latest", &image).await, registry.push("public/sign:1", &Image::of(&[b"open"])).await);
    world.admin.post(SECRETS, &registry.secret(LOGIN)).await.ok();
    shop.give(&public).await;
    shop.give(&private).await;
    let codes = async |logins: &[&str]| {
        let mut codes = Vec::new();
        for login in logins {
            codes.push(shop.containerd.pull(&private, login).await.err().unwrap_or(200));
        }
        codes
    };
    assert_eq!(codes(&["", "shop:wrong", LOGIN]).await, [401, 401, 200]);
    shop.containerd.pull(&public, "").await.unwrap();
    registry.side.state.lock().moved_to = format!("https://{}/v2/public", registry.link.address);
    let moved = format!("{}/sign:1", registry.side.address);
    shop.give(&moved).await;
    assert_eq!(shop.containerd.pull(&moved, "").await, shop.containerd.pull(&public, "").await);
    let layer = format!("blobs/{}", Digest::of(&image.blobs[1]));
    for (name, code) in [(&private, 401), (&public, 404)] {
        assert_eq!(shop.containerd.request(Method::GET, &name.parse().unwrap(), &layer, "").await.code, code);
    }
    shop.edge.cut().await;
    assert_eq!(codes(&["", "shop:wrong", LOGIN]).await, [401, 401, 200]);

    // The password changes. The agent has the new one checked before an outage needs it.
    shop.edge.reconnect().await;
    registry.side.state.lock().accepted = vec![basic("shop:second")];
    assert_eq!(codes(&[LOGIN]).await, [401]);
    world.admin.patch(&format!("{SECRETS}/{PULL_SECRET}"), &registry.secret("shop:second")).await.ok();
    until("the verdict no longer names it", async || {
        let secret = shop.edge.status().await;
        secret["node"].is_object() && !secret["node"]["lacks"].to_string().contains("at each start")
    })
    .await;
    shop.edge.cut().await;
    assert_eq!(codes(&[LOGIN, "shop:second"]).await, [401, 200]);

    let index = std::fs::read_to_string(shop.edge.setup.data.join("images.json")).unwrap();
    for text in [index, shop.edge.process.log(), world.cloud.process.log()] {
        for secret in ["sesame", "shop:second", &basic(LOGIN)[6..], &basic("shop:second")[6..], "Bearer "] {
            assert!(!text.contains(secret), "{secret} is in {text}");
        }
    }
    shop.edge.reconnect().await;
    world.admin.delete("/apis/holdfast.io/v1alpha1/edgenodes/a").await.ok();
    until("a revoked edge has erased its images", async || shop.blobs().is_empty()).await;
}

#[tokio::test]
async fn an_edge_gets_only_what_the_cluster_has_given_its_node() {
    let world = world(&[]).await;
    let (registry, other) = (registry(&world, Kind::Open).await, Shop::open(&world, "b", &[]).await);
    let (given, withheld) = (Image::of(&[b"given"]), Image::of(&[b"withheld"]));
    let (first, second) = (registry.push("till:1", &given).await, registry.push("till:2", &withheld).await);
    let of_other = format!("default/{}", name(&other.give(&second).await));
    other.containerd.pull(&second, "").await.unwrap();
    for (pod, image, annotations) in
        [("own", &first, json!({})), ("mirror", &second, json!({ "kubernetes.io/config.mirror": "" }))]
    {
        let spec = json!({ "nodeName": "a", "containers": [{ "name": "main", "image": image }] });
        let pod = json!({ "metadata": { "name": pod, "annotations": annotations }, "spec": spec });
        world.admin.post("/api/v1/namespaces/default/pods", &pod).await.ok();
    }

    let identity = Identity::joining("a", &join_token(&world.cluster, "a", &["--kubelet"]).await);
    let (mut edge, mut streams) = (identity.welcomed(world.cloud.address).await, raw::streams());
    let mut failure_of = async |image: &str, pod: &str, wish| {
        let pull = Pull {
            image: image.into(),
            pod: pod.into(),
            architecture: ARCHITECTURE.into(),
            what: Some(wish),
            ..Pull::default()
        };
        edge.sender.post(streams.next().unwrap(), Body::Pull(pull));
        let Some((_, Body::Pulled(pulled))) = edge.next().await else { panic!() };
        if let Some(Answer::Failure(why)) = pulled.what { Some(why.cause()) } else { None }
    };
    let documents = || Wish::DocumentsUnless(String::new());
    until("its own is given", async || failure_of(&first, "default/own", documents()).await.is_none()).await;
    let connections = (registry.link.connections(), registry.link.bytes());
    for pod in ["", "default/own", "default/mirror", &of_other, "default/../own"] {
        assert_eq!(failure_of(&second, pod, documents()).await, Some(Cause::NotGiven), "{pod}");
    }
    assert_eq!((registry.link.connections(), registry.link.bytes()), connections);
    let layer = Wish::Layer(LayerWish { digest: Digest::of(&withheld.blobs[1]).into(), ..LayerWish::default() });
    assert_eq!(failure_of(&first, "default/own", layer).await, Some(Cause::NotFound));
}

#[tokio::test]
async fn containerd_goes_by_itself_only_where_the_hub_cannot() {
    let world = world(&[]).await;
    let (registry, mut shop) = (registry(&world, Kind::Open).await, Shop::open(&world, "a", &[]).await);
    let name = registry.push("till:1", &Image::of(&[b"till"])).await;
    // Nothing listens there, as the hub finds it with a registry inside the site.
    let in_site = format!("{}/sign:1", holdfast_tests::process::free_address());
    for image in [&name, &in_site] {
        shop.give(image).await;
    }
    assert_eq!(shop.containerd.pull(&in_site, "").await, Err(307));
    assert!(shop.edge.status_text().await.contains("containerd pulls it by itself, since the hub cannot reach"));
    let of_no_pod = registry.name("debug:1");
    assert_eq!(shop.containerd.pull(&of_no_pod, "").await, Err(307));
    shop.edge.restart_offline().await;
    until("the mirror listens", async || shop.containerd.mirror.get("/v2/").await.code == 200).await;
    for (image, code) in [(&in_site, 307), (&name, 503), (&of_no_pod, 503)] {
        assert_eq!(shop.containerd.pull(image, "").await, Err(code), "{image}");
    }

    // A registry that fails keeps no pod from starting again.
    shop.edge.reconnect().await;
    let digest = until_pulled(&shop, &name, "").await;
    registry.link.set(Mode::Cut);
    drop(registry);
    assert_eq!(shop.containerd.pull(&name, "").await, Ok(digest));

    let cluster = &world.cluster;
    let mut old =
        Cloud::spawn_as(cluster.command(LAST.program("holdfast-cloud")), cluster, &cluster.admin.base, &[]).await;
    old.ready().await;
    shop.edge.cut().await;
    shop.edge.link.retarget(old.address);
    shop.edge.reconnect().await;
    assert_eq!(shop.containerd.pull(&name, "").await, Ok(digest));
    assert_eq!(shop.containerd.pull(&of_no_pod, "").await, Err(307));
}
