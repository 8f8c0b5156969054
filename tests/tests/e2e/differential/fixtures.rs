//! Fills the cluster so that every selectable field has several values.

use holdfast_tests::World;
use holdfast_tests::objects::{GROUP, configmap, crd, custom, deployment, pod_spec};
use serde_json::{Value, json};

pub const NAMESPACES: [&str; 3] = ["a", "a-b", "b"];
pub const NAMES: [&str; 4] = ["one", "one-more", "two", "z.z"];

/// The path of a group and version, a plural, and whether it is namespaced.
pub const RESOURCES: [(&str, &str, bool); 16] = [
    ("/api/v1", "configmaps", true),
    ("/api/v1", "pods", true),
    ("/api/v1", "services", true),
    ("/api/v1", "secrets", true),
    ("/api/v1", "replicationcontrollers", true),
    ("/api/v1", "nodes", false),
    ("/api/v1", "namespaces", false),
    ("/apis/apps/v1", "deployments", true),
    ("/apis/apps/v1", "daemonsets", true),
    ("/apis/batch/v1", "jobs", true),
    ("/apis/certificates.k8s.io/v1", "certificatesigningrequests", false),
    ("/apis/resource.k8s.io/v1", "resourceslices", false),
    ("/apis/rbac.authorization.k8s.io/v1", "clusterroles", false),
    ("/apis/stable.example.com/v1", "crontabs", true),
    ("/apis/stable.example.com/v2", "crontabs", true),
    ("/apis/stable.example.com/v1", "flock", false),
];

/// Those of [`RESOURCES`] that the cluster's release has.
pub async fn resources(world: &World) -> Vec<(&'static str, &'static str, bool)> {
    let minor = world.cluster.minor_version().await;
    RESOURCES.into_iter().filter(|(_, plural, _)| *plural != "resourceslices" || minor >= 34).collect()
}

pub async fn install_crds(world: &World) {
    let mut crontabs = crd("crontabs", "CronTab", "CronTabList");
    let spec = json!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": { "of": { "type": "string" } } });
    let first = &mut crontabs["spec"]["versions"][0];
    first["schema"]["openAPIV3Schema"]["properties"] = json!({ "spec": spec });
    first["selectableFields"] = json!([{ "jsonPath": ".spec.of" }]);
    let mut second = first.clone();
    (second["name"], second["storage"]) = (json!("v2"), json!(false));
    second["additionalPrinterColumns"] = json!([
        { "name": "Of", "type": "string", "jsonPath": ".spec.of" },
        { "name": "Age", "type": "integer", "jsonPath": ".spec.age", "priority": 1 },
        { "name": "Made", "type": "date", "jsonPath": ".metadata.creationTimestamp" },
    ]);
    crontabs["spec"]["versions"].as_array_mut().unwrap().push(second);
    let mut flock = crd("flock", "Sheep", "Meadow");
    flock["spec"]["scope"] = json!("Cluster");
    for crd in [crontabs, flock] {
        world.cluster.create_crd(&crd).await;
    }
}

