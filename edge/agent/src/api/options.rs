//! The query of a get, list or watch, checked as kube-apiserver checks it.

use std::time::Duration;

use base64::prelude::*;
use holdfast_proto::Version;
use holdfast_proto::api::object;
use holdfast_proto::api::scope::{Scope, is_segment};
use holdfast_proto::api::selectable::is_too_new;
use holdfast_proto::api::status::{Details, FieldCause, Status};
use holdfast_proto::wire::{self, Verb};
use holdfast_replica::reading::read::Freshness;
use serde::{Deserialize, Serialize};

use super::accept::{self, Include, Shape};
use crate::serve::source::ObjectsPath;
use crate::serve::watch::WatchOptions;

/// A get, list or watch whose options have been checked.
pub struct ReadRequest {
    pub verb: Verb,
    pub scope: Scope,
    pub freshness: Freshness,
    pub shape: Shape,
    pub limit: Option<u64>,
    /// The first key of a further page.
    pub start: Option<Vec<u8>>,
    /// How many objects there are from `start` on, if the last page knew.
    pub left: Option<u64>,
    pub watch: WatchOptions,
}

impl AsRef<Scope> for ReadRequest {
    fn as_ref(&self) -> &Scope {
        &self.scope
    }
}

/// The apiserver's own format, so that a list begun at one can be finished at the other.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Continue {
    v: String,
    rv: i64,
    start: String,
    /// Ours alone. It saves counting the rest again for each page.
    #[serde(skip_serializing_if = "Option::is_none")]
    left: Option<u64>,
}

const CONTINUE_VERSION: &str = "meta.k8s.io/v1";

/// A token's keys leave out the namespace that the path names.
fn key_prefix(scope: &Scope) -> String {
    scope.namespace.as_deref().map(|namespace| object::key(namespace, "")).unwrap_or_default()
}

/// Makes the token for the page that begins at the key `start`.
pub fn continue_token(scope: &Scope, version: Version, start: &[u8], left: Option<u64>) -> String {
    let start = String::from_utf8_lossy(start.get(key_prefix(scope).len()..).unwrap_or_default()).into();
    let token = Continue { v: CONTINUE_VERSION.into(), rv: version as i64, start, left };
    BASE64_URL_SAFE_NO_PAD.encode(serde_json::to_vec(&token).unwrap_or_default())
}

/// The parameters of a request, in their order.
pub struct Query(Vec<(String, String)>);

impl Query {
    /// Parses a query string as Go does.
    pub fn new(query: &str) -> Self {
        // Go drops these pairs.
        let is_escape =
            |rest: &str| rest.as_bytes().get(..2).is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit));
        let pairs = query.split('&').filter(|pair| !pair.contains(';') && pair.split('%').skip(1).all(is_escape));
        Self(pairs.flat_map(|pair| form_urlencoded::parse(pair.as_bytes()).into_owned()).collect())
    }

    /// Gives the first value of a parameter.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(key, _)| key == name).map(|(_, value)| &**value)
    }

    /// Gives the first value of a parameter, or an empty text if it is absent.
    pub fn text(&self, name: &str) -> &str {
        self.get(name).unwrap_or_default()
    }

    /// Reads a parameter as a boolean. Any value but `0` and `false` is true.
    pub fn flag(&self, name: &str) -> Option<bool> {
        self.get(name).map(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
    }

    /// `None` unless it is above zero.
    fn count(&self, name: &str) -> Result<Option<u64>, Status> {
        let Some(text) = self.get(name) else { return Ok(None) };
        let number: i64 =
            text.parse().map_err(|_| Status::bad_request(format!("{name} must be an integer, not {text:?}")))?;
        Ok(u64::try_from(number).ok().filter(|&number| number > 0))
    }

    fn version(&self) -> Result<Option<Version>, Status> {
        let text = self.text("resourceVersion");
        match text.parse() {
            _ if text.is_empty() => Ok(None),
            Ok(version) if !text.starts_with('+') => Ok(Some(version)),
            _ => Err(Status::new(500, "", format!("resourceVersion: Invalid value: {text:?}"))),
        }
    }
}

/// Tells whether a read is a get, a list or a watch.
pub fn verb(path: &ObjectsPath, query: &Query) -> Verb {
    match &path.name {
        Some(_) if !path.watch => Verb::Get,
        _ if path.watch || query.flag("watch") == Some(true) => Verb::Watch,
        _ => Verb::List,
    }
}

