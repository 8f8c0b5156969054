//! Shows a shop that sells through an outage and an offline reboot, then lets the user play. It needs root.

use std::process::ExitCode;
use std::time::Duration;

use holdfast_tests::keys::{Keys, has_terminal};
use holdfast_tests::node::shop::{Kind, Moment, Shop, Tally, now};
use holdfast_tests::node::{PrivateNetwork, in_private_network};

fn main() -> ExitCode {
    if !nix::unistd::geteuid().is_root() {
        eprintln!("error: this runs a kubelet, in namespaces of its own, and needs root; `cargo demo` does not");
        return ExitCode::FAILURE;
    }
    in_private_network(story);
    ExitCode::SUCCESS
}

async fn count(shop: &Shop, since: Moment) {
    let Tally { lost, tried } = shop.tally(since).await;
    println!("   {} sold, {lost} lost", tried - lost);
}

async fn story(network: PrivateNetwork) {
    println!("Starting a cluster, and a device with a stock kubelet, kube-proxy and CoreDNS. That takes a minute ...");
    let mut shop = Shop::open(network, Kind::WithHoldfast).await;
    println!("\n1. A till buys from two database pods, by DNS name. They are at {}.", shop.addresses().join(" and "));
    count(&shop, now()).await;
    println!("2. Cut the link.");
    let cut = now();
    shop.cut_link();
    count(&shop, cut).await;
    println!("3. Cut the power, and boot without a link.");
    let reopening = shop.reboot().await.expect("the shop sells after a reboot");
    println!(
        "   The first sale came after {:.1?}. The pods are now at {}.",
        reopening.after_power_on,
        shop.addresses().join(" and ")
    );
    println!("4. Restore the link.");
    let restored = now();
    shop.restore_link().await;
    count(&shop, restored).await;
    if has_terminal() {
        play(&mut shop).await.unwrap();
    }
}

async fn play(shop: &mut Shop) -> anyhow::Result<()> {
    println!("\nSpace cuts or restores the link; r reboots the device; v ships a version; q quits.");
    let (keys, mut is_up, start) = (Keys::take()?, true, now());
    let mut version = 1;
    let mut ticks = tokio::time::interval(Duration::from_secs(1));
    loop {
        tokio::select! {
            key = keys.next() => match key? {
                None => return Ok(()),
                Some(' ') => {
                    is_up = !is_up;
                    if is_up { shop.mend_link() } else { shop.cut_link() }
                }
                Some('r') => {
                    shop.device.cut_power();
                    shop.device.power_on();
                }
                Some('v') => {
                    version += 1;
                    shop.ship(&version.to_string()).await;
                    println!("Version {version} is shipped. It comes from a registry at 64 kbit/s.\r");
                }
                Some(_) => {}
            },
            _ = ticks.tick() => {
                let (sales, node) = (shop.pods.sales(start), shop.site.readiness("/api/v1/nodes/shop").await);
                let lost = sales.iter().filter(|(_, seller)| seller == "lost").count();
                let update = shop.updates().await.into_iter().next().unwrap_or_default();
                let (link, node) = (if is_up { "up" } else { "cut" }, if node == "True" { "Ready" } else { "NotReady" });
                println!("Link {link:<3}   in the cluster {node:<8}   {} sold, {lost} lost   {update}\r", sales.len() - lost);
            }
        }
    }
}
