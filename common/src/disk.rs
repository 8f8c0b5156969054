//! How much of a disk a cache may take.

use std::io;
use std::path::Path;

/// A kubelet begins to evict pods below this.
const KEPT_FREE_PERCENT: u64 = 15;

/// Gives the bytes that can still be written to the disk with `path`, or with a minus what should be freed there. A part
/// of the disk is to stay free, but no more than `most_kept_free`.
pub fn spare_bytes(path: &Path, most_kept_free: u64) -> io::Result<i64> {
    let counts = rustix::fs::statvfs(path)?;
    let free = counts.f_bavail.saturating_mul(counts.f_frsize);
    let used = counts.f_blocks.saturating_sub(counts.f_bfree).saturating_mul(counts.f_frsize);
    let kept_free = (used.saturating_add(free) / 100 * KEPT_FREE_PERCENT).min(most_kept_free);
    Ok(i64::try_from(free).unwrap_or(i64::MAX).saturating_sub_unsigned(kept_free))
}
