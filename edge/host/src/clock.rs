//! Sees to it that no container is newer than the clock when the kubelet starts.
//!
//! The kubelet orders a pod's sandboxes and containers by their times. It would take a dead one for the newest, and
//! never get the pod running.

use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, Timespec, clock_settime};

use super::places::JOURNAL;
use super::runtime::Containerd;
use super::system::{self, blocking};

const HARDWARE_CLOCK: &str = "/sys/class/rtc/rtc0/since_epoch";

/// Sets the clock to the time of the newest container, if that is ahead of it. If the clock can be trusted, it removes
/// the sandboxes with such containers instead. It is for a device on which no pod runs.
pub async fn reconcile(containerd: &Containerd) -> anyhow::Result<()> {
    let sandboxes = containerd.sandboxes().await?.into_iter().map(|it| (it.id, it.created_at));
    let containers = containerd.containers().await?.into_iter().map(|it| (it.sandbox_id, it.created_at));
    let time = |nanoseconds: i64| Duration::from_nanos(nanoseconds.try_into().unwrap_or_default());
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let too_new: Vec<_> = sandboxes.chain(containers).filter(|(_, created_at)| time(*created_at) > now).collect();
    let Some(newest) = too_new.iter().map(|(_, created_at)| time(*created_at)).max() else { return Ok(()) };

    if blocking(is_trusted).await {
        tracing::warn!("dead containers are newer than the clock, and are removed");
        for (sandbox, _) in too_new {
            containerd.remove_sandbox(sandbox).await?;
        }
        return Ok(());
    }
    clock_settime(ClockId::Realtime, Timespec { tv_sec: (newest.as_secs() + 1).try_into()?, tv_nsec: 0 })?;
    tracing::warn!("the clock was in the past, and is now set to the time of the newest container");
    Ok(())
}

/// A hardware clock that has lost its power is before the time of `join`, which has checked it against the cluster's.
fn is_trusted() -> bool {
    let hardware = system::read(HARDWARE_CLOCK).trim().parse().map(Duration::from_secs).ok();
    let joined = std::fs::metadata(JOURNAL).and_then(|it| it.modified()).ok();
    hardware.zip(joined).is_some_and(|(hardware, joined)| SystemTime::UNIX_EPOCH + hardware > joined)
        || system::ask(&["timedatectl", "show", "--property=NTPSynchronized", "--value"]) == "yes"
}
