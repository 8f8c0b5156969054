//! The credentials that a request brings.

use holdfast_proto::api::status::Status;
use holdfast_proto::wire::Credential;
use holdfast_replica::auth::Door;
use http::header::AUTHORIZATION;
use http::request::Parts;

use super::websocket;

const MAX_TOKEN: usize = 16 << 10;

/// Gives a request's credential: its token, or else that of its door. A token is never ignored: a request with one that
/// the edge cannot use is refused.
pub fn of(head: &Parts, door: Door) -> Result<Credential, Status> {
    let Some(value) = head.headers.get(AUTHORIZATION) else {
        if let Some(token) = websocket::token(head) {
            return token.and_then(|token| bearer(&token));
        }
        return door.credential();
    };
    match value.to_str().ok().and_then(|value| value.trim().split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => bearer(token),
        _ => Err(Status::unauthorized()),
    }
}

fn bearer(token: &str) -> Result<Credential, Status> {
    if token.len() <= MAX_TOKEN { Ok(Credential::bearer(token)) } else { Err(Status::unauthorized()) }
}
