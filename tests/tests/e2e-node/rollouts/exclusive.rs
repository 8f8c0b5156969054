//! Pods that must not run twice, in a cluster with more than one shop.

use holdfast_cloud::rollouts::fence_leases;
use holdfast_cloud::rollouts::kinds::{Fence, Finished, Holder, OldPods};
use holdfast_tests::cloud::Cloud;
use holdfast_tests::played::Chain;
use holdfast_tests::until;
use holdfast_tests::workloads::Shape;
use serde_json::{Value, json};

use super::{DEFAULT, choices, clear, deploy, ship, until_complaint, until_scheduled, until_settled, with_image};

const SHAPES: [Shape; 2] = [Shape::StatefulSet, Shape::Recreate];

async fn fences(chain: &Chain) -> Vec<Value> {
    chain.world.admin.items("/apis/coordination.k8s.io/v1/leases?labelSelector=holdfast.io/fence").await
}

async fn until_no_fence(chain: &Chain) {
    until("no fence is left", async || fences(chain).await.is_empty()).await;
}

/// A pod's spec that allows any node, and prefers this one.
fn preferring(node: &str, image: &str) -> Value {
    let term = json!({ "matchExpressions": [{ "key": "kubernetes.io/hostname", "operator": "In", "values": [node] }] });
    let preferred =
        json!({ "preferredDuringSchedulingIgnoredDuringExecution": [{ "weight": 100, "preference": term }] });
    let mut spec = with_image(image);
    spec["affinity"] = json!({ "nodeAffinity": preferred });
    spec
}

/// A pod's spec that allows this node alone.
fn selecting(node: &str, image: &str) -> Value {
    let mut spec = with_image(image);
    spec["nodeSelector"] = json!({ "kubernetes.io/hostname": node });
    spec
}

/// Waits until a pod of the workload has no node for this reason, and gives the scheduler's message.
async fn until_unscheduled(chain: &Chain, shape: Shape, reason: &str) -> String {
    let mut message = None;
    until(&format!("the scheduler says {reason}"), async || {
        let pods = shape.pods(&chain.world.admin).await;
        let conditions = pods.iter().flat_map(|pod| pod["status"]["conditions"].as_array()).flatten();
        message = conditions.filter_map(|it| it["message"].as_str()).find(|it| it.contains(reason)).map(str::to_owned);
        message.is_some()
    })
    .await;
    message.unwrap()
}

/// Has the shop `a` take its pod out of the cluster for a successor that no node has room for.
async fn ship_too_large(chain: &Chain, shape: Shape) {
    deploy(chain, shape, &shape.manifest(selecting("a", "till:1"))).await;
    let container = json!({ "name": "main", "image": "till:2", "resources": { "requests": { "cpu": "9000" } } });
    shape.ship(&chain.world.admin, &json!({ "containers": [container] })).await;
    until_unscheduled(chain, shape, "Insufficient cpu").await;
}

/// Moves the workload to the shop `b`. A StatefulSet's controller does not replace a pod that has no node.
async fn move_away(chain: &Chain, shape: Shape) {
    shape.ship(&chain.world.admin, &selecting("b", "till:3")).await;
    if shape == Shape::StatefulSet {
        until("the controller has seen it", async || {
            let set = chain.world.admin.get(&shape.path()).await.ok();
            set["status"]["observedGeneration"] == set["metadata"]["generation"]
        })
        .await;
        chain.world.admin.delete(&format!("{DEFAULT}/pods/statefulset-0")).await.ok();
    }
}

#[tokio::test]
async fn a_workload_that_is_moved_waits_for_the_pod_that_only_an_offline_shop_has() {
    let chain = Chain::start().await;
    let (shop, other) = (chain.shop("a").await, chain.shop("b").await);
    for shape in SHAPES {
        ship_too_large(&chain, shape).await;
        shop.edge.cut().await;
        move_away(&chain, shape).await;
        until_unscheduled(&chain, shape, "may still run on a").await;
        assert_eq!((shop.selling(), other.selling()), (vec!["till:1".into()], vec![]));

        shop.edge.reconnect().await;
        until_settled(&chain, shape, "till:3", 1).await;
        assert_eq!(chain.record.lock().most_running, 1, "{shape:?}");
        until_no_fence(&chain).await;
        clear(&chain, shape, &other).await;
    }
}

