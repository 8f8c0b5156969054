//! The verdict against real boots. The device is one of namespaces, whose boot takes seconds, so many pods can be tried.

use std::collections::BTreeSet;
use std::time::Duration;

use holdfast_tests::node::device::Device;
use holdfast_tests::node::pod::PODS;
use holdfast_tests::node::{Pace, PrivateNetwork, Site, image};
use holdfast_tests::relay::Mode;
use holdfast_tests::within;
use serde_json::{Value, json};

use crate::shop::NODE;

const ROUNDS: usize = 3;
const PODS_IN_ROUND: usize = 12;
const DEFAULT: &str = "/api/v1/namespaces/default";
const PATIENCE: Duration = Duration::from_secs(150);
/// It crashes while its file is there. Otherwise it leaves a sign in memory, which no boot keeps.
const MAIN: &str = "while [ ! -e /out/$0.crash ]; do : >/out/$0; sleep 0.5; done; exit 1";

/// What a pod depends on.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Need {
    Image,
    InitImage,
    ConfigMapVolume,
    SecretVariable,
    KeyOfVariable,
    KeyOfVolume,
    OptionalSecret,
    HostPath,
    NodeLabel,
    NotCrashing,
}

const NEEDS: [Need; 10] = [
    Need::Image,
    Need::InitImage,
    Need::ConfigMapVolume,
    Need::SecretVariable,
    Need::KeyOfVariable,
    Need::KeyOfVolume,
    Need::OptionalSecret,
    Need::HostPath,
    Need::NodeLabel,
    Need::NotCrashing,
];

#[derive(Debug)]
struct Case {
    name: String,
    needs: Vec<Need>,
    /// It is taken away once the pod runs.
    fault: Option<Need>,
    restart_policy: &'static str,
}

impl Case {
    fn generate(name: String, random: &mut fastrand::Rng) -> Self {
        let needs: Vec<_> = NEEDS.into_iter().filter(|_| random.bool()).collect();
        let fault = random.choice(&needs).copied().filter(|_| random.u8(..3) > 0);
        let restart_policy = random.choice(["Always", "Always", "Always", "Always", "OnFailure", "Never"]).unwrap();
        Self { name, needs, fault, restart_policy }
    }

    /// Of the object, the image or the directory for a need.
    fn name_for(&self, need: Need) -> String {
        format!("{}-{need:?}", self.name).to_lowercase()
    }

    async fn create(&self, site: &Site, device: &Device) {
        let mut main = json!({ "name": "main", "image": image::NAME, "command": ["sh", "-c", MAIN, self.name] });
        let mut volumes =
            vec![json!({ "name": "out", "hostPath": { "path": "/run/out", "type": "DirectoryOrCreate" } })];
        let (mut variables, mut init) = (Vec::new(), Vec::new());
        let mut selector = json!({});
        for &need in &self.needs {
            let name = self.name_for(need);
            let object = json!({ "metadata": { "name": name }, "data": { "key": "eWVz" } });
            for plural in ["configmaps", "secrets"] {
                site.admin.post(&format!("{DEFAULT}/{plural}"), &object).await.ok();
            }
            let tag = format!("example.com/{name}:1");
            let items = json!([{ "key": "key", "path": "key" }]);
            match need {
                Need::Image => main["image"] = tag.clone().into(),
                Need::InitImage => init.push(json!({ "name": "init", "image": tag, "command": ["sleep", "0"] })),
                Need::ConfigMapVolume => volumes.push(json!({ "name": name, "configMap": { "name": name } })),
                Need::SecretVariable => main["envFrom"] = json!([{ "secretRef": { "name": name } }]),
                Need::KeyOfVariable => {
                    variables.push(
                        json!({ "name": "A", "valueFrom": { "configMapKeyRef": { "name": name, "key": "key" } } }),
                    );
                }
                Need::KeyOfVolume => {
                    volumes.push(json!({ "name": name, "secret": { "secretName": name, "items": items } }))
                }
                Need::OptionalSecret => {
                    volumes.push(json!({ "name": name, "secret": { "secretName": name, "optional": true } }))
                }
                Need::HostPath => {
                    volumes.push(
                        json!({ "name": name, "hostPath": { "path": site.cluster.path(&name), "type": "Directory" } }),
                    );
                    std::fs::create_dir(site.cluster.path(&name)).unwrap();
                }
                Need::NodeLabel => {
                    site.admin.patch(NODE, &json!({ "metadata": { "labels": { &name: "yes" } } })).await.ok();
                    let has_it = async || {
                        device
                            .run("bin/kubectl --kubeconfig kubelet.conf get node shop --show-labels")
                            .await
                            .stdout
                            .contains(&name)
                    };
                    within(PATIENCE, "the device has the label", has_it).await;
                    selector[&name] = "yes".into();
                }
                Need::NotCrashing => {}
            }
            if [Need::Image, Need::InitImage].contains(&need) {
                device.run(&format!("ctr -n k8s.io images tag {} {tag}", image::NAME)).await.success();
            }
        }
        let mount = |volume: &Value| json!({ "name": volume["name"], "mountPath": format!("/{}", volume["name"].as_str().unwrap()) });
        main["volumeMounts"] = volumes.iter().map(mount).collect();
        main["env"] = variables.into();
        let spec = json!({
            "nodeName": "shop",
            "nodeSelector": selector,
            "restartPolicy": self.restart_policy,
            "terminationGracePeriodSeconds": 0,
            "initContainers": init,
            "containers": [main],
            "volumes": volumes,
        });
        site.admin.post(PODS, &json!({ "metadata": { "name": self.name }, "spec": spec })).await.ok();
    }

