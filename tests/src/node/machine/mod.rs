//! A device as its owner gets it: Debian with a live systemd, containerd, CNI plugins and a kubelet that is not set up.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use super::cgroups::Cgroups;
use super::device::{ENTER, confinement, containerd_config};
use super::{GATEWAY, Site, image, pod};
use crate::process::{Output, Process, command, run};
use crate::tools::{cache, debian_mirror, output_of, progress, tool};
use crate::{until, within};

pub(super) const PACKAGES: &str =
    "systemd,systemd-sysv,dbus,iproute2,iptables,containerd,runc,containernetworking-plugins";
const ADDRESS: &str = "10.200.0.5";

/// What Kubernetes' package has, in all that matters: it is enabled, waits for the network, and fails until it is set up.
pub(super) const KUBELET_UNIT: &str = "[Unit]\nWants=network-online.target\nAfter=network-online.target\n\
    [Service]\nExecStart=/usr/bin/kubelet --config /var/lib/kubelet/config.yaml\nRestart=always\nRestartSec=10\n\
    [Install]\nWantedBy=multi-user.target\n";
const CONFINE_UNIT: &str = "[Unit]\nDefaultDependencies=no\nBefore=sysinit.target\n\
    [Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=sh /usr/lib/confine.sh\n";
/// Without a network it never ends, where a real one gives up after two minutes.
const WAIT_ONLINE_UNIT: &str = "[Unit]\nBefore=network-online.target\n\
    [Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=sh -c 'while [ -e /unplugged ]; do sleep 0.2; done'\n";

/// The files that each machine starts from. Making them needs the host's network.
pub fn debian() -> PathBuf {
    assert!(
        which::which("systemd-nspawn").is_ok(),
        "systemd-nspawn is missing; CONTRIBUTING.md lists the packages to install"
    );
    install_debian("bookworm", PACKAGES)
}

/// Into the cache, under `name`, unless it is there.
pub(super) fn install_debian(name: &str, packages: &str) -> PathBuf {
    assert!(which::which("mmdebstrap").is_ok(), "mmdebstrap is missing; CONTRIBUTING.md lists the packages to install");
    let directory = cache().join(name);
    fs::create_dir_all(&directory).unwrap();
    let lock = File::open(&directory).unwrap();
    lock.lock().unwrap();
    let (root, made) = (directory.join("root"), directory.join("made"));
    if fs::read_to_string(&made).ok().as_deref() != Some(packages) {
        progress(&format!("Installing Debian into {}\n", root.display()));
        let _ = fs::remove_dir_all(&root);
        let mut install = Command::new("mmdebstrap");
        install.args(["--quiet", "--variant=apt", "--include", packages, "bookworm"]).arg(&root);
        output_of(install.arg(debian_mirror("apt-get".as_ref()).unwrap())).unwrap();
        fs::write(made, packages).unwrap();
    }
    root
}

