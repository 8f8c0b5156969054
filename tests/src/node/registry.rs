//! The registry of the shop's releases, which devices reach by themselves over a slow link.

use std::time::Duration;

use super::{REGISTRY, Site, image};
pub use crate::images::registry::PULL_SECRET;
use crate::images::registry::{Kind, LOGIN, Registry as Server};
use crate::images::{Image, Packing};
use crate::relay::{Mode, Relay};

/// What devices pull through.
pub const SLOW: Mode = Mode::Slow { bits_per_second: 64_000, round_trip: Duration::from_millis(100) };
/// What is new in each version. That takes some 12 s.
const NEW_BYTES: usize = 90_000;

pub struct Registry(Server);

impl Registry {
    /// Its Secret is in `default` and in `kube-system`.
    pub async fn start(site: &Site) -> Self {
        let server = Server::start(&site.cluster, REGISTRY, Kind::Plain).await;
        for namespace in ["default", "kube-system"] {
            site.admin.post(&format!("/api/v1/namespaces/{namespace}/secrets"), &server.secret(LOGIN)).await.ok();
        }
        server.link.set(SLOW);
        Self(server)
    }

    pub fn link(&self) -> &Relay {
        &self.0.link
    }

    /// Gives the name that a version has, or would have.
    pub fn name(version: &str) -> String {
        format!("{REGISTRY}/shop:{version}")
    }

    /// Pushes a version that adds a layer to an image which devices have, and gives its name.
    pub async fn push(&self, base: &[u8], version: &str) -> String {
        let ((base, settings), added) = (image::unpack(base), image::version_layer(version, NEW_BYTES));
        self.0.push(&format!("shop:{version}"), &Image::new(&[&base, &added], Packing::Plain, settings)).await
    }
}
