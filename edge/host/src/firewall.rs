//! Lets the traffic of `join`'s pod network through a firewall that drops by default, as Docker's and ufw's do.
//!
//! The rules come after the owner's own, so a rule that keeps pods away from something still holds.

use ipnet::IpNet;
use serde::Deserialize;

use super::pod_network::Network;
use super::system;

const COMMENT: &str = "-m comment --comment holdfast-pods";
const PROGRAMS: [&str; 2] = ["iptables", "ip6tables"];

/// As `iptables -S` prints them. From outside, only replies and Services' traffic reach a pod.
fn rules(cidr: &IpNet) -> [String; 3] {
    [
        format!("-A INPUT -s {cidr} -i veth+ {COMMENT} -j ACCEPT"),
        format!("-A FORWARD -s {cidr} -i veth+ {COMMENT} -j ACCEPT"),
        format!("-A FORWARD -d {cidr} -m conntrack --ctstate RELATED,ESTABLISHED,DNAT {COMMENT} -j ACCEPT"),
    ]
}

/// The arguments for `iptables` that make `wanted` the only rules of ours in a listing.
fn changes(listing: &str, wanted: &[String]) -> Vec<String> {
    let mut changes = Vec::new();
    for chain in ["INPUT", "FORWARD"] {
        let prefix = format!("-A {chain} ");
        let present: Vec<_> = listing.lines().filter_map(|rule| rule.strip_prefix(&prefix)).collect();
        let wanted: Vec<_> = wanted.iter().filter_map(|rule| rule.strip_prefix(&prefix)).collect();
        // No packet comes past a rule that refuses them all.
        let end = present.iter().position(|rule| rule.starts_with("-j DROP") || rule.starts_with("-j REJECT"));
        let (reached, unreached) = present.split_at(end.unwrap_or(present.len()));
        let is_ours = |rule: &&&str| rule.contains(COMMENT);
        let owners_end = reached.iter().rposition(|rule| !is_ours(&rule)).map_or(0, |last| last + 1);
        let (early, last) = reached.split_at(owners_end);
        let delete = |rule| format!("-D {chain} {rule}");

        // A rule that moves is inserted first, so that no packet is lost. A deletion takes the first of two alike.
        changes.extend(unreached.iter().filter(is_ours).map(delete));
        let missing = wanted.iter().filter(|rule| !last.contains(rule));
        changes.extend(missing.map(|rule| format!("-I {chain} {} {rule}", reached.len() + 1)));
        changes
            .extend(early.iter().filter(is_ours).chain(last.iter().filter(|rule| !wanted.contains(rule))).map(delete));
    }
    changes
}

/// Lets the pods of these CIDRs through iptables. With no CIDRs it removes all rules of ours.
pub fn allow(cidrs: &[IpNet]) -> anyhow::Result<()> {
    for (program, is_ipv4) in PROGRAMS.into_iter().zip([true, false]) {
        let wanted: Vec<_> = cidrs.iter().filter(|it| it.addr().is_ipv4() == is_ipv4).flat_map(rules).collect();
        if wanted.is_empty() && !cidrs.is_empty() {
            continue;
        }
        let listing = system::ask(&[program, "-w", "-S"]);
        anyhow::ensure!(wanted.is_empty() || listing.contains("-P FORWARD"), "{program} does not list its rules");
        for change in changes(&listing, &wanted) {
            system::run(&[program, "-w"].into_iter().chain(change.split(' ')).collect::<Vec<_>>())?;
        }
    }
    Ok(())
}

#[derive(Deserialize)]
struct Chain {
    family: String,
    table: String,
    name: String,
    #[serde(default)]
    hook: String,
}

/// Whether a chain, as `nft list` prints it, refuses all that it has not accepted.
fn refuses_by_default(chain: &str) -> bool {
    let last_rule = chain.lines().map(str::trim).rfind(|line| *line != "}").unwrap_or_default();
    let is_counter = |word: &&str| ["counter", "packets", "bytes"].contains(word) || word.parse::<u64>().is_ok();
    chain.contains("policy drop;") || matches!(last_rule.split(' ').find(|it| !is_counter(it)), Some("drop" | "reject"))
}

