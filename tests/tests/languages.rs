//! The manual's kubeconfig, with the official clients for Python and JavaScript. Each takes a local lease and writes an
//! Event while the link is down.

use std::path::{Path, PathBuf};
use std::process::Command;

use holdfast_tests::objects::{CONFIGMAPS, rule};
use holdfast_tests::process::{command, run};
use holdfast_tests::tools::cache;
use holdfast_tests::world::access;
use holdfast_tests::{World, until};
use serde_json::json;

const PYTHON: &str = r#"
import kubernetes
kubernetes.config.load_kube_config()
core, leases = kubernetes.client.CoreV1Api(), kubernetes.client.CoordinationV1Api()
print(core.list_namespaced_config_map("default").items[0].metadata.name)
lease = leases.create_namespaced_lease("default", {"metadata": {"name": "python"}})
lease.spec.holder_identity = "python"
print(leases.replace_namespaced_lease("python", "default", lease).spec.holder_identity)
core.create_namespaced_event("default", {"metadata": {"name": "python"}, "involvedObject": {"name": "python"}})
"#;

const JAVASCRIPT: &str = r#"
import * as k8s from "@kubernetes/client-node";
const config = new k8s.KubeConfig(); config.loadFromDefault();
const [core, leases] = [k8s.CoreV1Api, k8s.CoordinationV1Api].map((api) => config.makeApiClient(api));
const [namespace, name] = ["default", "javascript"];
console.log((await core.listNamespacedConfigMap({ namespace })).items[0].metadata.name);
const body = await leases.createNamespacedLease({ namespace, body: { metadata: { name } } });
body.spec = { holderIdentity: name, renewTime: new k8s.V1MicroTime() };
console.log((await leases.replaceNamespacedLease({ namespace, name, body })).spec.holderIdentity);
await core.createNamespacedEvent({ namespace, body: { metadata: { name }, involvedObject: { name } } });
"#;

/// Runs a package manager once, in a directory of the tools' cache.
fn install(name: &str, words: &str) -> PathBuf {
    let (directory, words) = (cache().join(name), words.split(' ').collect::<Vec<_>>());
    if !directory.join("installed").exists() {
        std::fs::create_dir_all(&directory).unwrap();
        let status = Command::new(words[0]).args(&words[1..]).current_dir(&directory).status();
        assert!(status.as_ref().is_ok_and(|it| it.success()), "{words:?} has failed: {status:?}");
        std::fs::write(directory.join("installed"), "").unwrap();
    }
    directory
}

async fn works_offline(name: &str, directory: &Path, words: &[&str]) {
    let rules = [rule("", "configmaps events", "*"), rule("coordination.k8s.io", "leases", "*")];
    let world = World::with(&access(&rules), &[]).await;
    let edge = world.connect(world.setup("a").await.with_flags(&["--local-lease", "default/*"])).await;
    world.create(&["prices"]).await;
    let events = "/api/v1/namespaces/default/events";
    edge.api.get(CONFIGMAPS).await.ok();
    edge.api.get("/apis/coordination.k8s.io/v1/namespaces/default/leases").await.ok();
    edge.api.post(events, &json!({ "metadata": { "name": "first" } })).await.ok();

    edge.cut().await;
    let mut program = command(words[0], &edge.setup.home);
    program.args(&words[1..]).current_dir(directory).env("KUBECONFIG", edge.write_kubeconfig());
    assert_eq!(run(program).await.success(), format!("prices\n{name}\n"));
    edge.reconnect().await;
    until("its Event arrives", async || world.admin.get(&format!("{events}/{name}")).await.code == 200).await;
}

#[tokio::test]
async fn the_python_client_works_offline() {
    let directory = install("python-client", "python3 -m pip install --quiet --target . kubernetes==37.0.3");
    works_offline("python", &directory, &["python3", "-c", PYTHON]).await;
}

#[tokio::test]
async fn the_javascript_client_works_offline() {
    let directory =
        install("javascript-client", "npm install --prefix . --ignore-scripts @kubernetes/client-node@1.4.0");
    works_offline("javascript", &directory, &["node", "--input-type=module", "--eval", JAVASCRIPT]).await;
}