    async fn spoil(&self, site: &Site, device: &Device) {
        let Some(need) = self.fault else { return };
        let name = self.name_for(need);
        let objects = ["configmaps", "secrets"].map(|plural| format!("{DEFAULT}/{plural}/{name}"));
        match need {
            Need::Image | Need::InitImage => {
                _ = device.run(&format!("ctr -n k8s.io images rm example.com/{name}:1")).await.success()
            }
            Need::HostPath => std::fs::remove_dir(site.cluster.path(&name)).unwrap(),
            Need::NodeLabel => {
                _ = site.admin.patch(NODE, &json!({ "metadata": { "labels": { name: null } } })).await.ok()
            }
            Need::NotCrashing => _ = device.run(&format!("touch /run/out/{}.crash", self.name)).await.success(),
            Need::KeyOfVariable | Need::KeyOfVolume => {
                for object in objects {
                    site.admin.patch(&object, &json!({ "data": null })).await.ok();
                }
            }
            Need::ConfigMapVolume | Need::SecretVariable | Need::OptionalSecret => {
                for object in objects {
                    site.admin.delete(&object).await.ok();
                }
            }
        }
    }

    fn is_sound(&self) -> bool {
        self.fault.is_none_or(|need| need == Need::OptionalSecret) && self.restart_policy != "Never"
    }
}

/// The pods that the verdict names, and "" if it names the device.
async fn named(device: &Device) -> BTreeSet<String> {
    let status: Value =
        serde_json::from_str(&device.run("bin/holdfast-edge status -o json").await.stdout).unwrap_or_default();
    let Some(lacks) = status["node"]["lacks"].as_array() else { return [String::new()].into() };
    assert_eq!(status["node"]["offlineReady"], lacks.is_empty());
    lacks.iter().map(|lack| lack["pod"].as_str().unwrap_or_default().replace("default/", "")).collect()
}

async fn running(device: &Device) -> BTreeSet<String> {
    device.run("ls /run/out").await.stdout.lines().map(String::from).collect()
}

/// It checks each pod, which is more than the verdict says: a yes is that it names none.
pub async fn holds_for_generated_pods_and_faults(network: PrivateNetwork) {
    let seed = std::env::var("HOLDFAST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (site, mut random) = (Site::start(network, Pace::Usual).await, fastrand::Rng::with_seed(seed));
    let mut device = site.edge_device().await;
    for round in 0..ROUNDS {
        let cases: Vec<_> =
            (0..PODS_IN_ROUND).map(|it| Case::generate(format!("p{round}-{it}"), &mut random)).collect();
        for case in &cases {
            case.create(&site, &device).await;
        }
        let all: BTreeSet<_> = cases.iter().map(|case| case.name.clone()).collect();
        within(PATIENCE, "all pods run", async || running(&device).await.is_superset(&all)).await;
        for case in &cases {
            case.spoil(&site, &device).await;
        }
        // One that may not restart ends with its crash, and is then no pod that should run.
        let has_ended = |case: &Case| case.restart_policy == "Never" && case.fault == Some(Need::NotCrashing);
        let unsound = cases.iter().filter(|case| !case.is_sound() && !has_ended(case)).map(|case| case.name.clone());
        let unsound: BTreeSet<_> = unsound.collect();
        within(PATIENCE, &format!("it names just the unsound of {cases:#?}"), async || named(&device).await == unsound)
            .await;

        device.link.set(Mode::Cut);
        device.cut_power();
        device.power_on();
        let sound: BTreeSet<_> = cases.iter().filter(|case| case.is_sound()).map(|case| case.name.clone()).collect();
        within(PATIENCE, &format!("{sound:?} run again"), async || running(&device).await.is_superset(&sound)).await;
        assert!(!sound.is_empty() && !unsound.is_empty());

        device.link.set(Mode::Up);
        site.admin.delete(PODS).await.ok();
        within(PATIENCE, "it says yes again", async || named(&device).await.is_empty()).await;
    }
}
