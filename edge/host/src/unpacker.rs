//! The helper's part in the agent's mirror: says what containerd has, and has it pull the agent's twins.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use holdfast_agent::host_api::{Download, FoundImage, ImageState};
use holdfast_common::process::one_line;
use holdfast_proto::images::{Digest, ImageName};
use parking_lot::Mutex;
use tokio::net::UnixStream;
use tokio::sync::Semaphore;

use super::puller::check_room;
use super::runtime::Containerd;
use super::unsynced::Marker;

const MAX_TWINS: usize = 64;
const LONGEST_UNPACK: Duration = Duration::from_secs(1800);
/// The agent asks ten times a second for as long as it wants a twin.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(60);

/// The part of the helper that answers `FindImage`, `Unpack` and `ReadBlob`.
pub struct Unpacker {
    containerd: Containerd,
    marker: Marker,
    turn: Semaphore,
    /// By name, each with when it was last asked for.
    twins: Mutex<BTreeMap<String, (ImageState, Instant)>>,
}

impl Unpacker {
    /// Makes one that has unpacked nothing.
    pub fn new(containerd: Containerd) -> Arc<Self> {
        let marker = Marker::new(containerd.clone(), "holdfast-unsynced-twin");
        Arc::new(Self { containerd, marker, turn: Semaphore::new(1), twins: Mutex::default() })
    }

    /// Says what containerd has of an image.
    pub async fn find(&self, id: Digest, diff_ids: &[Digest]) -> anyhow::Result<FoundImage> {
        self.marker.recover().await?;
        let images = self.containerd.images().await?;
        if images.iter().any(|image| image.id.parse() == Ok(id)) {
            return Ok(FoundImage { is_present: true, unpacked_layers: diff_ids.len() });
        }
        let mut unpacked_layers = 0;
        for image in images {
            let theirs = self.containerd.diff_ids(&image.id).await?;
            unpacked_layers =
                theirs.iter().zip(diff_ids).take_while(|(one, other)| one == other).count().max(unpacked_layers);
        }
        Ok(FoundImage { is_present: false, unpacked_layers })
    }

    /// Begins to pull a twin, or says how far that is.
    pub fn unpack(self: &Arc<Self>, twin: String, id: Digest) -> anyhow::Result<ImageState> {
        ensure!(twin.parse::<ImageName>()?.is_on_loopback(), "a twin must be on loopback");
        let mut twins = self.twins.lock();
        twins.retain(|_, (state, asked)| matches!(state, ImageState::Pulling(_)) || asked.elapsed() < FORGOTTEN_AFTER);
        ensure!(twins.len() < MAX_TWINS || twins.contains_key(&twin), "too many images are being unpacked");
        let (state, asked) = twins.entry(twin.clone()).or_insert_with(|| {
            tokio::spawn(self.clone().run(twin, id));
            (ImageState::Pulling(Download::default()), Instant::now())
        });
        *asked = Instant::now();
        Ok(state.clone())
    }

    async fn run(self: Arc<Self>, twin: String, id: Digest) {
        let _turn = self.turn.acquire().await;
        let pulled =
            tokio::time::timeout(LONGEST_UNPACK, self.pull(&twin, id)).await.context("it takes too long").flatten();
        let state =
            pulled.map_or_else(|error| ImageState::Failed(one_line(&format!("{error:#}"))), |()| ImageState::Present);
        self.twins.lock().insert(twin, (state, Instant::now()));
    }

    async fn pull(&self, twin: &str, id: Digest) -> anyhow::Result<()> {
        self.marker.recover().await?;
        check_room(&self.containerd.image_directory().await?)?;
        self.marker.set(id.into()).await?;
        self.containerd.pull_image(twin, None).await?;
        // A pod's `imageID` could otherwise be this name. The image stays under its id.
        self.containerd.remove_name(twin).await?;
        self.marker.sync_and_clear().await
    }

    /// Writes one of containerd's blobs to the agent.
    pub async fn send_blob(&self, digest: Digest, socket: &mut UnixStream) -> anyhow::Result<()> {
        let root = self.containerd.settings().await?.containerd_root;
        let path = root.join("io.containerd.content.v1.content/blobs/sha256").join(digest.hex());
        let mut file = tokio::io::BufReader::with_capacity(128 << 10, tokio::fs::File::open(path).await?);
        Ok(tokio::io::copy_buf(&mut file, socket).await.map(drop)?)
    }
}
