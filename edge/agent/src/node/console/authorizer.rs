//! Asks the apiserver for permits, keeps them on disk, and asks again as often as the hub checks grants.

use std::sync::Arc;

use holdfast_proto::wire::{Credential, Failure, Reply};
use holdfast_replica::auth::Caller;
use parking_lot::Mutex;

use super::admission::{self, Admission};
use super::call::{Action, Call};
use super::permits::{Permit, Permits, Session};
use crate::authz::{Attributes, review};
use crate::controller::{self, Controller, Trigger, on_link};
use crate::data_dir::DataDir;
use crate::node::stored;
use crate::serve::upstream::Upstream;

pub const FILE: &str = "permits.json";

pub enum Verdict {
    Allowed,
    /// By RBAC.
    Denied,
    /// By admission, with the apiserver's reply.
    Refused(Reply),
    /// The apiserver cannot say, and has not allowed it before.
    Unknown(Failure),
}

pub struct ConsoleAuthorizer {
    upstream: Upstream,
    data: DataDir,
    node_name: String,
    permits: Mutex<Permits>,
    /// Held by whoever writes the file, so that the last to write has the newest permits.
    writing: Mutex<()>,
}

/// Checks on each connection, and then as often as the hub checks grants.
impl Controller for Arc<ConsoleAuthorizer> {
    const NAME: &str = "check the console's permits";

    fn triggers(&self) -> Vec<Trigger> {
        vec![on_link(&self.upstream.link)]
    }

    async fn reconcile(&mut self) -> anyhow::Result<controller::Action> {
        let Some(terms) = self.upstream.link.current_terms() else { return Ok(controller::Action::AwaitChange) };
        self.recheck().await;
        Ok(controller::Action::Requeue(terms.recheck_interval))
    }
}

impl ConsoleAuthorizer {
    pub fn new(upstream: Upstream, data: DataDir, node_name: &str) -> Self {
        let permits = data.load_or_default(FILE, Permits::from_file, "callers will be checked again").into();
        Self { upstream, data, node_name: node_name.into(), permits, writing: Mutex::default() }
    }

    pub async fn check(self: &Arc<Self>, caller: &Caller, credential: &Credential, call: &Call) -> Verdict {
        // Only root can read the kubelet's key, and root needs no edge to enter a pod.
        if *caller == Caller::Kubelet {
            return Verdict::Allowed;
        }
        let session = Session::new(caller, call);
        // The apiserver puts no read to admission.
        let is_read = call.action == Action::Log;
        match self.authorize(caller, credential, call).await {
            Ok(false) => Verdict::Denied,
            Ok(true) if is_read => Verdict::Allowed,
            Ok(true) => self.admit(credential, &session).await,
            Err(why) if !Permit::both(caller, call).iter().any(|it| self.holds(it)) => Verdict::Unknown(why),
            Err(_) if is_read => Verdict::Allowed,
            Err(why) if why.is_unavailable() => self.recall(&session, why),
            Err(_) => self.admit(credential, &session).await,
        }
    }

    async fn admit(self: &Arc<Self>, credential: &Credential, session: &Session) -> Verdict {
        match self.ask_admission(credential, session).await {
            Ok(Admission::Admitted) => {
                self.change(|permits| permits.admit(session)).await;
                Verdict::Allowed
            }
            Ok(Admission::Refused(reply)) => {
                self.change(|permits| permits.withdraw(session)).await;
                Verdict::Refused(reply)
            }
            Err(why) if why.is_unavailable() => self.recall(session, why),
            Err(why) => Verdict::Refused(why.into_reply()),
        }
    }

    /// A policy can go by the pod, the container and the command, so in an outage only the very same session passes again.
    fn recall(&self, session: &Session, outage: Failure) -> Verdict {
        if self.was_admitted(session) { Verdict::Allowed } else { Verdict::Unknown(outage) }
    }

    /// An error is no verdict.
    async fn ask_admission(&self, credential: &Credential, session: &Session) -> Result<Admission, Failure> {
        let ask = || admission::ask(&self.upstream, credential, &session.target);
        if self.was_admitted(session) {
            admission::make_sure(ask, review::check_ready(&self.upstream)).await
        } else {
            ask().await
        }
    }

