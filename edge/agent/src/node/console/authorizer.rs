//! Decides who may look into a pod: the apiserver's authorizer and its admission, or offline what they last allowed.

use futures::FutureExt;
use futures::future::BoxFuture;
use holdfast_proto::wire::{Credential, Failure, Reply};
use holdfast_replica::auth::Caller;

use super::admission::{self, Admission};
use super::call::{Action, Call};
use super::migration;
use crate::authz::{Asker, Attributes, Authorizer, Permit, PermitUser, review};
use crate::data_dir::DataDir;
use crate::ledger::Unwritten;
use crate::node::pods::PodView;

/// A session with a longer path and query is not kept.
const MAX_TARGET: usize = 8 << 10;
const PODS: &str = "pods";

/// What becomes of a call.
pub enum Verdict {
    Allowed,
    /// By RBAC.
    Denied,
    /// By admission, with the apiserver's reply.
    Refused(Reply),
    /// The apiserver cannot say, and has not allowed it before.
    Unknown(Failure),
}

/// The console's rules for asking the apiserver. What that allows is kept with all other permits.
pub struct ConsoleAuthorizer {
    authorizer: Authorizer,
    pods: PodView,
}

impl ConsoleAuthorizer {
    /// Makes the authorizer, and moves the permits of release 0.2 into the ledger.
    pub async fn new(authorizer: Authorizer, data: &DataDir, pods: PodView) -> Self {
        authorizer.permits.import(data, migration::OLD_FILE, migration::parse).await;
        Self { authorizer, pods }
    }

    /// Decides on a call, and keeps what the apiserver has said of it.
    pub async fn check(&self, asker: &Asker, call: &Call) -> Verdict {
        // Only root can read the kubelet's key, and root needs no edge to enter a pod.
        if asker.caller == Caller::Kubelet {
            return Verdict::Allowed;
        }
        let attributes = call.action.attributes(&call.namespace, &call.pod);
        let session = Permit::for_session(&asker.caller, attributes.clone(), call.target_in_cluster());
        match self.authorize(asker, call).await {
            Ok(false) => Verdict::Denied,
            Err(why) if !self.authorizer.allows(&asker.caller, &attributes) => Verdict::Unknown(why),
            // The apiserver puts no read to admission.
            _ if call.action == Action::Log => Verdict::Allowed,
            Err(why) if why.is_unavailable() => self.recall(&session, why),
            _ => self.admit(asker, session).await,
        }
    }

    /// Gives what a caller may do offline.
    pub fn rights_of(&self, caller: &Caller) -> Vec<Attributes> {
        match caller {
            Caller::Kubelet => Action::ALL.map(|action| action.attributes("", "")).into(),
            _ => self.authorizer.rights_of(caller, PODS),
        }
    }

    /// Asks about all pods of the namespace and about this one, and keeps the wider yes. An error is no verdict.
    async fn authorize(&self, Asker { caller, credential }: &Asker, call: &Call) -> Result<bool, Failure> {
        let [wide, narrow] =
            ["", &call.pod].map(|pod| Permit::new(caller, call.action.attributes(&call.namespace, pod)));
        let review = |permit| self.authorizer.review(permit, credential);
        let (is_allowed, verdicts) = match tokio::join!(review(&wide), review(&narrow)) {
            (_, Ok(false)) => (false, vec![(wide, false), (narrow, false)]),
            (Err(_), Ok(true)) => (true, vec![(narrow, true)]),
            (Ok(for_all), Ok(true)) => (true, vec![(wide, for_all), (narrow, !for_all)]),
            (_, Err(why)) if why.is_answer() => return Ok(false),
            (_, Err(why)) => return Err(why),
        };
        // Any process on the device can act as the edge. With the link down, nothing could stop or record its shell.
        if call.action == Action::Log || *caller != Caller::Edge {
            self.authorizer.note(verdicts).await;
        }
        Ok(is_allowed)
    }

    async fn admit(&self, asker: &Asker, session: Permit) -> Verdict {
        let may_be_kept =
            asker.caller != Caller::Edge && session.session.as_ref().is_some_and(|target| target.len() <= MAX_TARGET);
        match self.ask_admission(&asker.credential, &session).await {
            Ok(Admission::Admitted) if may_be_kept => {
                let _ = self.authorizer.permits.change(Unwritten::Holds, move |it| Ok((it.admit(&session), ()))).await;
                Verdict::Allowed
            }
            Ok(Admission::Admitted) => Verdict::Allowed,
            Ok(Admission::Refused(reply)) => {
                self.authorizer.note(vec![(session, false)]).await;
                Verdict::Refused(reply)
            }
            Err(why) if why.is_unavailable() => self.recall(&session, why),
            Err(why) => Verdict::Refused(why.into_reply()),
        }
    }

    /// A policy can go by the pod, the container and the command, so in an outage only the very same session passes
    /// again.
    fn recall(&self, session: &Permit, outage: Failure) -> Verdict {
        if self.authorizer.permits.read().contains(session) { Verdict::Allowed } else { Verdict::Unknown(outage) }
    }

    /// An error is no verdict.
    async fn ask_admission(&self, credential: &Credential, session: &Permit) -> Result<Admission, Failure> {
        let upstream = &self.authorizer.upstream;
        let ask = || admission::ask(upstream, credential, session.session.as_deref().unwrap_or_default());
        let was_admitted = self.authorizer.permits.read().contains(session);
        if was_admitted { admission::make_sure(ask, review::check_ready(upstream)).await } else { ask().await }
    }

    /// Whether a permit for one pod has lost its pod, or a session its admission. The hub checks neither.
    async fn has_lapsed(&self, permit: &Permit) -> bool {
        let (replica, Attributes { namespace, name, .. }) = (&self.authorizer.upstream.replica, &permit.attributes);
        let pod = self.pods.find(namespace, name).await;
        let Some(credential) = pod.and(replica.catalog().credential(&permit.caller())) else { return true };
        permit.session.is_some() && matches!(self.ask_admission(&credential, permit).await, Ok(Admission::Refused(_)))
    }
}

impl PermitUser for ConsoleAuthorizer {
    fn prepare(&self) -> BoxFuture<'_, bool> {
        let is_of_one_pod = |it: &&Permit| it.attributes.resource == PODS && !it.attributes.name.is_empty();
        let permits: Vec<_> = self.authorizer.permits.read().all().filter(is_of_one_pod).cloned().collect();
        async {
            for permit in permits {
                if self.has_lapsed(&permit).await {
                    self.authorizer.note(vec![(permit, false)]).await;
                }
            }
            false
        }
        .boxed()
    }
}
