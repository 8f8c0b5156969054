//! Checks a caller's permits for its edge, which hears of it only when one is denied.

use std::time::Duration;

use holdfast_common::backoff::Backoff;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::Failure;

use crate::apiserver::Actor;
use crate::authz::review::{Attributes, Verdict};
use crate::coalescer::{Need, Urgency};
use crate::feeds::applicant::Applicant;

/// While the apiserver cannot say, it is asked again after this long, and then less often.
const FIRST_RETRY: Duration = Duration::from_secs(5);

/// Reviews each line of `permits` now and at each recheck. It ends with the first denial, or with a refusal of the token.
pub async fn check(applicant: &Applicant, actor: &Actor, permits: &str) -> Result<(), Failure> {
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
