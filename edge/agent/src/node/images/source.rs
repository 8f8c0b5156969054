//! Asks the hub for one image, with one pod's credentials.

use std::time::Duration;

use holdfast_common::backoff::Backoff;
use holdfast_common::connection::Stream;
use holdfast_proto::images::ImageName;
use holdfast_proto::wire::pulls::{Answer, Cause, Wish};
use holdfast_proto::wire::{Body, Data, Documents, Failure, LayerWish, Payload, Pull, PullFailure, Pulled};
use tokio::time::timeout;

use super::uses;
use crate::link::{Link, SILENCE};
use crate::node::pods::PodView;

/// As Go names this program's.
pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
/// The hub says nothing while it downloads and packs a layer.
const PACKING_TIMEOUT: Duration = Duration::from_secs(3600);
const DATA_TIMEOUT: Duration = Duration::from_secs(600);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

/// Where an image comes from.
#[derive(Clone)]
pub struct Source {
    pub link: Link,
    pub pods: PodView,
    pub name: ImageName,
    /// As containerd has sent it. Empty for none.
    pub authorization: String,
}

fn lost(why: impl Into<Failure>) -> PullFailure {
    PullFailure::unavailable(why.into().message())
}

fn nonsense() -> PullFailure {
    PullFailure::unavailable("the hub's answer makes no sense")
}

/// Waits for the next piece of a payload.
pub async fn next_piece(stream: &Stream) -> Result<Data, PullFailure> {
    timeout(DATA_TIMEOUT, stream.data())
        .await
        .map_err(|_| PullFailure::unavailable("the hub has stopped sending"))?
        .map_err(lost)
}

/// Gives the pauses between the tries of a transfer.
pub fn backoff() -> Backoff {
    Backoff::new(FIRST_RETRY, LONGEST_RETRY).with_jitter()
}

impl Source {
    async fn ask(&self, wish: Wish) -> Result<(Answer, Stream), PullFailure> {
        if self.link.current_terms().is_some_and(|terms| !terms.has_images) {
            return Err(PullFailure::new(Cause::Unsupported, "the hub is too old to carry images"));
        }
        let pods = self.pods.current().await;
        let pull = Pull {
            image: self.name.to_string(),
            pod: pods.as_ref().and_then(|pods| uses::pod_naming(pods, &self.name)).unwrap_or_default(),
            architecture: ARCHITECTURE.into(),
            authorization: self.authorization.clone(),
            what: Some(wish),
        };
        let stream = self.link.open(Body::Pull(pull)).await.map_err(lost)?;
        let Body::Pulled(Pulled { what: Some(answer) }) = *stream.message().await.map_err(lost)? else {
            return Err(nonsense());
        };
        let is_named = || pods.is_some_and(|pods| uses::named(&pods).contains(&self.name));
        match answer {
            // Just after a reconnect the hub has yet to look at this node's rollouts.
            Answer::Failure(why) if why.cause() == Cause::NotGiven && is_named() => {
                Err(PullFailure { retry_after: 1, ..PullFailure::unavailable(why) })
            }
            Answer::Failure(why) => Err(why),
            answer => Ok((answer, stream)),
        }
    }

    /// Asks what the name means now. The documents are left out if it means `held`.
    pub async fn documents(&self, held: String) -> Result<Documents, PullFailure> {
        tokio::select! {
            asked = self.ask(Wish::DocumentsUnless(held)) => match asked? {
                (Answer::Documents(documents), _) => Ok(documents),
                _ => Err(nonsense()),
            },
            why = self.link.silence(SILENCE) => Err(PullFailure::unavailable(why)),
        }
    }

    /// Asks for a layer. Its payload follows on the stream.
    pub async fn layer(&self, wish: LayerWish) -> Result<(Payload, Stream), PullFailure> {
        let asked = timeout(PACKING_TIMEOUT, self.ask(Wish::Layer(wish))).await;
        match asked.map_err(|_| PullFailure::unavailable("the hub does not answer"))?? {
            (Answer::Payload(payload), stream) => Ok((payload, stream)),
            _ => Err(nonsense()),
        }
    }

    /// Waits until another try is due, or fails if none can help. A new connection ends the pause, unless the registry
    /// has asked for it.
    pub async fn pause_after(&self, why: PullFailure, backoff: &mut Backoff) -> Result<(), PullFailure> {
        match why.cause() {
            _ if why.retry_after > 0 => tokio::time::sleep(Duration::from_secs(why.retry_after.into())).await,
            Cause::Unavailable | Cause::Unreachable | Cause::Throttled => {
                let (mut terms, connection) = (self.link.terms(), self.link.connection_count());
                let is_new = terms.wait_for(|terms| terms.is_some() && self.link.connection_count() != connection);
                let _ = timeout(backoff.pause(), is_new).await;
            }
            Cause::Denied | Cause::NotFound | Cause::NotGiven | Cause::Unsupported => return Err(why),
        }
        Ok(())
    }
}
