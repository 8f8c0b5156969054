//! Requests that only the apiserver can answer.

use std::time::Duration;

use holdfast_proto::wire::{Failure, Reply, Request};
use holdfast_replica::input::Command;
use holdfast_replica::{Replica, auth};

use crate::link::{Forwarded, Link, SILENCE};

const FETCH_TIMEOUT: Duration = Duration::from_millis(4500);
/// Why a held pod is served as in an outage, while no other pod of its account has a token.
pub const HELD_POD: &str = "the cluster has deleted this pod for an update, and no longer accepts its token";

/// An answer that the edge has made itself, or the apiserver's.
pub enum Answer<T> {
    Own(T),
    Forwarded(Forwarded),
}

/// The link, and the replica that must hear of what comes over it.
#[derive(Clone)]
pub struct Upstream {
    pub replica: Replica,
    pub link: Link,
}

impl Upstream {
    /// Forwards a request. A token that the apiserver refuses is no longer accepted offline either.
    pub async fn forward(&self, request: Request) -> Result<Forwarded, Failure> {
        if self.replica.catalog().owner_if_held(request.acts_as()).is_some() {
            return Err(Failure::unavailable(HELD_POD));
        }
        let token = request.acts_as().token().map(auth::hash_of);
        let forwarded = self.link.forward(request).await;
        if let (Err(why), Some(token)) = (&forwarded, token)
            && why.code() == 401
        {
            self.replica.carry_out(Command::RetireToken(token)).await;
        }
        forwarded
    }

    /// Forwards a request, and turns a failure into a reply. `offline` is the answer if the apiserver cannot be
    /// reached.
    pub async fn forward_or(&self, request: Request, offline: Option<Reply>) -> Result<Forwarded, Reply> {
        let forwarded = self.forward(request).await;
        forwarded.map_err(|why| offline.filter(|_| why.is_unavailable()).unwrap_or_else(|| why.into_reply()))
    }

    /// Forwards a request that is safe to give up on, and reads its whole reply. A 429 or a 5xx is a failure.
    pub async fn fetch(&self, request: Request, limit: usize) -> Result<Reply, Failure> {
        let fetch = async { self.forward(request).await?.collect(&self.link, limit).await };
        let late = |_| Err(Failure::unavailable("the cloud does not answer"));
        let reply = tokio::select! {
            reply = tokio::time::timeout(FETCH_TIMEOUT, fetch) => reply.unwrap_or_else(late)?,
            why = self.link.silence(SILENCE) => return Err(Failure::unavailable(why)),
        };
        match reply.code {
            429 | 500.. => Err(Failure::apiserver_failed(reply)),
            _ => Ok(reply),
        }
    }
}

/// Makes the value of a `Warning` header, which kubectl and client-go show to their user.
pub fn warning(text: &str) -> String {
    let quoted = holdfast_common::process::one_line(text).replace('\\', "\\\\").replace('"', "\\\"");
    format!("299 - \"{quoted}\"")
}