#[tokio::test]
async fn a_fence_holds_up_no_other_workload_and_can_be_lifted_for_a_dead_device() {
    let (chain, shape) = (Chain::start().await, Shape::Recreate);
    let (admin, shop, other) = (&chain.world.admin, chain.shop("a").await, chain.shop("b").await);
    ship_too_large(&chain, shape).await;
    shop.edge.cut().await;
    let mut on_other = with_image("till:1");
    on_other["nodeName"] = "b".into();
    for (name, code) in [("recreate-5d8f7c9b64-x2x2x", 403), ("recreate-db-x2x2x", 201), ("recreate-0", 201)] {
        let pod = json!({ "metadata": { "name": name }, "spec": on_other });
        assert_eq!(admin.post(&format!("{DEFAULT}/pods?dryRun=All"), &pod).await.code, code, "{name}");
    }

    move_away(&chain, shape).await;
    let message = until_unscheduled(&chain, shape, "may still run on a").await;
    let command: Vec<_> = message.split_once("kubectl ").unwrap().1.split(' ').collect();
    chain.world.cluster.run("kubectl", &command).await.success();
    other.until_selling(&["till:3"]).await;

    // A fence of several devices cannot be lifted for one. It admits a device that has finished and lost its pod.
    let holder = Holder { connected_at: 0, pods: OldPods::Serving };
    let finished =
        [("c", true), ("d", false)].map(|(node, has_vacancy)| (node.into(), Finished { has_vacancy, pods: 1 }));
    let holders = [("a".into(), holder), ("b".into(), holder)].into();
    let fence = Fence { holders, finished: finished.into(), resource_version: None };
    let mut lease = fence_leases::write(&("Deployment/default/chain".parse().unwrap(), None), &fence).unwrap();
    // The hub leaves it alone under this name.
    lease.metadata.name = Some("by-hand".into());
    admin.post("/apis/coordination.k8s.io/v1/namespaces/holdfast/leases", &json!(lease)).await.ok();
    let create_on = async |node: &str| {
        let mut pod = json!({ "metadata": { "name": "chain-5d8f7c9b64-x2x2x" }, "spec": with_image("till:2") });
        pod["spec"]["nodeName"] = node.into();
        admin.post(&format!("{DEFAULT}/pods?dryRun=All"), &pod).await
    };
    until("the fence counts", async || create_on("d").await.code == 403).await;
    let refusal = create_on("d").await.text();
    assert!(refusal.contains("out-of-service") && !refusal.contains("delete lease"), "{refusal}");
    create_on("b").await.ok();
    create_on("c").await.ok();
}

/// kube-apiserver stops following a kind of parameter for good once no policy names it.
#[tokio::test]
async fn a_fence_holds_after_the_chart_was_uninstalled_and_installed_again() {
    let (mut chain, shape) = (Chain::start().await, Shape::Recreate);
    let policy = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings/holdfast-fences";
    chain.world.cluster.run("helm", &["uninstall", "holdfast", "-n", "holdfast"]).await.success();
    chain.world.admin.get(policy).await.ok();
    chain
        .world
        .cluster
        .install(&json!({ "kubelet": { "enabled": true }, "dns": { "enabled": false }, "replicas": 0 }))
        .await;
    chain.world.cloud = Cloud::start(&chain.world.cluster, &chain.world.admin.base, &["--autonomy"]).await;
    let (shop, _other) = (chain.shop("a").await, chain.shop("b").await);
    ship_too_large(&chain, shape).await;
    shop.edge.cut().await;
    move_away(&chain, shape).await;
    until_unscheduled(&chain, shape, "may still run on a").await;
}

#[tokio::test]
async fn a_pod_that_would_move_goes_on_selling_if_its_image_cannot_be_checked() {
    let (chain, shape) = (Chain::start().await, Shape::StatefulSet);
    let (shop, _other) = (chain.shop("a").await, chain.shop("b").await);
    deploy(&chain, shape, &shape.manifest(preferring("a", "till:1"))).await;
    let mut mistyped = preferring("b", "missing:2");
    mistyped["imagePullSecrets"] = json!([{ "name": "new" }]);
    shape.ship(&chain.world.admin, &mistyped).await;
    until_complaint(&chain, shape, "if that needs a new Secret").await;
    assert_eq!((shop.selling(), chain.record.lock().most_closed), (vec!["till:1".into()], 0));
}

#[tokio::test]
async fn a_fence_goes_when_its_node_is_out_of_service() {
    let (chain, shape) = (Chain::start().await, Shape::StatefulSet);
    let (shop, other) = (chain.shop("a").await, chain.shop("b").await);
    ship_too_large(&chain, shape).await;
    shop.edge.cut().await;
    move_away(&chain, shape).await;
    until_unscheduled(&chain, shape, "may still run on a").await;
    chain
        .world
        .cluster
        .run("kubectl", &["taint", "node", "a", "node.kubernetes.io/out-of-service:NoExecute"])
        .await
        .success();
    other.until_selling(&["till:3"]).await;
}

