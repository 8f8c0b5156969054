//! Writes stored records as the apiserver would have: as objects, lists, tables, metadata or events.

use std::sync::Arc;
use std::time::SystemTime;

use holdfast_proto::api::json::{self, quote};
use holdfast_proto::api::object::Record;
use holdfast_proto::api::status::Status;
use holdfast_proto::api::table;
use holdfast_proto::wire::Kinds;
use holdfast_proto::{Malformed, Version, malformed};
use holdfast_replica::handle::unix_time;
use holdfast_replica::store;

use super::accept::{Include, Shape};
use crate::serve::extension::Rewriter;
use crate::serve::watch::Event;
use crate::serve::watching::Sink;

/// The end of a page that is not the last.
pub struct PageEnd {
    pub token: String,
    pub remaining: Option<u64>,
}

/// A writer of records in one shape, which collects its bytes in `out`.
#[derive(Default)]
pub struct Renderer {
    pub out: Vec<u8>,
    shape: Shape,
    kinds: Arc<Kinds>,
    age_column: Option<usize>,
    /// What a built-in object starts with, and the items of its list do not.
    type_meta: String,
    items: u64,
    wrote_list_meta: bool,
    wrote_columns: bool,
    rewriter: Option<Arc<dyn Rewriter>>,
}

impl Renderer {
    /// Makes a renderer for the records of one resource.
    pub fn new(shape: Shape, kinds: Arc<Kinds>, rewriter: Option<Arc<dyn Rewriter>>) -> Self {
        let age_column = matches!(shape, Shape::Table(..)).then(|| kinds.age_column()).flatten();
        let type_meta = type_meta(&kinds.kind, &kinds.api_version);
        Self { shape, kinds, age_column, type_meta, rewriter, ..Self::default() }
    }

    fn write(&mut self, text: impl AsRef<[u8]>) {
        self.out.extend_from_slice(text.as_ref());
    }

    fn open_meta(&mut self, kind: &str, version: &str) {
        self.write(type_meta(kind, &format!("meta.k8s.io/{version}")));
    }

