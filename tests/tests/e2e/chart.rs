//! The chart, from install to uninstall.

use std::collections::HashMap;

use holdfast_tests::api::Api;
use holdfast_tests::cloud::{Cloud, join_token, kubeconfig};
use holdfast_tests::cluster::{Cluster, NAMESPACE};
use holdfast_tests::edge::Setup;
use holdfast_tests::objects::{CONFIGMAPS, crd, rule};
use holdfast_tests::process::{Process, command, program, run};
use holdfast_tests::relay::Relay;
use holdfast_tests::tools::tool;
use holdfast_tests::world::access;
use holdfast_tests::{World, repository, until};
use serde_json::{Value, json};

const OURS: &str = "namespaces/holdfast";
const DNS: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/holdfast-dns";
const CA: &str = "/api/v1/namespaces/holdfast/secrets/holdfast-ca";

#[tokio::test]
async fn an_upgrade_or_a_reinstall_keeps_the_ca_and_every_membership() {
    let mut world = World::with(&json!({}), &[]).await;
    let mut edge = world.edge("a").await;
    edge.setup.token = None;
    let ca = world.admin.get(CA).await.ok();
    edge.api.get("/api/v1/services").await.ok();
    edge.api.get(CONFIGMAPS).await.expect(403);

    let values = access(&[rule("", "configmaps", "get list watch")]);
    world.cluster.install(&values).await;
    until("the new rule is in force", async || edge.api.get(CONFIGMAPS).await.is_fresh()).await;

    world.cloud.process.kill();
    world.cluster.run("helm", &["uninstall", "holdfast", "-n", NAMESPACE]).await.success();
    for path in [
        "/apis/rbac.authorization.k8s.io/v1/clusterroles/holdfast-cloud",
        &format!("/apis/apps/v1/{OURS}/deployments/holdfast-cloud"),
    ] {
        world.admin.get(path).await.expect(404);
    }
    world.cluster.install(&values).await;
    world.cloud = Cloud::start(&world.cluster, &world.admin.base, &[]).await;
    edge.link.retarget(world.cloud.address);
    edge.restart().await;
    until("the edge is served again", async || edge.api.get(CONFIGMAPS).await.is_fresh()).await;
    assert_eq!(world.admin.get(CA).await.ok(), ca);
}

