//! How full a disk is.

use std::fs::File;
use std::path::Path;

use anyhow::Context;
use holdfast_agent::host_api::Disk;

/// As `df` has it: what is reserved for root counts neither as used nor as free.
fn percent(used: u64, free: u64) -> u8 {
    let all = u128::from(used) + u128::from(free);
    if all == 0 { 0 } else { (u128::from(used) * 100).div_ceil(all) as u8 }
}

/// Writes all that is cached of the file system with this directory. containerd does not sync what it unpacks, so after
/// a power cut an image would be listed, and its files empty.
pub fn sync(directory: &Path) -> anyhow::Result<()> {
    let sync = || anyhow::Ok(rustix::fs::syncfs(File::open(directory)?)?);
    sync().context("cannot write the images to the disk")
}

/// Measures how full the disk with this path is.
pub fn usage(path: &Path) -> std::io::Result<Disk> {
    let counts = rustix::fs::statvfs(path)?;
    let of_blocks = percent(counts.f_blocks.saturating_sub(counts.f_bfree), counts.f_bavail);
    let of_inodes = percent(counts.f_files.saturating_sub(counts.f_ffree), counts.f_favail);
    let free_bytes = counts.f_bavail.saturating_mul(counts.f_frsize);
    Ok(Disk { path: path.into(), used_percent: of_blocks.max(of_inodes), free_bytes })
}
