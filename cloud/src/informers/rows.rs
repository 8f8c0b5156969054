//! Turns the rows of the apiserver's Tables into objects and events.

use holdfast_proto::api::object::{Object, Partial, Record, parse_version};
use holdfast_proto::api::scope::Resource;
use holdfast_proto::api::status::Status;
use holdfast_proto::api::{json, table};
use holdfast_proto::wire::Kinds;
use holdfast_proto::{Malformed, malformed};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::cache::Event;

/// The `metadata` of a list or a Table.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ListMeta {
    pub resource_version: String,
    pub r#continue: String,
    pub remaining_item_count: Option<usize>,
}

/// One page of a list, or the object of a watch's event, as a Table.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Table<'a> {
    pub metadata: ListMeta,
    #[serde(borrow)]
    pub column_definitions: Option<&'a RawValue>,
    pub rows: Option<Vec<Row<'a>>>,
}

/// One row of a Table, with its object.
#[derive(Deserialize)]
pub struct Row<'a> {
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

/// A parser of the rows of one resource.
pub struct RowReader {
    resource: Resource,
    kinds: u64,
    age_column: Option<usize>,
}

impl RowReader {
    /// Sets up a reader for Tables with the columns of `kinds`.
    pub fn new(resource: &Resource, kinds: &Kinds) -> Self {
        Self { resource: resource.clone(), kinds: kinds.digest(), age_column: kinds.age_column() }
    }

    /// Turns a row into the object that a cache holds.
    pub fn object(&self, Row { cells, conditions, object }: Row<'_>) -> Result<Object, Malformed> {
        // The edge computes the age, and rows compress better without it.
        let row = table::Row { cells, conditions }.with_age(self.age_column, "")?;
        let record = Record { row: &row, json: object.get().as_bytes() };
        Object::parse(&self.resource, self.kinds, record.join())
    }

    /// Parses one line of a watch. An ERROR event is an error too.
    pub fn event(&self, line: &[u8]) -> Result<Event, Malformed> {
        let Line { r#type, object } = serde_json::from_slice(line)?;
        if r#type == "ERROR" {
            return Err(Malformed(serde_json::from_str::<Status>(object.get())?.message));
        }
        let Table { metadata, rows, .. } = serde_json::from_str(object.get())?;
        Ok(match (r#type, rows.unwrap_or_default().pop()) {
            ("BOOKMARK", _) => Event::Bookmark(parse_version(&metadata.resource_version)?),
            ("DELETED", Some(row)) => {
                let Partial { metadata } = serde_json::from_str(row.object.get())?;
                Event::Delete { key: metadata.key(), version: metadata.version()? }
            }
            (_, Some(row)) => Event::Put(self.object(row)?),
            (_, None) => return Err(malformed!("an event has no row")),
        })
    }
}

/// Whether a get or a list would show more than this object from a watch does. For two resources the apiserver fills
/// in on a read what an older release did not store, and its watches leave that step out.
pub fn lacks_defaults(resource: &Resource, object: &Object) -> bool {
    let has = |path| json::find(object.json(), path).is_some();
    if resource.is_core("services") {
        return match json::scalar(object.json(), "spec.type").as_deref() {
            Some("ExternalName") => has("spec.internalTrafficPolicy"),
            _ => !has("spec.clusterIPs") || !has("spec.ipFamilies"),
        };
    }
    resource.is_core("persistentvolumeclaims") && has("spec.dataSource") != has("spec.dataSourceRef")
}
