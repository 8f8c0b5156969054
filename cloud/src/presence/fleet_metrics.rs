//! The metrics of each edge, from its `EdgeNode`. So each replica has all edges, also those that are down.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use holdfast_proto::wire::traffic::Cause;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;

use super::members::Members;
use crate::identity::edge_node::{Link, Status};

/// A name, its help, and its value for an edge that has one.
type Metric = (&'static str, &'static str, fn(&Status) -> Option<i64>);

const OF_EDGES: [Metric; 6] = [
    ("edge_link_up", "Whether the edge is connected", |it| Some((it.link? == Link::Up).into())),
    ("edge_unhealthy_pods", "The node's pods that are unhealthy", |it| Some(it.pods.as_ref()?.unhealthy.into())),
    ("edge_outbox_waiting", "What waits on the edge", |it| Some(it.outbox.as_ref()?.waiting)),
    ("edge_messages_set_aside", "Refused messages, if there are any", |it| {
        Some(it.outbox.as_ref()?.set_aside).filter(|&count| count > 0)
    }),
    ("edge_recovery_requested", "Set while a device asks for its data key", |it| it.recovery_requested_at().map(|_| 1)),
    ("edge_month_bytes", "Bytes on the edge's link in this month", |it| Some(it.traffic.as_ref()?.bytes)),
];

/// Writes those metrics at each scrape.
pub struct FleetMetrics(pub Arc<Members>);

impl fmt::Debug for FleetMetrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("FleetMetrics")
    }
}

impl Collector for FleetMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        // The cache is not locked while they are written.
        let (mut edges, mut by_cause) = (Vec::new(), BTreeMap::from(Cause::ALL.map(|(_, name)| (name, 0_i64))));
        self.0.each_status(|name, status| {
            edges.push((name.to_owned(), OF_EDGES.map(|(.., value)| value(status))));
            for (cause, sum) in &mut by_cause {
                *sum =
                    sum.saturating_add(*status.traffic.as_ref().and_then(|it| it.by_cause.get(*cause)).unwrap_or(&0));
            }
        });
        for (place, (name, help, _)) in OF_EDGES.into_iter().enumerate() {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for (edge, value) in edges.iter().filter_map(|(edge, values)| Some((edge.as_str(), values[place]?))) {
                family.encode_family(&[("edge", edge)])?.encode_gauge(&value)?;
            }
        }
        let help = "Bytes on all links in this month, by cause";
        let mut family = encoder.encode_descriptor("fleet_month_bytes", help, None, MetricType::Gauge)?;
        by_cause.into_iter().try_for_each(|(cause, sum)| family.encode_family(&[("cause", cause)])?.encode_gauge(&sum))
    }
}
