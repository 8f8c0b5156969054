//! Checks a caller's permits for its edge, which hears of it only when one is denied.

use std::time::Duration;

use holdfast_common::backoff::Backoff;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::{Failure, MAX_PERMITS};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::apiserver::Actor;
use crate::authz::review::{Attributes, Verdict};
use crate::coalescer::{Need, Urgency};
use crate::feeds::applicant::Applicant;

/// While the apiserver cannot say, it is asked again after this long, and then less often.
const FIRST_RETRY: Duration = Duration::from_secs(5);
/// The attributes of a permit have a few names of up to 253 bytes.
const MAX_LINE: usize = 4096;

/// Takes one of an edge's `places` for each permit, or refuses them all.
fn take_places<'a>(places: &'a Semaphore, permits: &str) -> Result<SemaphorePermit<'a>, Failure> {
    if permits.lines().any(|permit| permit.len() > MAX_LINE) {
        return Err(Failure::limit(format!("a permit may have {MAX_LINE} bytes")));
    }
    let full = |_| Failure::limit(format!("the hub checks up to {MAX_PERMITS} permits of an edge"));
    places.try_acquire_many(permits.lines().count() as u32).map_err(full)
}

/// Reviews each line of `permits` now and at each recheck. It ends with the first denial, or with a refusal of the token.
pub async fn check(applicant: &Applicant, actor: &Actor, permits: &str) -> Result<(), Failure> {
    let _places = take_places(&applicant.permit_places, permits)?;
    let access = &applicant.backend.access;
    let mut rechecks = applicant.recheck.subscribe();
    let mut backoff = Backoff::new(FIRST_RETRY, access.recheck.period().max(FIRST_RETRY)).with_jitter();
    let mut need = Need::now(Urgency::Renewal);
    loop {
        let mut has_failed = false;
        for permit in permits.lines() {
            let _turn = applicant.application_turns.acquire().await;
            match Box::pin(access.check_permit(actor, need, Attributes::from_json(permit))).await {
                Ok(Verdict::Allowed | Verdict::Undecided(_)) => {}
                Ok(Verdict::Denied) => return Err(Failure::answer(Status::forbidden("a permit is denied"))),
                Err(why) if why.is_answer() => return Err(why),
                Err(_) => has_failed = true,
            }
        }
        tokio::select! {
            _ = rechecks.changed() => backoff.reset(),
            () = tokio::time::sleep(backoff.pause()), if has_failed => {}
        }
        need = access.recheck.need();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_streams_of_an_edge_share_its_places() {
        let places = Semaphore::new(MAX_PERMITS);
        assert!(take_places(&places, &"x".repeat(MAX_LINE + 1)).is_err());
        let nearly_all = take_places(&places, &"{}\n".repeat(MAX_PERMITS - 1)).unwrap();
        assert!(take_places(&places, "{}\n{}").is_err());
        drop(nearly_all);
        assert!(take_places(&places, "{}\n{}").is_ok());
    }
}