#[tokio::test]
async fn a_pod_that_could_move_but_stays_is_swapped_without_the_link() {
    let chain = Chain::start().await;
    let (shop, _other) = (chain.shop("a").await, chain.shop("b").await);
    for shape in SHAPES {
        deploy(&chain, shape, &shape.manifest(preferring("a", "till:1"))).await;
        let mut with_secret = with_image("till:2");
        with_secret["volumes"] = json!([{ "name": "a", "secret": { "secretName": "absent" } }]);
        shape.ship(&chain.world.admin, &with_secret).await;
        until_complaint(&chain, shape, "the Secret absent does not exist").await;
        assert_eq!((shop.selling(), chain.record.lock().most_closed), (vec!["till:1".into()], 0), "{shape:?}");

        choices::run(&shop, &["hold"]).await.success();
        let mut mended = with_image("till:3");
        mended["volumes"] = Value::Null;
        shape.ship(&chain.world.admin, &mended).await;
        choices::until_stored(&chain, shape, "till:3", &shop).await;
        shop.edge.cut().await;
        choices::run(&shop, &["release"]).await.success();
        shop.until_selling(&["till:3"]).await;
        shop.edge.reconnect().await;
        until_settled(&chain, shape, "till:3", 1).await;
        assert_eq!(chain.record.lock().most_running, 1, "{shape:?}");
        until_no_fence(&chain).await;
        clear(&chain, shape, &shop).await;
    }
}

#[tokio::test]
async fn a_pod_that_the_scheduler_would_move_stays_and_goes_on_selling_while_its_secret_is_missing() {
    let chain = Chain::start().await;
    let (shop, other) = (chain.shop("a").await, chain.shop("b").await);
    for shape in SHAPES {
        deploy(&chain, shape, &shape.manifest(selecting("a", "till:1"))).await;
        let taint = ["taint", "node", "a", "--overwrite", "busy:PreferNoSchedule"];
        chain.world.cluster.run("kubectl", &taint).await.success();
        let mut with_secret = with_image("till:2");
        with_secret["nodeSelector"] = Value::Null;
        with_secret["volumes"] = json!([{ "name": "a", "secret": { "secretName": shape.name() } }]);
        shape.ship(&chain.world.admin, &with_secret).await;
        until_complaint(&chain, shape, &format!("the Secret {} does not exist", shape.name())).await;
        assert_eq!((shop.selling(), chain.record.lock().most_closed), (vec!["till:1".into()], 0), "{shape:?}");

        let secret = json!({ "metadata": { "name": shape.name() } });
        chain.world.admin.post(&format!("{DEFAULT}/secrets"), &secret).await.ok();
        until_settled(&chain, shape, "till:2", 1).await;
        assert_eq!((shop.selling(), other.starts()), (vec!["till:2".into()], vec![]), "{shape:?}");
        clear(&chain, shape, &shop).await;
    }
}

#[tokio::test]
async fn a_pod_that_has_no_room_in_its_shop_moves() {
    let (chain, shape) = (Chain::start().await, Shape::Recreate);
    let (_shop, other) = (chain.shop("a").await, chain.shop("b").await);
    deploy(&chain, shape, &shape.manifest(selecting("a", "till:1"))).await;
    let scanner = json!({ "example.com/scanner": "1" });
    let status = json!({ "status": { "capacity": scanner, "allocatable": scanner } }).to_string();
    chain.world.cluster.run("kubectl", &["patch", "node", "b", "--subresource=status", "-p", &status]).await.success();
    let container = json!({ "name": "main", "image": "till:2", "resources": { "limits": scanner } });
    shape.ship(&chain.world.admin, &json!({ "nodeSelector": null, "containers": [container] })).await;
    until_settled(&chain, shape, "till:2", 1).await;
    assert_eq!((other.selling(), chain.record.lock().most_running), (vec!["till:2".into()], 1));
}