/// Parses and checks the options of a read. `minor` is that of the cluster's release.
pub fn parse(path: &ObjectsPath, query: &Query, accept: &str, minor: u32) -> Result<ReadRequest, Status> {
    let verb = verb(path, query);
    let include = match query.text("includeObject") {
        "None" => Ok(Include::Nothing),
        "" | "Metadata" => Ok(Include::Metadata),
        "Object" => Ok(Include::Object),
        other => Err(Status::bad_request(format!("includeObject must be Metadata, Object or None, not {other:?}"))),
    };
    let shape = accept::negotiate(accept, include.clone().unwrap_or_default());
    let shape = shape.ok_or_else(|| not_acceptable("only application/json is served by this edge"))?;

    let scope = scope(path, query, verb)?;
    if let Some(term) = scope.fields.0.iter().find(|term| is_too_new(&scope.resource, &term.field, minor)) {
        return Err(Status::bad_request(format!("field label not supported: {}", term.field)));
    }
    let mut request = ReadRequest {
        verb,
        scope,
        freshness: Freshness::Newest,
        shape,
        limit: None,
        start: None,
        left: None,
        watch: WatchOptions::default(),
    };
    match verb {
        Verb::Get => request.freshness = query.version()?.map_or(Freshness::Newest, Freshness::AtLeast),
        Verb::List => list(query, &mut request, minor)?,
        Verb::Watch => watch(query, &mut request)?,
    }
    match (shape, verb) {
        (Shape::Table(..), _) => include.map(|_| request),
        (Shape::Metadata(_), Verb::List) => {
            Err(not_acceptable("you requested PartialObjectMetadata, but the requested object is a list"))
        }
        (Shape::MetadataList(_), Verb::Get | Verb::Watch) => {
            Err(not_acceptable("you requested PartialObjectMetadataList, but the requested object is not a list"))
        }
        _ => Ok(request),
    }
}

/// Makes a 406.
pub fn not_acceptable(message: &str) -> Status {
    Status::new(406, "NotAcceptable", message)
}

/// Gives the scope that a path and its selectors name. A get ignores selectors.
pub fn scope(
    ObjectsPath { resource, namespace, name, .. }: &ObjectsPath,
    query: &Query,
    verb: Verb,
) -> Result<Scope, Status> {
    let mut scope = wire::Scope::from(&Scope::all(resource.clone(), namespace.as_deref()));
    if verb != Verb::Get {
        (scope.labels, scope.fields) = (query.text("labelSelector").into(), query.text("fieldSelector").into());
    }
    let scope = Scope::try_from(scope).map_err(|why| Status::bad_request(why.0))?;
    match name {
        Some(name) if !is_segment(name) => Err(Status::bad_request(format!("Name parameter invalid: {name:?}"))),
        Some(name) if !scope.fields.is_empty() && scope.name() != Some(name) => {
            Err(Status::bad_request("fieldSelector metadata.name doesn't match requested name"))
        }
        Some(name) => Ok(scope.named(name)),
        None => Ok(scope),
    }
}

/// Collects what is wrong with the options, in the apiserver's words.
#[derive(Default)]
struct Causes(Vec<FieldCause>);

impl Causes {
    const MATCH: &str = "resourceVersionMatch";

    fn forbid(&mut self, condition: bool, field: &str, why: &str) {
        self.0.extend(condition.then(|| cause("Forbidden", field, &format!("Forbidden: {why}"))));
    }

    fn forbid_match(&mut self, condition: bool, why: &str) {
        self.forbid(condition, Self::MATCH, why);
    }

    fn allow_only(&mut self, value: &str, supported: &[&str]) {
        if !value.is_empty() && !supported.contains(&value) {
            let supported: Vec<_> = supported.iter().map(|it| format!("{it:?}")).collect();
            let message = format!("Unsupported value: {value:?}: supported values: {}", supported.join(", "));
            self.0.push(cause("NotSupported", Self::MATCH, &message));
        }
    }

    fn finish(self) -> Result<(), Status> {
        if self.0.is_empty() { Ok(()) } else { Err(invalid_options("ListOptions", self.0)) }
    }
}

/// Says what is wrong with one option. `reason` is the apiserver's, without its prefix `FieldValue`.
pub(super) fn cause(reason: &str, field: &str, message: &str) -> FieldCause {
    FieldCause { reason: format!("FieldValue{reason}"), message: message.into(), field: field.into() }
}

