//! Has the root helper pull the images of updates, and asks it what runs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::controller::{Action, Controller, Trigger, on_change, on_link};
use crate::host_api::{Host, ImageState, Pull, Request, Staged, StagedImage, Staging};
use crate::link::Link;
use crate::node::images::Images;

/// Each of these adds to the time that a shop is closed.
const WHILE_SWAPPING: Duration = Duration::from_millis(100);
const WHILE_PULLING: Duration = Duration::from_millis(500);
const WHILE_WAITING: Duration = Duration::from_secs(3);

/// What the updates need of the helper.
#[derive(Clone, Default, PartialEq)]
pub struct Wanted {
    pub pulls: Vec<Pull>,
    pub is_swapping: bool,
}

/// What the helper has last said.
#[derive(Clone, PartialEq)]
pub enum Findings {
    /// None has ever run here, so the kubelet pulls each image after the swap.
    NoHelper,
    /// With the reason.
    Silent(String),
    Known {
        images: BTreeMap<StagedImage, ImageState>,
        /// The UIDs of the pods that run. `None` while nobody asks.
        running: Option<BTreeSet<String>>,
    },
}

impl Default for Findings {
    fn default() -> Self {
        Self::Known { images: BTreeMap::new(), running: None }
    }
}

/// The controller that polls the helper while there is an update.
pub struct Pulls {
    pub host: Host,
    pub link: Link,
    pub images: Arc<Images>,
    pub wanted: watch::Receiver<Wanted>,
    pub findings: watch::Sender<Findings>,
}

impl Controller for Pulls {
    const NAME: &str = "have images pulled";

    fn triggers(&self) -> Vec<Trigger> {
        vec![on_change(self.wanted.clone()), on_link(&self.link), on_change(self.images.finished())]
    }

    async fn reconcile(&mut self) -> anyhow::Result<Action> {
        let wanted = self.wanted.borrow().clone();
        let is_idle = wanted == Wanted::default();
        if is_idle && *self.findings.borrow() == Findings::default() {
            return Ok(Action::AwaitChange);
        }
        let attempt = self.link.connection_count() + *self.images.finished().borrow();
        let staging = Staging { pulls: wanted.pulls.clone(), attempt };
        let findings = match self.host.call(&Request::Stage(staging)).await {
            _ if is_idle => Findings::default(),
            Ok(Staged { images, running }) => {
                let images = wanted.pulls.into_iter().map(|pull| pull.image).zip(images);
                let images = images.map(|(image, state)| (image.clone(), self.with_download(&image, state))).collect();
                Findings::Known { images, running: Some(running) }
            }
            Err(_) if !self.host.is_installed() => Findings::NoHelper,
            Err(why) => Findings::Silent(format!("{why:#}")),
        };
        let is_under_way = |state: &ImageState| matches!(state, ImageState::Pulling(_));
        let pause = match &findings {
            _ if wanted.is_swapping => WHILE_SWAPPING,
            Findings::Known { images, .. } if images.values().any(is_under_way) => WHILE_PULLING,
            _ => WHILE_WAITING,
        };
        self.findings.send_if_modified(|old| std::mem::replace(old, findings.clone()) != findings);
        Ok(Action::Requeue(pause))
    }
}

impl Pulls {
    /// containerd sees nothing of a download by the mirror, which also goes on when containerd gives up.
    fn with_download(&self, image: &StagedImage, state: ImageState) -> ImageState {
        let download = self.images.download_of(&image.name).filter(|_| state != ImageState::Present);
        download.map_or(state, ImageState::Pulling)
    }
}
