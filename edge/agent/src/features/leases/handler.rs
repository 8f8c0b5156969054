//! Requests for local leases: tells them from those for the cluster's, parses them, and writes their answers.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures::StreamExt;
use holdfast_proto::Version;
use holdfast_proto::api::object::Record;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::api::status::{Details, Status};
use holdfast_proto::wire::{Reply, Request, Verb};
use serde_json::json;

use super::declared::{Place, place};
use super::watch::Watch;
use super::write::{Action, MAX_LEASE, Outcome, Write};
use super::{Leases, kinds, resource, row};
use crate::api::accept::{Shape, negotiate};
use crate::api::options::{self, ReadRequest, not_acceptable};
use crate::api::render::{PageEnd, Renderer, error_event};
use crate::api::respond::{self, Response, unwritable};
use crate::api::{ApiRequest, write_options};
use crate::authz::{Asker, Attributes};
use crate::metrics::Source;
use crate::objects::patch::Patch;
use crate::objects::{self, Body, DeleteOptions, Lease};
use crate::serve::server::Server;
use crate::serve::source::ObjectsPath;
use crate::serve::upstream::warning;

/// Answers a request for local leases. `None` if the request is for the cluster's leases, or for none.
pub async fn answer(
    server: &Arc<Server>,
    leases: &Leases,
    path: &ObjectsPath,
    request @ ApiRequest { info, wire, .. }: &ApiRequest<'_>,
) -> Result<Option<Response>, Reply> {
    let whole = Scope::all(path.resource.clone(), path.namespace.as_deref());
    let whole = path.name.iter().fold(whole, |scope, name| scope.named(name));
    let is_misplaced = path.namespace.is_none() && (path.name.is_some() || !wire.is_read());
    if path.resource != resource() || is_misplaced || place(&leases.declared, &whole) == Place::Cluster {
        return Ok(None);
    }
    let asker = async || {
        let credential = wire.acts_as().clone();
        Ok::<_, Reply>(Asker { caller: server.identify_promptly(&credential).await?, credential })
    };
    if wire.is_read() {
        let query = &info.query;
        if !is_local(leases, &options::scope(path, query, options::verb(path, query))?)? {
            return Ok(None);
        }
        let read = options::parse(path, query, &wire.accept, u32::MAX)?;
        let mut response = self::read(server, leases, asker().await?, read).await?;
        response.extensions_mut().insert(Source::Local);
        return Ok(Some(response));
    }
    let Some(write) = parse_write(leases, path, request)? else { return Ok(None) };
    let shape = negotiate(&wire.accept, Default::default());
    let shape = shape.ok_or_else(|| not_acceptable("only application/json is served by this edge"))?;
    let name = write.name.clone();
    let (outcome, warnings) = leases.write(&asker().await?, write).await?;
    let mut response = written(outcome, &name, shape, leases.storage.read().version())?;
    respond::add_warnings(&mut response, &warnings.iter().map(|text| warning(text)).collect::<Vec<_>>());
    Ok(Some(response))
}

/// The two have versions of their own, so no list or watch can be true of both.
fn is_local(leases: &Leases, scope: &Scope) -> Result<bool, Status> {
    match (place(&leases.declared, scope), scope.opaque().next()) {
        (Place::Cluster, _) => Ok(false),
        (_, Some(term)) => Err(Status::bad_request(format!("field label not supported: {}", term.field))),
        (Place::Device, None) => Ok(true),
        (Place::Both(local), None) => {
            let term = match &local.name {
                Some(name) => format!("metadata.name!={name}"),
                None => format!("metadata.namespace!={}", local.namespace),
            };
            Err(Status::unavailable(format!(
                "{scope} spans the cluster's leases and the local lease {local}, which only this device has: \
                 ask for that alone, or leave it out with --field-selector {term}"
            )))
        }
    }
}

fn renderer(shape: Shape) -> Renderer {
    Renderer::new(shape, kinds().into(), None)
}

