//! Whom a request acts as. The apiserver says whose a token is, and its last word holds while it cannot be asked.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use holdfast_proto::api::json;
use holdfast_proto::wire::{Credential, Failure, Reply, Request, Who};
use holdfast_replica::Catalog;
use holdfast_replica::auth::{self, Account, Caller, Token, TokenHash};
use holdfast_replica::input::Command;
use parking_lot::Mutex;
use serde::Deserialize;

/// While the link is up, a token is verified again after this long.
const TRUSTED_FOR: Duration = Duration::from_secs(600);

/// The record of which tokens have been verified lately.
#[derive(Default)]
pub struct Callers {
    /// When each token was last verified. After a restart none has been.
    verified: Mutex<HashMap<TokenHash, Instant>>,
}

/// What the edge can tell of a credential without the apiserver.
pub enum Recognized<'a> {
    Caller(Caller),
    /// Send [`review_of`] this token, and give the reply to [`conclude`].
    Unverified(&'a str),
}

/// What follows from the review of a token.
pub struct Conclusion {
    /// It must be on disk before the request goes on.
    pub to_store: Option<Command>,
    pub caller: Result<Caller, Reply>,
    /// Then [`Callers::trust`] is due, once the token is on disk.
    pub is_verified: bool,
}

#[derive(Deserialize)]
struct UserInfo {
    username: String,
    #[serde(default)]
    uid: String,
    #[serde(default)]
    groups: Vec<String>,
    #[serde(default)]
    extra: HashMap<String, Vec<String>>,
}

/// Makes the request that asks the apiserver whose token it is.
pub fn review_of(token: &str) -> Request {
    Request {
        credential: Some(Credential::bearer(token)),
        method: "POST".into(),
        target: "/apis/authentication.k8s.io/v1/selfsubjectreviews".into(),
        content_type: "application/json".into(),
        body: "{}".into(),
        ..Request::default()
    }
}

fn read_review(token: &str, reply: Reply) -> Result<Token, Failure> {
    let user = json::find(&reply.body, "status.userInfo").and_then(|json| serde_json::from_slice(json).ok());
    let UserInfo { username, uid, groups, mut extra } = user.ok_or_else(|| Failure::apiserver_failed(reply))?;
    let pod = extra.remove("authentication.kubernetes.io/pod-uid").and_then(|mut uids| uids.pop()).unwrap_or_default();
    Ok(Token { token: token.into(), account: Account { username, uid, groups }.key(), pod, serial: 0 })
}

impl Callers {
    /// Gives a credential's caller, unless it is a token that must be verified first.
    pub fn recognize<'a>(&self, credential: &'a Credential, catalog: &Catalog, now: Instant) -> Recognized<'a> {
        let token = match &credential.who {
            None => return Recognized::Caller(Caller::Edge),
            Some(Who::Kubelet(_)) => return Recognized::Caller(Caller::Kubelet),
            Some(Who::Token(token)) => token,
        };
        let hash = auth::hash_of(token);
        let is_trusted = self.verified.lock().get(&hash).is_some_and(|&at| now < at + TRUSTED_FOR);
        match catalog.tokens.get(&hash) {
            Some(known) if is_trusted => Recognized::Caller(known.caller()),
            _ => Recognized::Unverified(token),
        }
    }

    /// Notes that a token has been verified, and forgets those that the catalog no longer has.
    pub fn trust(&self, token: &str, catalog: &Catalog, now: Instant) {
        let mut verified = self.verified.lock();
        verified.retain(|hash, _| catalog.tokens.contains_key(hash));
        verified.insert(auth::hash_of(token), now);
    }
}

/// Decides whose a token is from its review, or from the catalog if that has failed. A 401 retires the token.
pub fn conclude(token: &str, review: Result<Reply, Failure>, catalog: &Catalog) -> Conclusion {
    let hash = auth::hash_of(token);
    let known = catalog.tokens.get(&hash).map(Token::caller);
    match review.and_then(|reply| read_review(token, reply)) {
        Ok(token) => {
            let caller = token.caller();
            // A token that is on disk already need not wait for it.
            let to_store = (known.as_ref() != Some(&caller)).then_some(Command::Token(token));
            Conclusion { to_store, caller: Ok(caller), is_verified: true }
        }
        Err(why) if why.code() == 401 => {
            Conclusion { to_store: Some(Command::RetireToken(hash)), caller: Err(why.into_reply()), is_verified: false }
        }
        Err(why) => {
            let caller = known.ok_or_else(|| why.explain("this edge has not seen the token verified"));
            Conclusion { to_store: None, caller, is_verified: false }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use holdfast_proto::api::status::Status;

    use super::*;

    #[test]
    fn a_token_is_trusted_for_a_while_and_through_any_outage_but_not_past_a_refusal() {
        let (callers, mut catalog, now) = (Callers::default(), Catalog::default(), Instant::now());
        let (credential, later) = (Credential::bearer("secret"), now + TRUSTED_FOR);
        let offline = || Err(Failure::unavailable("the link is down"));
        assert_eq!(conclude("secret", offline(), &catalog).caller.unwrap_err().code, 503);

        let review = Reply::json(201, r#"{"status":{"userInfo":{"username":"till","groups":["b","a"]}}}"#);
        let Conclusion { to_store: Some(Command::Token(token)), caller: Ok(till), is_verified: true } =
            conclude("secret", Ok(review), &catalog)
        else {
            panic!("it is not accepted")
        };
        assert_eq!(till.stored_name(), r#"account ["till","",["a","b"]]"#);
        Arc::make_mut(&mut catalog.tokens).insert(auth::hash_of("secret"), token);
        callers.trust("secret", &catalog, now);
        assert!(matches!(callers.recognize(&credential, &catalog, now), Recognized::Caller(it) if it == till));
        assert!(matches!(callers.recognize(&credential, &catalog, later), Recognized::Unverified("secret")));
        assert_eq!(conclude("secret", offline(), &catalog).caller, Ok(till));

        let refused = conclude("secret", Err(Failure::answer(Status::unauthorized())), &catalog);
        assert!(matches!(refused.to_store, Some(Command::RetireToken(_))));
        assert_eq!(refused.caller.unwrap_err().code, 401);
    }
}
