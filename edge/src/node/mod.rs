//! All that exists only for a kubelet. [`Node`] is the one way in: the rest of the edge knows it as an [`Extension`].

mod certificates;
mod keeper;
mod needs;
mod rewrite;
mod stored;
mod token_request;

use std::net::SocketAddr;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::{Credential, Reply, Request};

use self::rewrite::LocalApi;
use self::token_request::TokenRequest;
use crate::serve::extension::{Extension, View};
use crate::serve::upstream::Upstream;

pub use self::certificates::{Certificates, kubeconfig};
pub use self::keeper::Keeper;

pub struct Node {
    upstream: Upstream,
    local_api: Arc<LocalApi>,
}

impl Node {
    /// `address` is that of the TLS listener, and `ca_pem` what its certificate is under.
    pub fn new(upstream: Upstream, address: SocketAddr, ca_pem: String) -> Self {
        Self { upstream, local_api: Arc::new(LocalApi { address, ca_pem }) }
    }
}

impl Extension for Node {
    fn view(&self, credential: &Credential, scope: &Scope) -> Option<Arc<dyn View>> {
        (*credential == Credential::KUBELET && LocalApi::concerns(scope)).then(|| self.local_api.clone() as _)
    }

    fn intercept(&self, request: &Request) -> Option<BoxFuture<'static, Reply>> {
        Some(TokenRequest::recognize(request)?.answer(self.upstream.clone()).boxed())
    }
}