#[tokio::test]
async fn the_cloud_runs_as_the_deployment_says() {
    let cluster = Cluster::start().await;
    // The ports are fixed, so the address is this test's own.
    let host = format!("127.{}.{}.1", fastrand::u8(1..255), fastrand::u8(..));
    let mut values = json!({ "listenAddress": host, "log": { "format": "json" }, "autonomy": { "enabled": true } });
    values["extraEnv"] = json!([{ "name": "HOLDFAST_RECHECK_INTERVAL", "value": "7m" }]);
    values["images"] = json!({ "cacheSize": 8_000_000_000_u64, "sandbox": ["example.com/pause", "pause"] });
    (values["kubelet"], values["tunnel"]) =
        (json!({ "enabled": true }), json!({ "enabled": true, "certificateSecret": "tunnel" }));
    assert!(cluster.install(&values).await.contains("exec deploy/holdfast-cloud -- holdfast-cloud token create"));
    let deployment = cluster.admin.get(&format!("/apis/apps/v1/{OURS}/deployments/holdfast-cloud")).await.ok();
    assert_eq!(deployment["spec"]["replicas"], 2);
    cluster.admin.get(&format!("/apis/policy/v1/{OURS}/poddisruptionbudgets/holdfast-cloud")).await.ok();

    let pod = &deployment["spec"]["template"]["spec"];
    let restricted = json!({ "metadata": { "labels": { "pod-security.kubernetes.io/enforce": "restricted" } } });
    cluster.admin.patch(&format!("/api/v1/{OURS}"), &restricted).await.ok();
    let admit = async |spec: &Value| {
        cluster
            .admin
            .post(&format!("/api/v1/{OURS}/pods?dryRun=All"), &json!({ "metadata": { "name": "a" }, "spec": spec }))
            .await
    };
    until("the level is enforced", async || admit(&holdfast_tests::objects::pod_spec()).await.code == 403).await;
    admit(pod).await.ok();

    let container = &pod["containers"][0];
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let list = |name: &str| container[name].as_array().unwrap().iter();
    assert!(list("env").any(|variable| *variable == values["extraEnv"][0]));
    let account = kubeconfig(&cluster, &cluster.admin.base).await;
    assert_eq!(pod["volumes"][0]["secret"]["secretName"], "tunnel");
    let secret = cluster.path("tunnel");
    cluster.pki.write_for_server(&secret, &host);
    let in_pod = || {
        let mut command = cluster.command(program("holdfast-cloud"));
        let value = |variable: &Value| match variable["value"].as_str() {
            None if variable["valueFrom"].is_object() => host.clone(),
            None => String::new(),
            Some(path) if container["volumeMounts"][0]["mountPath"] == path => secret.display().to_string(),
            Some(text) => text.into(),
        };
        command.envs(list("env").map(|it| (text(&it["name"]), value(it)))).env("KUBECONFIG", &account);
        command
    };
    let mut cloud = Process::spawn(in_pod().args(list("args").map(text)), cluster.path("holdfast-cloud.log"));
    let ports: HashMap<_, _> =
        list("ports").map(|it| (text(&it["name"]), format!("{host}:{}", it["containerPort"]))).collect();
    for probe in ["livenessProbe", "readinessProbe"].map(|name| &container[name]["httpGet"]) {
        let admin = Api::new(format!("http://{}", ports[&text(&probe["port"])]));
        cloud.until("the probe passes", async || admin.get(&text(&probe["path"])).await.code == 200).await;
    }

    let tunnel = cluster.admin.get(&format!("/api/v1/{OURS}/services/holdfast-tunnel")).await.ok();
    let tunnel = format!("--server=https://{}", ports[&text(&tunnel["spec"]["ports"][0]["targetPort"])]);
    let asked =
        cluster.run("kubectl", &[&tunnel, "--certificate-authority=ca.crt", "get", "--raw=/nodes/a/metrics"]).await;
    assert!(asked.stderr.contains("no edge's"), "{asked:?}");

    // As `kubectl exec` would run it.
    let mut exec = in_pod();
    exec.args(["token", "create", "--node", "a"]);
    let output = run(exec).await;
    assert_eq!((output.stdout.lines().count(), &*output.stderr), (1, ""));
    assert_ne!(output.stdout.trim(), join_token(&cluster, "b", &[]).await);
    let service = cluster.admin.get(&format!("/api/v1/{OURS}/services/holdfast-cloud")).await.ok();
    let hub = Relay::to(ports[&text(&service["spec"]["ports"][0]["targetPort"])].parse().unwrap()).await;
    let edge = Setup::new("a", output.stdout.trim(), cluster.path("a")).start(hub).await;
    until("the edge reads", async || edge.api.get("/api/v1/services").await.is_fresh()).await;
    for line in cloud.log().lines() {
        assert_eq!(serde_json::from_str::<Value>(line).unwrap()["level"], "INFO", "{line}");
    }
}

