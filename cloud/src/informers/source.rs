//! Lists and watches a scope with the cloud's own account.

use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use holdfast_proto::api::discovery::ResourceList;
use holdfast_proto::api::object::{Object, Partial, parse_version};
use holdfast_proto::api::scope::Scope;
use holdfast_proto::api::status::Status;
use holdfast_proto::sync::digest::Digest;
use holdfast_proto::wire::{Failure, Kinds, Reply};
use holdfast_proto::{Malformed, Version, malformed};
use serde::Deserialize;
use tokio_util::task::AbortOnDropHandle;

use super::cache::{Listing, Target};
use super::callers::Callers;
use super::definition::Definition;
use super::identities;
use super::quota::Quota;
use super::rows::{ListMeta, RowReader, Table};
use super::siblings::Siblings;
use super::watch::{Heartbeat, Watch};
use crate::apiserver::{Actor, ApiServer};
use crate::authz::wider::ANY_NAME;

/// The media types that ask for a list of metadata in JSON, or else for the whole list.
pub const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;v=v1;g=meta.k8s.io,application/json";
const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";
const WITH_OBJECTS: (&str, &str) = ("includeObject", "Object");
const EXACT: (&str, &str) = ("resourceVersionMatch", "Exact");

/// Each page costs the apiserver a pass over all objects, so small objects come in larger ones.
const PAGE_ROWS: std::ops::RangeInclusive<usize> = 500..=2000;
const PAGE_BYTES: usize = 8 << 20;

/// One page of a list, of which only the metadata is read.
#[derive(Deserialize)]
pub struct PartialList {
    pub metadata: ListMeta,
    pub items: Option<Vec<Partial>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PlainList {
    api_version: String,
    kind: String,
    metadata: ListMeta,
}

/// Gives the failure that says why the scope's resource cannot be replicated.
pub fn not_replicable(scope: &Scope, why: impl std::fmt::Display) -> Failure {
    let message = format!("{} cannot be replicated: {why}", scope.resource);
    Failure::NotReplicable(Status::new(405, "MethodNotAllowed", message).into())
}

/// An informer's way to the apiserver: what it reads, as whom, and within which quota.
pub struct Source {
    pub api: ApiServer,
    pub scope: Scope,
    /// If the scope has a selector.
    pub quota: Option<Quota>,
    /// Whom it reads as, if not as the cloud.
    pub callers: Option<Arc<Callers>>,
    /// If it is one of many for the same resource.
    pub(super) siblings: Option<Arc<Siblings>>,
}

async fn read(api: &ApiServer, callers: Option<&Callers>, target: &str, accept: &str) -> Result<Reply, Failure> {
    match callers {
        Some(callers) => callers.request(|actor| async move { api.get_reply(&actor, target, accept).await }).await,
        None => api.get_reply(&Actor::Cloud, target, accept).await,
    }
}

impl Source {
    /// Sets up a source that reads as the cloud, without a quota.
    pub fn new(api: ApiServer, scope: Scope) -> Self {
        Self { api, scope, quota: None, callers: None, siblings: None }
    }

    /// Tells the quota, if there is one, that the informer now holds `bytes` of objects.
    pub fn charge(&self, bytes: usize) -> Result<(), Failure> {
        self.quota.as_ref().map_or(Ok(()), |quota| quota.set(bytes))
    }

    async fn get(&self, scope: &Scope, options: &[(&str, &str)], accept: &str) -> Result<bytes::Bytes, Failure> {
        Ok(read(&self.api, self.callers.as_deref(), &scope.list_target(options), accept).await?.body)
    }

    fn decode<'a, T: Deserialize<'a>>(&self, body: &'a [u8]) -> Result<T, Failure> {
        serde_json::from_slice(body).map_err(|error| self.unfit(error.into()))
    }

    fn unfit(&self, why: Malformed) -> Failure {
        not_replicable(&self.scope, why)
    }

    /// Gives the cluster's version, from a consistent read. That is of one key, which costs the same however many there
    /// are.
    pub async fn current_version(&self, namespaced: bool) -> Result<Version, Failure> {
        let namespace = self.scope.namespace.as_deref().or(namespaced.then_some("default"));
        // A caller may have the right to one name alone.
        let name = self.callers.as_ref().and(self.scope.name()).unwrap_or(&ANY_NAME);
        let one_key = Scope::all(self.scope.resource.clone(), namespace).named(name);
        let body = self.get(&one_key, &[], "application/json").await?;
        parse_version(&self.decode::<PlainList>(&body)?.metadata.resource_version).map_err(|why| self.unfit(why))
    }

