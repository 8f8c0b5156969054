//! Requests to kube-apiserver, as the cloud or as a caller, and whose fault a failure is.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use holdfast_proto::api::json::scalar;
use holdfast_proto::api::node::EDGE_LABEL;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::{Credential, Failure, Reply, Who};
use http::{HeaderValue, Request, Response, header};
use http_body_util::{BodyExt, Limited};
use kube::client::Body;
use serde_json::json;

use crate::connections::Connections;
use crate::transport::{self, Purpose};

/// How long a reply that is not a stream may take.
pub const TIMEOUT: Duration = Duration::from_secs(20);
/// Room for a page of 500 objects of the largest usual size.
const MAX_REPLY: usize = 1 << 30;

/// How the apiserver's 403 shows that it is the cloud that was refused.
const CANNOT_IMPERSONATE: &str = "cannot impersonate";

/// What comes before a node's name in the name of its user.
pub const NODE_USER_PREFIX: &str = "system:node:";
/// It has no rights. It lets a policy tell a node behind an edge from a kubelet with credentials of its own.
const EDGE_NODES_GROUP: &str = "holdfast:nodes";

/// An edge, as its connection has shown it to be.
#[derive(Debug)]
pub struct Identity {
    pub name: String,
    pub service_account: String,
    pub may_be_kubelet: bool,
}

impl Identity {
    /// Gives the identity of the edge `name`, whose service account is in `edges_namespace`.
    pub fn new(edges_namespace: &str, name: &str, may_be_kubelet: bool) -> Self {
        let service_account = format!("system:serviceaccount:{edges_namespace}:{name}");
        Self { name: name.into(), service_account, may_be_kubelet }
    }
}

/// Whom a request acts as.
#[derive(Clone)]
pub enum Actor {
    Cloud,
    /// The cloud, on a connection that is pinged.
    Informer,
    Edge(Arc<Identity>),
    Kubelet(Arc<Identity>),
    Bearer(HeaderValue),
}

impl Actor {
    /// Gives the caller that an edge's credential names. The edge chooses only among the callers of its own device.
    pub fn of(edge: &Arc<Identity>, credential: Option<Credential>) -> Result<Self, Failure> {
        match credential.unwrap_or_default().who {
            None => Ok(Self::Edge(edge.clone())),
            Some(Who::Kubelet(_)) if edge.may_be_kubelet => Ok(Self::Kubelet(edge.clone())),
            Some(Who::Kubelet(_)) => Err(Failure::answer(Status::forbidden(format!(
                "edge {} may not act as a node: join it with a token from `token create --kubelet`",
                edge.name
            )))),
            Some(Who::Token(token)) => {
                let value = HeaderValue::try_from(format!("Bearer {token}"))
                    .ok()
                    .filter(|_| !token.trim().is_empty() && token.len() < 64 << 10);
                let mut value = value.ok_or_else(|| Failure::answer(Status::unauthorized()))?;
                value.set_sensitive(true);
                Ok(Self::Bearer(value))
            }
        }
    }

    /// Whether a failure is about the cloud's credentials, and so says nothing of the caller.
    fn is_blameless(&self, reply: &Reply) -> bool {
        match self {
            Self::Bearer(_) => false,
            _ => reply.code == 401 || (reply.code == 403 && reply.message().contains(CANNOT_IMPERSONATE)),
        }
    }
}

/// A request that got no reply.
#[derive(Debug, thiserror::Error)]
pub enum Lost {
    #[error("the cloud cannot reach its apiserver: {0}")]
    NotSent(String),
    #[error("the cloud lost its apiserver's reply: {0}")]
    MaybeSent(String),
}

impl From<Lost> for Failure {
    fn from(lost: Lost) -> Self {
        Failure::unavailable(lost)
    }
}

/// The hub's clients of kube-apiserver. Clones share their connections.
#[derive(Clone)]
pub struct ApiServer {
    own: kube::Client,
    /// Has no credentials, so that a caller's token is all that the apiserver sees.
    bare: kube::Client,
    own_objects: kube::Client,
    watches: kube::Client,
    config: Arc<kube::Config>,
    pub connections: Connections,
}

