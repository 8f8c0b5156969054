//! Plays containerd and the root helper: it pulls from an agent's mirror as containerd does, and checks every digest.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use holdfast_agent::host_api::{self, Findings, FoundImage, ImageState, Reply, Request};
use holdfast_proto::images::documents::{self, Image, Reading};
use holdfast_proto::images::{Digest, ImageName, layer};
use http::Method;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::UnixListener;
use tokio_util::task::AbortOnDropHandle;

use super::ARCHITECTURE;
use super::registry::basic;
use crate::api::{Answer, Api};

#[derive(Clone)]
pub struct Containerd {
    pub mirror: Api,
    /// The digests of the layers that it has unpacked.
    unpacked: Arc<Mutex<BTreeSet<Digest>>>,
}

/// The status that has ended a pull, or 0 if its connection has broken.
pub type Refusal = u16;

impl Containerd {
    pub fn new(mirror: SocketAddr) -> Self {
        let patient = |client: reqwest::ClientBuilder| {
            client.redirect(reqwest::redirect::Policy::none()).timeout(std::time::Duration::from_secs(3600))
        };
        Self { mirror: Api::with_client(format!("http://{mirror}"), patient), unpacked: Arc::default() }
    }

    /// Removes all its images.
    pub fn clear(&self) {
        self.unpacked.lock().clear();
    }

    /// Sends one request for a repository. It shows `login` only once it is asked for that.
    pub async fn request(&self, method: Method, name: &ImageName, path: &str, login: &str) -> Answer {
        let path = format!("/v2/{}/{path}?ns={}", name.path, name.registry);
        let answer = Answer::of(self.mirror.request(method.clone(), &path)).await;
        if answer.code != 401 || login.is_empty() {
            return answer;
        }
        Answer::of(self.mirror.request(method, &path).header("authorization", basic(login))).await
    }

    async fn fetch(&self, name: &ImageName, kind: &str, digest: Digest, login: &str) -> Result<Bytes, Refusal> {
        let answer = self.request(Method::GET, name, &format!("{kind}/{digest}"), login).await;
        if answer.code != 200 {
            return Err(answer.code);
        }
        assert_eq!(Digest::of(&answer.body), digest, "the mirror has served other bytes");
        Ok(answer.body)
    }

    /// Pulls an image, and gives the digest that its name has meant. `login` is `USER:PASSWORD`, or empty.
    pub async fn pull(&self, name: &str, login: &str) -> Result<Digest, Refusal> {
        let name: ImageName = name.parse().unwrap();
        let head = self.request(Method::HEAD, &name, &format!("manifests/{}", name.version), login).await;
        let root = head.header("docker-content-digest").ok_or(head.code)?.parse().unwrap();
        let mut documents = vec![self.fetch(&name, "manifests", root, login).await?];
        let Image { layers, .. } = loop {
            documents.push(match documents::read(&documents, ARCHITECTURE).unwrap() {
                Reading::NeedsManifest(digest) => self.fetch(&name, "manifests", digest, login).await?,
                Reading::NeedsConfig(digest) => self.fetch(&name, "blobs", digest, login).await?,
                Reading::Complete(image) => break image,
            });
        };
        for layer in layers {
            if !self.unpacked.lock().contains(&layer.diff_id) {
                let blob = self.fetch(&name, "blobs", layer.blob.digest, login).await?;
                assert_eq!(Digest::of_reader(layer::unpack(&blob[..]).unwrap()).unwrap(), layer.diff_id);
                self.unpacked.lock().insert(layer.diff_id);
            }
        }
        Ok(root)
    }

    /// Answers the agent with this data directory, for as long as the result lives.
    pub fn play_helper(&self, data: &Path) -> AbortOnDropHandle<()> {
        let (listener, containerd) = (UnixListener::bind(data.join(host_api::SOCKET)).unwrap(), self.clone());
        AbortOnDropHandle::new(tokio::spawn(async move {
            while let Ok((mut socket, _)) = listener.accept().await {
                let Ok(request) = host_api::receive(&mut socket).await else { continue };
                let _ = host_api::send(&mut socket, &containerd.answer(request).await).await;
            }
        }))
    }

    async fn answer(&self, request: Request) -> Reply<Value> {
        Ok(match request {
            Request::FindImage { diff_ids, .. } => {
                let unpacked_layers = diff_ids.iter().take_while(|it| self.unpacked.lock().contains(it)).count();
                json!(FoundImage { is_present: unpacked_layers == diff_ids.len(), unpacked_layers })
            }
            Request::Unpack { twin, .. } => {
                json!(
                    self.pull(&twin, "")
                        .await
                        .map_or_else(|code| ImageState::Failed(code.to_string()), |_| ImageState::Present)
                )
            }
            Request::Inspect(inspection) => {
                json!(Findings { mirrored_images: inspection.images, ..Findings::default() })
            }
            _ => return Err("it is only played".into()),
        })
    }
}
