//! What exists on this device alone, and that the cloud cannot send again. Each part has a ledger of its own, so none
//! waits for another, or is lost with the replica.

mod acquaintance;
mod authorizer;
mod kept;
pub mod leases;
mod permits;

use std::sync::Arc;
use std::time::Instant;

use holdfast_proto::wire::{Credential, Failure};
use parking_lot::Mutex;

use self::acquaintance::Acquaintances;
use self::authorizer::Authorizer;
use self::kept::Kept;
use self::leases::{Declared, Leases};
use crate::auth::Caller;
use crate::data_dir::DataDir;
use crate::serve::upstream::Upstream;

pub use self::authorizer::Asker;

pub struct Local {
    pub leases: Arc<Leases>,
    authorizer: Authorizer,
    acquaintances: Mutex<Acquaintances>,
}

impl Local {
    pub fn open(data: &DataDir, upstream: Upstream, declared: Vec<Declared>) -> anyhow::Result<Arc<Self>> {
        let authorizer = Authorizer { upstream, permits: Kept::open(data)? };
        let leases = Leases::open(declared, data, authorizer.clone())?.into();
        Ok(Arc::new(Self { leases, authorizer, acquaintances: Mutex::default() }))
    }

    /// For an edge that is revoked.
    pub async fn erase(self: Arc<Self>) {
        self.authorizer.permits.erase().await;
        self.leases.shelf.erase().await;
        self.acquaintances.lock().retain(|_, _| false);
    }

    /// A caller has made a request. If it is new here, its rights are asked for in the background.
    pub fn meet(self: &Arc<Self>, asker: Asker) {
        if self.authorizer.upstream.link.why_unusable().is_none()
            && self.acquaintances.lock().meet(&asker.caller, "", Instant::now())
        {
            let local = self.clone();
            tokio::spawn(async move {
                if local.learn_of(&asker).await.is_err() {
                    local.acquaintances.lock().retain(|caller, _| *caller != asker.caller);
                }
            });
        }
    }

    async fn learn_of(&self, asker: &Asker) -> Result<(), Failure> {
        self.leases.learn_of(asker).await
    }

    /// Checks the permits on each connection, and then from time to time.
    pub async fn run(self: Arc<Self>) {
        let Upstream { replica, link } = &self.authorizer.upstream;
        link.at_each_recheck(|| async {
            self.leases.prepare().await;
            self.authorizer.recheck(|_| true).await;
            let catalog = replica.catalog();
            self.acquaintances.lock().retain(|caller, _| catalog.credential(caller).is_some());
            if !self.leases.declared.is_empty() {
                self.meet(Asker { caller: Caller::Edge, credential: Credential::EDGE });
            }
        })
        .await;
    }
}
