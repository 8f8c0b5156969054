//! Moves a clock that has booted into the past to just after the last container was made.
//!
//! The kubelet orders a pod's sandboxes and containers by their times. It would take a dead one for the newest, and
//! never get the pod running.

use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, Timespec, clock_settime};

use super::runtime::Containerd;
use super::system::{self, blocking};

pub async fn advance(containerd: &Containerd) -> anyhow::Result<()> {
    let sandboxes = containerd.sandboxes().await?.into_iter().map(|it| it.created_at);
    let containers = containerd.containers().await?.into_iter().map(|it| it.created_at);
    let newest = Duration::from_nanos(sandboxes.chain(containers).max().unwrap_or_default().try_into()?);
    if SystemTime::now() > SystemTime::UNIX_EPOCH + newest || blocking(is_synchronized).await {
        return Ok(());
    }
    let time = Timespec { tv_sec: (newest.as_secs() + 1).try_into()?, tv_nsec: 0 };
    clock_settime(ClockId::Realtime, time)?;
    tracing::warn!("the clock was in the past, and is now set to the time of the newest container");
    Ok(())
}

/// Then it is the containers' times that are wrong.
fn is_synchronized() -> bool {
    system::ask(&["timedatectl", "show", "--property=NTPSynchronized", "--value"]) == "yes"
}
