//! A disk with Debian 12 and its packages as they come, a kubelet that is not set up, and a shell for the test.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::node::machine::{KUBELET_UNIT, PACKAGES, install_debian};
use crate::tools::{output_of, tool};

const SIZE: &str = "4G";
const SHELL_UNIT: &str =
    "[Service]\nExecStart=sh /usr/lib/shell.sh\nWorkingDirectory=/root\nRestart=always\nOOMScoreAdjust=-1000\n";
const DHCP: &str = "[Match]\nName=e*\n[Network]\nDHCP=ipv4\nLinkLocalAddressing=no\n";

/// The files that each disk starts from. Making them needs the host's network.
pub fn debian() -> PathBuf {
    for name in ["qemu-system-x86_64", "mke2fs"] {
        assert!(which::which(name).is_ok(), "{name} is missing; CONTRIBUTING.md lists the packages to install");
    }
    install_debian(
        "bookworm-vm",
        &format!("{PACKAGES},udev,kmod,nftables,zstd,initramfs-tools,linux-image-cloud-amd64"),
    )
}

/// `files` go into `/root`, each under its name.
pub async fn create(image: &Path, host_name: &str, files: Vec<(String, Vec<u8>)>) {
    let root = image.with_extension("root");
    output_of(Command::new("cp").arg("--archive").arg(debian()).arg(&root)).unwrap();
    let write = |path: &str, content: &[u8]| fs::write(root.join(path), content).unwrap();
    write("etc/hostname", host_name.as_bytes());
    write("etc/hosts", b"127.0.0.1\tlocalhost\n");
    write("etc/fstab", b"/dev/vda / ext4 defaults 0 1\n");
    write("etc/systemd/network/wired.network", DHCP.as_bytes());
    write("usr/lib/shell.sh", include_bytes!("shell.sh"));
    write("lib/systemd/system/shell.service", SHELL_UNIT.as_bytes());
    write("lib/systemd/system/kubelet.service", KUBELET_UNIT.as_bytes());
    // As with NetworkManager, it is empty at each boot.
    fs::remove_file(root.join("etc/resolv.conf")).unwrap();
    symlink("/run/resolv.conf", root.join("etc/resolv.conf")).unwrap();
    write("etc/tmpfiles.d/resolv.conf", b"f /run/resolv.conf 0644\n");
    for unit in ["shell", "kubelet", "systemd-networkd"] {
        let link = root.join(format!("etc/systemd/system/multi-user.target.wants/{unit}.service"));
        symlink(format!("/lib/systemd/system/{unit}.service"), link).unwrap();
    }
    fs::copy(tool("kubelet").await, root.join("usr/bin/kubelet")).unwrap();
    for (name, content) in files {
        write(&format!("root/{name}"), &content);
    }
    output_of(Command::new("mke2fs").args(["-q", "-t", "ext4", "-d"]).arg(&root).arg(image).arg(SIZE)).unwrap();
    fs::remove_dir_all(root).unwrap();
}
