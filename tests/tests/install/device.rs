//! What the owner of a device does with it.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use holdfast_tests::images::registry::{Kind, Registry};
use holdfast_tests::images::{Image, Packing};
use holdfast_tests::node::machine::Machine;
use holdfast_tests::node::shop::{OUTSIDE_NAME, Workload, now};
use holdfast_tests::node::{TLS_REGISTRY, image};
use holdfast_tests::upgrades::until_state;
use holdfast_tests::{blocks_in, released, until, within};
use serde_json::json;

use crate::cloud::Installation;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const NODE: &str = "/api/v1/nodes/shop";
/// Its files, addresses and units. Left out is what systemd, containerd and the pods keep for themselves.
const STATE: &str = r#"find / -xdev \( -path /var/lib/containerd -o -path /var/lib/systemd -o -path /var/log/journal \
    -o -path /var/tmp -o -path /usr/lib/modules \) -prune -o -printf '%p %y %m %l\n'
find /etc /usr/local -type f -exec sha256sum {} +
ip -4 -brief address | tr -s ' ' | sed 's/@[^ ]*//'
systemctl list-unit-files --no-legend | tr -s ' '
for unit in containerd holdfast-edge; do echo $unit $(systemctl is-active $unit); done
ctr -n k8s.io containers list --quiet; findmnt -n -l -o TARGET | grep -e kubelet -e netns/ || true"#;
const PROCESSES: &str = "systemctl show --property=MainPID --value holdfast-edge kubelet";

type State = BTreeSet<String>;

pub struct Owner<'a> {
    pub machine: Machine,
    pub cloud: &'a Installation,
    pub dist: PathBuf,
}

fn report(what: &str, time: Duration) {
    holdfast_tests::show(&format!("{what}: {time:.1?}"));
}

fn binary() -> String {
    format!("./holdfast-edge-{VERSION}-linux-amd64")
}

fn token_in(line: &str) -> &str {
    line.split(' ').find(|word| word.starts_with("hf1-")).unwrap()
}

