//! What becomes of an edge's grant when access is checked. Only a verdict on the caller takes a verb away.

use holdfast_proto::api::scope::Scope;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::{Failure, Verb};

/// What the authorizers say of a caller's verbs on a scope. The verbs that neither list has are denied.
#[derive(Default)]
pub struct Verdicts {
    pub allowed: Vec<Verb>,
    /// Each with the reason.
    pub undecided: Vec<(Verb, Failure)>,
}

/// The verbs that a caller has on a scope after a check.
pub struct Grant {
    pub verbs: Vec<Verb>,
    /// Why nothing may be sent on the strength of it: it rests on what the edge says that it had.
    pub unproven: Option<Failure>,
}

/// Gives the grant that follows from the verdicts, or a 403 if its verbs do not reveal the scope. `before` is the grant
/// so far. It is empty if there is none.
pub fn decide(scope: &Scope, before: &[Verb], Verdicts { allowed, undecided }: Verdicts) -> Result<Grant, Failure> {
    let is_kept = |verb: &Verb| before.contains(verb) && undecided.iter().any(|(open, _)| open == verb);
    let verbs: Vec<_> = Verb::ALL.into_iter().filter(|verb| allowed.contains(verb) || is_kept(verb)).collect();
    let doubt = undecided.into_iter().next().map(|(_, why)| why);
    if scope.is_revealed_by(&verbs) {
        return Ok(Grant { verbs, unproven: doubt.filter(|_| !scope.is_revealed_by(&allowed)) });
    }
    Err(Failure::answer(Status::forbidden(format!("access to {scope} was withdrawn"))))
}

#[cfg(test)]
mod tests {
    use holdfast_proto::api::scope::Resource;
    use holdfast_proto::wire::Verb::{Get, List, Watch};

    use super::*;

    /// The verbs, and whether objects may be sent.
    fn outcome(before: &[Verb], allowed: &[Verb], undecided: &[Verb]) -> Result<(Vec<Verb>, bool), u32> {
        let undecided = undecided.iter().map(|&verb| (verb, Failure::unavailable("no webhook"))).collect();
        let scope = Scope::all(Resource::new("", "v1", "secrets"), None);
        let grant = decide(&scope, before, Verdicts { allowed: allowed.into(), undecided });
        grant.map(|it| (it.verbs, it.unproven.is_none())).map_err(|why| why.code())
    }

    #[test]
    fn a_verb_without_a_verdict_is_neither_given_nor_taken() {
        assert_eq!(outcome(&[], &[List], &[Get]), Ok((vec![List], true)));
        assert_eq!(outcome(&Verb::ALL, &[List], &[Watch]), Ok((vec![List, Watch], true)));
        assert_eq!(outcome(&Verb::ALL, &[], &[Watch]), Ok((vec![Watch], false)));
        assert_eq!(outcome(&[List], &[], &[Watch]), Err(403));
        assert_eq!(outcome(&[], &[Get], &[]), Err(403));
    }
}