pub struct Machine {
    /// The process ends before its cgroups go.
    power: Option<(Process, Cgroups)>,
    home: PathBuf,
    shared: [(&'static str, PathBuf); 2],
}

/// The first of a process's descendants that is a systemd.
fn init_below(id: u32) -> Option<u32> {
    if fs::read_to_string(format!("/proc/{id}/comm")).ok()? == "systemd\n" {
        return Some(id);
    }
    let children = fs::read_to_string(format!("/proc/{id}/task/{id}/children")).ok()?;
    children.split_whitespace().find_map(|child| init_below(child.parse().ok()?))
}

impl Machine {
    /// It has the site's images.
    pub async fn start(site: &Site, host_name: &str) -> Self {
        let (home, pods) = (site.cluster.path("machine"), site.cluster.path("pods"));
        [&home, &pods].into_iter().try_for_each(fs::create_dir_all).unwrap();
        output_of(Command::new("cp").arg("--archive").arg(debian()).arg(&home)).unwrap();
        fs::write(home.join("boot.sh"), [include_str!("../cgroups.sh"), include_str!("boot.sh")].concat()).unwrap();
        let mut machine = Self { power: None, home, shared: [("PODS", pods), ("KUBECTL", pod::kubectl().await)] };
        machine.furnish(host_name);
        fs::copy(tool("kubelet").await, machine.path("/usr/bin/kubelet")).unwrap();
        machine.power_on().await;
        until("containerd runs", async || machine.run("ctr version").await.code == Some(0)).await;
        for image in site.images.iter().chain([&image::busybox()]) {
            machine.write("/image.tar", image);
            machine.run("ctr -n k8s.io images import --snapshotter native /image.tar && rm /image.tar").await.success();
        }
        machine
    }

    fn furnish(&self, host_name: &str) {
        self.write("/etc/hostname", host_name);
        self.write("/etc/resolv.conf", format!("nameserver {GATEWAY}\n"));
        let plug_in =
            format!("ip link set eth0 up\nip address add {ADDRESS}/24 dev eth0\nip route add default via {GATEWAY}\n");
        self.write("/usr/lib/plug-in.sh", plug_in);
        self.write("/usr/lib/confine.sh", [include_str!("../sysctls.sh"), include_str!("confine.sh")].concat());
        self.write("/etc/containerd/config.toml", containerd_config("/etc/cni/net.d".as_ref(), None));
        self.write("/etc/holdfast/kubelet.conf.d/confinement.conf", confinement().to_string());
        self.write("/etc/systemd/system.conf.d/quick.conf", "[Manager]\nDefaultTimeoutStopSec=5\n");
        // What the pods write is in /tmp, which a boot would empty.
        self.write("/etc/tmpfiles.d/tmp.conf", "");
        for (name, text, target) in [
            ("confine", CONFINE_UNIT, "sysinit"),
            ("wait-online", WAIT_ONLINE_UNIT, "network-online"),
            ("kubelet", KUBELET_UNIT, "multi-user"),
        ] {
            let (unit, wants) = (
                format!("/lib/systemd/system/{name}.service"),
                self.path(&format!("/etc/systemd/system/{target}.target.wants")),
            );
            self.write(&unit, text);
            fs::create_dir_all(&wants).and_then(|()| symlink(unit, wants.join(format!("{name}.service")))).unwrap();
        }
    }

    /// On the host, for one of the machine's own.
    fn path(&self, path: &str) -> PathBuf {
        self.home.join("root").join(path.trim_start_matches('/'))
    }

    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, content)).unwrap();
    }

    /// Into `/root`, where scripts run.
    pub fn copy_in(&self, file: &Path) {
        fs::copy(file, self.path("/root").join(file.file_name().unwrap())).unwrap();
    }

    async fn power_on(&mut self) {
        let (cgroups, mut init) = (Cgroups::create(), command("sh", &self.home));
        init.current_dir(&self.home).envs(self.shared.clone()).envs([("CABLE", "machine"), ("ADDRESS", ADDRESS)]);
        init.args(["-c", ENTER, "sh"]).args(&cgroups.0);
        let mut process = Process::spawn(&mut init, self.home.join("holdfast-boot.log"));
        let id = process.id();
        process.until("systemd runs", async || init_below(id).is_some()).await;
        self.power = Some((process, cgroups));
        until("it has booted", async || self.run("systemctl is-active basic.target").await.code == Some(0)).await;
    }

    /// Through systemd. It comes up with no address and no route.
    pub async fn reboot_unplugged(&mut self) {
        self.run("touch /unplugged; systemctl reboot").await;
        let (process, _) = self.power.as_mut().unwrap();
        within(Duration::from_secs(150), "it has shut down", async || !process.is_running()).await;
        self.power = None;
        self.power_on().await;
    }

    pub async fn plug_in(&self) {
        self.run("rm /unplugged && sh /usr/lib/plug-in.sh").await.success();
    }

    /// Runs a script as root.
    pub async fn run(&self, script: &str) -> Output {
        run(self.command(script)).await
    }

    fn command(&self, script: &str) -> Command {
        let init = init_below(self.power.as_ref().expect("the machine is on").0.id()).expect("systemd runs");
        let mut nsenter = command(which::which("nsenter").unwrap(), "/root".as_ref());
        nsenter.env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin");
        nsenter.args(["--all", &format!("--target={init}"), "sh", "-c", &format!("cd /root; {script}")]);
        nsenter
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        let is_up = self.power.as_ref().is_some_and(|(process, _)| init_below(process.id()).is_some());
        if std::thread::panicking() && is_up {
            let script = "for unit in confine containerd holdfast-edge kubelet; do journalctl -n 8 -u $unit; done";
            eprintln!("--- the machine\n{}", output_of(&mut self.command(script)).unwrap_or_default());
        }
    }
}
