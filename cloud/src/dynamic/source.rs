//! Lists and watches a scope with the cloud's own account, and turns the replies into objects.

use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use holdfast_proto::object::{Object, Partial, Record, parse_version};
use holdfast_proto::scope::Scope;
use holdfast_proto::status::Status;
use holdfast_proto::wire::{Cause, Kinds, MAX_FRAME_TO_EDGE, Rejected};
use holdfast_proto::{Malformed, Version, malformed, table};
use http_body_util::BodyExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResourceList;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio_util::codec::{AnyDelimiterCodec, FramedRead};
use tokio_util::io::StreamReader;

use super::cache::{Event, Listing};
use crate::apiserver::{Actor, ApiServer};

const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";
const WITH_OBJECTS: (&str, &str) = ("includeObject", "Object");

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ListMeta {
    pub resource_version: String,
    pub r#continue: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PlainList {
    api_version: String,
    kind: String,
    metadata: ListMeta,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Table<'a> {
    metadata: ListMeta,
    #[serde(borrow)]
    column_definitions: Option<&'a RawValue>,
    rows: Option<Vec<Row<'a>>>,
}

#[derive(Deserialize)]
struct Row<'a> {
    #[serde(borrow)]
    cells: Vec<&'a RawValue>,
    conditions: Option<&'a RawValue>,
    #[serde(borrow)]
    object: &'a RawValue,
}

#[derive(Deserialize)]
struct Line<'a> {
    r#type: &'a str,
    object: &'a RawValue,
}

pub type Events = BoxStream<'static, Result<Event, Interruption>>;

/// Why a watch gave no event.
pub enum Interruption {
    /// The events from the version that was asked for are gone.
    Expired,
    Broken,
}

pub fn not_replicable(scope: &Scope, why: impl std::fmt::Display) -> Rejected {
    let message = format!("{} cannot be replicated: {why}", scope.resource);
    Rejected::new(Cause::NotReplicable, Status::new(405, "MethodNotAllowed", message))
}

#[derive(Clone)]
pub struct Source {
    pub api: ApiServer,
    pub scope: Scope,
}

impl Source {
    async fn get(&self, scope: &Scope, options: &[(&str, &str)], accept: &str) -> Result<bytes::Bytes, Rejected> {
        self.api.get(&Actor::Cloud, &scope.list_target(options), accept).await
    }

    fn decode<'a, T: Deserialize<'a>>(&self, body: &'a [u8]) -> Result<T, Rejected> {
        serde_json::from_slice(body).map_err(|error| self.unfit(error.into()))
    }

    fn unfit(&self, why: Malformed) -> Rejected {
        not_replicable(&self.scope, why)
    }

    /// The cluster's version, from a consistent read.
    pub async fn current_version(&self) -> Result<Version, Rejected> {
        let body = self.get(&self.scope, &[("limit", "1")], "application/json").await?;
        parse_version(&self.decode::<PlainList>(&body)?.metadata.resource_version).map_err(|why| self.unfit(why))
    }