    /// Gives how many objects there are, and the mean size of the first few.
    pub async fn size(&self) -> Result<(usize, usize), Failure> {
        let body = self.get(&self.scope, &[("limit", "8")], "application/json").await?;
        let PartialList { metadata, items } = self.decode(&body)?;
        let sample = items.map_or(0, |items| items.len());
        Ok((sample.saturating_add(metadata.remaining_item_count.unwrap_or_default()), body.len() / sample.max(1)))
    }

    /// Gives what a consistent list of `scope` shows.
    pub async fn identities(&self, scope: &Scope) -> Result<Target, Failure> {
        self.list_identities(scope, ("limit", "10000")).await
    }

    /// Gives what the apiserver's cache has of `scope`, at whatever version.
    pub async fn cached_identities(&self, scope: &Scope) -> Result<Target, Failure> {
        self.list_identities(scope, ("resourceVersion", "0")).await
    }

    async fn list_identities(&self, scope: &Scope, option: (&str, &str)) -> Result<Target, Failure> {
        let (mut identities, mut next) = (Digest::default(), String::new());
        loop {
            let body = self.get(scope, &[option, ("continue", &next)], identities::ACCEPT).await?;
            let version;
            (version, next) = identities::add_page(&mut identities, body).map_err(|why| self.unfit(why))?;
            if next.is_empty() {
                return Ok(Target { scope: scope.clone(), version, identities });
            }
        }
    }

