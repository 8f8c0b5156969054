//! The view's versions beside the cluster's.

use holdfast_tests::api::{name, version};
use holdfast_tests::{released, until};
use http::Method;
use serde_json::{Value, json};

use super::outages::{OF_DB, Proxy, ready, running};
use super::{Bench, SLICES, report};

impl Bench {
    async fn put(&self, slice: &Value) -> holdfast_tests::api::Answer {
        self.edge
            .api
            .send(Method::PUT, &format!("{SLICES}/{}", name(slice)), "application/json", slice.to_string())
            .await
    }

    /// Offline, the view makes more versions than the cluster does.
    async fn flap_offline(&self) {
        self.edge.cut().await;
        for round in 0..40 {
            report(&self.kubelet, "db", &running(round % 2 == 1, "10.244.0.2")).await.expect(503);
        }
    }

    async fn may_update_slices(&self) {
        let rule = holdfast_tests::objects::rule("discovery.k8s.io", "endpointslices", "update");
        let rbac = "/apis/rbac.authorization.k8s.io/v1/namespaces/default";
        let metadata = json!({ "name": "slices" });
        self.world.admin.post(&format!("{rbac}/roles"), &json!({ "metadata": metadata, "rules": [rule] })).await.ok();
        let subjects = [json!({ "kind": "User", "name": self.edge.account() })];
        let binding =
            json!({ "metadata": metadata, "subjects": subjects, "roleRef": { "kind": "Role", "name": "slices" } });
        self.world.admin.post(&format!("{rbac}/rolebindings"), &binding).await.ok();
    }

    /// The edge is online again, may update slices, and has a view that is ahead of the cluster.
    async fn after_flapping() -> Self {
        let bench = Self::with_database().await;
        bench.may_update_slices().await;
        bench.flap_offline().await;
        bench.edge.reconnect().await;
        bench
    }
}

#[tokio::test]
async fn the_clusters_slices_keep_their_versions() {
    let bench = Bench::after_flapping().await;
    let own = format!("{SLICES}?fieldSelector=metadata.name=own");
    let mut watches = Vec::new();
    for api in [&bench.edge.api, &bench.world.admin] {
        let from = version(&api.get(&own).await.ok());
        watches.push(api.watch(&format!("{own}&watch=1&resourceVersion={from}")).await);
    }
    let mut next_event = async || {
        let event = watches[0].next().await.unwrap();
        assert_eq!(Some(&event), watches[1].next().await.as_ref());
        event
    };
    bench.world.admin.post(SLICES, &json!({ "metadata": { "name": "own" }, "addressType": "IPv4" })).await.ok();
    let mut slice = next_event().await["object"].take();
    slice["endpoints"] = json!([{ "addresses": ["192.0.2.1"] }]);
    let written = version(&bench.put(&slice).await.ok());
    let listed = bench.edge.api.items(&format!("{own}&resourceVersion={written}")).await;
    assert_eq!(listed[0]["metadata"], next_event().await["object"]["metadata"]);
    bench.world.admin.delete(&format!("{SLICES}/own")).await.ok();
    assert_eq!(next_event().await["type"], "DELETED");

    let newest = version(&bench.edge.api.get(SLICES).await.ok());
    bench.edge.api.get(&format!("{SLICES}?resourceVersion={newest}")).await.ok();
    bench.edge.api.get(&format!("{SLICES}?resourceVersion=9000000000000000000")).await.expect(410);
}

#[tokio::test]
async fn a_slice_of_the_view_cannot_be_written() {
    let bench = Bench::after_flapping().await;
    bench.put(&bench.slices_of_db().await[0]).await.expect(409);
}

#[tokio::test]
async fn a_view_that_the_last_release_has_stored_is_served_offline() {
    let mut bench = Bench::with_database().await;
    let program = std::mem::replace(&mut bench.edge.setup.program, released::LAST.program("holdfast-edge"));
    bench.edge.restart_without_store().await;
    bench.edge.online().await;
    bench.kubelet.get("/api/v1/pods?fieldSelector=spec.nodeName=a").await.ok();
    until("the view is there", async || bench.edge.status().await["localView"] == true).await;
    bench.pods_are_kept().await;
    bench.flap_offline().await;
    let mut proxy = Proxy::start(&bench).await;
    let mut before = bench.slices_of_db().await;

    bench.edge.setup.program = program;
    bench.edge.restart_offline().await;
    let after = bench.slices_of_db().await;
    assert_eq!(ready(&after), ["10.244.0.2"]);
    assert!(version(&after[0]) > u32::MAX.into(), "its version is still among the cluster's");
    before[0]["metadata"]["resourceVersion"] = after[0]["metadata"]["resourceVersion"].clone();
    assert_eq!(after, before);

    proxy.expect_expired(&bench).await;
    bench.edge.api.get(&format!("{SLICES}?{OF_DB}&resourceVersion={}", proxy.version)).await.expect(410);
    let mut proxy = Proxy::start(&bench).await;
    report(&bench.kubelet, "db", &running(true, "10.244.0.3")).await.expect(503);
    assert_eq!(proxy.next().await, ["10.244.0.3"]);
}