/// Whether any of the rules names the pods' interface, or a range with their addresses.
fn names_pods(rules: &str, network: Option<&Network>) -> bool {
    let cidrs = network.map(Network::cidrs).unwrap_or_default();
    let mut ranges = rules.split([' ', ',', '\n']).filter_map(|word| word.parse::<IpNet>().ok());
    rules.contains(network.map_or("veth", Network::interface))
        || ranges.any(|range| cidrs.iter().any(|cidr| range.contains(cidr)))
}

/// Says what would drop the packets of a network's pods, and is not ours to change. A `network` of `None` stands for
/// the one that `join` is to write.
pub fn obstacle(network: Option<&Network>) -> Option<String> {
    if let Some(other) = network.filter(|it| !it.is_ours() && !it.plugins().contains("firewall")) {
        let rules = system::ask(&["iptables", "-w", "-S"]);
        if rules.contains("-P FORWARD DROP") && !names_pods(&rules, Some(other)) {
            return Some("the iptables chain FORWARD drops the packets of pods".into());
        }
    }
    blocking_chain(network).map(|chain| format!("the nftables chain {chain} drops the packets of pods"))
}

/// As `FAMILY TABLE CHAIN`. No rule in another table can overrule it.
fn blocking_chain(network: Option<&Network>) -> Option<String> {
    let listed: serde_json::Value = serde_json::from_str(&system::ask(&["nft", "--json", "list", "chains"])).ok()?;
    let chains = listed["nftables"].as_array()?.iter().filter_map(|item| Chain::deserialize(&item["chain"]).ok());
    // Those of iptables have their hook's name in capitals.
    let mut suspects = chains
        .filter(|it| ["input", "forward"].contains(&&*it.hook) && it.name != it.hook.to_uppercase())
        .filter(|it| ["ip", "inet"].contains(&&*it.family) && it.table != "kube-proxy");
    let blocks = |Chain { family, table, name, .. }: &Chain| {
        let chain = system::ask(&["nft", "list", "chain", family, table, name]);
        let leads_on = ["jump ", "goto ", "@"].iter().any(|word| chain.contains(word));
        let is_named_in_table = || names_pods(&system::ask(&["nft", "list", "table", family, table]), network);
        refuses_by_default(&chain) && !names_pods(&chain, network) && !(leads_on && is_named_in_table())
    };
    suspects.find(blocks).map(|Chain { family, table, name, .. }| format!("{family} {table} {name}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_go_after_the_owners_and_before_one_that_refuses_all() {
        let [input, from_pods, to_pods] = rules(&"10.245.0.0/24".parse().unwrap());
        let [_, outdated, _] = rules(&"10.245.9.0/24".parse().unwrap());
        let wanted = [input.clone(), from_pods.clone(), to_pods.clone()];
        let owners = "-A FORWARD -d 192.168.7.0/24 -j DROP";
        let listing = ["-P FORWARD DROP", &input, owners, &outdated, &to_pods, "-A FORWARD -j REJECT", &from_pods];
        let expected = [
            from_pods.replacen("-A", "-D", 1),
            from_pods.replacen("-A FORWARD", "-I FORWARD 4", 1),
            outdated.replacen("-A", "-D", 1),
        ];
        assert_eq!(changes(&listing.join("\n"), &wanted), expected);
        assert_eq!(changes(&wanted.join("\n"), &wanted), [""; 0]);
        let moved = [input.replacen("-A INPUT", "-I INPUT 3", 1), input.replacen("-A", "-D", 1)];
        assert_eq!(changes(&format!("{}\n-A INPUT -j ufw-user-input", wanted.join("\n")), &wanted), moved);
        assert_eq!(changes(&wanted.join("\n"), &[]), wanted.map(|rule| rule.replacen("-A", "-D", 1)));
    }

    #[test]
    fn a_chain_refuses_by_its_policy_or_by_its_last_rule() {
        let chain =
            |policy, rule| format!("table inet f {{\n chain c {{\n type filter; policy {policy};\n {rule}\n }}\n}}");
        let cases = [
            ("drop", "ct state established accept", true),
            ("accept", "reject with icmpx admin-prohibited", true),
            ("accept", "counter packets 3 bytes 180 drop", true),
            ("accept", "ct state invalid drop", false),
        ];
        for (policy, rule, refuses) in cases {
            assert_eq!(refuses_by_default(&chain(policy, rule)), refuses, "{rule}");
        }
    }
}