fn without_credentials(config: &kube::Config) -> kube::Config {
    let mut bare = config.clone();
    bare.auth_info = Default::default();
    bare
}

impl ApiServer {
    /// Builds the clients, without connecting yet.
    pub fn new(config: kube::Config) -> anyhow::Result<Self> {
        let connections = Connections::default();
        Ok(Self {
            own: transport::client(&config, Purpose::Requests, &connections)?,
            bare: transport::client(&without_credentials(&config), Purpose::Requests, &connections)?,
            own_objects: transport::client(&config, Purpose::OwnObjects, &connections)?,
            watches: transport::client(&config, Purpose::Watches, &connections)?,
            config: config.into(),
            connections,
        })
    }

    /// Gives the same apiserver, with new connections for the watches of callers.
    pub fn for_shared_watches(&self) -> anyhow::Result<Self> {
        let bare = transport::client(&without_credentials(&self.config), Purpose::SharedWatches, &self.connections)?;
        Ok(Self { own: self.new_client(Purpose::SharedWatches)?, bare, ..self.clone() })
    }

    /// Builds a client with the cloud's account and connections of its own.
    pub fn new_client(&self, purpose: Purpose) -> anyhow::Result<kube::Client> {
        transport::client(&self.config, purpose, &self.connections)
    }

    /// Gives the client for Holdfast's own objects.
    pub fn client(&self) -> kube::Client {
        self.own_objects.clone()
    }

    /// Sends a request as `actor`, and gives the response as soon as its head has come. It sets no time limit.
    pub async fn send(
        &self,
        actor: &Actor,
        request: http::request::Builder,
        body: Bytes,
    ) -> Result<Response<Body>, Lost> {
        let impersonate = |request: http::request::Builder, user: &str, group| {
            (&self.own, request.header("impersonate-user", user).header("impersonate-group", group))
        };
        let (client, request) = match actor {
            Actor::Cloud => (&self.own, request),
            Actor::Informer => (&self.watches, request),
            Actor::Edge(edge) => impersonate(request, &edge.service_account, "holdfast:edges"),
            Actor::Kubelet(edge) => {
                let request = request.header("impersonate-group", EDGE_NODES_GROUP);
                impersonate(request, &format!("{NODE_USER_PREFIX}{}", edge.name), "system:nodes")
            }
            Actor::Bearer(value) => (&self.bare, request.header(header::AUTHORIZATION, value)),
        };
        let request = request.body(body.into()).map_err(|error| Lost::NotSent(error.to_string()))?;
        Box::pin(client.send(request)).await.map_err(|error| {
            let unsent = match &error {
                kube::Error::Service(error) => {
                    error.downcast_ref().is_some_and(hyper_util::client::legacy::Error::is_connect)
                }
                error => matches!(error, kube::Error::Auth(_)),
            };
            let cause = anyhow::Error::from(error).root_cause().to_string();
            if unsent { Lost::NotSent(cause) } else { Lost::MaybeSent(cause) }
        })
    }

    /// Sends a request and reads its whole reply, whatever the status.
    pub async fn fetch(&self, actor: &Actor, request: http::request::Builder, body: Bytes) -> Result<Reply, Lost> {
        within(TIMEOUT, async { collect(self.send(actor, request, body).await?).await }).await
    }

    /// Makes a GET, and gives its body if it succeeds.
    pub async fn get(&self, actor: &Actor, target: &str, accept: &str) -> Result<Bytes, Failure> {
        Ok(self.get_reply(actor, target, accept).await?.body)
    }

    /// Makes a GET, and gives its body and headers if it succeeds.
    pub async fn get_reply(&self, actor: &Actor, target: &str, accept: &str) -> Result<Reply, Failure> {
        judge(actor, self.fetch(actor, get(target, accept), Bytes::new()).await?)
    }

    /// Posts JSON, and gives the reply's body if that succeeds.
    pub async fn post(&self, actor: &Actor, target: &str, body: Bytes) -> Result<Bytes, Failure> {
        let request = Request::post(target).header(header::CONTENT_TYPE, "application/json");
        Ok(judge(actor, self.fetch(actor, request, body).await?)?.body)
    }

