//! An object as the apiserver sent it, beside the little that Holdfast needs to know of it.

use bytes::Bytes;
use serde::Deserialize;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::api::labels::Labels;
use crate::api::resource::Resource;
use crate::api::{fields, json, selectable};
use crate::{Malformed, Version, malformed};

/// An object's `kubectl get` row as JSON, a newline, and the object's own JSON.
#[derive(Debug, Clone, Copy)]
pub struct Record<'a> {
    pub row: &'a [u8],
    pub json: &'a [u8],
}

impl<'a> Record<'a> {
    /// Reads a record from its bytes, without parsing the JSON.
    pub fn split(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let end = bytes.iter().position(|&byte| byte == b'\n').ok_or_else(|| malformed!("a record has no row"))?;
        Ok(Self { row: &bytes[..end], json: &bytes[end + 1..] })
    }

    /// Gives the record's bytes.
    pub fn join(self) -> Bytes {
        [self.row, self.json].join(&b'\n').into()
    }

    /// Gives the record's bytes, with another `resourceVersion`.
    pub fn at_version(self, version: Version) -> Result<Bytes, Malformed> {
        let json = json::replace(self.json, "metadata.resourceVersion", format!("\"{version}\"").as_bytes());
        Ok(Record { json: &json.ok_or_else(|| malformed!("an object has no version"))?, ..self }.join())
    }
}

/// Gives the key that objects are ordered by: `namespace/name`, or the name alone.
pub fn key(namespace: &str, name: &str) -> String {
    if namespace.is_empty() { name.into() } else { format!("{namespace}/{name}") }
}

/// The part of an object's metadata that Holdfast reads.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub labels: Labels,
}

impl Metadata {
    /// Gives the resource version as a number.
    pub fn version(&self) -> Result<Version, Malformed> {
        parse_version(&self.resource_version)
    }

    /// Gives the object's key.
    pub fn key(&self) -> String {
        key(&self.namespace, &self.name)
    }
}

/// Reads a resource version as a number.
pub fn parse_version(text: &str) -> Result<Version, Malformed> {
    text.parse().map_err(|_| malformed!("the resource version {text:?} is not a number"))
}

/// Any object, read for its metadata alone.
#[derive(Debug, Deserialize)]
pub struct Partial {
    pub metadata: Metadata,
}

/// All that a selector can ask of an object.
#[derive(Debug, Clone)]
pub struct Header {
    pub metadata: Metadata,
    fields: Vec<(&'static str, String)>,
}

impl Header {
    /// Reads the metadata and the selectable fields from an object's JSON.
    pub fn parse(resource: &Resource, json: &[u8]) -> Result<Self, Malformed> {
        let Partial { metadata } = serde_json::from_slice(json)?;
        let fields = selectable::fields_of(resource).iter().map(|field| (field.name, field.read(json))).collect();
        Ok(Self { metadata, fields })
    }

    /// Gives each field that a selector can test, with its value.
    pub fn fields(&self) -> impl Iterator<Item = (&str, &str)> {
        let common = [(fields::NAME, &*self.metadata.name), (fields::NAMESPACE, &*self.metadata.namespace)];
        common.into_iter().chain(self.fields.iter().map(|(name, value)| (*name, value.as_str())))
    }
}

/// An object's record, with its key, version, header and hash.
#[derive(Debug)]
pub struct Object {
    pub key: String,
    pub version: Version,
    pub header: Header,
    /// Of the JSON and the resource's kinds. The row is left out, as it can change with the time of day.
    pub hash: u64,
    pub record: Bytes,
    json_start: usize,
}

impl Object {
    /// Reads an object from its record. `kinds` is the hash of the resource's kinds: with new columns, every object
    /// must be sent again.
    pub fn parse(resource: &Resource, kinds: u64, record: Bytes) -> Result<Self, Malformed> {
        let Record { row, json } = Record::split(&record)?;
        let header = Header::parse(resource, json)?;
        Ok(Self {
            key: header.metadata.key(),
            version: header.metadata.version()?,
            header,
            hash: xxh3_64_with_seed(json, kinds),
            json_start: row.len() + 1,
            record,
        })
    }

    /// Gives the object's own JSON, without the row.
    pub fn json(&self) -> &[u8] {
        &self.record[self.json_start..]
    }
}
