//! A real PostgreSQL in the cloud, which takes only TLS.

use std::fs::{self, Permissions};
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use tempfile::TempDir;

use crate::cluster::Cluster;
use crate::process::{Process, command, run};

pub struct Postgres {
    _server: Process,
    _directory: TempDir,
}

/// One of its programs, from Debian's package.
pub fn program(name: &str) -> PathBuf {
    let releases = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let found = releases.map(|release| release.path().join("bin").join(name)).find(|it| it.exists());
    found.unwrap_or_else(|| panic!("{name} is missing; install Debian's postgresql"))
}

impl Postgres {
    /// Its certificate is for `name`, from the cluster's CA. The user `shop` needs no password.
    pub async fn start(cluster: &Cluster, address: SocketAddr, name: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let home = directory.path();
        cluster.pki.write_for_server(home, name);
        fs::set_permissions(home.join("tls.key"), Permissions::from_mode(0o600)).unwrap();
        fs::write(home.join("hba.conf"), "hostssl all all all trust\n").unwrap();
        let mut chown = command("chown", home);
        chown.args(["-R", "nobody"]).arg(home);
        run(chown).await.success();

        // It refuses to run as root. Its shared memory goes with the namespace.
        let unprivileged = |name| {
            let mut it = command("unshare", home);
            it.current_dir(home).args("--ipc setpriv --reuid=nobody --regid=nogroup --clear-groups".split(' '));
            it.arg(program(name));
            it
        };
        let mut initdb = unprivileged("initdb");
        initdb.args(["--no-sync", "--username=shop", "data"]);
        run(initdb).await.success();
        let mut postgres = unprivileged("postgres");
        postgres.args(["-D", "data", "-h", &address.ip().to_string(), "-p", &address.port().to_string(), "-k", ""]);
        postgres.args(["--ssl=on", "--ssl_cert_file=../tls.crt", "--ssl_key_file=../tls.key", "--hba_file=hba.conf"]);
        postgres.arg("--dynamic_shared_memory_type=mmap");
        let log = cluster.path("postgres.log");
        let mut server = Process::spawn(&mut postgres, log.clone());
        let is_ready = async || fs::read_to_string(&log).unwrap().contains("ready to accept connections");
        server.until("PostgreSQL is ready", is_ready).await;
        Self { _server: server, _directory: directory }
    }
}
