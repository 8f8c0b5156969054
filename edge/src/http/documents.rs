//! Discovery, which is stored, and OpenAPI, which is forwarded and kept.

use bytes::Bytes;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::{Credential, Failure, Reply, aggregated_name};
use http::request::Parts;

use super::accept::{DiscoveryShape, negotiate_discovery};
use super::options::not_acceptable;
use super::path::Document;
use super::respond::{self, Response};
use super::{Metaserver, forward};
use crate::replica::discovery::Discovery;
use crate::replica::input::Command;
use crate::store::rows::EntryKind;

const MAX_OPENAPI: usize = 64 << 20;

/// The apiserver's 404 for a path in `group` that leads nowhere. Its built-in groups answer with a `Status`.
pub fn no_such_path(discovery: &Discovery, group: &str) -> Reply {
    let is_built_in =
        (!group.contains('.') || group.ends_with(".k8s.io")) && discovery.lists(group, None) == Some(true);
    if is_built_in {
        Status::new(404, "NotFound", "the server could not find the requested resource")
            .with_details(Default::default())
            .into()
    } else {
        Reply::text(404, "404 page not found\n")
    }
}

impl Metaserver {
    async fn stored(&self, kind: EntryKind, name: &str) -> Option<Reply> {
        let (reader, name) = (self.replica.reader.clone(), name.to_owned());
        self.replica.read(move || reader.entry(kind, name.as_bytes()).ok().flatten()).await
    }

    pub(super) async fn discovery(
        &self,
        head: &Parts,
        credential: Credential,
        document: Document,
    ) -> Result<Response, Reply> {
        self.identify(&credential).await?;
        let Document { path, about } = document;
        let name = match negotiate_discovery(&forward::header(head, "accept"), path == "/api" || path == "/apis") {
            Some(DiscoveryShape::Aggregated) => aggregated_name(&path),
            None if path != "/version" => {
                return Err(not_acceptable("only application/json is served by this edge").into());
            }
            _ => path.clone(),
        };
        let catalog = self.replica.catalog();
        let is_current = catalog.fault.is_none() || self.link.why_unusable().is_some();
        if let Some(reply) =
            self.stored(EntryKind::Discovery, &name).await.filter(|reply| reply.code == 200 && is_current)
        {
            return Ok(respond::reply(reply));
        }
        // The group may be new, or back up.
        self.forward(forward::request(head, credential, Bytes::new())).await.map_err(|why| match about {
            _ if !why.is_unavailable() => why.into_reply(),
            Some((group, version)) if catalog.discovery.lists(&group, version.as_deref()) == Some(false) => {
                no_such_path(&catalog.discovery, &group)
            }
            _ => why.explain(format_args!("this edge does not hold {path:?}")),
        })
    }

    pub(super) async fn openapi(&self, head: &Parts, credential: Credential) -> Result<Response, Reply> {
        self.identify(&credential).await?;
        let name = format!("{} {}", head.uri.path(), forward::header(head, "accept"));
        let kept = self.stored(EntryKind::OpenApi, &name).await;
        let mut request = forward::request(head, credential, Bytes::new());
        // The apiserver tags these documents with their SHA-512, so one that is kept need not travel again.
        request.if_none_match =
            kept.as_ref().map(|kept| holdfast_proto::sync::digest::entity_tag(&kept.body)).unwrap_or_default();
        let fetch = async {
            let mut forwarded = self.link.forward(request).await?;
            let location = forwarded.header("location").and_then(|location| location.try_into().ok());
            Ok::<_, Failure>((forwarded.collect(&self.link, MAX_OPENAPI).await?, location))
        };
        match (fetch.await, kept) {
            (Ok((reply, _)), Some(kept)) if reply.code == 304 => Ok(respond::reply(kept)),
            (Ok((reply, location)), kept) => {
                if reply.code == 200 && kept.as_ref() != Some(&reply) {
                    self.replica.carry_out(Command::OpenApi { name, reply: reply.clone() }).await;
                }
                let mut response = respond::reply(reply);
                response.headers_mut().extend(location.map(|location| (http::header::LOCATION, location)));
                Ok(response)
            }
            (Err(why), _) if !why.is_unavailable() => Err(why.into_reply()),
            (Err(_), Some(kept)) => Ok(respond::reply(kept)),
            (Err(why), None) => Err(why.explain(format_args!("this edge has not kept {:?}", head.uri.path()))),
        }
    }
}
