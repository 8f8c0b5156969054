//! Makes a caller's own read at the apiserver, for its metadata alone.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use holdfast_proto::api::object::{Metadata, Partial, parse_version};
use holdfast_proto::api::scope::{Resource, Scope};
use holdfast_proto::api::status::Status;
use holdfast_proto::sync::digest::Digest;
use holdfast_proto::wire::{Failure, Verb};
use holdfast_proto::{Malformed, Version};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::apiserver::{self, Actor, ApiServer};
use crate::authz::review::{self, Attributes, Verdict};
use crate::informers::cache::Target;
use crate::informers::callers;
use crate::informers::consistent_read::SMALL_SCOPE;
use crate::informers::source::{METADATA_LIST, PartialList, not_replicable};

const METADATA: &str = "application/json;as=PartialObjectMetadata;v=v1;g=meta.k8s.io,application/json";
/// For each resource, so that one that hangs holds up no other.
const CONCURRENT_READS: usize = 32;
/// For all pages of a large scope. Each has its own, shorter limit.
const PROBE_TIMEOUT: Duration = Duration::from_secs(120);

/// How much of a list is read.
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    Whole,
    FirstPage,
}

/// What a caller's own read has shown.
pub struct Seen {
    pub target: Target,
    /// With less than the whole, only its version counts.
    pub extent: Extent,
}

/// The reads that the hub makes as callers, with a limit on how many run at once for each resource.
pub struct Probes {
    api: ApiServer,
    reads: Mutex<HashMap<Resource, Weak<Semaphore>>>,
}

impl Probes {
    /// Sets up the probes of one apiserver.
    pub fn new(api: ApiServer) -> Self {
        Self { api, reads: Mutex::default() }
    }

    /// Makes the caller's own read, which authorises it and validates its selectors, and notes what it saw. A
    /// caller that may watch but not list sees nothing.
    pub async fn probe(
        &self,
        actor: &Actor,
        scope: &Scope,
        verb: Verb,
        extent: Extent,
    ) -> Result<Option<Seen>, Failure> {
        let turns = self.turns(&scope.resource);
        let probe = self.api.confirmed(|| async {
            let _turn = turns.acquire().await;
            match verb {
                Verb::Get => self.get(actor, scope).await.map(|target| Some(Seen { target, extent: Extent::Whole })),
                Verb::List => self.list(actor, scope, extent).await.map(Some),
                Verb::Watch => {
                    let attributes = Attributes::of(scope, verb);
                    let (listed, may_watch) =
                        tokio::join!(self.list(actor, scope, extent), review::ask(&self.api, actor, &attributes));
                    if matches!(may_watch?, Verdict::Allowed)
                        && let Ok(seen) = listed
                    {
                        return Ok(Some(seen));
                    }
                    // Only a real watch gets the apiserver's own words for what is wrong with it.
                    let watch =
                        scope.list_target(&[("watch", "true"), ("resourceVersion", "0"), ("timeoutSeconds", "1")]);
                    self.api.open(actor, &watch, METADATA).await?;
                    match self.list(actor, scope, extent).await {
                        Err(why) if why.code() == 403 => Ok(None),
                        listed => listed.map(Some),
                    }
                }
            }
        });
        apiserver::within(PROBE_TIMEOUT, probe).await
    }

    /// Makes the same read as [`Probes::probe`], for all of the scope.
    pub async fn whole(&self, actor: &Actor, scope: &Scope, verb: Verb) -> Result<Option<Target>, Failure> {
        Ok(Box::pin(self.probe(actor, scope, verb, Extent::Whole)).await?.map(|seen| seen.target))
    }

    fn turns(&self, resource: &Resource) -> Arc<Semaphore> {
        let mut reads = self.reads.lock();
        reads.get(resource).and_then(Weak::upgrade).unwrap_or_else(|| {
            reads.retain(|_, turns| turns.strong_count() > 0);
            let turns = Arc::new(Semaphore::new(CONCURRENT_READS));
            reads.insert(resource.clone(), Arc::downgrade(&turns));
            turns
        })
    }

    async fn get(&self, actor: &Actor, scope: &Scope) -> Result<Target, Failure> {
        let name = scope.single().ok_or_else(|| Failure::answer(Status::bad_request("a get names one object")))?;
        let mut target = Target { scope: scope.clone(), version: 0, identities: Digest::default() };
        match self.api.get(actor, &scope.object_path(name), METADATA).await {
            Ok(body) => {
                let mut read = || {
                    let Partial { metadata } = serde_json::from_slice(&body)?;
                    target.version = metadata.version()?;
                    note(&mut target.identities, &metadata)
                };
                read().map_err(|why| not_replicable(scope, why))?;
            }
            Err(why) if why.reply().lacks_object(name) => {
                // A 404 has no version, and the informer may never be seen without the object again.
                target = match self.list_as_informer(actor, scope).await {
                    Ok(later) => later.target,
                    // Then there is no informer either.
                    Err(why) if !why.is_unavailable() => Target { version: Version::MAX, ..target },
                    Err(why) => return Err(why),
                };
            }
            Err(why) => return Err(why),
        }
        Ok(target)
    }

    /// Lists with the rights that the scope's informer would have.
    async fn list_as_informer(&self, caller: &Actor, scope: &Scope) -> Result<Seen, Failure> {
        if callers::is_for_callers(scope) {
            match self.list(caller, scope, Extent::Whole).await {
                Err(why) if why.is_answer() => {}
                listed => return listed,
            }
        }
        self.list(&Actor::Cloud, scope, Extent::Whole).await
    }

    async fn list(&self, actor: &Actor, scope: &Scope, extent: Extent) -> Result<Seen, Failure> {
        let limit = if extent == Extent::Whole { 2000 } else { SMALL_SCOPE }.to_string();
        let mut target = Target { scope: scope.clone(), version: 0, identities: Digest::default() };
        let mut next = String::new();
        loop {
            let body = self
                .api
                .get(actor, &scope.list_target(&[("limit", &limit), ("continue", &next)]), METADATA_LIST)
                .await?;
            let mut read = || {
                let PartialList { metadata, items } = serde_json::from_slice(&body)?;
                target.version = parse_version(&metadata.resource_version)?;
                items.iter().flatten().try_for_each(|item| note(&mut target.identities, &item.metadata))?;
                Ok::<_, Malformed>(metadata.r#continue)
            };
            next = read().map_err(|why| not_replicable(scope, why))?;
            if next.is_empty() {
                return Ok(Seen { target, extent: Extent::Whole });
            }
            if extent == Extent::FirstPage {
                return Ok(Seen { target, extent });
            }
        }
    }
}

fn note(identities: &mut Digest, metadata: &Metadata) -> Result<(), Malformed> {
    identities.add_identity(&metadata.key(), &metadata.uid, metadata.version()?);
    Ok(())
}