async fn read(server: &Server, leases: &Leases, asker: Asker, read: ReadRequest) -> Result<Response, Reply> {
    let ReadRequest { verb, scope, freshness, shape, limit, start, watch: options, .. } = read;
    let (namespace, name) = (scope.namespace.as_deref().unwrap_or_default(), scope.name().unwrap_or_default());
    let attributes = Attributes::new(verb.name(), &scope.resource, namespace, name);
    let allowed = leases.authorize(&asker, &attributes).await?;
    let storage = leases.storage.read();
    let version = match storage.version_for(freshness) {
        // A watch that cannot begin is a 200 with one event.
        Err(status) if verb == Verb::Watch => return Ok(respond::json(error_event(&status.to_json()))),
        version => version?,
    };
    match verb {
        Verb::Get => {
            let found = storage.list(&scope, version)?.pop();
            Ok(object(200, &found.ok_or_else(|| Status::not_found(&scope.resource, name))?.1, shape)?)
        }
        Verb::List => {
            let mut page = storage.list(&scope, version)?;
            page.retain(|(key, _)| start.as_deref().is_none_or(|start| key.as_bytes() >= start));
            let rest = page.split_off(limit.map_or(page.len(), |limit| page.len().min(limit as usize)));
            let end = rest.first().map(|(key, _)| PageEnd {
                token: options::continue_token(&scope, version, key.as_bytes(), None),
                remaining: (!scope.has_selectors()).then_some(rest.len() as u64),
            });
            Ok(list(page.into_iter().map(|(_, json)| json).collect(), version, end, shape))
        }
        Verb::Watch => {
            let watch =
                Watch { asker, attributes, allowed, scope, options, version, _place: server.place_for_watch()? };
            Ok(respond::json_stream(watch.follow(leases.clone(), renderer(shape)).map(|bytes| Ok(bytes.into()))))
        }
    }
}

fn object(code: u32, json: &[u8], shape: Shape) -> Result<Response, Status> {
    let mut renderer = renderer(shape);
    renderer.object(Record { row: &row(json), json }).map_err(unwritable)?;
    renderer.out.push(b'\n');
    Ok(respond::reply(Reply::json(code, renderer.out)))
}

/// The leases are written one at a time, so that a client that does not read holds no copy of them all.
fn list(items: Vec<Bytes>, version: Version, end: Option<PageEnd>, shape: Shape) -> Response {
    let mut renderer = renderer(shape);
    respond::json_stream(async_stream::try_stream! {
        renderer.begin_list(None);
        for json in items {
            renderer.item(Record { row: &row(&json), json: &json }).map_err(io::Error::other)?;
            yield std::mem::take(&mut renderer.out).into();
        }
        renderer.end_list(version, end);
        yield renderer.out.into();
    })
}

fn written(outcome: Outcome, name: &str, shape: Shape, version: Version) -> Result<Response, Status> {
    match outcome {
        Outcome::Created(json) => object(201, &json, shape),
        Outcome::Changed(json) => object(200, &json, shape),
        Outcome::DeletedAll(all) => Ok(list(all, version, None, shape)),
        Outcome::Deleted { uid } => {
            let resource = resource();
            let details = json!({ "name": name, "group": resource.group, "kind": resource.plural, "uid": uid });
            let status = json!({ "kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Success", "details": details });
            Ok(respond::json(format!("{status}\n").into()))
        }
    }
}

/// A create that cannot be read is refused: it may name a local lease, which must not get into the cluster.
fn parse_write(leases: &Leases, path: &ObjectsPath, request: &ApiRequest<'_>) -> Result<Option<Write>, Status> {
    let Request { method, content_type, body, .. } = &request.wire;
    let (namespace, mut name) = (path.namespace.clone().unwrap_or_default(), path.name.clone().unwrap_or_default());
    let mut dry_run = None;
    let sent = || Body { content_type: content_type.clone(), bytes: body.clone() };
    let mut delete_options = || {
        let options =
            if body.is_empty() { DeleteOptions::default() } else { objects::decode(content_type, body)?.object };
        dry_run = options.dry_run.into_iter().next();
        Ok::<_, Status>(options.preconditions)
    };
    if body.len() > MAX_LEASE {
        return Err(Status::too_large(format!("a request for what may be a local lease may have {MAX_LEASE} bytes")));
    }
    let action = match (method.as_str(), path.name.is_some(), path.watch) {
        ("POST", false, false) => {
            let mut metadata = objects::decode::<Lease>(content_type, body)?.object.metadata;
            metadata.make_name();
            name = metadata.name;
            if !leases.declared.iter().any(|it| it.includes(&namespace, &name)) {
                return Ok(None);
            }
            Action::Create(sent())
        }
        ("PUT", true, false) => Action::Update(sent()),
        ("PATCH", true, false) => Action::Patch(Patch::parse(content_type, body.clone())?),
        ("DELETE", true, false) => Action::Delete(delete_options()?),
        ("DELETE", false, false) => {
            let scope = options::scope(path, &request.info.query, Verb::List)?;
            if !is_local(leases, &scope)? {
                return Ok(None);
            }
            delete_options()?;
            Action::DeleteAll(scope)
        }
        _ => {
            return Err(Status::new(
                405,
                "MethodNotAllowed",
                "the server does not allow this method on the requested resource",
            )
            .with_details(Details::default()));
        }
    };
    let options = write_options::parse(request, dry_run.as_deref())?;
    Ok(Some(Write { namespace, name, action, options }))
}
