//! The outbox's metrics. They are absent until its file has been read.

use std::fmt;
use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;

use super::outbox::Outbox;

/// Writes them at each scrape.
pub struct OutboxMetrics(pub Arc<Outbox>);

impl fmt::Debug for OutboxMetrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("OutboxMetrics")
    }
}

impl Collector for OutboxMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let Some(status) = self.0.status() else { return Ok(()) };
        let gauges = [
            ("messages_waiting", "Messages that wait in the outbox", status.waiting),
            ("messages_set_aside", "Messages that a Service has refused, and that are kept", status.set_aside),
            ("outbox_bytes", "The room that all those take", status.bytes),
        ];
        gauges.into_iter().try_for_each(|(name, help, value)| {
            encoder.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&(value as i64))
        })
    }
}

#[cfg(test)]
mod tests {
    use holdfast_common::metrics::render;
    use prometheus_client::registry::Registry;

    use super::*;
    use crate::data_dir::DataDir;

    #[tokio::test]
    async fn no_count_is_given_before_the_file_has_been_read() {
        let directory = tempfile::tempdir().unwrap();
        let (outbox, mut registry) = (Outbox::new(&DataDir::create(directory.path()).unwrap(), 1), Registry::default());
        registry.register_collector(Box::new(OutboxMetrics(outbox.clone())));
        assert!(!render(&registry).contains("messages_waiting"));
        outbox.with_store(|_| Ok(())).await.unwrap();
        assert!(render(&registry).contains("\nmessages_waiting 0\n"));
    }
}
