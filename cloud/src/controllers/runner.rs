//! Runs a controller on kube-runtime's `Controller`.
//!
//! The hub caches no whole pod or Node. So the `Controller`'s store has only names, and each `reconcile` reads what it
//! needs.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, stream};
use holdfast_common::backoff::Backoff;
use holdfast_common::tasks::Tasks;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::api::ObjectMeta;
use kube::core::{PartialObjectMeta, PartialObjectMetaExt};
use kube::runtime::controller::{Action, Config};
use kube::runtime::watcher::Event;
use kube::runtime::{Controller, reflector};
use parking_lot::Mutex;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Something that the hub keeps in order in the cluster.
pub trait Reconciler: Send + Sync + 'static {
    /// What it does, for the log: "cannot TASK".
    const TASK: &str;

    /// Gives the name of each thing that needs a look.
    fn triggers(self: Arc<Self>) -> impl Future<Output = BoxStream<'static, String>> + Send;

    /// Brings one of them in order. After an error it is called again, with a backoff.
    fn reconcile(&self, name: &str) -> impl Future<Output = anyhow::Result<()>> + Send;
}

/// Runs a controller until `tasks` is dropped.
pub fn spawn<R: Reconciler>(tasks: &mut Tasks, reconciler: Arc<R>) {
    tasks.spawn(R::TASK, reconciler, |reconciler| run(reconciler.clone()).boxed());
}

/// Reconciles one name at a time, for ever.
async fn run<R: Reconciler>(reconciler: Arc<R>) {
    let (store, mut writer) = reflector::store::<PartialObjectMeta<Node>>();
    writer.apply_watcher_event(&Event::InitDone);
    let triggers = reconciler.clone().triggers().await.chain(stream::pending()).map(move |name| {
        let object = ObjectMeta { name: Some(name), ..ObjectMeta::default() }.into_response_partial();
        writer.apply_watcher_event(&Event::Apply(object.clone()));
        Ok(object)
    });
    let controller = Controller::for_stream(triggers, store).with_config(Config::default().concurrency(1));
    let reconcile =
        |object: Arc<PartialObjectMeta<Node>>, failing| attempt(reconciler.clone(), object.name_any(), failing);
    controller.run(reconcile, |_, never, _| match *never {}, Arc::default()).count().await;
}

/// `failing` has the backoff of each name whose last attempt has failed. Only its first failure is logged.
async fn attempt<R: Reconciler>(
    reconciler: Arc<R>,
    name: String,
    failing: Arc<Mutex<HashMap<String, Backoff>>>,
) -> Result<Action, Infallible> {
    let Err(error) = reconciler.reconcile(&name).await else {
        failing.lock().remove(&name);
        return Ok(Action::await_change());
    };
    let first_failure = |name: &String| {
        tracing::warn!(name, error = format!("{error:#}"), "cannot {}; trying again", R::TASK);
        Backoff::new(FIRST_PAUSE, LONGEST_PAUSE)
    };
    Ok(Action::requeue(failing.lock().entry(name).or_insert_with_key(first_failure).pause()))
}
