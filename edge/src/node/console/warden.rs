//! Asks the apiserver for permits, keeps them on disk, and asks again as often as the hub checks grants.

use std::sync::Arc;

use holdfast_proto::wire::{Credential, Failure};
use parking_lot::Mutex;

use super::call::{Action, Call};
use super::permits::{Permit, Permits};
use crate::auth::Caller;
use crate::data_dir::DataDir;
use crate::node::stored;
use crate::serve::access::{self, Attributes};
use crate::serve::upstream::Upstream;

const FILE: &str = "permits.json";

pub enum Verdict {
    Allowed,
    Denied,
    /// The apiserver cannot say, and has not allowed it before.
    Unknown(Failure),
}

pub struct Warden {
    upstream: Upstream,
    data: DataDir,
    node_name: String,
    permits: Mutex<Permits>,
    /// Held by whoever writes the file, so that the last to write has the newest permits.
    writing: Mutex<()>,
}

impl Warden {
    pub fn new(upstream: Upstream, data: DataDir, node_name: &str) -> Self {
        let permits = data.load_or_default(FILE, Permits::from_file, "callers will be checked again").into();
        Self { upstream, data, node_name: node_name.into(), permits, writing: Mutex::default() }
    }

    pub async fn check(self: &Arc<Self>, caller: &Caller, credential: &Credential, call: &Call) -> Verdict {
        // Only root can read the kubelet's key, and root needs no edge to enter a pod.
        if *caller == Caller::Kubelet {
            return Verdict::Allowed;
        }
        let [wide, narrow] = Permit::both(caller, call);
        match tokio::join!(self.review(&wide, credential), self.review(&narrow, credential)) {
            (_, Ok(false)) => {
                self.note([(&wide, false), (&narrow, false)]).await;
                Verdict::Denied
            }
            (Err(_), Ok(true)) => {
                self.note([(&narrow, true)]).await;
                Verdict::Allowed
            }
            (Ok(for_all), Ok(true)) => {
                self.note([(&wide, for_all), (&narrow, !for_all)]).await;
                Verdict::Allowed
            }
            (_, Err(why)) if why.is_answer() => Verdict::Denied,
            (_, Err(_)) if [wide, narrow].iter().any(|it| self.permits.lock().all().contains(it)) => Verdict::Allowed,
            (_, Err(why)) => Verdict::Unknown(why),
        }
    }

    pub fn rights_of(&self, caller: &Caller) -> Vec<Attributes> {
        if *caller == Caller::Kubelet {
            return Action::ALL.map(|action| action.attributes("", "")).into();
        }
        self.permits.lock().all().iter().filter(|it| it.caller() == *caller).map(Permit::attributes).collect()
    }

    /// An error is no verdict.
    async fn review(&self, permit: &Permit, credential: &Credential) -> Result<bool, Failure> {
        let is_held = self.permits.lock().all().contains(permit);
        access::review_of(&self.upstream, credential, &permit.attributes(), is_held).await
    }

    /// Resolves once the verdicts are on disk.
    async fn note<const N: usize>(self: &Arc<Self>, verdicts: [(&Permit, bool); N]) {
        let changes = verdicts.map(|(permit, is_allowed)| self.permits.lock().note(permit, is_allowed));
        if changes.contains(&true) {
            let warden = self.clone();
            let _ = tokio::task::spawn_blocking(move || warden.save()).await;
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

    /// On each connection, and then from time to time.
    pub async fn recheck(self: Arc<Self>) {
        let check = || async {
            let permits = self.permits.lock().all().clone();
            for permit in &permits {
                if self.still_holds(permit).await == Ok(false) {
                    self.note([(permit, false)]).await;
                }
            }
        };
        self.upstream.link.at_each_recheck(check).await;
    }

    async fn still_holds(&self, permit: &Permit) -> Result<bool, Failure> {
        if let Some(pod) = &permit.pod
            && stored::pod(&self.upstream.replica, &self.node_name, &permit.namespace, pod).await.is_none()
        {
            return Ok(false);
        }
        access::recheck(&self.upstream, &permit.caller(), &permit.attributes()).await
    }
}
