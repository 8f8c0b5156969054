//! What is refused before anything else looks at it.

use std::net::IpAddr;

use holdfast_proto::api::status::Status;
use http::HeaderValue;
use http::header::{HOST, ORIGIN};
use http::request::Parts;
use http::uri::Authority;

/// Refuses a request to the plain listener that may come from a web page. The plain listener needs no credentials, so a
/// web page must not be able to reach it through a browser.
pub fn check_plain(head: &Parts, is_websocket: bool) -> Result<(), Status> {
    let hosts = head.headers.get_all(HOST).iter().map(|host| host.as_bytes());
    if !hosts.chain(head.uri.authority().map(|it| it.as_str().as_bytes())).all(is_loopback) {
        return Err(Status::forbidden("the Host header must be localhost or a loopback address"));
    }
    // A page's plain GET has no Origin.
    let has_foreign_origin = head.headers.get_all(ORIGIN).iter().any(|origin| !(is_websocket && is_own(head, origin)));
    if has_foreign_origin || head.headers.get("sec-fetch-site").is_some_and(|site| site != "none") {
        return Err(Status::forbidden("requests from web pages (Origin, Sec-Fetch-Site) are not allowed"));
    }
    Ok(())
}

/// A WebSocket must have an origin, so clients other than browsers give the server's own address.
fn is_own(head: &Parts, origin: &HeaderValue) -> bool {
    let authority = origin.as_bytes().strip_prefix(b"http://").map(|it| it.strip_suffix(b"/").unwrap_or(it));
    authority
        .zip(head.headers.get(HOST))
        .is_some_and(|(authority, host)| authority.eq_ignore_ascii_case(host.as_bytes()))
}

/// Refuses a request that asks to impersonate someone.
pub fn check(head: &Parts) -> Result<(), Status> {
    if head.headers.keys().any(|name| name.as_str().starts_with("impersonate-")) {
        // The apiserver's words, so that a hub that runs behind an edge by mistake does not blame its callers.
        return Err(Status::forbidden("a request through an edge cannot impersonate"));
    }
    Ok(())
}

fn is_loopback(host: &[u8]) -> bool {
    Authority::try_from(host).is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    })
}
