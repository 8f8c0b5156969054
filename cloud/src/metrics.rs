//! The cloud's metrics.

use holdfast_common::connection::Traffic;
use holdfast_common::metrics::{Labelled, add, traffic};
use holdfast_proto::wire::Reason;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

/// The hub's metrics, and the registry that has them.
pub struct Metrics {
    pub connections: Gauge,
    pub refusals: Labelled,
    pub traffic: Traffic,
    pub applications: Labelled,
    pub informers: Labelled<Gauge>,
    pub tunnels: Gauge,
    pub tunnel_requests: Labelled,
    pub export_connections: Gauge,
    pub export_requests: Labelled,
    pub messages: Labelled,
    pub nodes_not_offline_ready: Gauge,
    pub nodes_low_on_disk: Gauge,
    pub rollout_pods: Labelled<Gauge>,
    pub image_cache_bytes: Gauge,
    pub image_layers: Labelled,
    pub registry: Registry,
}

impl Metrics {
    /// Registers all metrics, each at zero.
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("holdfast_cloud");
        let metrics = Self {
            connections: add(&mut registry, "connections", "Edges that are connected"),
            refusals: add(&mut registry, "refusals", "Connections that were refused, by reason"),
            traffic: traffic(&mut registry),
            applications: add(&mut registry, "applications", "Applications, by outcome"),
            informers: add(&mut registry, "informers", "Informers, by state"),
            tunnels: add(
                &mut registry,
                "tunnels",
                "Connections to kubelets and pods that callers of this replica have open",
            ),
            tunnel_requests: add(&mut registry, "tunnel_requests", "Requests to the tunnel, by outcome"),
            export_connections: add(
                &mut registry,
                "export_connections",
                "Connections to exported Services that are open",
            ),
            export_requests: add(&mut registry, "export_requests", "Connections to exported Services, by outcome"),
            messages: add(&mut registry, "messages", "Tries to deliver a message, by outcome"),
            nodes_not_offline_ready: add(
                &mut registry,
                "nodes_not_offline_ready",
                "Nodes of the whole fleet with a pod that would not start after a reboot offline",
            ),
            nodes_low_on_disk: add(
                &mut registry,
                "nodes_low_on_disk",
                "Nodes of the whole fleet whose disk is low on room",
            ),
            rollout_pods: add(
                &mut registry,
                "rollout_pods",
                "Pods of the whole fleet that are being updated, by state",
            ),
            image_cache_bytes: add(&mut registry, "image_cache_bytes", "What the cache of images takes on the disk"),
            image_layers: add(&mut registry, "image_layers", "Layers that were downloaded or packed anew, by form"),
            registry,
        };
        // `rate` misses the first increase of a series that did not exist before.
        for reason in [Reason::TryLater, Reason::BadToken, Reason::Revoked, Reason::Duplicate] {
            metrics.refusals.get_or_create_owned(&[("reason", reason.name())]);
        }
        for outcome in ["approved", "denied", "not_replicable", "limited", "unavailable"] {
            metrics.applications.get_or_create_owned(&[("outcome", outcome)]);
        }
        for outcome in ["passed", "denied", "failed"] {
            metrics.tunnel_requests.get_or_create_owned(&[("outcome", outcome)]);
        }
        for outcome in ["connected", "denied", "failed", "limited"] {
            metrics.export_requests.get_or_create_owned(&[("outcome", outcome)]);
        }
        for outcome in ["delivered", "delayed", "refused"] {
            metrics.messages.get_or_create_owned(&[("outcome", outcome)]);
        }
        for form in ["original", "zstd", "patch"] {
            metrics.image_layers.get_or_create_owned(&[("form", form)]);
        }
        for state in ["starting", "synced"] {
            metrics.informers.get_or_create_owned(&[("state", state)]);
        }
        metrics
    }
}

/// Counts in a gauge for as long as it lives.
pub struct Counted(Gauge);

impl Counted {
    /// Adds one to the gauge, until it is dropped.
    pub fn new(gauge: Gauge) -> Self {
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.dec();
    }
}