    /// Counts the objects that there were at `version`.
    pub async fn count(&self, version: Version) -> Result<usize, Failure> {
        let first = [("limit", "1"), ("resourceVersion", &version.to_string()), EXACT];
        let (mut count, mut body) = (0, self.get(&self.scope, &first, METADATA_LIST).await?);
        loop {
            let PartialList { metadata, items } = self.decode(&body)?;
            count += items.map_or(0, |items| items.len());
            // With a selector the apiserver does not count the rest.
            if metadata.r#continue.is_empty() || metadata.remaining_item_count.is_some() {
                return Ok(count + metadata.remaining_item_count.unwrap_or_default());
            }
            body =
                self.get(&self.scope, &[("limit", "2000"), ("continue", &metadata.r#continue)], METADATA_LIST).await?;
        }
    }

    /// Reads the object as a list at its version shows it.
    pub async fn read_again(&self, object: &Object, reader: &RowReader) -> Result<Object, Failure> {
        let metadata = &object.header.metadata;
        let one = Scope::all(self.scope.resource.clone(), Some(&metadata.namespace)).named(&metadata.name);
        let body =
            self.get(&one, &[WITH_OBJECTS, ("resourceVersion", &metadata.resource_version), EXACT], TABLE).await?;
        let row = self.decode::<Table<'_>>(&body)?.rows.and_then(|mut rows| rows.pop());
        let row = row.ok_or_else(|| Failure::unavailable("a list lacks an object that the watch has shown"))?;
        reader.object(row).map_err(|why| self.unfit(why))
    }

    async fn kinds(&self) -> Result<(Kinds, Definition), Failure> {
        if let Some(known) = self.siblings.as_ref().and_then(|it| it.kinds()) {
            return Ok(known);
        }
        let one = [("limit", "1")];
        let Reply { body, warnings, .. } =
            read(&self.api, self.callers.as_deref(), &self.scope.list_target(&one), "application/json").await?;
        let custom = !body.starts_with(br#"{"kind":"#);
        let definition = Definition::read(&self.api, &self.scope.resource, custom).await?;
        let PlainList { api_version, kind: list_kind, .. } = self.decode(&body)?;
        // Only a namespaced resource has a path under a namespace. Discovery may not know of it yet.
        let namespaced = self.scope.namespace.is_some() || {
            let inside = Scope { namespace: Some("default".into()), ..self.scope.clone() };
            match self.get(&inside, &one, "application/json").await {
                Err(failure) if failure.code() == 404 => false,
                other => other.map(|_| true)?,
            }
        };
        let table = self.get(&self.scope, &[("labelSelector", "none,!none"), ("resourceVersion", "0")], TABLE).await?;
        let null_rows = holdfast_proto::api::json::find(&table, "rows") == Some(b"null");
        let columns = holdfast_proto::api::json::find(&table, "columnDefinitions");
        let columns = columns.ok_or_else(|| self.unfit(malformed!("it has no table")))?.to_vec().into();
        let kind = self.kind().await?;
        let printer = definition.printer;
        let kinds = Kinds { api_version, kind, list_kind, namespaced, null_rows, custom, columns, printer, warnings };
        self.siblings.iter().for_each(|it| it.keep(&kinds, definition));
        Ok((kinds, definition))
    }

    /// An empty list does not show the kind of its items, but a bookmark needs it.
    async fn kind(&self) -> Result<String, Failure> {
        let resource = &self.scope.resource;
        // Discovery follows a new CRD only a moment later.
        for _ in 0..20 {
            match self.api.get(&Actor::Cloud, &resource.prefix(), "application/json").await {
                Ok(body) => {
                    let list: ResourceList = self.decode(&body)?;
                    if let Some(found) = list.resources.into_iter().find(|it| it.name == resource.plural) {
                        return Ok(found.kind);
                    }
                }
                Err(failure) if failure.code() == 404 => {}
                Err(failure) => return Err(failure.into_unavailable()),
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Err(Failure::unavailable(format!("{resource} is missing from discovery")))
    }

    /// Lists the scope page by page, and also gives the definition as it was before the list.
    pub async fn list(&self) -> Result<(Listing, Definition), Failure> {
        // So that the pages on their way do not add up either.
        let _turn = OptionFuture::from(self.quota.as_ref().map(Quota::turn)).await;
        let (kinds, definition) = self.kinds().await?;
        let reader = RowReader::new(&self.scope.resource, &kinds);
        let (mut objects, mut bytes, mut page) = (Vec::new(), 0, self.page(*PAGE_ROWS.start(), ""));
        loop {
            let body = page.await.map_err(Failure::unavailable)??;
            let Table { metadata, column_definitions, rows } = self.decode(&body)?;
            if column_definitions.is_none_or(|columns| columns.get().as_bytes() != kinds.columns) {
                return Err(Failure::unavailable(format!("{} changed while it was listed", self.scope.resource)));
            }
            // The apiserver works on the next page while this one is read.
            let rows = rows.unwrap_or_default();
            let limit = (PAGE_BYTES * rows.len() / body.len()).clamp(*PAGE_ROWS.start(), *PAGE_ROWS.end());
            let next = (!metadata.r#continue.is_empty()).then(|| self.page(limit, &metadata.r#continue));
            tokio::task::yield_now().await;
            for row in rows {
                let object = reader.object(row).map_err(|why| self.unfit(why))?;
                bytes += object.record.len();
                self.charge(bytes)?;
                objects.push(object);
            }
            let Some(next) = next else {
                let version = parse_version(&metadata.resource_version).map_err(|why| self.unfit(why))?;
                return Ok((Listing { kinds, version, objects }, definition));
            };
            page = next;
        }
    }

    fn page(&self, limit: usize, next: &str) -> AbortOnDropHandle<Result<bytes::Bytes, Failure>> {
        let api = self.api.clone();
        let callers = self.callers.clone();
        let target = self.scope.list_target(&[WITH_OBJECTS, ("limit", &limit.to_string()), ("continue", next)]);
        let request = async move { Ok(read(&api, callers.as_deref(), &target, TABLE).await?.body) };
        AbortOnDropHandle::new(tokio::spawn(request))
    }

    /// Opens a watch that goes on from a list that was made under `definition`. `heartbeat` is that of the last watch.
    pub async fn watch(
        &self,
        kinds: &Kinds,
        definition: Definition,
        from: Version,
        heartbeat: Heartbeat,
    ) -> Result<Watch, Failure> {
        let length = heartbeat.watch_length();
        let (from, timeout) = (from.to_string(), length.as_secs().to_string());
        let options = [
            WITH_OBJECTS,
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", &from),
            ("timeoutSeconds", &timeout),
        ];
        let target = &self.scope.list_target(&options);
        let response = match &self.callers {
            Some(callers) => {
                callers.request(|actor| async move { callers.watches.open(&actor, target, TABLE).await }).await?
            }
            None => self.api.open(&Actor::Informer, target, TABLE).await?,
        };
        let watch = Watch::new(response, RowReader::new(&self.scope.resource, kinds), length);
        // Only now, since any later change of the definition ends the watch.
        let current = match &self.siblings {
            Some(siblings) => siblings.definition(&self.api, &self.scope.resource).await?,
            None => Definition::read(&self.api, &self.scope.resource, kinds.custom).await?,
        };
        if current != definition {
            return Err(Failure::unavailable(format!("the definition of {} has changed", self.scope.resource)));
        }
        Ok(watch)
    }
}
