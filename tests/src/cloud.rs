//! `holdfast-cloud`, run with the chart's ServiceAccount.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::api::Api;
use crate::cluster::{Cluster, NAMESPACE};
use crate::process::{Output, Process, free_address, program, run};

pub const ACCOUNT: &str = "system:serviceaccount:holdfast:holdfast-cloud";

pub struct Cloud {
    pub address: SocketAddr,
    pub admin: Api,
    pub process: Process,
    pub command: Command,
    log: PathBuf,
}

/// `server` is the apiserver's address, or that of something in front of it.
pub async fn kubeconfig(cluster: &Cluster, server: &str) -> PathBuf {
    cluster.write_kubeconfig(
        &format!("cloud-{}", fastrand::u32(..)),
        server,
        &cluster.token(NAMESPACE, "holdfast-cloud").await,
    )
}

impl Cloud {
    /// Does not wait until it is ready.
    pub async fn spawn(cluster: &Cluster, server: &str, flags: &[&str]) -> Self {
        Self::spawn_as(cluster.command(program("holdfast-cloud")), cluster, server, flags).await
    }

    /// `command` has the program and its environment.
    pub async fn spawn_as(mut command: Command, cluster: &Cluster, server: &str, flags: &[&str]) -> Self {
        let (address, admin) = (free_address(), free_address());
        command.args([
            "run",
            "--namespace",
            NAMESPACE,
            "--listen",
            &address.to_string(),
            "--admin-listen",
            &admin.to_string(),
        ]);
        command.arg("--kubeconfig").arg(kubeconfig(cluster, server).await).args(flags);
        let log = cluster.path(&format!("holdfast-cloud-{}.log", address.port()));
        Self {
            address,
            admin: Api::new(format!("http://{admin}")),
            process: Process::spawn(&mut command, log.clone()),
            command,
            log,
        }
    }

    pub async fn start(cluster: &Cluster, server: &str, flags: &[&str]) -> Self {
        let mut cloud = Self::spawn(cluster, server, flags).await;
        cloud.ready().await;
        cloud
    }

    pub async fn ready(&mut self) {
        self.process.until("the cloud is ready", async || self.admin.get("/readyz").await.code == 200).await;
    }

    pub async fn restart(&mut self) {
        self.process.kill();
        self.process = Process::spawn(&mut self.command, self.log.clone());
        self.ready().await;
    }

    pub async fn informers(&self, state: &str) -> f64 {
        self.admin.metric("holdfast_cloud_informers", &[state]).await
    }

    pub async fn connections(&self) -> f64 {
        self.admin.metric("holdfast_cloud_connections", &[]).await
    }
}

pub async fn join_token(cluster: &Cluster, name: &str, flags: &[&str]) -> String {
    join_token_from(&program("holdfast-cloud"), cluster, name, flags).await
}

pub async fn join_token_from(program: &Path, cluster: &Cluster, name: &str, flags: &[&str]) -> String {
    let mut command = cluster.command(program);
    command.env("KUBECONFIG", kubeconfig(cluster, &cluster.admin.base).await);
    command.args(["token", "create", "--namespace", NAMESPACE, "--node", name]).args(flags);
    run(command).await.success().strip_suffix('\n').unwrap().into()
}

/// Runs a command with the chart's own account, as in its pod.
pub async fn execute(cluster: &Cluster, arguments: &str) -> Output {
    let mut command = cluster.command(program("holdfast-cloud"));
    command.env("KUBECONFIG", kubeconfig(cluster, &cluster.admin.base).await).args(arguments.split_whitespace());
    run(command).await
}

/// Runs a line of the manual that patches an `EdgeNode`.
pub async fn patch_as_in_manual(cluster: &Cluster, line: &str) {
    let (words, patch) = line.trim().split_once(" '").unwrap();
    let arguments: Vec<_> = words.split(' ').skip(1).chain([patch.trim_end_matches('\'')]).collect();
    cluster.run("kubectl", &arguments).await.success();
}

/// Lets a device have its data key back, as the manual has it. `condition` is its `RecoveryRequested`.
pub async fn approve_recovery(cluster: &Cluster, edge: &str, condition: &serde_json::Value) {
    let time = condition["message"].as_str().unwrap().rsplit(' ').next().unwrap();
    let line = crate::blocks_in("reference/sealing.md", "sh").remove(0);
    patch_as_in_manual(cluster, &line.replace("shop-17", edge).replace("2027-03-01T06:12:40Z", time)).await;
}