    pub async fn kinds(&self) -> Result<Kinds, Rejected> {
        let one = [("limit", "1")];
        let body = self.get(&self.scope, &one, "application/json").await?;
        let PlainList { api_version, kind: list_kind, .. } = self.decode(&body)?;
        // Only a namespaced resource has a path under a namespace. Discovery may not know of it yet.
        let namespaced = self.scope.namespace.is_some() || {
            let inside = Scope { namespace: Some("default".into()), ..self.scope.clone() };
            match self.get(&inside, &one, "application/json").await {
                Err(rejected) if rejected.code() == 404 => false,
                other => other.map(|_| true)?,
            }
        };
        let table = self.get(&self.scope, &[("labelSelector", "none,!none"), ("resourceVersion", "0")], TABLE).await?;
        let null_rows = holdfast_proto::json::find(&table, "rows") == Some(b"null");
        let columns = holdfast_proto::json::find(&table, "columnDefinitions");
        let columns = columns.ok_or_else(|| self.unfit(malformed!("it has no table")))?.to_vec().into();
        let kind = self.kind().await?;
        Ok(Kinds {
            api_version,
            kind,
            list_kind,
            namespaced,
            null_rows,
            custom: !body.starts_with(br#"{"kind":"#),
            columns,
        })
    }

    /// An empty list does not show the kind of its items, but a bookmark needs it.
    async fn kind(&self) -> Result<String, Rejected> {
        let resource = &self.scope.resource;
        // Discovery follows a new CRD only a moment later.
        for _ in 0..20 {
            match self.api.get(&Actor::Cloud, &resource.prefix(), "application/json").await {
                Ok(body) => {
                    let list: APIResourceList = self.decode(&body)?;
                    if let Some(found) = list.resources.into_iter().find(|it| it.name == resource.plural) {
                        return Ok(found.kind);
                    }
                }
                Err(rejected) if rejected.code() == 404 => {}
                Err(rejected) => return Err(rejected.into_unavailable()),
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Err(Rejected::unavailable(format!("{resource} is missing from discovery")))
    }

    pub async fn list(&self) -> Result<Listing, Rejected> {
        let kinds = self.kinds().await?;
        let reader = RowReader::new(&self.scope, &kinds);
        let (mut objects, mut next) = (Vec::new(), String::new());
        loop {
            let body = self.get(&self.scope, &[WITH_OBJECTS, ("limit", "500"), ("continue", &next)], TABLE).await?;
            let Table { metadata, column_definitions, rows } = self.decode(&body)?;
            if column_definitions.is_none_or(|columns| columns.get().as_bytes() != kinds.columns) {
                return Err(Rejected::unavailable(format!("{} changed while it was listed", self.scope.resource)));
            }
            for row in rows.unwrap_or_default() {
                objects.push(reader.object(row).map_err(|why| self.unfit(why))?);
            }
            if metadata.r#continue.is_empty() {
                let version = parse_version(&metadata.resource_version).map_err(|why| self.unfit(why))?;
                return Ok(Listing { kinds, version, objects });
            }
            next = metadata.r#continue;
            tokio::task::yield_now().await;
        }
    }

    /// The stream ends by itself within ten minutes.
    pub async fn watch(&self, kinds: &Kinds, from: Version) -> Result<Events, Rejected> {
        let seconds = fastrand::u64(300..570);
        let (from, timeout) = (from.to_string(), seconds.to_string());
        let options = [
            WITH_OBJECTS,
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", &from),
            ("timeoutSeconds", &timeout),
        ];
        let body = self.api.open(&Actor::Informer, &self.scope.list_target(&options), TABLE).await?.into_body();
        let bytes = StreamReader::new(body.into_data_stream().map_err(std::io::Error::other));
        let lines =
            FramedRead::new(bytes, AnyDelimiterCodec::new_with_max_length(vec![b'\n'], Vec::new(), MAX_FRAME_TO_EDGE));
        let reader = RowReader::new(&self.scope, kinds);
        let events = lines.map(move |line| reader.event(&line.map_err(|_| Interruption::Broken)?));
        Ok(events.take_until(tokio::time::sleep(Duration::from_secs(seconds + 15))).boxed())
    }
}

struct RowReader {
    scope: Scope,
    kinds: u64,
    age_column: Option<usize>,
}

impl RowReader {
    fn new(scope: &Scope, kinds: &Kinds) -> Self {
        Self { scope: scope.clone(), kinds: kinds.digest(), age_column: table::age_column(kinds) }
    }

    fn object(&self, Row { cells, conditions, object }: Row<'_>) -> Result<Object, Malformed> {
        // The edge computes the age, and rows compress better without it.
        let row = table::Row { cells, conditions }.with_age(self.age_column, "")?;
        let record = Record { row: &row, json: object.get().as_bytes() };
        Object::parse(&self.scope.resource, self.kinds, record.join())
    }

    fn event(&self, line: &[u8]) -> Result<Event, Interruption> {
        let read = || {
            let Line { r#type, object } = serde_json::from_slice(line)?;
            if r#type == "ERROR" {
                let status: Status = serde_json::from_str(object.get())?;
                return Ok(Err(if status.code == 410 { Interruption::Expired } else { Interruption::Broken }));
            }
            let Table { metadata, rows, .. } = serde_json::from_str(object.get())?;
            Ok::<_, Malformed>(Ok(match (r#type, rows.unwrap_or_default().pop()) {
                ("BOOKMARK", _) => Event::Bookmark(parse_version(&metadata.resource_version)?),
                ("DELETED", Some(row)) => {
                    let Partial { metadata } = serde_json::from_str(row.object.get())?;
                    Event::Delete { key: metadata.key(), version: metadata.version()? }
                }
                (_, Some(row)) => Event::Put(self.object(row)?),
                (_, None) => return Err(malformed!("an event has no row")),
            }))
        };
        // An event that cannot be read must not be skipped, and would only come again.
        read().unwrap_or(Err(Interruption::Expired))
    }
}