pub async fn fill(world: &World) {
    let create = async |path: String, mut object: Value, name: &str, number: usize| {
        let labels = [
            json!({}),
            json!({ "a": "1" }),
            json!({ "a": "2", "b": "" }),
            json!({ "a": "x", "in": "notin", "example.com/c": "1" }),
            json!({ "b": "10" }),
        ];
        object["metadata"] = json!({ "name": name, "labels": labels[number % 5] });
        world.admin.post(&path, &object).await.ok();
        format!("{path}/{name}")
    };
    let set_status = async |path: String, status: Value| {
        world.admin.patch(&format!("{path}/status"), &json!({ "status": status })).await.ok()
    };
    let text = "<é> & \"𝄞\" \\ \n\t\u{0} \u{2028}";
    for (index, namespace) in NAMESPACES.into_iter().enumerate() {
        world.cluster.create_namespace(namespace).await;
        let at = |prefix: &str, plural: &str| format!("{prefix}/namespaces/{namespace}/{plural}");
        for (name, n) in NAMES.into_iter().zip(4 * index..) {
            let mut map = configmap(name, json!({}));
            map["data"]["text"] = text.into();
            create(at("/api/v1", "configmaps"), map, name, n).await;
            create(
                at("/api/v1", "secrets"),
                json!({ "type": (["Opaque", "example.com/x"][n % 2]), "stringData": { "a": text } }),
                name,
                n,
            )
            .await;
            create(at("/apis/apps/v1", "deployments"), deployment("app"), name, n).await;

            let mut tab = custom("CronTab", name);
            tab["spec"] = json!({ "of": name, "age": n, "text": text, "numbers": [i64::MAX, -0.5, 1e300, 1e-7], "Empty": {}, "null": [null] });
            create(at(&format!("/apis/{GROUP}/v{}", 1 + n % 2), "crontabs"), with_version(tab, 1 + n % 2), name, n)
                .await;

            let mut spec = pod_spec();
            (spec["nodeName"], spec["hostNetwork"]) = (json!(["", "one", "two"][n % 3]), json!(n % 4 == 1));
            (spec["restartPolicy"], spec["serviceAccountName"]) =
                (json!(["Always", "Never"][n % 2]), json!(["", "one"][n % 2]));
            spec["schedulerName"] = json!(["", "", "one"][n % 3]);
            let pod = create(at("/api/v1", "pods"), json!({ "spec": spec }), name, n).await;
            match n % 4 {
                0 => {
                    _ = set_status(
                        pod,
                        json!({ "phase": "Running", "podIP": "127.0.0.9", "podIPs": [{ "ip": "127.0.0.9" }] }),
                    )
                    .await
                }
                3 if n % 3 == 0 => _ = set_status(pod, json!({ "nominatedNodeName": "one" })).await,
                3 => _ = set_status(pod, json!({ "phase": "Succeeded" })).await,
                _ => {}
            }

            let ports = json!([{ "port": 80 }]);
            let services = [
                json!({ "ports": ports }),
                json!({ "clusterIP": "None" }),
                json!({ "type": "ExternalName", "externalName": "example.com" }),
            ];
            create(at("/api/v1", "services"), json!({ "spec": services[n % 3] }), &name.replace('.', "-"), n).await;
            let mut template = json!({ "metadata": { "labels": { "a": "1" } }, "spec": pod_spec() });
            let controller =
                create(at("/api/v1", "replicationcontrollers"), json!({ "spec": { "template": template } }), name, n)
                    .await;
            set_status(controller, json!({ "replicas": n % 2 })).await;
            template["spec"]["restartPolicy"] = json!("Never");
            let job = create(at("/apis/batch/v1", "jobs"), json!({ "spec": { "template": template } }), name, n).await;
            set_status(job, json!({ "succeeded": n % 2 })).await;

            let object = json!({ "kind": "Pod", "apiVersion": "v1", "namespace": namespace, "name": "one", "uid": name, "resourceVersion": "1", "fieldPath": name });
            let mut event = json!({ "involvedObject": object, "reason": name, "type": (["Normal", "Warning"][n % 2]), "reportingComponent": name });
            event["source"] = json!({ "component": (["", "one"][n % 2]) });
            create(at("/api/v1", "events"), event, name, n).await;
        }
    }
    for (name, n) in NAMES.into_iter().zip(0..) {
        create("/api/v1/nodes".into(), json!({ "spec": { "unschedulable": n == 1 } }), name, n).await;
        create(format!("/apis/{GROUP}/v1/flock"), custom("Sheep", name), name, n).await;
        let slice = json!({ "driver": name, "nodeName": (["one", "two"][n % 2]), "pool": { "name": "one", "generation": 1, "resourceSliceCount": 1 } });
        if resources(world).await.len() == RESOURCES.len() {
            create("/apis/resource.k8s.io/v1/resourceslices".into(), json!({ "spec": slice }), name, n).await;
        }
        let request = rcgen::CertificateParams::default()
            .serialize_request(&holdfast_common::tls::generate_key().unwrap())
            .unwrap()
            .pem()
            .unwrap();
        let spec = json!({ "request": k8s_openapi::ByteString(request.into()), "signerName": format!("example.com/{name}"), "usages": ["client auth"] });
        create("/apis/certificates.k8s.io/v1/certificatesigningrequests".into(), json!({ "spec": spec }), name, n)
            .await;
    }
    world.cluster.create_namespace("going").await;
    world.admin.delete("/api/v1/namespaces/going").await.ok();
}

fn with_version(mut object: Value, version: usize) -> Value {
    object["apiVersion"] = format!("{GROUP}/v{version}").into();
    object
}

/// Makes some history for watches to resume from, in every resource.
pub async fn change(world: &World) {
    let daemon_sets = "/apis/apps/v1/namespaces/a/daemonsets";
    let daemon_set = json!({ "metadata": { "name": "one" }, "spec": deployment("one")["spec"] });
    world.admin.post(daemon_sets, &daemon_set).await.ok();
    for (prefix, plural, namespaced) in resources(world).await {
        let path = format!("{prefix}/{}{plural}", if namespaced { "namespaces/a/" } else { "" });
        let first = format!("{path}/{}", holdfast_tests::api::name(&world.admin.items(&path).await[0]));
        world.admin.patch(&first, &json!({ "metadata": { "annotations": { "changed": prefix } } })).await.ok();
    }
    world.admin.delete(daemon_sets).await.ok();
    for path in [
        "/api/v1/namespaces/a/configmaps",
        "/api/v1/namespaces/b/secrets",
        "/apis/stable.example.com/v1/namespaces/a-b/crontabs",
        "/api/v1/nodes",
    ] {
        for value in [json!("1"), json!("2"), Value::Null] {
            world.admin.patch(&format!("{path}/two"), &json!({ "metadata": { "labels": { "a": value } } })).await.ok();
        }
        world.admin.delete(&format!("{path}/one-more")).await.ok();
    }
}
