//! Sends each queue to the hub on a stream of its own, and takes out what the hub reports.
//!
//! Messages leave without waiting for the reports of earlier ones, so a backlog is not bound by round trips.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use bytes::BytesMut;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use holdfast_common::backoff::Backoff;
use holdfast_common::connection::{Pipe, Stream};
use holdfast_common::process::one_line;
use holdfast_proto::wire::{Body, Deliver, DeliveryReport, messages};
use prost::Message;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::codec::LengthDelimitedCodec;

use super::outbox::Outbox;
use super::store::{Counts, QueueId, Shelf, Store};
use crate::controller::FIRST_RETRY;
use crate::link::Link;

const LONGEST_RETRY: Duration = Duration::from_secs(300);
/// A stream that has lasted this long was no failed try.
const LASTING: Duration = Duration::from_secs(60);
const MAX_REPORT: usize = 4 << 10;

/// Delivers for ever.
pub async fn run(outbox: &Arc<Outbox>, link: &Link) {
    let mut backoff = Backoff::new(FIRST_RETRY, LONGEST_RETRY);
    while outbox.with_store(Store::open).await.is_err() {
        sleep(backoff.pause()).await;
    }
    let (mut summaries, mut started, mut running) =
        (outbox.summary.subscribe(), BTreeSet::new(), FuturesUnordered::new());
    loop {
        for (id, count) in summaries.borrow_and_update().counts.queues().filter(|(id, _)| started.insert(*id)) {
            running.push(Queue { outbox, link, id, service: count.service.clone() }.drain());
        }
        tokio::select! {
            Some(id) = running.next() => drop(started.take(&id)),
            _ = summaries.changed() => {}
        }
    }
}

/// One caller's messages for one Service.
struct Queue<'a> {
    outbox: &'a Arc<Outbox>,
    link: &'a Link,
    id: QueueId,
    service: String,
}

impl Queue<'_> {
    /// Resolves once the queue is empty, or must begin anew after a purge.
    async fn drain(self) -> QueueId {
        let mut summaries = self.outbox.summary.subscribe();
        let purges = summaries.borrow().counts.purges;
        let is_over =
            |counts: &Counts| counts.purges != purges || !counts.shelves.contains_key(&Shelf::Waiting(self.id));
        tokio::select! {
            _ = summaries.wait_for(|it| is_over(&it.counts)) => {}
            () = self.keep_trying() => {}
        }
        self.note_delay("");
        self.id
    }

    async fn keep_trying(&self) {
        let (mut terms, mut backoff) = (self.link.terms(), Backoff::new(FIRST_RETRY, LONGEST_RETRY));
        while terms.wait_for(|terms| terms.is_some_and(|it| it.has_messages)).await.is_ok() {
            let start = Instant::now();
            let why = self.try_once().await.err().filter(|_| self.link.why_unusable().is_none());
            self.note_delay(&why.map(|why| why.to_string()).unwrap_or_default());
            if start.elapsed() > LASTING {
                backoff.reset();
            }
            if timeout(backoff.pause(), terms.changed()).await.is_ok() {
                backoff.reset();
            }
        }
    }

    async fn try_once(&self) -> anyhow::Result<()> {
        let (namespace, service) = self.service.split_once('/').unwrap_or_default();
        let to = Deliver { namespace: namespace.into(), service: service.into() };
        let stream = Arc::new(self.link.open(Body::Deliver(to)).await.map_err(|why| anyhow!(why.message()))?);
        let last_sent = AtomicU64::new(0);
        tokio::try_join!(self.send(&stream, &last_sent), self.take_reports(stream.clone(), &last_sent)).map(drop)
    }

    async fn send(&self, stream: &Stream, last_sent: &AtomicU64) -> anyhow::Result<()> {
        let mut summaries = self.outbox.summary.subscribe();
        loop {
            summaries.mark_unchanged();
            let (shelf, after) = (Shelf::Waiting(self.id), last_sent.load(Ordering::Relaxed));
            let mut bytes = BytesMut::new();
            for stored in self.outbox.with_store(move |store| store.read(shelf, after, u64::MAX)).await? {
                messages::append(&mut bytes, &stored.message);
                last_sent.store(stored.message.serial, Ordering::Relaxed);
            }
            if bytes.is_empty() {
                summaries.changed().await?;
            } else if stream.send_all(bytes.freeze()).await.is_err() {
                // The reports that have come are still to be taken, and say why it has ended.
                return Ok(());
            }
        }
    }

    async fn take_reports(&self, stream: Arc<Stream>, last_sent: &AtomicU64) -> anyhow::Result<()> {
        let mut reports = LengthDelimitedCodec::builder().max_frame_length(MAX_REPORT).new_read(Pipe::new(stream));
        loop {
            let report = reports.next().await.context("the hub has ended the delivery")??;
            let DeliveryReport { serial, refusal, delay } = DeliveryReport::decode(report)?;
            ensure!(serial <= last_sent.load(Ordering::Relaxed), "the hub reports a message that it was not sent");
            let (id, refusal) = (self.id, one_line(&refusal));
            self.note_delay(&delay);
            self.outbox.with_store(move |store| store.settle(id, serial, &refusal)).await?;
        }
    }

    /// Notes why the queue does not move, and logs when that begins. It is empty if the queue moves.
    fn note_delay(&self, why: &str) {
        let (mut delays, reason) = (self.outbox.delays.lock(), one_line(why));
        if reason.is_empty() {
            delays.remove(&self.id);
        } else if delays.insert(self.id, reason.clone()).is_none() {
            tracing::warn!(service = one_line(&self.service), reason, "messages are delayed");
        }
    }
}
