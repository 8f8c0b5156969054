//! Connects an edge to a ready endpoint of an exported Service.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use holdfast_common::connection::Stream;
use holdfast_common::relay::tcp::Connection;
use holdfast_proto::api::endpoint_slice::{self, SERVICE_NAME, is_ready, items};
use holdfast_proto::api::scope::Scope;
use holdfast_proto::api::status::Status;
use holdfast_proto::sync::digest::hash;
use holdfast_proto::wire::{Body, Connect, Failure, Response};
use serde_json::Value;
use tokio::net::TcpStream;

use crate::feeds::Backend;
use crate::metrics::{Counted, Metrics};
use crate::sites::rules::Rules;
use crate::sites::watches::Sites;

/// For each replica. Each takes a socket, and a port for its endpoint.
const MAX_CONNECTIONS: i64 = 20_000;
/// The last quarter of those is for edges that have fewer than this, so that no few can use up all.
const FEW: usize = 8;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// How many endpoints are tried for one connection.
const TRIES: usize = 3;

/// The hub's end of all connections to exported Services.
pub struct Exports {
    pub sites: Arc<Sites>,
    pub backend: Arc<Backend>,
    pub metrics: Arc<Metrics>,
}

/// Gives a slice's ready endpoints in the cloud. A device can report any address for its own pods, so those never count.
fn endpoints_in(slice: &Value, port_name: &str, rules: &Rules) -> Vec<SocketAddr> {
    let is_it = |port: &&Value| port["name"].as_str().unwrap_or_default() == port_name && port["protocol"] == "TCP";
    let port = items(&slice["ports"]).find(is_it).and_then(|port| u16::try_from(port["port"].as_u64()?).ok());
    let is_in_cloud = |it: &Value| it["nodeName"].as_str().is_none_or(|node| rules.site_of(node).is_none());
    let address = |it: &Value| Some(SocketAddr::new(it["addresses"][0].as_str()?.parse::<IpAddr>().ok()?, port?));
    items(&slice["endpoints"]).filter(|it| is_ready(it) && is_in_cloud(it)).filter_map(address).collect()
}

impl Exports {
    /// Carries one connection to its end, or until the Service is no longer exported to the edge. `open` is how many
    /// others the edge has.
    pub async fn serve(&self, edge: &str, open: usize, connect: Connect, stream: &Stream) -> Result<(), Failure> {
        let connections = &self.metrics.export_connections;
        if connections.get() >= if open < FEW { MAX_CONNECTIONS } else { MAX_CONNECTIONS / 4 * 3 } {
            self.count("limited");
            return Err(Failure::limit("this replica of the hub has too many connections to exported Services"));
        }
        let _counted = Counted::new(connections.clone());
        let connection = Box::pin(self.connect(edge, &connect)).await;
        self.count(match &connection {
            Ok(_) => "connected",
            Err(why) if why.is_answer() => "denied",
            Err(_) => "failed",
        });
        let connection = connection?;
        stream.send(Body::Response(Response::default())).await?;

        let mut changes = self.sites.changes();
        let withdrawn =
            changes.wait_for(|known| known.as_ref().is_none_or(|it| it.export_for(edge, &connect).is_none()));
        tokio::select! {
            carried = connection.carry(stream) => carried,
            _ = withdrawn => Err(not_exported()),
        }
    }

    async fn connect(&self, edge: &str, connect: &Connect) -> Result<Connection, Failure> {
        let known = self.sites.known().await?;
        let export = known.export_for(edge, connect).ok_or_else(not_exported)?;
        let mut endpoints = self.endpoints(edge, connect, &known.rules).await?;
        if export.has_affinity {
            endpoints.sort_by_key(|endpoint| hash(format!("{edge} {}", endpoint.ip()).as_bytes()));
        } else {
            fastrand::shuffle(&mut endpoints);
        }
        let mut why = String::from("it has no ready endpoint in the cloud");
        for endpoint in endpoints.into_iter().take(TRIES) {
            let connected = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(endpoint)).await;
            match connected.map_err(Into::into).flatten().and_then(Connection::new) {
                Ok(connection) => return Ok(connection),
                Err(error) => why = format!("the hub cannot connect to its endpoint {endpoint}: {error}"),
            }
        }
        Err(Failure::unavailable(why))
    }

    async fn endpoints(&self, edge: &str, connect: &Connect, rules: &Rules) -> Result<Vec<SocketAddr>, Failure> {
        let lease = self.backend.informers.lease(&endpoint_slice::all(), edge, None).await?;
        let snapshot = lease.informer.synced().await.map_err(Failure::into_unavailable);
        // While the apiserver is away, the endpoints stay as they were, as they do for kube-proxy.
        let snapshot = snapshot.or_else(|why| lease.informer.cache().ok_or(why))?.lock().snapshot();
        let labels = format!("{SERVICE_NAME}={}", connect.service).parse().map_err(Failure::unavailable)?;
        let scope = Scope { namespace: Some(connect.namespace.clone()), labels, ..endpoint_slice::all() };
        let slices = snapshot.select(&scope, None).filter_map(|slice| serde_json::from_slice(slice.json()).ok());
        Ok(slices.flat_map(|slice| endpoints_in(&slice, &connect.port, rules)).collect())
    }

    fn count(&self, outcome: &'static str) {
        self.metrics.export_requests.get_or_create(&[("outcome", outcome)]).inc();
    }
}

fn not_exported() -> Failure {
    Failure::answer(Status::forbidden("that port of that Service is not exported to this edge"))
}
