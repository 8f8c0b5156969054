//! The cloud's metrics.

use holdfast_common::connection::Traffic;
use holdfast_common::metrics::{Labelled, add, traffic};
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

pub struct Metrics {
    pub connections: Gauge,
    pub refusals: Labelled,
    pub traffic: Traffic,
    pub applications: Labelled,
    pub informers: Labelled<Gauge>,
    pub registry: Registry,
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("holdfast_cloud");
        Self {
            connections: add(&mut registry, "connections", "Edges that are connected"),
            refusals: add(&mut registry, "refusals", "Connections that were refused, by reason"),
            traffic: traffic(&mut registry),
            applications: add(&mut registry, "applications", "Applications, by outcome"),
            informers: add(&mut registry, "informers", "Informers, by state"),
            registry,
        }
    }
}

/// Counts in a gauge for as long as it lives.
pub struct Counted(Gauge);

impl Counted {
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
