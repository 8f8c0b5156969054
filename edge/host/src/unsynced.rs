//! Undoes a pull that a power cut has interrupted. containerd does not sync what it unpacks, so such an image would be
//! listed, and its files empty.

use std::path::PathBuf;

use holdfast_common::process::one_line;

use super::disk;
use super::runtime::Containerd;
use super::system::{self, blocking};

/// A file in containerd's root. It names a new image from the start of its pull until that is on the disk.
pub struct Marker {
    containerd: Containerd,
    file_name: &'static str,
    recovery: tokio::sync::OnceCell<()>,
}

impl Marker {
    /// Makes the marker of one who pulls an image at a time.
    pub fn new(containerd: Containerd, file_name: &'static str) -> Self {
        Self { containerd, file_name, recovery: Default::default() }
    }

    async fn path(&self) -> anyhow::Result<PathBuf> {
        Ok(self.containerd.settings().await?.root.join(self.file_name))
    }

    /// Notes that the image with this name or id is about to be pulled.
    pub async fn set(&self, image: String) -> anyhow::Result<()> {
        let path = self.path().await?;
        blocking(move || system::write(&path, image.as_bytes(), 0o600)).await
    }

    /// Writes all images to the disk, and then takes the note away.
    pub async fn sync_and_clear(&self) -> anyhow::Result<()> {
        let (path, directory) = (self.path().await?, self.containerd.image_directory().await?);
        blocking(move || disk::sync(&directory).and_then(|()| system::remove(&path))).await
    }

    /// Removes the image that an earlier run has noted, so that it is pulled again. It does so once.
    pub async fn recover(&self) -> anyhow::Result<()> {
        self.recovery.get_or_try_init(|| self.remove_noted()).await.map(drop)
    }

    async fn remove_noted(&self) -> anyhow::Result<()> {
        let path = self.path().await?;
        let name = system::read(&path);
        if !name.is_empty()
            && let Ok(Some(id)) = self.containerd.image_id(&name).await
        {
            let containers = self.containerd.containers().await?;
            let images = self.containerd.images().await?;
            // The id may be that of an older image too, which a new tag has only named again.
            let has_other_names = images.iter().any(|it| it.id == id && it.tags.len().max(it.digests.len()) > 1);
            if !has_other_names && containers.iter().all(|container| container.image != id) {
                tracing::warn!(image = one_line(&name), "an image is pulled again, since its pull was interrupted");
                self.containerd.remove_image(&id).await?;
            }
        }
        system::remove(&path)
    }
}
