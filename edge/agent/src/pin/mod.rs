//! Pinned scopes. A pin is a reader that never goes away.

mod syntax;

use std::sync::Arc;
use std::time::Duration;

use holdfast_common::backoff::Backoff;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::Verb;
use holdfast_replica::auth::Caller;
use holdfast_replica::catalog::Hold;
use holdfast_replica::reading::cursor::Cursor;
use holdfast_replica::{Catalog, Replica};
use parking_lot::Mutex;

pub use self::syntax::{Pin, PinList};
use crate::controller::{Action, Controller, FIRST_RETRY, Trigger, on_catalog};
use crate::link::Link;
use crate::status;

/// Whether a read of the scope is always forwarded. Leases and Events change too often to be worth their traffic. The
/// Events of one object are the exception, as `kubectl describe` fails without them.
pub(crate) fn is_never_replicated(scope: &Scope) -> bool {
    match (scope.resource.group.as_str(), scope.resource.plural.as_str()) {
        ("", "events") => scope.fields.required("involvedObject.name").is_none(),
        ("events.k8s.io", "events") | ("coordination.k8s.io", "leases") => true,
        _ => false,
    }
}

impl Pin {
    fn resolve(&self, catalog: &Catalog) -> Result<(Verb, Arc<Scope>), String> {
        let (resource, described) = catalog.discovery.resolve(&self.resource).ok_or(match &*self.resource {
            "all" => "that is a category, not a resource: give each of its resources a pin",
            _ if catalog.discovery.digest == 0 => "the edge has not learnt the cluster's resources yet",
            _ => "the cluster has no such resource yet",
        })?;
        let namespace = (described.namespaced && !self.all_namespaces).then(|| self.namespace.clone());
        let scope = Scope { resource, namespace, labels: self.selector.clone(), fields: self.field_selector.clone() };
        let scope = self.name.iter().fold(scope, |scope, name| scope.named(name));
        if !described.watchable || (is_never_replicated(&scope) && scope.resource.plural != "events") {
            return Err("this resource is always forwarded".into());
        }
        let is_get = scope.single().is_some() && (scope.namespace.is_some() || !self.all_namespaces);
        Ok((if is_get { Verb::Get } else { Verb::List }, scope.into()))
    }
}

/// A pin of a running edge.
pub struct Pinned {
    pin: Pin,
    /// Why the cloud has last refused it.
    refusal: Mutex<Option<String>>,
    hold: Mutex<Option<Hold>>,
}

impl Pinned {
    /// Takes on a pin, and holds its scope if the catalog knows its resource.
    pub fn new(pin: Pin, catalog: &Catalog) -> Self {
        let pinned = Self { pin, refusal: Mutex::default(), hold: Mutex::default() };
        // What is stored must not make room for other reads before the pin has had its turn.
        let _ = pinned.hold(catalog);
        pinned
    }

    fn hold(&self, catalog: &Catalog) -> Result<(Verb, Arc<Scope>), String> {
        let (verb, scope) = self.pin.resolve(catalog)?;
        *self.hold.lock() = Some(catalog.holds.add(Caller::Edge, scope.clone()));
        Ok((verb, scope))
    }

    async fn ask(&self, replica: &Replica) -> Result<(), String> {
        let (verb, scope) = self.hold(&replica.catalog())?;
        let asked = replica.hold(Caller::Edge, verb, scope).await.map_err(|why| why.message());
        *self.refusal.lock() = asked.clone().err();
        asked
    }

    /// Says whether the pin can be served offline, and what is wrong with it. It reads the store.
    pub fn status(&self, replica: &Replica) -> status::Pin {
        let catalog = replica.catalog();
        let (held, reason) = match self.stored(&catalog, replica) {
            Ok(cursor) => (true, self.lack_of_object(&catalog, &cursor)),
            Err(reason) => (false, Some(reason)),
        };
        status::Pin { pin: self.pin.text.clone(), held, reason }
    }

    fn stored(&self, catalog: &Catalog, replica: &Replica) -> Result<Cursor, String> {
        let (verb, scope) = self.pin.resolve(catalog)?;
        let is_granted = catalog.grants_for(&Caller::Edge, verb, &scope).next().is_some();
        let complete = catalog.covering(&scope).filter(|it| is_granted && it.is_complete());
        let not_yet = || self.refusal.lock().clone().unwrap_or_else(|| "the cloud has not sent it yet".into());
        let newest = complete.max_by_key(|it| it.head.version).ok_or_else(not_yet)?.clone();
        Ok(Cursor::at_head(newest, scope, replica.reader.clone()))
    }

    /// A pin may wait for an object that comes later, but more often its name is a mistake.
    fn lack_of_object(&self, catalog: &Catalog, cursor: &Cursor) -> Option<String> {
        let name = self.pin.name.as_ref()?;
        let mut scan = cursor.scan(None, Some(1)).ok()?;
        while !scan.done {
            cursor.list(&mut scan, |_| Ok(())).ok()?;
        }
        let advice =
            catalog.discovery.resolve(name).map_or("", |_| "; to follow that resource, give it a pin of its own");
        (scan.room > 0).then(|| format!("no object is called {name:?}{advice}"))
    }
}

/// Has the replica follow a pin.
pub struct PinController {
    pinned: Arc<Pinned>,
    replica: Replica,
    link: Link,
    /// The last outcome that was logged.
    logged: Option<Result<(), String>>,
    backoff: Backoff,
}

impl PinController {
    /// Makes the controller of one pin.
    pub fn new(pinned: Arc<Pinned>, replica: Replica, link: Link) -> Self {
        Self { pinned, replica, link, logged: None, backoff: Backoff::new(FIRST_RETRY, Self::LONGEST_RETRY) }
    }
}

impl Controller for PinController {
    const NAME: &str = "follow a pin";
    const LONGEST_RETRY: Duration = Duration::from_secs(60);

    fn triggers(&self) -> Vec<Trigger> {
        vec![on_catalog(&self.replica, |catalog| catalog.discovery.digest)]
    }

    /// It asks again after a success too, since a grant can be withdrawn. A new resource must not wait for the pause.
    async fn reconcile(&mut self) -> anyhow::Result<Action> {
        self.link.established().await;
        if self.replica.catalog().discovery.digest == 0 {
            return Ok(Action::AwaitChange);
        }
        let outcome = self.pinned.ask(&self.replica).await;
        if self.logged.as_ref() != Some(&outcome) && self.link.why_unusable().is_none() {
            let pin = &self.pinned.pin.text;
            match &outcome {
                Ok(()) => tracing::info!(pin, "a pin is followed"),
                Err(reason) => tracing::warn!(pin, reason, "a pin is not followed; it will be tried again"),
            }
            self.logged = Some(outcome);
            self.backoff.reset();
        }
        Ok(Action::Requeue(self.backoff.pause()))
    }
}