    /// Makes a GET, and gives the response as a stream if it succeeds.
    pub async fn open(&self, actor: &Actor, target: &str, accept: &str) -> Result<Response<Body>, Failure> {
        let response = within(TIMEOUT, self.send(actor, get(target, accept), Bytes::new())).await?;
        if response.status().is_success() {
            return Ok(response);
        }
        Err(reject(actor, within(TIMEOUT, collect(response)).await?))
    }

    /// Runs `attempt`, and believes a refusal only from an apiserver that is ready. One that is starting denies
    /// everything until it has read its RBAC rules, and a refusal makes an edge forget what it holds.
    pub async fn confirmed<T, F>(&self, attempt: impl Fn() -> F) -> Result<T, Failure>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        match attempt().await {
            Err(failure) if failure.is_answer() => {
                self.ready().await?;
                attempt().await
            }
            outcome => outcome,
        }
    }

    /// Whether the cloud's account may impersonate one of the `users` or `groups`.
    pub async fn may_impersonate(&self, resource: &str, name: &str) -> Result<bool, Failure> {
        let attributes = json!({ "verb": "impersonate", "resource": resource, "name": name });
        let review = json!({ "spec": { "resourceAttributes": attributes } }).to_string();
        let reply =
            self.post(&Actor::Cloud, "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review.into()).await?;
        Ok(scalar(&reply, "status.allowed").as_deref() == Some("true"))
    }

    /// Checks that the apiserver says that it is ready.
    pub async fn ready(&self) -> Result<(), Failure> {
        let ready = self.get(&Actor::Cloud, "/readyz", "*/*").await;
        ready.map(drop).map_err(|why| match why.retry() {
            Some(_) => why,
            None => Failure::unavailable("the cloud's apiserver is not ready"),
        })
    }
}

/// Begins a GET with the hub's user agent.
pub fn get(target: &str, accept: &str) -> http::request::Builder {
    Request::get(target).header(header::ACCEPT, accept).header(header::USER_AGENT, "holdfast-cloud")
}

/// Runs `work`, and takes the reply to be lost if that needs longer than `time`.
pub async fn within<T, E: From<Lost>>(time: Duration, work: impl Future<Output = Result<T, E>>) -> Result<T, E> {
    let late = |_| Lost::MaybeSent(format!("no answer within {} s", time.as_secs()));
    tokio::time::timeout(time, Box::pin(work)).await.map_err(late)?
}

/// Reads a response to its end, up to a limit of size.
pub async fn collect(response: Response<Body>) -> Result<Reply, Lost> {
    let (head, body) = response.into_parts();
    let body = Limited::new(body, MAX_REPLY).collect().await.map_err(|error| Lost::MaybeSent(error.to_string()))?;
    let mut reply = Reply { code: head.status.as_u16().into(), body: body.to_bytes(), ..Reply::default() };
    for (name, value) in &head.headers {
        reply.note_header(name.as_str(), value.as_bytes());
    }
    Ok(reply)
}

fn judge(actor: &Actor, reply: Reply) -> Result<Reply, Failure> {
    if (200..300).contains(&reply.code) { Ok(reply) } else { Err(reject(actor, reply)) }
}

/// Turns a reply that is no success into a failure, which says whether it is a verdict on the caller.
pub fn reject(actor: &Actor, reply: Reply) -> Failure {
    match reply.code {
        _ if actor.is_blameless(&reply) => {
            let refusal = format!("the apiserver refuses the cloud's own account: {}", reply.message());
            if !matches!(actor, Actor::Kubelet(_)) || reply.code != 403 {
                return Failure::unavailable(refusal);
            }
            let hint =
                format!("check the chart's kubelet.enabled and kubelet.nodeNames, and the Node's label {EDGE_LABEL}");
            Failure::CannotImpersonateNode(Status::unavailable(format!("{refusal}; {hint}")).into())
        }
        400..=407 | 422 => Failure::answer(reply),
        _ => Failure::apiserver_failed(reply),
    }
}
