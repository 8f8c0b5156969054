//! Asks the cluster's admission about an exec, an attach or a port-forward, without starting it there.
//!
//! The apiserver gets the caller's request without its upgrade. It authorises and admits that like any other, and only
//! then finds that it has no stream to carry.

use holdfast_proto::wire::{Credential, Failure, Reply, Request};

use crate::serve::upstream::Upstream;

/// The apiserver's words for a request that has passed.
const LACKS_UPGRADE: &str = "Upgrade request required";
const MAX_REPLY: usize = 64 << 10;

#[derive(Debug, PartialEq)]
pub enum Admission {
    Admitted,
    /// With the apiserver's reply.
    Refused(Reply),
}

/// `target` is the request's path and query. An error is no verdict.
pub async fn ask(upstream: &Upstream, credential: &Credential, target: &str) -> Result<Admission, Failure> {
    let request = Request {
        credential: Some(credential.clone()),
        method: "POST".into(),
        target: target.into(),
        user_agent: "holdfast-edge".into(),
        ..Request::default()
    };
    match upstream.forward(request).await {
        Ok(mut forwarded) => judge(forwarded.collect(&upstream.link, MAX_REPLY).await?),
        Err(why) if why.is_answer() && why.code() != 401 => Ok(Admission::Refused(why.into_reply())),
        Err(why) => Err(why),
    }
}

/// A 500 is a refusal: it is how a webhook fails that must not be passed by.
fn judge(reply: Reply) -> Result<Admission, Failure> {
    match reply.code {
        400 if reply.message() == LACKS_UPGRADE => Ok(Admission::Admitted),
        429 => Err(Failure::Limit(reply)),
        502.. => Err(Failure::apiserver_failed(reply)),
        _ => Ok(Admission::Refused(reply)),
    }
}

#[cfg(test)]
mod tests {
    use holdfast_proto::api::status::Status;

    use super::*;

    #[test]
    fn a_webhook_that_denies_or_fails_admits_nothing() {
        for (code, message) in [
            (400, format!(r#"admission webhook "a" denied the request: {LACKS_UPGRADE}"#)),
            (500, r#"Internal error occurred: failed calling webhook "a""#.into()),
        ] {
            let reply = Reply::from(Status::new(code, "", message));
            assert_eq!(judge(reply.clone()), Ok(Admission::Refused(reply)));
        }
    }
}
