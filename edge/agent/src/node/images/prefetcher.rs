//! Asks for images without waiting for containerd to, so that an outage finds them here.
//!
//! A pod with the pull policy `Always` needs a record, and credentials that the registry has accepted. It lacks those if it
//! is older than the mirror, or if its Secret has changed. A download that a restart has interrupted goes on too.

use std::sync::Arc;
use std::time::Duration;

use holdfast_proto::images::ImageName;
use holdfast_replica::Replica;

use super::mirror::Mirror;
use super::offline::Holding;
use super::resolver::{Route, resolve};
use super::source::Source;
use super::{offline, uses};
use crate::controller::{Action, Controller, Trigger, on_link};
use crate::host_api::{Findings, Host, Inspection, Request};
use crate::node::needs::{self, SECRETS};
use crate::node::pods::Pods;
use crate::node::stored;

/// An image that is to be asked for.
#[derive(PartialEq)]
struct Due {
    /// As the pod has it.
    text: String,
    name: ImageName,
    authorizations: Vec<String>,
}

/// The controller.
pub struct Prefetcher {
    pub mirror: Arc<Mirror>,
    pub replica: Replica,
    pub host: Host,
    /// What was last tried, and when that is tried again. Each try costs bytes on the link.
    pub tried: Option<(Vec<ImageName>, u64, tokio::time::Instant)>,
}

const RETRY: Duration = Duration::from_secs(1800);
/// After the root helper or the registry has not answered.
const SOON: Duration = Duration::from_secs(30);

impl Controller for Prefetcher {
    const NAME: &str = "fetch images ahead of an outage";
    /// A new pod's own pull comes first.
    const DEBOUNCE: Duration = Duration::from_secs(2);

    fn triggers(&self) -> Vec<Trigger> {
        vec![self.mirror.pods.trigger(), stored::on_change_of(&self.replica, &[SECRETS]), on_link(&self.mirror.link)]
    }

    async fn reconcile(&mut self) -> anyhow::Result<Action> {
        let Some(pods) = self.mirror.pods.latest().filter(|_| self.mirror.link.current_terms().is_some()) else {
            return Ok(Action::AwaitChange);
        };
        let (mirror, replica) = (self.mirror.clone(), self.replica.clone());
        let due = self.replica.read(move || find_due(&mirror, &replica, &pods)).await;
        if due.is_empty() {
            return Ok(Action::AwaitChange);
        }
        let (names, secrets) =
            (due.iter().map(|it| it.name.clone()).collect(), stored::fingerprint(&self.replica.catalog(), &[SECRETS]));
        let now = tokio::time::Instant::now();
        if let Some((.., next)) = self.tried.as_ref().filter(|it| (&it.0, it.1) == (&names, secrets) && it.2 > now) {
            return Ok(Action::Requeue(*next - now));
        }
        let pause = if self.fetch(due).await { RETRY } else { SOON };
        self.tried = Some((names, secrets, now + pause));
        Ok(Action::Requeue(pause))
    }
}

impl Prefetcher {
    /// False if something was out of reach.
    async fn fetch(&self, due: Vec<Due>) -> bool {
        let Mirror { store, downloads, link, pods } = &*self.mirror;
        let mirror = *downloads.address.borrow();
        let inspection =
            Inspection { images: due.iter().map(|it| it.text.clone()).collect(), mirror, ..Inspection::default() };
        let Ok(findings) = self.host.call::<Findings>(&Request::Inspect(inspection)).await else { return false };
        let mut is_answered = true;
        for Due { name, authorizations, .. } in due.into_iter().filter(|it| findings.mirrored_images.contains(&it.text))
        {
            for authorization in authorizations {
                let source = Source { link: link.clone(), pods: pods.clone(), name: name.clone(), authorization };
                match resolve(store, &source).await {
                    Route::Denied(_) => continue,
                    Route::Stored(record) => _ = downloads.start(&record, &source),
                    Route::Later(_) => is_answered = false,
                    Route::Origin | Route::NotFound(_) => {}
                }
                is_answered &= link.why_unusable().is_none();
                break;
            }
        }
        is_answered
    }
}

/// It waits for the disk.
fn find_due(Mirror { store, downloads, .. }: &Mirror, replica: &Replica, pods: &Pods) -> Vec<Due> {
    let (mut due, named) = (Vec::new(), uses::named(pods));
    for pod in pods.parsed() {
        for image in needs::images(&pod) {
            let Some(name) = image.name.parse().ok().filter(|name| named.contains(name)) else { continue };
            let (newest, is_direct) = {
                let index = store.index.lock();
                (index.newest(&name).cloned(), index.direct.contains_key(&name.repository()))
            };
            let is_due = match newest {
                Some(record) if !record.has_arrived => downloads.find(&record).is_none(),
                _ if image.pull_policy != "Always" => false,
                // containerd may have pulled a later version by itself.
                _ => is_direct || offline::holding(store, replica, &pod, image.name) == Holding::Nothing,
            };
            if is_due {
                due.push(Due {
                    text: image.name.into(),
                    name,
                    authorizations: uses::authorizations(replica, &pod, image.name),
                });
            }
        }
    }
    due.dedup();
    due
}