impl Owner<'_> {
    async fn run(&self, script: &str) -> String {
        self.machine.run(script).await.success()
    }

    pub async fn state(&self) -> State {
        self.run(STATE).await.lines().map(String::from).collect()
    }

    async fn assert_state(&self, expected: &State) {
        let now = self.state().await;
        assert!(now == *expected, "new: {:#?}\ngone: {:#?}", &now - expected, expected - &now);
    }

    pub async fn install_package(&self, commands: &str) {
        self.dist.read_dir().unwrap().for_each(|file| self.machine.copy_in(&file.unwrap().path()));
        self.run(commands).await;
    }

    pub async fn hear_of_all_faults_at_once(&self, line: &str) {
        let spoil = "mv /usr/bin/kubelet /usr/lib/cni/ptp /root; echo '/swapfile file 1 0 -2' >>/run/swaps
            mkdir /etc/kubernetes; touch /etc/kubernetes/kubelet.conf
            systemd-run --unit=squatter --socket-property=ListenStream=10250 --property=Type=oneshot true";
        self.run(spoil).await;
        let before = self.state().await;
        let of_device =
            ["kubelet is missing", "from /usr/lib/cni: ptp", "/swapfile", "another cluster", ":10250 is in use"];
        let hub = line.split(' ').nth(3).unwrap();
        for (command, fault) in [
            (line.to_owned(), None),
            (line.replace("--node-name shop", "--node-name Shop_1"), Some("is no node name")),
            (line.replace("--node-name shop", "--node-name kiosk"), Some("made for another name")),
            (line.replace(hub, &hub[..hub.len() - 1]), Some("cannot reach")),
            (line.replace("hf1-", "hf1-0"), Some("mistyped")),
        ] {
            let output = self.machine.run(&command).await;
            let expected: Vec<_> = of_device.into_iter().chain(fault).collect();
            assert!(output.code == Some(1) && expected.iter().all(|it| output.stderr.contains(it)), "{output:?}");
            assert_eq!(output.stderr.matches("Remedy: ").count(), expected.len(), "{}", output.stderr);
        }
        self.assert_state(&before).await;
        self.run("mv kubelet /usr/bin; mv ptp /usr/lib/cni; rm -r /etc/kubernetes; systemctl stop squatter.socket")
            .await;
        self.run("header=$(head -1 /run/swaps); echo \"$header\" >/run/swaps").await;

        self.run("systemctl stop containerd").await;
        assert!(self.machine.run(line).await.stderr.contains("enable --now containerd"));
        self.run("systemctl start containerd").await;
        until("its CRI is up", async || self.machine.run(&format!("{line} --dry-run")).await.code == Some(0)).await;
    }

    pub async fn join(&self, line: &str) {
        let before = self.state().await;
        let foreseen = self.run(&format!("{line} --dry-run")).await;
        self.assert_state(&before).await;

        let start = Instant::now();
        let told = self.run(line).await;
        assert_eq!(self.cloud.site.readiness(NODE).await, "True", "{told}");
        report("From the pasted line to Ready", start.elapsed());
        let done: Vec<_> =
            told.lines().filter_map(|it| it.strip_prefix("Wrote ").or(it.strip_prefix("Ran "))).collect();
        assert!(done.len() > 10 && done.iter().all(|it| foreseen.contains(it)), "{foreseen}\n{told}");

        // The pattern does not match the script that has it.
        let pattern = format!("[h]{}", &token_in(line)[1..]);
        let places =
            "/etc /var/lib/private /var/lib/holdfast-join.json /run/systemd /proc/[0-9]*/cmdline /proc/[0-9]*/environ";
        assert_eq!(
            self.machine
                .run(&format!("grep -rsl -D skip '{pattern}' {places}; journalctl | grep '{pattern}'"))
                .await
                .stdout,
            ""
        );

        let fingerprint = format!("{PROCESSES}; find /etc /var/lib/holdfast-join.json -type f -printf '%p %i %T@\\n'");
        let before = self.run(&fingerprint).await;
        assert!(self.run(line).await.contains("Nothing had to change"));
        assert_eq!(self.run(&fingerprint).await, before);
    }

    /// None of this may cost it a pod.
    pub async fn paste_other_lines(&self, first: &str, pods: &Workload) {
        let starts = pods.till.starts();
        let for_no_node = self.machine.run(&self.cloud.join_command("--node shop").await).await;
        assert!(for_no_node.stderr.contains("the token is for none"), "{for_no_node:?}");
        let told = self.run(&self.cloud.join_command("--prefix sh --uses 1").await).await;
        assert!(told.contains("goes on as it has joined") && !told.contains("kubectl delete"), "{told}");

        let key = self.run("sha256sum /var/lib/holdfast/edge.key").await;
        self.cloud.kubectl("delete edgenode shop").await;
        until("it knows", async || self.machine.run("holdfast-edge status").await.stdout.contains("revoked")).await;
        assert_eq!(self.machine.run(first).await.code, Some(1));
        self.run(&self.cloud.join_command("--node shop --kubelet").await).await;
        assert_ne!(self.run("sha256sum /var/lib/holdfast/edge.key").await, key);
        Self::sells(pods).await;
        assert_eq!(pods.till.starts(), starts);
    }

    /// As a device that replaces this one, and whose owner has masked the kubelet.
    pub async fn take_the_old_name(&self, pods: &Workload) {
        self.run("systemctl mask --now kubelet; mkdir -p /var/lib/kubelet/pods").await;
        let (mut before, starts) = (self.state().await, pods.till.starts());
        self.run(&self.cloud.join_command("--node shop --kubelet").await).await;
        until("the till runs again", async || pods.till.starts() > starts).await;
        // One is its owner's, and one a checkpoint that a kubelet did not finish.
        self.run("touch /var/lib/kubelet/config.json /var/lib/kubelet/.2373025400; holdfast-edge reset").await;
        before.insert("/var/lib/kubelet/config.json f 644 ".into());
        self.assert_state(&before).await;
        self.run("systemctl unmask kubelet").await;
    }

    async fn sells(pods: &Workload) {
        let since = now();
        within(Duration::from_secs(90), "both databases sell", async || {
            ["db-0", "db-1"].iter().all(|name| pods.sales(since).iter().any(|(_, seller)| seller == name))
        })
        .await;
    }

    async fn has_logs(&self) {
        until("kubectl reaches the node", async || {
            let logs =
                self.cloud.site.cluster.run("kubectl", &["-n", "kube-system", "logs", "daemonset/holdfast-dns"]).await;
            logs.stdout.contains("CoreDNS-")
        })
        .await;
    }

    pub async fn sell_through_an_offline_reboot(&mut self) -> Workload {
        let pods = Workload::deploy(&self.cloud.site, "shop").await;
        Self::sells(&pods).await;
        self.has_logs().await;
        assert!(
            pods.till.run(&format!("busybox nslookup -type=a {OUTSIDE_NAME}. 10.200.0.1")).await.contains("192.0.2.7"),
            "pods reach out"
        );

        self.machine.reboot_unplugged().await;
        let booted = Instant::now();
        Self::sells(&pods).await;
        report("From an offline boot to sales", booted.elapsed());
        assert_eq!(self.machine.run("holdfast-edge status").await.code, Some(1), "it is offline");
        self.machine.plug_in().await;
        self.has_logs().await;
        pods
    }

    /// The device does not trust that registry, so the image can only come from the hub's pods.
    pub async fn run_an_image_from_the_hub(&self) -> Registry {
        let site = &self.cloud.site;
        let registry = Registry::start(&site.cluster, TLS_REGISTRY, Kind::Open).await;
        self.cloud.trust_private_ca(&self.dist).await;
        let (base, settings) = image::unpack(&image::busybox());
        let layers = [&*base, &image::layer_with("1", b"text".repeat(99_999))];
        let name = registry.push("sign:1", &Image::new(&layers, Packing::Plain, settings)).await;
        let spec = json!({ "nodeName": "shop", "containers": [{ "name": "main", "image": name }], "terminationGracePeriodSeconds": 0 });
        site.admin
            .post("/api/v1/namespaces/default/pods", &json!({ "metadata": { "name": "sign" }, "spec": spec }))
            .await
            .ok();
        let path = "/api/v1/namespaces/default/pods/sign";
        within(Duration::from_secs(180), "it runs", async || site.readiness(path).await == "True").await;
        site.admin.delete(path).await.ok();
        registry
    }

    /// As the guide says. The release has a kubelet.
    pub async fn be_upgraded_from_the_cloud(&self) {
        let [_, _, set_up, upgrade, _] = &blocks_in("guides/upgrade.md", "sh")[..] else {
            panic!("the guide has changed")
        };
        let push_next = set_up.lines().next().unwrap().replace(VERSION, "0.3.1");
        let commands = format!("{set_up}{push_next}; kubectl -n holdfast rollout status deploy/holdfast-cloud");
        self.cloud.run_with_tls_registry(&self.dist, &commands).await;
        until("only new replicas run", async || {
            !self.cloud.kubectl("-n holdfast get pods").await.contains("Terminating")
        })
        .await;
        self.run(&self.cloud.join_command("--node shop --kubelet --label region=north").await).await;
        self.run("echo HOLDFAST_TRIAL_TIME=75s >>/etc/holdfast/edge.env").await;
        self.cloud.run_with_tls_registry(&self.dist, &format!("{} --no-wait", upgrade.trim_end())).await;
        until_state(&self.cloud.site.admin, "shop", "0.3.1", "Upgraded", "").await;
        assert_eq!(self.cloud.run_with_tls_registry(&self.dist, upgrade).await, "1 Upgraded\n");
    }

    pub async fn reset(&self, before: &State) {
        let asked =
            self.machine.run("echo n | script --quiet --return --command 'holdfast-edge reset' /dev/null").await;
        assert!(asked.code == Some(1) && asked.stdout.contains("Go on?"), "{asked:?}");
        self.run("systemctl is-active kubelet holdfast-edge").await;
        // As a volume that the kubelet has mounted.
        self.run("mkdir /srv/volume; touch /srv/volume/data").await;
        self.run("mount --bind --mkdir /srv/volume /var/lib/kubelet/pods/mounted").await;
        assert!(self.run("holdfast-edge reset").await.contains("kubectl delete edgenode/shop node/shop"));
        self.run("rm /srv/volume/data && rmdir /srv/volume").await;
        self.assert_state(before).await;
        assert!(self.run("holdfast-edge reset").await.contains("nothing to remove"));
    }

    /// As a device from a fleet's image that replaces this one, and has the last release's package.
    pub async fn join_again_and_upgrade(&self, pods: &Workload) {
        let old = released::LAST.package(&self.cloud.site.cluster.path("released"));
        self.machine.copy_in(&old);
        self.run(&format!("dpkg --install {}", old.file_name().unwrap().display())).await;
        let before = self.state().await;
        let line = self.cloud.join_command("--prefix sh --uses 1 --kubelet --label region=north").await;
        let line = line.replacen("holdfast-edge", &binary(), 1);
        assert!(self.machine.run(&line).await.stderr.contains("kubectl delete edgenode shop"));
        self.cloud.kubectl("delete edgenode shop").await;

        let starts = pods.till.starts();
        for lines in 1..=12 {
            let kill = format!(
                "mkfifo /run/told; {line} >/run/told & head -{lines} /run/told; kill -9 $!; wait; rm /run/told"
            );
            self.run(&kill).await;
        }
        assert!(self.run(&line).await.contains("The node shop is Ready"));
        assert_eq!(self.cloud.site.admin.get(NODE).await.ok()["metadata"]["labels"]["region"], "north");
        until("the till runs again", async || pods.till.starts() > starts).await;

        let version = async || self.machine.run("holdfast-edge status -o json | grep '\"version\"'").await.stdout;
        assert!(version().await.contains("0.2.0"));
        let (starts, kubelet) = (pods.till.starts(), self.run("systemctl show --property=MainPID kubelet").await);
        let tasks = async || {
            self.run("ctr -n k8s.io tasks list | grep RUNNING")
                .await
                .lines()
                .map(|it| it[..64].to_owned())
                .collect::<State>()
        };
        let running = tasks().await;
        self.run(&format!("apt-get install --yes ./holdfast-edge_{VERSION}_amd64.deb")).await;
        assert!(version().await.contains(VERSION));
        self.has_logs().await;
        Self::sells(pods).await;
        assert_eq!(
            (pods.till.starts(), self.run("systemctl show --property=MainPID kubelet").await),
            (starts, kubelet)
        );
        assert!(tasks().await.is_superset(&running));

        self.run(&format!("holdfast-edge reset; dpkg --install {}", old.file_name().unwrap().display())).await;
        self.assert_state(&before).await;
    }

    pub async fn run_the_binary_alone(&self) {
        self.run("dpkg --purge holdfast-edge; systemctl daemon-reload; rm /usr/bin/kubelet").await;
        let hub = format!("--cloud wss://{OUTSIDE_NAME}:10000");
        let line =
            self.cloud.join_command(&format!("--node kiosk {hub}")).await.replacen("holdfast-edge", &binary(), 1);

        // No C library, and a module for names that is not there. The hub's refusal shows that it was found.
        self.machine.write("/root/bare/etc/nsswitch.conf", "hosts: absent [UNAVAIL=return] dns\n");
        self.run(&format!("cp -a --parents /etc/resolv.conf /dev/*random bare; cp {} bare/edge", binary())).await;
        let bare = format!("timeout 30 chroot bare /edge run {hub} --node-name other --token {}", token_in(&line));
        let output = self.machine.run(&bare).await;
        assert!(output.stderr.contains("the cloud refused the join"), "{output:?}");

        let before = self.state().await;
        assert!(self.run(&line).await.contains("The edge kiosk is connected"));
        assert!(self.run("holdfast-edge status").await.contains("up since"));
        self.run("holdfast-edge reset").await;
        self.assert_state(&before).await;

        // A package that comes later takes over, and stays whole.
        self.run(&self.cloud.join_command("--node kiosk").await.replacen("holdfast-edge", &binary(), 1)).await;
        self.run(&format!("dpkg --install holdfast-edge_{VERSION}_amd64.deb")).await;
        let program = "readlink /proc/$(systemctl show --property=MainPID --value holdfast-edge)/exe";
        assert_eq!(self.run(program).await, "/usr/bin/holdfast-edge\n");
        assert_eq!(self.run("/usr/bin/holdfast-edge reset >/dev/null; dpkg --verify holdfast-edge").await, "");
    }
}