    /// An error is no verdict.
    async fn authorize(
        self: &Arc<Self>,
        caller: &Caller,
        credential: &Credential,
        call: &Call,
    ) -> Result<bool, Failure> {
        let [wide, narrow] = Permit::both(caller, call);
        match tokio::join!(self.review(&wide, credential), self.review(&narrow, credential)) {
            (_, Ok(false)) => {
                self.note([(&wide, false), (&narrow, false)]).await;
                Ok(false)
            }
            (Err(_), Ok(true)) => {
                self.note([(&narrow, true)]).await;
                Ok(true)
            }
            (Ok(for_all), Ok(true)) => {
                self.note([(&wide, for_all), (&narrow, !for_all)]).await;
                Ok(true)
            }
            (_, Err(why)) if why.is_answer() => Ok(false),
            (_, Err(why)) => Err(why),
        }
    }

    fn holds(&self, permit: &Permit) -> bool {
        self.permits.lock().all().contains(permit)
    }

    fn was_admitted(&self, session: &Session) -> bool {
        self.permits.lock().admitted().contains(session)
    }

    pub fn rights_of(&self, caller: &Caller) -> Vec<Attributes> {
        if *caller == Caller::Kubelet {
            return Action::ALL.map(|action| action.attributes("", "")).into();
        }
        self.permits.lock().all().iter().filter(|it| it.caller() == *caller).map(Permit::attributes).collect()
    }

    /// An error is no verdict.
    async fn review(&self, permit: &Permit, credential: &Credential) -> Result<bool, Failure> {
        review::review_of(&self.upstream, credential, &permit.attributes(), self.holds(permit)).await
    }

    async fn note<const N: usize>(self: &Arc<Self>, verdicts: [(&Permit, bool); N]) {
        self.change(|permits| verdicts.map(|(permit, is_allowed)| permits.note(permit, is_allowed)).contains(&true))
            .await;
    }

    /// Resolves once the change is on disk. `change` says whether it has made one.
    async fn change(self: &Arc<Self>, change: impl FnOnce(&mut Permits) -> bool) {
        let has_changed = change(&mut self.permits.lock());
        if has_changed {
            let authorizer = self.clone();
            let _ = tokio::task::spawn_blocking(move || authorizer.save()).await;
        }
    }

    fn save(&self) {
        let _turn = self.writing.lock();
        let file = serde_json::to_vec(&*self.permits.lock()).unwrap_or_default();
        if let Err(error) = self.data.write(FILE, &file) {
            // The old file may allow what has been withdrawn, and removing it takes no room.
            let _ = self.data.remove(FILE);
            tracing::warn!(error = %error.root_cause(), "cannot write {FILE}; offline, its permits will not outlast a restart");
        }
    }

    /// For an edge that is revoked.
    pub async fn erase(self: Arc<Self>) {
        let erase = move || {
            let _turn = self.writing.lock();
            *self.permits.lock() = Permits::default();
            self.data.erase(FILE);
        };
        let _ = tokio::task::spawn_blocking(erase).await;
    }

    /// Asks the apiserver about all that is kept, and withdraws what no longer holds.
    async fn recheck(self: &Arc<Self>) {
        let permits = self.permits.lock().all().clone();
        for permit in &permits {
            if self.still_holds(permit).await == Ok(false) {
                self.note([(permit, false)]).await;
            }
        }
        let sessions = self.permits.lock().admitted().to_vec();
        for session in &sessions {
            if self.is_still_admitted(session).await == Ok(false) {
                self.change(|permits| permits.withdraw(session)).await;
            }
        }
    }

    async fn is_still_admitted(&self, session: &Session) -> Result<bool, Failure> {
        let Some(credential) = self.upstream.replica.catalog().credential(&session.caller()) else { return Ok(false) };
        if stored::pod(&self.upstream.replica, &self.node_name, &session.namespace, &session.pod).await.is_none() {
            return Ok(false);
        }
        Ok(self.ask_admission(&credential, session).await? == Admission::Admitted)
    }

    async fn still_holds(&self, permit: &Permit) -> Result<bool, Failure> {
        if let Some(pod) = &permit.pod
            && stored::pod(&self.upstream.replica, &self.node_name, &permit.namespace, pod).await.is_none()
        {
            return Ok(false);
        }
        review::recheck(&self.upstream, &permit.caller(), &permit.attributes()).await
    }
}