#[tokio::test]
async fn a_pod_that_moves_never_runs_on_two_nodes() {
    let chain = Chain::start().await;
    let (shop, other) = (chain.shop("a").await, chain.shop("b").await);
    for shape in SHAPES {
        deploy(&chain, shape, &shape.manifest(preferring("a", "till:1"))).await;
        *shop.is_pull_stuck.lock() = true;
        shape.ship(&chain.world.admin, &preferring("b", "skipped:2")).await;
        until("the controller has deleted it", async || {
            !shape.pods(&chain.world.admin).await[0]["metadata"]["deletionTimestamp"].is_null()
        })
        .await;
        // The verdict that names this image has seen the deletion.
        let next = format!("{}:3", shape.name());
        ship(&chain, shape, &next).await;
        until("the shop downloads it", async || {
            shop.until_update_is("Downloading").await["message"].as_str().unwrap().contains(&next)
        })
        .await;

        // Without the link no successor could come, so it goes on selling.
        shop.edge.cut().await;
        *shop.is_pull_stuck.lock() = false;
        shop.until_update_is("Waiting/Link").await;
        assert_eq!(shape.pods(&chain.world.admin).await[0]["spec"]["containers"][0]["image"], "till:1");
        assert_eq!(shop.selling(), ["till:1"]);
        shop.edge.reconnect().await;
        until_settled(&chain, shape, &next, 1).await;
        assert_eq!((other.selling(), chain.record.lock().most_running), (vec![next], 1));
        clear(&chain, shape, &shop).await;
        other.until_selling(&[]).await;
    }
}

#[tokio::test]
async fn a_volume_on_the_device_ties_a_successor_to_it() {
    let (chain, shape) = (Chain::start().await, Shape::StatefulSet);
    let (admin, shop, _other) = (&chain.world.admin, chain.shop("a").await, chain.shop("b").await);
    let here = json!({ "matchExpressions": [{ "key": "kubernetes.io/hostname", "operator": "In", "values": ["a"] }] });
    let volume = json!({
        "capacity": { "storage": "1Gi" },
        "accessModes": ["ReadWriteOnce"],
        "local": { "path": "/data" },
        "nodeAffinity": { "required": { "nodeSelectorTerms": [here] } },
        "claimRef": { "namespace": "default", "name": "data-statefulset-0" },
    });
    admin.post("/api/v1/persistentvolumes", &json!({ "metadata": { "name": "disk" }, "spec": volume })).await.ok();
    let claim = json!({ "accessModes": ["ReadWriteOnce"], "resources": { "requests": { "storage": "1Gi" } }, "volumeName": "disk" });
    let metadata = json!({ "name": "data", "annotations": { "pv.kubernetes.io/bind-completed": "yes" } });
    let mut manifest = shape.manifest(with_image("till:1"));
    manifest["spec"]["volumeClaimTemplates"] = json!([{ "metadata": metadata, "spec": claim }]);
    deploy(&chain, shape, &manifest).await;

    *shop.is_pull_stuck.lock() = true;
    ship(&chain, shape, "till:2").await;
    assert_eq!(until_scheduled(&chain, shape, "till:2").await["spec"]["nodeName"], "a");
    assert_eq!(shop.selling(), ["till:1"]);
    *shop.is_pull_stuck.lock() = false;
    until_settled(&chain, shape, "till:2", 1).await;
    assert_eq!(chain.record.lock().most_running, 1);
}

#[tokio::test]
async fn with_recreate_in_two_shops_both_sell_until_both_can_swap_and_a_cut_closes_neither() {
    let (chain, shape) = (Chain::start().await, Shape::Recreate);
    let (shop, other) = (chain.shop("a").await, chain.shop("b").await);
    let container = json!({ "name": "main", "image": "till:1", "ports": [{ "containerPort": 80, "hostPort": 80 }] });
    let mut manifest = shape.manifest(json!({ "containers": [container], "terminationGracePeriodSeconds": 1 }));
    manifest["spec"]["replicas"] = 2.into();
    deploy(&chain, shape, &manifest).await;

    let mut with_secret =
        json!({ "containers": [container], "volumes": [{ "name": "a", "secret": { "secretName": "new" } }] });
    with_secret["containers"][0]["image"] = "till:2".into();
    shape.ship(&chain.world.admin, &with_secret).await;
    for shop in [&shop, &other] {
        shop.until_update_is("Waiting/Dependency").await;
    }
    choices::run(&shop, &["hold"]).await.success();
    chain.world.admin.post(&format!("{DEFAULT}/secrets"), &json!({ "metadata": { "name": "new" } })).await.ok();
    other.until_update_is("Waiting/Turn").await;
    until("the hub knows that", async || fences(&chain).await[0].to_string().contains("preparedFor")).await;
    assert_eq!((shop.starts(), other.starts()), (vec!["till:1".into()], vec!["till:1".into()]));
    assert_eq!(chain.record.lock().most_closed, 0);

    // The cluster has yet to notice this, so the other shop does not hear that all are to stop.
    other.edge.cut().await;
    choices::run(&shop, &["release"]).await.success();
    shop.until_selling(&["till:2"]).await;
    assert_eq!(other.selling(), ["till:1"]);
    other.edge.reconnect().await;
    until_settled(&chain, shape, "till:2", 2).await;
    assert_eq!(chain.record.lock().most_running, 2);
    until_no_fence(&chain).await;
}
