//! Discovery, which is stored, and OpenAPI, which is forwarded and kept.

use holdfast_proto::sync::digest::entity_tag;
use holdfast_proto::wire::{Failure, Reply, Request};
use holdfast_replica::Replica;
use holdfast_replica::input::Command;
use holdfast_replica::store::rows::EntryKind;

use super::source::no_such_path;
use super::upstream::{Answer, Upstream};

const MAX_OPENAPI: usize = 64 << 20;

/// A discovery document, as a path names it.
#[derive(Debug, Clone, PartialEq)]
pub struct Document {
    pub path: String,
    /// The group and perhaps the version that it describes.
    pub about: Option<(String, Option<String>)>,
}

/// The answer to a request for an OpenAPI document.
pub struct OpenApi {
    pub reply: Reply,
    /// Of a redirect.
    pub location: Option<String>,
}

async fn stored(replica: &Replica, kind: EntryKind, name: &str) -> Option<Reply> {
    let (reader, name) = (replica.reader.clone(), name.to_owned());
    replica.read(move || reader.entry(kind, name.as_bytes()).ok().flatten()).await
}

/// Answers with a stored discovery document, or else forwards the request. `name` is that of the document in the shape
/// that the client asks for.
pub async fn discovery(
    upstream: &Upstream,
    Document { path, about }: Document,
    name: &str,
    request: Request,
) -> Result<Answer<Reply>, Reply> {
    let catalog = upstream.replica.catalog();
    let is_best = catalog.fault.is_none() || upstream.link.why_unusable().is_some();
    let stored = stored(&upstream.replica, EntryKind::Discovery, name).await;
    if let Some(reply) = stored.filter(|reply| reply.code == 200 && is_best) {
        return Ok(Answer::Own(reply));
    }
    // The group may be new, or back up.
    upstream.forward(request).await.map(Answer::Forwarded).map_err(|why| match about {
        _ if !why.is_unavailable() => why.into_reply(),
        Some((group, version)) if catalog.discovery.lists(&group, version.as_deref()) == Some(false) => {
            no_such_path(&catalog.discovery, &group)
        }
        _ => why.explain(format_args!("this edge does not hold {path:?}")),
    })
}

/// Fetches an OpenAPI document and keeps it. The kept one answers if it is unchanged, or the link is down.
pub async fn openapi(Upstream { replica, link }: &Upstream, mut request: Request) -> Result<OpenApi, Reply> {
    let path = request.split_target().0.to_owned();
    let name = format!("{path} {}", request.accept);
    let kept = stored(replica, EntryKind::OpenApi, &name).await;
    // The apiserver tags these documents with their SHA-512, so one that is kept need not travel again.
    request.if_none_match = kept.as_ref().map(|kept| entity_tag(&kept.body)).unwrap_or_default();
    let fetch = async {
        let mut forwarded = link.forward(request).await?;
        let location = forwarded.header("location").map(String::from);
        Ok::<_, Failure>(OpenApi { reply: forwarded.collect(link, MAX_OPENAPI).await?, location })
    };
    match (fetch.await, kept) {
        (Ok(fetched), Some(reply)) if fetched.reply.code == 304 => Ok(OpenApi { reply, location: None }),
        (Ok(fetched), kept) => {
            if fetched.reply.code == 200 && kept.as_ref() != Some(&fetched.reply) {
                replica.carry_out(Command::OpenApi { name, reply: fetched.reply.clone() }).await;
            }
            Ok(fetched)
        }
        (Err(why), _) if !why.is_unavailable() => Err(why.into_reply()),
        (Err(_), Some(reply)) => Ok(OpenApi { reply, location: None }),
        (Err(why), None) => Err(why.explain(format_args!("this edge has not kept {path:?}"))),
    }
}
