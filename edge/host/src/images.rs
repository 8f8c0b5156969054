//! Removes unused images from a disk that is filling up.
//!
//! The kubelet's own collector is off. It spares only the images of containers that exist, so it also takes those of a
//! pod that is down for a moment, and the pause image. Offline, nothing brings them back.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use holdfast_agent::host_api::Needs;

use super::disk;
use super::runtime::{Containerd, Image};

/// It removes images from this much of the disk on, until less is used.
const HIGH_PERCENT: u8 = 80;
/// An image that has just come may be for a pod that the agent has not named yet.
const MIN_AGE: Duration = Duration::from_secs(120);

/// The collector of unused images.
pub struct ImageCollector {
    containerd: Containerd,
    /// By id: since when this helper has seen no use for it.
    unused_since: BTreeMap<String, Instant>,
}

impl ImageCollector {
    /// Makes a collector that has seen no image yet.
    pub fn new(containerd: Containerd) -> Self {
        Self { containerd, unused_since: BTreeMap::new() }
    }

    /// Removes images that have been unused for a while, as long as their disk is too full. It removes none while the
    /// pods' images are not known.
    pub async fn collect(&mut self, needs: Option<Arc<Needs>>) -> anyhow::Result<()> {
        let directory = self.containerd.image_directory().await?;
        let is_full = || disk::usage(&directory).map(|disk| disk.used_percent >= HIGH_PERCENT);
        let needed = needs.as_ref().and_then(|needs| needs.images.as_ref());
        let (Some(needed), true) = (needed, is_full()?) else {
            self.unused_since.clear();
            return Ok(());
        };
        let images = self.containerd.images().await?;
        let used = self.used(needed).await?;
        for image in removable(images, &used, &mut self.unused_since, Instant::now()) {
            if is_full()? {
                self.containerd.remove_image(&image.id).await?;
                tracing::info!(image.id, tags = ?image.tags, "an unused image is removed, since the disk is filling up");
            }
        }
        Ok(())
    }

    /// The ids or digests of the images that pods name, that containers have, and that sandboxes run.
    async fn used(&self, needed: &BTreeSet<String>) -> anyhow::Result<BTreeSet<String>> {
        let mut used: BTreeSet<_> = self.containerd.containers().await?.into_iter().map(|it| it.image).collect();
        let sandbox_image = self.containerd.settings().await?.sandbox_image;
        for name in needed.iter().chain(&sandbox_image) {
            used.extend(self.containerd.image_id(name).await?);
        }
        Ok(used)
    }
}

/// The images that have been unused for [`MIN_AGE`], the longest first. It brings `unused_since` up to date.
fn removable(
    mut images: Vec<Image>,
    used: &BTreeSet<String>,
    unused_since: &mut BTreeMap<String, Instant>,
    now: Instant,
) -> Vec<Image> {
    let is_used = |image: &Image| [&image.id].into_iter().chain(&image.digests).any(|it| used.contains(it));
    images.retain(|image| !image.is_pinned && !is_used(image));
    let since = |image: &Image| unused_since.get(&image.id).copied().unwrap_or(now);
    *unused_since = images.iter().map(|image| (image.id.clone(), since(image))).collect();
    images.retain(|image| now >= unused_since[&image.id] + MIN_AGE);
    images.sort_by_key(|image| unused_since[&image.id]);
    images
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_goes_only_after_a_while_without_any_use() {
        let image = |id: &str| Image {
            id: id.into(),
            digests: vec![format!("{id}@digest")],
            is_pinned: id == "pinned",
            ..Image::default()
        };
        let (mut unused_since, start) = (BTreeMap::new(), Instant::now());
        let mut look = |used: &[&str], now| {
            let images = ["a", "b", "c", "pinned"].map(image).into();
            let used = used.iter().map(ToString::to_string).collect();
            Vec::from_iter(removable(images, &used, &mut unused_since, now).into_iter().map(|it| it.id)).join(" ")
        };
        assert_eq!(look(&["a", "b@digest"], start), "");
        assert_eq!(look(&["b@digest"], start + MIN_AGE), "c");
        assert_eq!(look(&["b@digest"], start + 2 * MIN_AGE), "c a");
        assert_eq!(look(&["c"], start + 2 * MIN_AGE), "a");
        assert_eq!(look(&[], start + 2 * MIN_AGE), "a");
    }
}