#[tokio::test]
async fn each_option_installs() {
    let cluster = Cluster::start().await;
    for (plural, kind) in [("servicemonitors", "ServiceMonitor"), ("prometheusrules", "PrometheusRule")] {
        let mut crd = crd(plural, kind, &format!("{kind}List"));
        crd["spec"]["group"] = "monitoring.coreos.com".into();
        crd["metadata"]["name"] = format!("{plural}.monitoring.coreos.com").into();
        cluster.create_crd(&crd).await;
    }
    let monitoring = json!({ "serviceMonitor": true, "alerts": true, "labels": { "release": "ours" } });
    for kind in ["NodePort", "LoadBalancer"] {
        let notes =
            cluster.install(&json!({ "service": { "type": kind, "nodePort": 31000 }, "monitoring": monitoring })).await;
        assert!(notes.contains("--print-join-command") && !notes.contains("cannot reach the hub"));
        let service = cluster.admin.get(&format!("/api/v1/{OURS}/services/holdfast-cloud")).await.ok()["spec"].take();
        assert_eq!((&service["type"], &service["ports"][0]["nodePort"]), (&json!(kind), &json!(31000)));
    }
    let operator = async |plural: &str| {
        let path = format!("/apis/monitoring.coreos.com/v1/{OURS}/{plural}?labelSelector=release=ours");
        cluster.admin.items(&path).await.remove(0)["spec"].take()
    };
    assert_eq!(operator("prometheusrules").await["groups"][0]["rules"][0]["alert"], "HoldfastCloudDown");
    let monitor = operator("servicemonitors").await;
    let labels = monitor["selector"]["matchLabels"].as_object().unwrap().iter();
    let selector: Vec<_> = labels.map(|(key, value)| format!("{key}={}", value.as_str().unwrap())).collect();
    let services = cluster.admin.items(&format!("/api/v1/{OURS}/services?labelSelector={}", selector.join(","))).await;
    assert_eq!((services.len(), &services[0]["spec"]["ports"][0]["name"]), (1, &monitor["endpoints"][0]["port"]));

    let dns = json!({ "enabled": true, "domain": "shops.example", "upstreams": ["192.0.2.1", "[fd00::1]:53"], "pullSecrets": [{ "name": "a" }] });
    let mut tunnel = json!({ "enabled": true, "address": "192.0.2.9:10250", "serviceAnnotations": { "a": "b" } });
    let port_with = async |tunnel: &Value| {
        cluster.install(&json!({ "kubelet": { "enabled": true }, "dns": dns, "tunnel": tunnel })).await;
        let service = cluster.admin.get(&format!("/api/v1/{OURS}/services/holdfast-tunnel")).await;
        service.ok()["spec"]["ports"][0]["port"].take()
    };
    assert_eq!(port_with(&tunnel).await, 10250);
    tunnel["serviceType"] = "LoadBalancer".into();
    // Earlier releases refuse a load balancer on a kubelet's port.
    if cluster.minor_version().await >= 33 {
        assert_eq!(port_with(&tunnel).await, 10250);
    }
    tunnel["port"] = 8443.into();
    assert_eq!(port_with(&tunnel).await, 8443);
    let _cloud = Cloud::start(&cluster, &cluster.admin.base, &[]).await;
    until("the hub has made the DaemonSet", async || cluster.admin.get(DNS).await.code == 200).await;
    for (path, parts) in [
        (
            "/api/v1/namespaces/kube-system/configmaps/holdfast-dns",
            ["kubernetes shops.example", "forward . 192.0.2.1 [fd00::1]:53"],
        ),
        (DNS, ["OnDelete", r#""imagePullSecrets":[{"name":"a"}]"#]),
        ("/api/v1/namespaces/holdfast/services/holdfast-tunnel", ["LoadBalancer", r#""a":"b""#]),
        ("/apis/apps/v1/namespaces/holdfast/deployments/holdfast-cloud", ["192.0.2.9:10250", "status.podIP"]),
    ] {
        let object = cluster.admin.get(path).await.text();
        assert!(parts.iter().all(|part| object.contains(part)), "{object}");
    }
}

#[tokio::test]
async fn a_mistake_in_the_values_is_named() {
    let (home, chart) = (tempfile::tempdir().unwrap(), repository().join("deploy/helm/holdfast"));
    let template = async |setting: &str| {
        let mut helm = command(tool("helm").await, home.path());
        helm.args(["template", chart.to_str().unwrap(), "--set", setting]);
        run(helm).await
    };
    for setting in ["dns.enabled=true", "kubeProxy.enabled=true", "tunnel.enabled=true"] {
        let output = template(setting).await;
        assert!(output.stderr.contains("needs kubelet.enabled"), "{output:?}");
    }
    for (setting, named) in
        [("replica=3", "replica"), ("service.type=Public", "type"), ("edgeAccess.rules[0].verb=get", "verb")]
    {
        let output = template(setting).await;
        assert!(
            output.code == Some(1) && output.stderr.contains("schema") && output.stderr.contains(named),
            "{output:?}"
        );
    }
}

#[tokio::test]
async fn edges_and_the_hub_have_priority_levels_of_their_own() {
    let world = World::start().await;
    let edge = world.edge("a").await;
    for level in ["holdfast-edges", "holdfast-cloud"] {
        let labels = [format!("flow_schema=\"{level}\""), format!("priority_level=\"{level}\"")];
        holdfast_tests::until("a request has come in on it", async || {
            edge.api.get(CONFIGMAPS).await.ok();
            world.admin.metric("apiserver_flowcontrol_dispatched_requests_total", &[&labels[0], &labels[1]]).await > 0.0
        })
        .await;
    }
    world.cluster.install(&json!({ "flowControl": { "enabled": false } })).await;
    world.admin.get("/apis/flowcontrol.apiserver.k8s.io/v1/flowschemas/holdfast-edges").await.expect(404);
}
