//! A subscription's log: its recent events, for watches that resume and lists that are paged.

use holdfast_proto::sync::digest::Digest;

use crate::store::rows::{Event, Head, Revision, Seq, SubscriptionId};
use crate::store::{Result, Store};

/// How much of its past a subscription keeps.
#[derive(Debug, Clone, Copy)]
pub struct LogLimits {
    pub events: u64,
    pub bytes: u64,
    /// The log is cut in steps of this many events, which saves writes and lets watchers get through a long catch-up.
    pub step: u64,
}

impl Default for LogLimits {
    fn default() -> Self {
        Self { events: 1024, bytes: 32 << 20, step: 64 }
    }
}

/// The writer of a subscription's log. It keeps the head's counts and digest equal to the rows.
pub struct Log<'a> {
    pub store: &'a Store,
    pub id: SubscriptionId,
    /// The one that may share its records: the view, or for the view its source.
    pub twin: SubscriptionId,
    pub head: &'a mut Head,
    pub limits: LogLimits,
}

impl Log<'_> {
    /// Logs an event, and makes the change that it describes.
    pub fn append(&mut self, event: Event) -> Result<()> {
        self.head.seq += 1;
        if let Some(old) = &event.old {
            count_out(self.head, &event.key, old);
        }
        match &event.new {
            Some(new) => count_in(self.head, &event.key, new),
            None if event.old.is_some() => self.head.lost_at = event.version,
            None => {}
        }
        self.store.append(self.id, self.head.seq, &event)
    }

    /// Forgets up to one step of the oldest events, if the log is past its bounds.
    pub fn trim_one_step(&mut self) -> Result<()> {
        self.trim(self.limits.step)
    }

    /// If the log is past its bounds, forgets up to `most` of its oldest events. The newest always stays.
    pub fn trim(&mut self, most: u64) -> Result<()> {
        if self.is_past(self.limits.events + self.limits.step) {
            for _ in 0..most {
                if !self.is_past(self.limits.events) || self.head.tail + 1 >= self.head.seq {
                    break;
                }
                self.forget_oldest()?;
            }
        }
        Ok(())
    }

    fn is_past(&self, events: u64) -> bool {
        self.head.seq - self.head.tail > events || self.head.log_bytes > self.limits.bytes
    }

    fn forget_oldest(&mut self) -> Result<()> {
        self.head.tail += 1;
        let event = self.store.forget(self.id, self.head.tail, self.twin)?;
        self.head.tail_version = event.version;
        self.head.log_bytes = self.head.log_bytes.saturating_sub(event.old.map_or(0, |old| old.size));
        Ok(())
    }

    /// Forgets the events up to and including `seq`.
    pub fn forget_up_to(&mut self, seq: Seq) -> Result<()> {
        while self.head.tail < seq.min(self.head.seq) {
            self.forget_oldest()?;
        }
        Ok(())
    }

    /// Empties the log and moves past every cursor, so that watches end with 410.
    pub fn end_watches(&mut self) -> Result<()> {
        self.forget_up_to(self.head.seq)?;
        self.head.seq += 1;
        (self.head.tail, self.head.tail_version) = (self.head.seq, self.head.version);
        Ok(())
    }
}

/// Adds an object to the head's count, size and digest.
pub fn count_in(head: &mut Head, key: &[u8], revision: &Revision) {
    let mut digest = Digest(head.digest);
    digest.add(key, revision.hash);
    head.digest = digest.0;
    head.count += 1;
    head.bytes = head.bytes.saturating_add(revision.size);
}

/// Its record stays for as long as the log needs it.
fn count_out(head: &mut Head, key: &[u8], revision: &Revision) {
    let mut digest = Digest(head.digest);
    digest.remove(key, revision.hash);
    head.digest = digest.0;
    head.count = head.count.saturating_sub(1);
    head.bytes = head.bytes.saturating_sub(revision.size);
    head.log_bytes = head.log_bytes.saturating_add(revision.size);
}
