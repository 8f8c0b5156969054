//! A private etcd and kube-apiserver.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::api::Api;
use crate::objects::{CRDS, random_hex};
use crate::pki::Pki;
use crate::process::{Output, Process, command, free_address, run};
use crate::tools::tool;
use crate::{repository, until};

pub const NAMESPACE: &str = "holdfast";
const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";

pub struct Cluster {
    pub admin: Api,
    pub address: SocketAddr,
    /// The admin's.
    pub kubeconfig: PathBuf,
    /// The admin's. With `-node` after it, that of the node `direct`.
    pub token: String,
    pub pki: Pki,
    apiserver_flags: Vec<&'static str>,
    authorization: &'static str,
    etcd_addresses: [SocketAddr; 2],
    apiserver: Option<Process>,
    etcd: Option<Process>,
    directory: TempDir,
}

impl Cluster {
    pub async fn start() -> Self {
        // That plugin needs kube-controller-manager.
        Self::with_flags(&["--disable-admission-plugins=ServiceAccount"]).await
    }

    pub async fn with_flags(apiserver_flags: &[&'static str]) -> Self {
        let directory = tempfile::Builder::new().prefix("holdfast-").tempdir().unwrap();
        let token = random_hex(&mut fastrand::Rng::new(), 16);
        let key = holdfast_common::tls::generate_key().unwrap();
        fs::write(directory.path().join("sa.key"), key.serialize_pem()).unwrap();
        fs::write(directory.path().join("sa.pub"), key.public_key_pem()).unwrap();
        fs::write(
            directory.path().join("tokens.csv"),
            format!("{token},admin,admin,system:masters\n{token}-node,system:node:direct,direct,system:nodes\n"),
        )
        .unwrap();
        let pki = Pki::new();
        pki.write_for_apiserver(directory.path());
        let mut cluster = Self::stopped(directory, token, pki, apiserver_flags);
        cluster.start_etcd().await;
        cluster.start_apiserver().await;
        cluster
    }

    fn stopped(directory: TempDir, token: String, pki: Pki, apiserver_flags: &[&'static str]) -> Self {
        let address = free_address();
        let admin = Api::new(format!("https://{address}")).with_token(&token);
        let etcd_addresses = [free_address(), free_address()];
        let mut cluster = Self {
            admin,
            address,
            kubeconfig: PathBuf::new(),
            token: token.clone(),
            pki,
            apiserver_flags: apiserver_flags.into(),
            authorization: "--authorization-mode=Node,RBAC",
            etcd_addresses,
            apiserver: None,
            etcd: None,
            directory,
        };
        cluster.kubeconfig = cluster.write_kubeconfig("admin", &cluster.admin.base, &token);
        cluster
    }

    /// 34 for Kubernetes 1.34.
    pub async fn minor_version(&self) -> u32 {
        self.admin.get("/version").await.ok()["minor"].as_str().unwrap().trim_end_matches('+').parse().unwrap()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = command(program, self.directory.path());
        command.current_dir(self.directory.path());
        command
    }

    pub async fn start_etcd(&mut self) {
        let [client, peer] = self.etcd_addresses.map(|address| format!("http://{address}"));
        let mut etcd = self.command(tool("etcd").await);
        etcd.args(["--data-dir=etcd", "--unsafe-no-fsync", "--experimental-watch-progress-notify-interval=1s"]);
        etcd.args(["--listen-client-urls", &client, "--advertise-client-urls", &client, "--listen-peer-urls", &peer]);
        etcd.args(["--initial-advertise-peer-urls", &peer, &format!("--initial-cluster=default={peer}")]);
        etcd.envs(cfg!(target_arch = "aarch64").then_some(("ETCD_UNSUPPORTED_ARCH", "arm64")));
        let health = Api::new(client);
        let etcd = self.etcd.insert(Process::spawn(&mut etcd, self.directory.path().join("etcd.log")));
        etcd.until("etcd is ready", async || health.get("/health").await.code == 200).await;
        let version = health.get("/version").await.ok()["etcdserver"].as_str().unwrap().to_owned();
        let numbers: Vec<u32> = version.split('.').map_while(|number| number.parse().ok()).collect();
        // With an older one the apiserver serves no consistent list from its cache, and no streaming list.
        assert!(numbers[..] >= [3, 5, 13][..], "etcd {version} is too old: the tests need 3.5.13 or later");
    }

    pub async fn start_apiserver(&mut self) {
        let mut apiserver = self.command(tool("kube-apiserver").await);
        apiserver.args([
            format!("--etcd-servers=http://{}", self.etcd_addresses[0]),
            format!("--secure-port={}", self.address.port()),
        ]);
        apiserver.args([
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--cert-dir=certs",
            self.authorization,
            "--enable-admission-plugins=NodeRestriction",
            "--token-auth-file=tokens.csv",
            "--service-account-key-file=sa.pub",
            "--service-account-signing-key-file=sa.key",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-cluster-ip-range=10.96.0.0/16",
        ]);
        apiserver.args(&self.apiserver_flags);
        let apiserver =
            self.apiserver.insert(Process::spawn(&mut apiserver, self.directory.path().join("apiserver.log")));
        let ready = async || {
            self.admin.get("/readyz").await.code == 200
                && self.admin.get("/api/v1/namespaces/default").await.code == 200
        };
        apiserver.until("kube-apiserver is ready", ready).await;
    }

    /// Restarts the apiserver with a webhook that is asked before RBAC.
    pub async fn authorize_by_webhook(&mut self, server: &str) {
        self.write_kubeconfig("webhook", server, "");
        self.authorization = "--authorization-mode=Node,Webhook,RBAC";
        self.apiserver_flags.push("--authorization-webhook-config-file=webhook.kubeconfig");
        self.stop_apiserver();
        self.start_apiserver().await;
    }

    /// Starts kube-controller-manager or kube-scheduler, as the admin.
    pub async fn start_controller(&self, name: &str, flags: &[&str]) -> Process {
        let mut command = self.command(tool(name).await);
        command.args(["--leader-elect=false", "--secure-port=0", "--kubeconfig"]).arg(&self.kubeconfig);
        Process::spawn(command.args(flags), self.path(&format!("{name}.log")))
    }

    /// Of the apiserver and etcd together.
    pub fn processor_time(&self) -> std::time::Duration {
        self.apiserver.iter().chain(&self.etcd).map(Process::processor_time).sum()
    }

    pub fn stop_apiserver(&mut self) {
        self.apiserver = None;
    }

    pub fn stop_etcd(&mut self) {
        self.etcd = None;
    }

    async fn etcdctl(&self, arguments: &[&str]) {
        let mut etcdctl = self.command(tool("etcdctl").await);
        etcdctl.arg(format!("--endpoints=http://{}", self.etcd_addresses[0])).args(arguments);
        run(etcdctl).await.success();
    }

    /// Stores an object as it is, as an older apiserver would have. `key` is what follows `/registry/`.
    pub async fn put_in_etcd(&self, key: &str, object: &Value) {
        self.etcdctl(&["put", &format!("/registry/{key}"), &object.to_string()]).await;
    }

    pub async fn compact(&self, version: u64) {
        self.etcdctl(&["compact", &version.to_string()]).await;
    }

    pub async fn back_up(&self) {
        self.etcdctl(&["snapshot", "save", "backup.db"]).await;
    }

    pub async fn restore(&mut self) {
        (self.apiserver, self.etcd) = (None, None);
        fs::remove_dir_all(self.path("etcd")).unwrap();
        self.start_from_backup().await;
    }

    async fn start_from_backup(&mut self) {
        self.etcdctl(&["snapshot", "restore", "backup.db", "--data-dir=etcd"]).await;
        self.start_etcd().await;
        self.start_apiserver().await;
    }

    /// A second cluster, with this one's keys and its last backup. This one goes on running.
    pub async fn restore_beside(&self) -> Self {
        let directory = tempfile::Builder::new().prefix("holdfast-").tempdir().unwrap();
        let mut copy = self.command("cp");
        copy.args(["-r", "backup.db", "certs", "sa.key", "sa.pub", "tokens.csv"]).arg(directory.path());
        run(copy).await.success();
        let mut restored = Self::stopped(directory, self.token.clone(), Pki::new(), &self.apiserver_flags);
        restored.start_from_backup().await;
        restored
    }

    pub fn write_kubeconfig(&self, name: &str, server: &str, token: &str) -> PathBuf {
        let ca = server.starts_with("https").then(|| self.path("certs/apiserver.crt"));
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{ "name": "it", "cluster": { "server": server, "certificate-authority": ca } }],
            "users": [{ "name": "it", "user": { "token": token } }],
            "contexts": [{ "name": "it", "context": { "cluster": "it", "user": "it" } }],
            "current-context": "it",
        });
        let path = self.path(&format!("{name}.kubeconfig"));
        fs::write(&path, config.to_string()).unwrap();
        path
    }

    /// kubectl or helm, as the admin.
    pub async fn as_admin(&self, name: &str, arguments: &[&str]) -> Command {
        let mut command = self.command(tool(name).await);
        command.env("KUBECONFIG", &self.kubeconfig).args(arguments);
        command
    }

    pub async fn run(&self, name: &str, arguments: &[&str]) -> Output {
        run(self.as_admin(name, arguments).await).await
    }

    /// Installs or upgrades the chart, and gives what Helm printed.
    pub async fn install(&self, values: &Value) -> String {
        self.install_chart(&repository().join("deploy/helm/holdfast"), values).await
    }

    pub async fn install_chart(&self, chart: &Path, values: &Value) -> String {
        fs::write(self.path("values.json"), values.to_string()).unwrap();
        let arguments = [
            "upgrade",
            "--install",
            "holdfast",
            chart.to_str().unwrap(),
            "-n",
            NAMESPACE,
            "--create-namespace",
            "-f",
            "values.json",
        ];
        let notes = self.run("helm", &arguments).await.success();
        until("EdgeNodes are served", async || {
            self.admin.get("/apis/holdfast.io/v1alpha1/edgenodes").await.code == 200
        })
        .await;
        // Now and then a new apiserver writes an Event about its own Service, which tests of Events would find.
        self.admin.delete("/api/v1/namespaces/default/events?fieldSelector=involvedObject.name=kubernetes").await.ok();
        notes
    }

    pub async fn token(&self, namespace: &str, account: &str) -> String {
        self.request_token(namespace, account, json!({ "expirationSeconds": 86_400 })).await
    }

    async fn request_token(&self, namespace: &str, account: &str, spec: Value) -> String {
        let request = json!({ "spec": spec });
        let reply =
            self.admin.post(&format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"), &request).await;
        reply.ok()["status"]["token"].as_str().unwrap().into()
    }

    /// A token of an account in `default` that ends as a pod's does, with [`Cluster::end_token`].
    pub async fn mortal_token(&self, account: &str) -> String {
        self.admin.post("/api/v1/namespaces/default/secrets", &json!({ "metadata": { "name": "life" } })).await.ok();
        let bound = json!({ "boundObjectRef": { "apiVersion": "v1", "kind": "Secret", "name": "life" } });
        self.request_token("default", account, bound).await
    }

    pub async fn end_token(&self, token: &str) {
        self.admin.delete("/api/v1/namespaces/default/secrets/life").await.ok();
        until("the token has ended", async || self.admin.with_token(token).get("/api").await.code == 401).await;
    }

    /// The token of a new ServiceAccount in `default` that has these rules.
    pub async fn account(&self, name: &str, rules: &[Value]) -> String {
        self.admin
            .post("/api/v1/namespaces/default/serviceaccounts", &json!({ "metadata": { "name": name } }))
            .await
            .ok();
        self.grant(name, &format!("system:serviceaccount:default:{name}"), rules).await;
        self.token("default", name).await
    }

    pub async fn create_namespace(&self, name: &str) {
        self.admin.post("/api/v1/namespaces", &json!({ "metadata": { "name": name } })).await.ok();
    }

    pub async fn create_crd(&self, crd: &Value) {
        self.admin.post(CRDS, crd).await.ok();
        let spec = &crd["spec"];
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let path = format!(
            "/apis/{}/{}/{}",
            text(&spec["group"]),
            text(&spec["versions"][0]["name"]),
            text(&spec["names"]["plural"])
        );
        until("the CRD is served", async || self.admin.get(&path).await.code == 200).await;
    }

    /// Binds a ClusterRole called `name` to a user, and waits until its first rule is in force.
    pub async fn grant(&self, name: &str, user: &str, rules: &[Value]) {
        let metadata = json!({ "name": name });
        self.admin.post(&format!("{RBAC}/clusterroles"), &json!({ "metadata": metadata, "rules": rules })).await.ok();
        let role = json!({ "apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name });
        let binding = json!({ "metadata": metadata, "roleRef": role, "subjects": [{ "kind": "User", "name": user }] });
        self.admin.post(&format!("{RBAC}/clusterrolebindings"), &binding).await.ok();
        until("the rule is in force", async || self.allows(user, &rules[0]).await).await;
    }

    /// Undoes [`Cluster::grant`].
    pub async fn withdraw(&self, name: &str) {
        let rule = self.admin.get(&format!("{RBAC}/clusterroles/{name}")).await.ok()["rules"][0].take();
        let binding = self.admin.get(&format!("{RBAC}/clusterrolebindings/{name}")).await.ok();
        for resource in ["clusterrolebindings", "clusterroles"] {
            self.admin.delete(&format!("{RBAC}/{resource}/{name}")).await.ok();
        }
        until("the rule is gone", async || !self.allows(binding["subjects"][0]["name"].as_str().unwrap(), &rule).await)
            .await;
    }

    /// Goes by the first group, resource, verb and name of the rule.
    pub async fn allows(&self, user: &str, rule: &Value) -> bool {
        let attributes = json!({ "group": rule["apiGroups"][0], "resource": rule["resources"][0], "verb": rule["verbs"][0], "name": rule["resourceNames"][0] });
        let review = json!({ "spec": { "user": user, "resourceAttributes": attributes } });
        self.admin.post("/apis/authorization.k8s.io/v1/subjectaccessreviews", &review).await.ok()["status"]["allowed"]
            == true
    }

    /// How many watches of a resource the apiserver has open.
    pub async fn watches(&self, resource: &str) -> f64 {
        self.admin
            .metric("apiserver_longrunning_requests", &[&format!("resource=\"{resource}\""), "verb=\"WATCH\""])
            .await
    }
}
