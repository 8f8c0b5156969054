//! Logs, exec, attach and port-forward for this node's pods. They go straight to the kubelet, online and offline.

mod admission;
mod authorizer;
mod call;
mod migration;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use holdfast_common::relay;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::{Credential, Failure};
use holdfast_replica::auth::Caller;
use http::request::Parts;
use http::{StatusCode, Uri};
use http_body_util::{BodyExt, Limited};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub use self::authorizer::ConsoleAuthorizer;
use self::authorizer::Verdict;
use self::call::{Action, Call};
pub use self::migration::OLD_FILE;
use super::kubelet::Kubelet;
use super::pods::PodView;
use crate::api::{ApiRequest, Feature, Handled, Response};
use crate::authz::{Asker, Attributes};
use crate::serve::server::Server;

/// For root, and as many for all others together.
const MAX_SESSIONS: usize = 64;
/// From the request to the head of the kubelet's response.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_ERROR: usize = 16 << 10;

/// The feature that passes calls for this node's pods to the kubelet.
pub struct Console {
    pods: PodView,
    kubelet: Arc<Kubelet>,
    authorizer: Arc<ConsoleAuthorizer>,
    sessions_of_root: Arc<Semaphore>,
    sessions_of_others: Arc<Semaphore>,
}

impl Feature for Console {
    fn handle<'a>(&'a self, server: &'a Arc<Server>, request: &'a ApiRequest<'a>) -> BoxFuture<'a, Handled> {
        match Call::recognize(request.head, request.info) {
            Some(call) => self.serve(server, request.head, request.wire.acts_as(), call).boxed(),
            None => futures::future::ok(None).boxed(),
        }
    }

    fn add_rights(&self, caller: &Caller, rights: &mut Vec<Attributes>) {
        rights.extend(self.authorizer.rights_of(caller));
    }
}

impl Console {
    /// Makes a console that has no session open.
    pub fn new(pods: PodView, kubelet: Arc<Kubelet>, authorizer: Arc<ConsoleAuthorizer>) -> Self {
        let [sessions_of_root, sessions_of_others] = [MAX_SESSIONS; 2].map(Semaphore::new).map(Arc::new);
        Self { pods, kubelet, authorizer, sessions_of_root, sessions_of_others }
    }

    async fn serve(&self, server: &Server, head: &Parts, credential: &Credential, call: Call) -> Handled {
        let Some(pod) = self.pods.find(&call.namespace, &call.pod).await else {
            return Ok(None);
        };
        let asker = Asker { caller: server.identify(credential).await?, credential: credential.clone() };
        match self.authorizer.check(&asker, &call).await {
            Verdict::Allowed => {}
            // The apiserver has its own words for that.
            Verdict::Denied => return Ok(None),
            Verdict::Refused(reply) => return Err(reply),
            Verdict::Unknown(why) => {
                let Call { action, namespace, .. } = call;
                let lack = format!(
                    "this caller was not allowed this request for pods/{} in {namespace} through this edge before",
                    action.subresource()
                );
                return Err(why.explain(format_args!("{lack} (root can use the kubelet's kubeconfig)")));
            }
        }
        let is_root = *credential == Credential::KUBELET;
        let sessions = if is_root { &self.sessions_of_root } else { &self.sessions_of_others };
        let may_use_cloud = || !is_root && server.upstream.link.why_unusable().is_none();
        let Ok(place) = sessions.clone().try_acquire_owned() else {
            let full =
                Failure::limit(format!("this edge has {MAX_SESSIONS} connections to its kubelet open, its limit"));
            return if may_use_cloud() { Ok(None) } else { Err(full.into_reply()) };
        };
        match self.ask_kubelet(head, call.target(&pod.spec)?, call.action, place).await {
            // A kubelet that does not trust the edge may still be one that the apiserver reaches.
            Err(why) if why.is_unavailable() && may_use_cloud() => Ok(None),
            asked => asked.map(Some).map_err(Failure::into_reply),
        }
    }

    async fn ask_kubelet(
        &self,
        head: &Parts,
        target: Uri,
        action: Action,
        place: OwnedSemaphorePermit,
    ) -> Result<Response, Failure> {
        let mut request = relay::anonymous(head, target, String::new());
        request.headers_mut().remove("content-length");
        let ask = async {
            let socket = relay::holding(self.kubelet.connect().await?, place);
            let lost = |error| Failure::unavailable(format!("the connection to the kubelet was lost: {error}"));
            let response = relay::pass(request, socket).await.map_err(lost)?;
            match response.status() {
                // As the apiserver does, so that clients show the kubelet's words.
                code if action == Action::Log && !code.is_success() => {
                    let body =
                        Limited::new(response.into_body(), MAX_ERROR).collect().await.unwrap_or_default().to_bytes();
                    let reason = if code == StatusCode::BAD_REQUEST { "BadRequest" } else { "" };
                    Err(Failure::answer(Status::new(
                        code.as_u16().into(),
                        reason,
                        String::from_utf8_lossy(&body).trim(),
                    )))
                }
                _ => Ok(response.map(|body| body.map_err(io::Error::other).boxed_unsync())),
            }
        };
        tokio::time::timeout(ANSWER_TIMEOUT, ask)
            .await
            .unwrap_or_else(|_| Err(Failure::unavailable("the kubelet does not answer")))
    }
}