    /// Writes the answer to a get, or the object of an event.
    pub fn object(&mut self, record: Record<'_>) -> Result<(), Malformed> {
        let rewritten = self.rewrite(record);
        let record = rewritten.as_ref().map_or(record, |(row, json)| Record { row, json });
        match self.shape {
            Shape::Objects => self.write(record.json),
            Shape::Metadata(version) | Shape::MetadataList(version) => self.metadata(version, metadata(record)?),
            Shape::Table(version, include) => {
                let resource_version = json::scalar(metadata(record)?, "resourceVersion").unwrap_or_default();
                self.open_meta("Table", version);
                self.write(format!(r#""metadata":{{"resourceVersion":{}}},"#, quote(&resource_version)));
                self.open_rows();
                self.write("[");
                self.row(record, version, include)?;
                self.write("]}");
            }
        }
        Ok(())
    }

    /// Its row and its JSON, if the view changes it.
    fn rewrite(&self, record: Record<'_>) -> Option<(Vec<u8>, Vec<u8>)> {
        let rewriter = self.rewriter.as_ref()?;
        let json = rewriter.rewrite(&self.kinds.kind, record.json)?;
        Some((rewriter.rewrite_row(record).unwrap_or_else(|| record.row.into()), json))
    }

    fn metadata(&mut self, version: &str, metadata: &[u8]) {
        self.open_meta("PartialObjectMetadata", version);
        self.write(r#""metadata":"#);
        self.write(metadata);
        self.write("}");
    }

    /// A watch has the columns in its first event only.
    fn open_rows(&mut self) {
        let columns =
            if std::mem::replace(&mut self.wrote_columns, true) { "null".into() } else { self.kinds.columns.clone() };
        self.write(r#""columnDefinitions":"#);
        self.write(columns);
        self.write(r#","rows":"#);
    }

    fn row(&mut self, record: Record<'_>, version: &str, include: Include) -> Result<(), Malformed> {
        let metadata = metadata(record)?;
        let created = json::scalar(metadata, "creationTimestamp").and_then(|time| humantime::parse_rfc3339(&time).ok());
        let created = created.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
        let age =
            created.map_or("<unknown>".into(), |created| table::age(unix_time() as i64 - created.as_secs() as i64));
        let row = serde_json::from_slice::<table::Row<'_>>(record.row)?.with_age(self.age_column, &age)?;
        self.write(row.strip_suffix(b"}").unwrap_or_default());
        self.write(r#","object":"#);
        match include {
            Include::Nothing => self.write("null"),
            Include::Metadata => self.metadata(version, metadata),
            Include::Object => self.write(record.json),
        }
        self.write("}");
        Ok(())
    }

    /// Writes the start of a list. Without `version`, the list's metadata follows its items, since only they show where
    /// a page ends.
    pub fn begin_list(&mut self, version: Option<Version>) {
        match self.shape {
            Shape::Objects => self.write(type_meta(&self.kinds.list_kind, &self.kinds.api_version)),
            Shape::Table(version, _) => self.open_meta("Table", version),
            Shape::Metadata(version) | Shape::MetadataList(version) => {
                self.open_meta("PartialObjectMetadataList", version)
            }
        }
        if let Some(version) = version {
            self.list_meta(version, None);
            self.write(",");
        }
        match self.shape {
            Shape::Table(..) => self.open_rows(),
            _ => self.write(r#""items":"#),
        }
    }

    /// Writes one item of a list.
    pub fn item(&mut self, record: Record<'_>) -> Result<(), Malformed> {
        let rewritten = self.rewrite(record);
        let record = rewritten.as_ref().map_or(record, |(row, json)| Record { row, json });
        self.items += 1;
        self.write(if self.items == 1 { "[" } else { "," });
        match (self.shape, record.json.strip_prefix(self.type_meta.as_bytes())) {
            (Shape::Objects, Some(rest)) if !self.kinds.custom => {
                self.write("{");
                self.write(rest);
            }
            (Shape::Objects, _) => self.write(record.json),
            (Shape::Table(version, include), _) => self.row(record, version, include)?,
            (Shape::Metadata(version) | Shape::MetadataList(version), _) => self.metadata(version, metadata(record)?),
        }
        Ok(())
    }

    /// Writes the end of a list, and its metadata if the start had none.
    pub fn end_list(&mut self, version: Version, page_end: Option<PageEnd>) {
        self.write(match self.shape {
            _ if self.items > 0 => "]",
            Shape::Metadata(_) | Shape::MetadataList(_) => "null",
            Shape::Table(..) if self.kinds.null_rows => "null",
            _ => "[]",
        });
        if !self.wrote_list_meta {
            self.write(",");
            self.list_meta(version, page_end);
        }
        self.write("}\n");
    }

    fn list_meta(&mut self, version: Version, page_end: Option<PageEnd>) {
        self.wrote_list_meta = true;
        self.write(format!(r#""metadata":{{"resourceVersion":"{version}""#));
        match page_end {
            Some(PageEnd { token, remaining }) => {
                self.write(format!(r#","continue":"{token}""#));
                self.write(remaining.map(|count| format!(r#","remainingItemCount":{count}"#)).unwrap_or_default());
            }
            None if self.kinds.custom && self.shape == Shape::Objects => self.write(r#","continue":"""#),
            None => {}
        }
        self.write("}");
    }

    fn change(&mut self, kind: &str, record: Record<'_>) -> Result<(), Malformed> {
        let start = self.out.len();
        self.write(format!(r#"{{"type":"{kind}","object":"#));
        self.object(record).inspect_err(|_| self.out.truncate(start))?;
        self.write("}\n");
        Ok(())
    }

    /// `annotations` follow the version in its metadata.
    fn bookmark(&mut self, version: Version, annotations: &str) {
        let metadata = format!(r#"{{"resourceVersion":"{version}"{annotations}}}"#);
        self.write(r#"{"type":"BOOKMARK","object":"#);
        match self.shape {
            Shape::Objects => self.write(format!(r#"{}"metadata":{metadata}}}"#, self.type_meta)),
            Shape::Metadata(meta) | Shape::MetadataList(meta) => self.metadata(meta, metadata.as_bytes()),
            Shape::Table(meta, _) => {
                self.open_meta("Table", meta);
                self.write(format!(r#""metadata":{{"resourceVersion":"{version}"}},"#));
                self.open_rows();
                self.write(r#"[{"cells":[],"object":"#);
                self.metadata(meta, metadata.as_bytes());
                self.write("}]}");
            }
        }
        self.write("}\n");
    }
}

impl Sink for Renderer {
    fn event(&mut self, event: Event<'_>) -> store::Result<()> {
        match event {
            Event::Added(record) => self.change("ADDED", record)?,
            Event::Modified(record) => self.change("MODIFIED", record)?,
            Event::Deleted(record) => self.change("DELETED", record)?,
            Event::Bookmark(version) => self.bookmark(version, ""),
            Event::InitialEnd(version) => {
                self.bookmark(version, r#","annotations":{"k8s.io/initial-events-end":"true"}"#)
            }
        }
        Ok(())
    }

    fn error(&mut self, status: Status) {
        self.write(error_event(&status.to_json()));
    }

    fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.out)
    }
}

/// Wraps the JSON of a `Status` in a watch event.
pub fn error_event(status: &[u8]) -> Vec<u8> {
    [br#"{"type":"ERROR","object":"#, status, b"}\n"].concat()
}

fn type_meta(kind: &str, api_version: &str) -> String {
    format!(r#"{{"kind":{},"apiVersion":{},"#, quote(kind), quote(api_version))
}

fn metadata(record: Record<'_>) -> Result<&[u8], Malformed> {
    json::find(record.json, "metadata").ok_or_else(|| malformed!("an object has no metadata"))
}