/// Gives the 422 for options of a kind such as `ListOptions`.
pub(super) fn invalid_options(kind: &str, causes: Vec<FieldCause>) -> Status {
    Status::invalid(Details { name: String::new(), group: "meta.k8s.io".into(), kind: kind.into(), causes })
}

fn list(query: &Query, request: &mut ReadRequest, minor: u32) -> Result<(), Status> {
    request.limit = query.count("limit")?;
    query.count("timeoutSeconds")?;
    let (matching, token, version) = (query.text(Causes::MATCH), query.text("continue"), query.text("resourceVersion"));
    let mut causes = Causes::default();
    if !matching.is_empty() {
        causes.forbid_match(version.is_empty(), "resourceVersionMatch is forbidden unless resourceVersion is provided");
        causes.forbid_match(!token.is_empty(), "resourceVersionMatch is forbidden when continue is provided");
        causes.allow_only(matching, &["Exact", "NotOlderThan", ""]);
        causes.forbid_match(
            matching == "Exact" && version == "0",
            "resourceVersionMatch \"exact\" is forbidden for resourceVersion \"0\"",
        );
    }
    causes.forbid(
        query.get("sendInitialEvents").is_some(),
        "sendInitialEvents",
        "sendInitialEvents is forbidden for list",
    );
    causes.finish()?;

    if !token.is_empty() {
        let decoded =
            BASE64_URL_SAFE_NO_PAD.decode(token).ok().and_then(|json| serde_json::from_slice::<Continue>(&json).ok());
        let decoded = decoded.filter(|it| it.v == CONTINUE_VERSION && it.rv != 0 && !it.start.is_empty());
        let Continue { rv, start, left, .. } = decoded.ok_or_else(|| Status::bad_request("invalid continue token"))?;
        if !matches!(version, "" | "0") {
            return Err(Status::bad_request("specifying resource version is not allowed when using continue"));
        }
        // The apiserver writes a leading slash in some of its tokens.
        request.start = Some((key_prefix(&request.scope) + start.trim_start_matches('/')).into());
        request.left = left.filter(|_| rv > 0);
        // A negative version asks for the rest of the list as it is now.
        request.freshness = u64::try_from(rv).map_or(Freshness::Newest, Freshness::Page);
        return Ok(());
    }
    let as_bad_request = |status| match minor {
        ..33 => status,
        _ => Status::bad_request(format!("invalid resource version: {version:?}")),
    };
    request.freshness = match query.version().map_err(as_bad_request)? {
        None => Freshness::Newest,
        Some(0) => {
            request.limit = None;
            Freshness::AtLeast(0)
        }
        Some(version) if matching == "Exact" || (matching.is_empty() && request.limit.is_some()) => {
            Freshness::Exact(version)
        }
        Some(version) => Freshness::AtLeast(version),
    };
    Ok(())
}

fn watch(query: &Query, request: &mut ReadRequest) -> Result<(), Status> {
    query.count("limit")?;
    let timeout = query.count("timeoutSeconds")?.map(Duration::from_secs);
    let (matching, streaming) = (query.text(Causes::MATCH), query.flag("sendInitialEvents"));
    let mut causes = Causes::default();
    causes.forbid_match(
        streaming.is_some() && matching != "NotOlderThan",
        "sendInitialEvents requires setting resourceVersionMatch to NotOlderThan",
    );
    if !matching.is_empty() {
        causes.forbid_match(
            streaming.is_none(),
            "resourceVersionMatch is forbidden for watch unless sendInitialEvents is provided",
        );
        causes.allow_only(matching, &["NotOlderThan"]);
        causes.forbid_match(
            !query.text("continue").is_empty(),
            "resourceVersionMatch is forbidden when continue is provided",
        );
    }
    causes.finish()?;

    let version = query.version()?;
    let initial_events = streaming.unwrap_or(version.is_none_or(|version| version == 0));
    let bookmarks = query.flag("allowWatchBookmarks") == Some(true);
    request.watch = WatchOptions { initial_events, marks_end: initial_events && bookmarks, bookmarks, timeout };
    request.freshness = match version {
        None => Freshness::Newest,
        Some(version) if initial_events || version == 0 => Freshness::AtLeast(version),
        Some(version) => Freshness::Resume(version),
    };
    Ok(())
}
