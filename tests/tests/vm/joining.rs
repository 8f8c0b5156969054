//! `join`, an upgrade and `reset` on a device with the packages as they come.

use std::time::Instant;

use holdfast_tests::node::vm::Boot;

use crate::shop::{PACKAGE, RELEASED_PACKAGE, Shop, report};

const CONTAINERD_CONFIG: &str = "/etc/containerd/config.toml";
const RUNC: &str = r#"plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc"#;
/// What ufw does at each boot, with the owner's rule for the scales. Docker does the first line.
const FIREWALL: &str = r"cat >/etc/systemd/system/firewall.service <<END
[Service]
Type=oneshot
ExecStart=iptables -P FORWARD DROP
ExecStart=iptables -P INPUT DROP
ExecStart=iptables -I INPUT -i lo -j ACCEPT
ExecStart=iptables -I INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
ExecStart=iptables -I INPUT -p tcp --dport 8081 -j ACCEPT
[Install]
WantedBy=multi-user.target
END
systemctl enable --now firewall && sync";
const TASKS: &str = "ctr -n k8s.io tasks list | grep RUNNING | sort";

/// What `reset` must put back, beside the files that the test `install` compares.
pub async fn state(shop: &mut Shop) -> String {
    let driver = "containerd config dump | grep SystemdCgroup";
    shop.run(&format!(
        "cat {CONTAINERD_CONFIG} /etc/hosts; {driver}; ip -brief address show lo; iptables -S | grep holdfast-pods || true"
    ))
    .await
}

/// The machine has booted without a memory cgroup, as a Raspberry Pi does.
pub async fn is_refused_with_remedies(shop: &mut Shop) {
    let line = shop.join_line().await;
    shop.vm.until("it has an address", "ip route | grep default").await;
    shop.run(
        r#"nft 'add table inet filter; add chain inet filter forward { type filter hook forward priority 0; policy drop; }'
        mkdir -p /etc/cni/net.d; echo '{"cniVersion": "0.3.1", "name": "old", "type": "flannel"}' >/etc/cni/net.d/00-flannel.conf"#,
    )
    .await;
    let refusal = shop.vm.run(&line).await.stderr;
    let faults = ["the memory cgroup is off", "inet filter forward drops", "00-flannel.conf needs the plugin flannel"];
    assert!(faults.iter().all(|it| refusal.contains(it)) && refusal.matches("Remedy: ").count() == 3, "{refusal}");
    shop.run(r#"nft 'add rule inet filter forward iifname "veth*" accept'"#).await;
    assert!(!shop.vm.run(&line).await.stderr.contains("nftables"));

    // Where such a file usually is, it does no harm.
    shop.run("cd /etc/cni/net.d; mv 00-flannel.conf 10-flannel.conf").await;
    shop.run(FIREWALL).await;
    shop.vm.power_on(Boot::default()).await;
    shop.vm.until("it has an address, and containerd", "ip route | grep default && ctr version").await;
}

/// The cluster has no kube-proxy at first.
pub async fn needs_no_edit_by_hand(shop: &mut Shop) {
    let (line, start) = (shop.join_line().await, Instant::now());
    let told = shop.run(&line).await;
    report("From the pasted line to Ready", start.elapsed());
    let parts = ["a pod's sandbox", "10-flannel.conf needs", "--set kubeProxy.enabled=true", "The node shop is Ready"];
    assert!(parts.iter().all(|it| told.contains(it)), "{told}");
    shop.until_condition("OfflineReady", "False", "no kube-proxy").await;

    shop.site.install_kube_proxy_of_chart().await;
    shop.deploy_pods().await;
    shop.sells().await;
    shop.until_condition("OfflineReady", "True", "").await;
}

pub async fn is_undone_by_reset(shop: &mut Shop, before: &str) {
    shop.run("holdfast-edge reset").await;
    assert_eq!(state(shop).await, before);
    assert_eq!(shop.vm.run("systemctl is-active holdfast-host").await.stdout, "inactive\n");

    // What the last release has told its users to do. containerd can start no pod then.
    let edit = format!("printf '[{RUNC}.options]\\nSystemdCgroup = true\\n' >>{CONTAINERD_CONFIG}");
    shop.run(&format!("{}; systemctl restart containerd", edit.replace('"', "\\042"))).await;
    let line = shop.join_line().await;
    assert!(shop.run(&line).await.contains(&format!("Wrote {CONTAINERD_CONFIG}")));
    shop.sells().await;
}

pub async fn is_upgraded_by_the_package(shop: &mut Shop) {
    shop.install(RELEASED_PACKAGE).await;
    let table = format!("[{RUNC}]\nruntime_type = \"io.containerd.runc.v2\"\noptions.SystemdCgroup = true");
    shop.run(&format!("cat >>{CONTAINERD_CONFIG} <<END\n{table}\nEND\nsystemctl restart containerd")).await;
    let line = shop.join_line().await;
    shop.vm.until("it could join", &format!("{line} --dry-run")).await;
    shop.run(&line).await;
    shop.site.install_kube_proxy_of_chart().await;
    shop.deploy_pods().await;
    shop.sells().await;

    // A device plugin ends itself when the kubelet restarts.
    let plugin = shop.run("ctr -n k8s.io containers list | grep plugin | cut -c-64").await;
    let before = shop.run(TASKS).await;
    shop.run("rm -f /run/shop/lost").await;
    let start = Instant::now();
    shop.install(PACKAGE).await;
    shop.vm.until("the name is there", "grep shop /etc/hosts").await;
    shop.would_survive().await;
    let lost = shop.run("cat /run/shop/lost 2>/dev/null | wc -l").await.trim().parse::<u32>().unwrap();
    report(&format!("The upgrade, in which {lost} calls have failed"), start.elapsed());
    let after = shop.run(TASKS).await;
    assert!(before.lines().all(|task| after.contains(task) || plugin.contains(&task[..64])), "{before}\n{after}");
    shop.run(FIREWALL).await;
    shop.sells().await;
}
