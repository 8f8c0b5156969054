//! The network that a virtual machine is plugged into: a router with DHCP, in the test's own namespace.

use std::fs;
use std::path::{Path, PathBuf};

use crate::process::{Process, command, run};

pub const INTERFACE: &str = "lan";
const ROUTER: &str = "10.200.1.1";

pub struct Lan {
    home: PathBuf,
    dhcp: Option<Process>,
}

impl Lan {
    pub async fn create(home: &Path, address: &str) -> Self {
        let mut lan = Self { home: home.into(), dhcp: None };
        lan.run(&format!(
            "ip tuntap add {INTERFACE} mode tap; ip address add {ROUTER}/24 dev {INTERFACE}; ip link set {INTERFACE} up
            nft 'add table ip lan; add chain ip lan in {{ type filter hook prerouting priority 0; }}'
            nft add rule ip lan in iifname {INTERFACE} udp dport 53 counter"
        ))
        .await;
        lan.lease(address);
        lan
    }

    async fn run(&self, script: &str) -> String {
        let mut shell = command("sh", &self.home);
        shell.args(["-ec", script]);
        run(shell).await.success()
    }

    /// The machine gets this address when it next asks.
    pub fn lease(&mut self, address: &str) {
        self.dhcp = None;
        let config = format!(
            "interface {INTERFACE}\nstart {address}\nend {address}\nmax_leases 1\nlease_file /dev/null\n\
             option subnet 255.255.255.0\noption router {ROUTER}\n"
        );
        fs::write(self.home.join("dhcp.conf"), config).unwrap();
        let mut server = command("busybox", &self.home);
        server.current_dir(&self.home).args(["udhcpd", "-f", "-a", "0", "dhcp.conf"]);
        self.dhcp = Some(Process::spawn(&mut server, self.home.join("dhcp.log")));
    }

    /// How many the machine has sent so far.
    pub async fn dns_queries(&self) -> u64 {
        let listing = self.run("nft list table ip lan").await;
        listing.split_whitespace().skip_while(|word| *word != "packets").nth(1).unwrap().parse().unwrap()
    }
}
