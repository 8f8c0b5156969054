//! All that exists only for a kubelet. [`Node`] is the one way in: the rest of the edge knows it as an [`Extension`].

mod certificates;
mod keeper;
mod kubelet_config;
mod local_view;
mod needs;
mod rewrite;
mod standing;
mod stored;
mod token_request;

use std::net::SocketAddr;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::{Credential, Reply, Request};
use rustls::ServerConfig;

use self::certificates::Certificates;
use self::keeper::Keeper;
use self::local_view::LocalView;
use self::rewrite::{LocalApi, ServicePort};
use self::token_request::TokenRequest;
use crate::data_dir::DataDir;
use crate::serve::extension::{Extension, View};
use crate::serve::upstream::Upstream;

pub use self::certificates::kubeconfig;
pub use self::kubelet_config::kubelet_config;

pub struct Settings<'a> {
    pub name: &'a str,
    /// Of the TLS listener.
    pub address: SocketAddr,
    pub cluster_domain: &'a str,
    pub has_local_view: bool,
}

pub struct Node {
    upstream: Upstream,
    local_api: Arc<LocalApi>,
    local_view: Option<(Arc<LocalView>, Arc<ServicePort>)>,
}

/// A node that is built, and not yet running.
pub struct Parts {
    pub node: Node,
    /// For the TLS listener.
    pub tls: ServerConfig,
    pub tasks: Vec<BoxFuture<'static, ()>>,
}

impl Node {
    /// Before the link is up, since the view must know of local status when the cluster's news comes.
    pub async fn build(settings: Settings<'_>, upstream: Upstream, data: &DataDir) -> anyhow::Result<Parts> {
        let Settings { name, address, cluster_domain, has_local_view } = settings;
        let Certificates { ca_pem, server, certificate } = Certificates::ensure(data, address, cluster_domain)?;
        let (mut tasks, mut needs, mut local_view) = (Vec::new(), Vec::new(), None);
        if has_local_view {
            let (view, follow) = LocalView::start(upstream.clone(), data.clone(), name, certificate).await;
            tasks.push(follow.boxed());
            (needs, local_view) = (LocalView::needs(name), Some((view.into(), ServicePort(address).into())));
        } else {
            LocalView::forget(data);
        }
        tasks.push(Keeper::new(name, upstream.replica.clone(), upstream.link.clone()).run().boxed());
        tasks.extend(needs.into_iter().map(|need| standing::follow(upstream.clone(), need).boxed()));
        let has_service_port = has_local_view && ServicePort(address).is_possible();
        let local_api = Arc::new(LocalApi { address, ca_pem, has_service_port });
        Ok(Parts { node: Self { upstream, local_api, local_view }, tls: server, tasks })
    }
}

impl Extension for Node {
    fn view(&self, credential: &Credential, scope: &Scope) -> Option<Arc<dyn View>> {
        let is_kubelet = *credential == Credential::KUBELET;
        match &self.local_view {
            _ if is_kubelet && LocalApi::concerns(scope) => Some(self.local_api.clone()),
            Some((view, _)) if is_kubelet && scope.resource.is_core("pods") && scope.single().is_some() => {
                Some(view.clone())
            }
            Some((_, port)) if port.concerns(scope) => Some(port.clone()),
            _ => None,
        }
    }

    fn intercept(&self, request: &Request) -> Option<BoxFuture<'static, Reply>> {
        Some(TokenRequest::recognize(request)?.answer(self.upstream.clone()).boxed())
    }

    fn overhear(&self, request: &Request) -> Option<BoxFuture<'static, ()>> {
        self.local_view.as_ref()?.0.take_in(request)
    }
}
