//! Prometheus metrics. Label values are `&'static str` or status codes, which keeps their number bounded.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::{Metric, Registry};

use crate::connection::Traffic;

/// The content type of what `render` gives.
pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// A family of metrics with one label.
pub type Labelled<M = Counter> = Family<[(&'static str, &'static str); 1], M>;

/// Makes a metric and registers it.
pub fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

/// Registers the counters of the link's bytes.
pub fn traffic(registry: &mut Registry) -> Traffic {
    let family: Labelled = add(registry, "link_bytes", "Bytes of frames on the link");
    let counter = |direction| family.get_or_create_owned(&[("direction", direction)]);
    Traffic { sent: counter("sent"), received: counter("received") }
}

/// Gives all metrics as OpenMetrics text.
pub fn render(registry: &Registry) -> String {
    let mut text = String::new();
    // Writing to a String cannot fail.
    let _ = prometheus_client::encoding::text::encode(&mut text, registry);
    text
}
