//! The shop's pods: two databases, and a till that buys from them by name. Each writes what happens to it, and when.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};

use crate::node::pod::Pod;
use crate::node::{Site, image};
use crate::objects::rule;

/// The time since the host's boot, which pods can read too.
pub type Moment = Duration;

const BUY: &str = r#"read now _ </proc/uptime; echo "$now start" >>/out/till-starts
while :; do
    read now _ </proc/uptime
    seller=$(busybox timeout 1 wget -q -O- http://db.default.svc.cluster.local/name 2>/dev/null)
    echo "$now ${seller:-lost}" >>/out/sales
    sleep 0.1
done"#;
const SELL: &str = r#"mkdir -p /www/cgi-bin /out/$POD; echo $POD >/www/name; echo -n $POD_IP >/out/$POD/address
cat >/www/cgi-bin/ready <<END
#!/bin/sh
read now _ </proc/uptime
if [ -e /out/$POD/unready ]; then code=503; else code=200; fi
echo "\$now \$code" >>/out/$POD/probes
printf 'Status: %s\r\n\r\n' \$code
END
busybox chmod +x /www/cgi-bin/ready
trap exit TERM
httpd -f -p 8080 -h /www & wait"#;

pub fn now() -> Moment {
    moment(fs::read_to_string("/proc/uptime").unwrap().split(' ').next().unwrap())
}

fn moment(seconds: &str) -> Moment {
    Duration::from_secs_f64(seconds.parse().unwrap())
}

pub struct Workload {
    pub till: Pod,
    directory: PathBuf,
}

impl Workload {
    pub async fn deploy(site: &Site, node: &str) -> Self {
        let (admin, default) = (&site.admin, "/api/v1/namespaces/default");
        let port = json!([{ "name": "sql", "port": 80, "targetPort": "sql" }]);
        for (name, cluster_ip) in [("db", None), ("db-pods", Some("None"))] {
            let spec = json!({ "selector": { "app": "db" }, "ports": port, "clusterIP": cluster_ip });
            admin
                .post(&format!("{default}/services"), &json!({ "metadata": { "name": name }, "spec": spec }))
                .await
                .ok();
        }
        site.create_files().await;
        let mut till = site.pod_spec(node).await;
        // Behind an edge the hub does this. Without it, the first outage would end with other pods.
        let stays = |key| json!({ "key": format!("node.kubernetes.io/{key}"), "operator": "Exists" });
        if node == "direct" {
            till["tolerations"] = json!(["unreachable", "not-ready"].map(stays));
        }
        let from = |name, path| json!({ "name": name, "valueFrom": { "fieldRef": { "fieldPath": path } } });
        let container = |name: &str, script: &str| -> Value {
            json!({
                "name": name,
                "image": image::NAME,
                "command": ["sh", "-c", script],
                "env": [from("POD", "metadata.name"), from("POD_IP", "status.podIP")],
                "volumeMounts": [{ "name": "out", "mountPath": "/out" }],
            })
        };

        let mut database = container("db", SELL);
        database["ports"] = json!([{ "name": "sql", "containerPort": 8080 }]);
        let probe = json!({ "path": "/cgi-bin/ready", "port": "sql" });
        database["readinessProbe"] =
            json!({ "httpGet": probe, "periodSeconds": 1, "timeoutSeconds": 10, "failureThreshold": 1 });
        let mut pod = till.clone();
        (pod["containers"], pod["volumes"]) = (json!([database]), json!([till["volumes"][0]]));
        let set = json!({
            "serviceName": "db-pods",
            "replicas": 2,
            "podManagementPolicy": "Parallel",
            "selector": { "matchLabels": { "app": "db" } },
            "template": { "metadata": { "labels": { "app": "db" } }, "spec": pod },
        });
        let set = json!({ "metadata": { "name": "db" }, "spec": set });
        admin.post("/apis/apps/v1/namespaces/default/statefulsets", &set).await.ok();

        admin.post(&format!("{default}/serviceaccounts"), &json!({ "metadata": { "name": "till" } })).await.ok();
        site.cluster.grant("till", "system:serviceaccount:default:till", &[rule("", "configmaps", "list")]).await;
        till["serviceAccountName"] = "till".into();
        till["containers"].as_array_mut().unwrap().push(container("buyer", BUY));
        Self { till: site.deploy("till", 1, json!({}), till).await.remove(0), directory: site.cluster.path("pods") }
    }

    /// The whole lines of a file that begin with a time after `since`.
    pub fn events(&self, file: &str, since: Moment) -> Vec<(Moment, String)> {
        let text = fs::read_to_string(self.directory.join(file)).unwrap_or_default();
        let lines = text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')?.split_once(' '));
        lines.map(|(time, what)| (moment(time), what.into())).filter(|(time, _)| *time > since).collect()
    }

    /// When each attempt began, and the database that sold, or `lost`.
    pub fn sales(&self, since: Moment) -> Vec<(Moment, String)> {
        self.events("sales", since)
    }

    pub fn first_probe(&self, database: &str, passes: bool, since: Moment) -> Option<Moment> {
        let probes = self.events(&format!("{database}/probes"), since);
        probes.into_iter().find(|(_, code)| (code == "200") == passes).map(|(time, _)| time)
    }

    pub fn till_start(&self, since: Moment) -> Option<Moment> {
        self.events("till-starts", since).first().map(|(time, _)| *time)
    }

    /// It goes on selling to whoever asks; only its probe fails.
    pub fn set_ready(&self, database: &str, is_ready: bool) {
        let file = self.directory.join(database).join("unready");
        if is_ready { fs::remove_file(file) } else { fs::write(file, "") }.unwrap();
    }

    pub fn address(&self, database: &str) -> String {
        fs::read_to_string(self.directory.join(database).join("address")).unwrap_or_default()
    }
}
