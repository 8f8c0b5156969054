//! Where devices reach the hub, as far as its Service shows it.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use anyhow::{Context, bail};
use holdfast_proto::api::labels::is_subdomain;
use holdfast_proto::api::node::EDGE_LABEL;
use k8s_openapi::api::core::v1::{Node, Service};
use kube::api::ListParams;
use kube::{Api, Client};

const SERVICE: &str = "holdfast-cloud";
const NODES_TRIED: u32 = 20;
const NODES_IN_A_PAGE: u32 = 250;

/// The address at which devices reach the hub. It goes into a line that is pasted into a shell, so it holds nothing but
/// a host and a port.
#[derive(Clone)]
pub struct HubAddress {
    host: String,
    port: u16,
}

impl HubAddress {
    fn new(host: &str, port: i32) -> Option<Self> {
        let host = host.to_lowercase();
        (is_subdomain(&host) || host.parse::<Ipv6Addr>().is_ok()).then_some(Self { host, port: port.try_into().ok()? })
    }

    /// Finds the address from the hub's Service: a load balancer's, an external IP, or a node's port.
    pub async fn find(client: &Client, namespace: &str) -> anyhow::Result<Self> {
        let service = Api::<Service>::namespaced(client.clone(), namespace).get(SERVICE).await?;
        let spec = service.spec.unwrap_or_default();
        let port = spec.ports.iter().flatten().next().context("it has no port")?;
        let balancers = service.status.and_then(|it| it.load_balancer?.ingress).unwrap_or_default();
        let mut hosts: Vec<_> = balancers.into_iter().filter_map(|it| it.hostname.or(it.ip)).collect();
        drop_addresses_of_edges(client, &mut hosts).await?;
        hosts.extend(spec.external_ips.unwrap_or_default());
        if let Some(found) = hosts.iter().find_map(|host| Self::new(host, port.port)) {
            return Ok(found);
        }
        match (spec.type_.as_deref(), port.node_port) {
            (Some("LoadBalancer"), _) => bail!("its load balancer has no address yet"),
            (Some("NodePort"), Some(port)) => Self::at_a_node(client, port).await?.context("no node has an address"),
            _ => bail!("it cannot be reached from outside the cluster (the chart's service.type)"),
        }
    }

    async fn at_a_node(client: &Client, port: i32) -> anyhow::Result<Option<Self>> {
        let ordinary = ListParams::default().labels(&format!("!{EDGE_LABEL}")).limit(NODES_TRIED);
        let nodes = Api::<Node>::all(client.clone()).list(&ordinary).await?;
        let addresses: Vec<_> = nodes.into_iter().filter_map(|node| node.status?.addresses).flatten().collect();
        let of_type = |wanted| addresses.iter().find(|it| it.type_ == wanted);
        Ok(of_type("ExternalIP").or(of_type("InternalIP")).and_then(|it| Self::new(&it.address, port)))
    }
}

/// A load balancer such as that of k3s publishes the addresses of Nodes. An edge's has the tunnel's, and the device's
/// own.
async fn drop_addresses_of_edges(client: &Client, hosts: &mut Vec<String>) -> anyhow::Result<()> {
    let mut page = ListParams::default().labels(EDGE_LABEL).limit(NODES_IN_A_PAGE);
    while hosts.iter().any(|host| host.parse::<IpAddr>().is_ok()) {
        let edges = Api::<Node>::all(client.clone()).list(&page).await?;
        for address in edges.items.into_iter().filter_map(|node| node.status?.addresses).flatten() {
            hosts.retain(|host| *host != address.address);
        }
        page.continue_token = edges.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            break;
        }
    }
    Ok(())
}

impl FromStr for HubAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (host, port) = text.trim().strip_prefix("wss://")?.trim_end_matches('/').rsplit_once(':')?;
            Self::new(host.trim_matches(['[', ']']), port.parse().ok()?)
        };
        parse().ok_or("it must look like wss://HOST:PORT")
    }
}

/// As a word for a shell.
impl fmt::Display for HubAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "'wss://[{host}]:{port}'") } else { write!(f, "wss://{host}:{port}") }
    }
}
