//! Who is connected, and which of two connections with the same key stays.
//!
//! A later connection is served at once, since it is nearly always the same device, come back. Meanwhile the earlier
//! one is pinged. If it answers there are two devices, and the later one goes. Across replicas the `EdgeNode`'s status
//! carries this: a replica that sees a later connection there pings its own, and writes a claim if that answers.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use holdfast_common::connection::Sender;
use holdfast_proto::wire::{Capability, Hello, Reason, Refusal};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::identity::edge_node::{Key, Status, time_ago};

/// Longer than a ping takes on the slowest link, and shorter than a handshake may.
const PONG_TIMEOUT: Duration = Duration::from_secs(10);

/// An edge sends something every 45 s at least.
const OVERDUE: Duration = Duration::from_secs(55);

/// Gives the refusal for the second of two devices with the same key.
pub fn duplicate(name: &str) -> Refusal {
    let message = format!(
        "two devices connect as {name} with the same key, as after a copy of the data directory, and the first keeps \
         the link: on the other, delete the data directory and join under a name of its own"
    );
    Refusal::new(Reason::Duplicate, message)
}

/// What a session must know of its membership. A graver one is never overwritten.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum News {
    None,
    /// The cache no longer shows its key.
    Doubted,
    /// A connection at another replica has claimed the link.
    Outclaimed,
    Replaced,
}

/// One admitted connection.
pub struct Occupant {
    pub key: Key,
    /// As the status has it.
    pub connection: String,
    pub news: watch::Sender<News>,
    /// The latest connection at another replica that the status has shown.
    pub rival: watch::Sender<Option<Box<Status>>>,
    pub sender: Sender,
    /// The edge leads to the ports of its pods. One of 0.2 does not.
    pub has_pod_ports: bool,
    is_welcomed: AtomicBool,
    heard: Mutex<Instant>,
    /// Changes with each pong. `false` once the connection has ended.
    is_open: watch::Sender<bool>,
}

impl Occupant {
    /// Tells the session the news, unless it has graver news already.
    pub fn tell(&self, news: News) {
        self.news.send_modify(|known| *known = news.max(*known));
    }

    /// Notes that the Welcome is on its way to the edge.
    pub fn note_welcome(&self) {
        self.is_welcomed.store(true, Ordering::Release);
    }

    /// Whether the Welcome has been queued. No other frame may come before the Welcome.
    pub fn is_welcomed(&self) -> bool {
        self.is_welcomed.load(Ordering::Acquire)
    }

    /// Notes that something has just come from the edge.
    pub fn hear(&self) {
        *self.heard.lock() = Instant::now();
    }

    /// Whether the edge has left out a ping.
    pub fn is_overdue(&self) -> bool {
        self.heard.lock().elapsed() > OVERDUE
    }

    /// Gives the time at which the edge was last heard.
    pub fn silent_since(&self) -> Time {
        time_ago(self.heard.lock().elapsed())
    }

    /// Notes a pong, and so wakes all who wait in `answers`.
    pub fn hear_pong(&self) {
        self.is_open.send_modify(|_| {});
    }

    /// Pings the edge, and gives whether it answers in time. Only a pong counts: other frames may have left a device
    /// before it died.
    pub async fn answers(&self) -> bool {
        let mut is_open = self.is_open.subscribe();
        self.sender.ping();
        let was_open = *is_open.borrow();
        was_open && tokio::time::timeout(PONG_TIMEOUT, is_open.changed()).await.is_ok() && *is_open.borrow()
    }
}

/// For each name, the connection that has the link, and perhaps a later one.
#[derive(Default)]
pub struct Seats(Mutex<HashMap<String, Vec<Arc<Occupant>>>>);

impl Seats {
    /// Gives the edges that have a connection.
    pub fn names(&self) -> Vec<String> {
        self.0.lock().keys().cloned().collect()
    }

    /// Gives an edge's connections, the earlier one first.
    pub fn occupants(&self, name: &str) -> Vec<Arc<Occupant>> {
        self.0.lock().get(name).cloned().unwrap_or_default()
    }

    /// Seats a new connection. It gives the new occupant, and the earlier one with its key, if there is one. Any other
    /// is told that it is replaced.
    pub fn take(&self, hello: &Hello, key: Key, sender: Sender) -> (Arc<Occupant>, Option<Arc<Occupant>>) {
        let occupant = Arc::new(Occupant {
            key,
            connection: format!("{:016x}", fastrand::u64(..)),
            news: watch::Sender::new(News::None),
            rival: watch::Sender::new(None),
            sender,
            has_pod_ports: hello.capabilities.contains(&Capability::PodPorts.into()),
            is_welcomed: false.into(),
            heard: Instant::now().into(),
            is_open: watch::Sender::new(true),
        });
        let mut seats = self.0.lock();
        let occupants = seats.entry(hello.node_name.clone()).or_default();
        let earlier = occupants.first().filter(|first| first.key == occupant.key).cloned();
        for other in occupants.drain(usize::from(earlier.is_some())..) {
            other.tell(News::Replaced);
        }
        occupants.push(occupant.clone());
        (occupant, earlier)
    }

    /// Marks a connection as ended, and frees its seat.
    pub fn leave(&self, name: &str, occupant: &Arc<Occupant>) {
        occupant.is_open.send_replace(false);
        let mut seats = self.0.lock();
        if let Some(occupants) = seats.get_mut(name) {
            occupants.retain(|other| !Arc::ptr_eq(other, occupant));
            if occupants.is_empty() {
                seats.remove(name);
            }
        }
    }

    /// Takes in a change of the status.
    pub fn note(&self, name: &str, before: &Status, now: &Status) {
        let occupants = self.occupants(name);
        if now.connection.is_empty() || occupants.iter().any(|it| it.connection == now.connection) {
            return;
        }
        for occupant in occupants {
            if now.claimed_at.is_some()
                && (&now.connection, &now.claimed_at) != (&before.connection, &before.claimed_at)
            {
                occupant.tell(News::Outclaimed);
            } else if now.connection != before.connection {
                // Even if it has ended: the status would go on saying so.
                occupant.rival.send_replace(Some(now.clone().into()));
            }
        }
    }
}
