//! Concurrent writers, with kills of the edge among them: some order of single moments must explain all that they saw.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::future::join_all;
use holdfast_tests::api::{Answer, Api};
use holdfast_tests::until;
use serde_json::{Value, json};

use super::{LEASES, LOCK, lease, setup, take, world};

const WRITERS: usize = 6;
const CALLS: usize = 100;

/// The holder, if there is a lease. No two writes have the same.
type State = Option<usize>;

#[derive(Debug, Clone, Copy)]
enum Operation {
    Read(State),
    Create(usize),
    /// From a holder to a holder.
    Update(usize, usize),
    Patch(usize),
    Delete,
}

#[derive(Debug, Clone, Copy)]
struct Call {
    operation: Operation,
    /// `None` if there was no answer.
    succeeded: Option<bool>,
    began: usize,
    ended: usize,
}

impl Operation {
    /// The state after it, if it succeeds in this one.
    fn after(self, state: State) -> Option<State> {
        match self {
            Self::Read(seen) => (seen == state).then_some(state),
            Self::Create(holder) => state.is_none().then_some(Some(holder)),
            Self::Update(from, to) => (state == Some(from)).then_some(Some(to)),
            Self::Patch(holder) => state.map(|_| Some(holder)),
            Self::Delete => state.map(|_| None),
        }
    }
}

/// Searches for that order. A writer's calls follow each other, so how far each has come says which are placed.
fn is_linearizable(history: &[Vec<Call>]) -> bool {
    let (mut open, mut seen) = (vec![(vec![0; history.len()], None)], HashSet::new());
    while let Some((places, state)) = open.pop() {
        let next: Vec<_> = (0..history.len()).filter_map(|it| Some((it, history[it].get(places[it])?))).collect();
        let Some(first_end) = next.iter().map(|(_, call)| call.ended).min() else { return true };
        for (writer, call) in next.into_iter().filter(|(_, call)| call.began < first_end) {
            let states = match (call.succeeded, call.operation.after(state)) {
                (Some(true), Some(after)) => vec![after],
                (None, Some(after)) => vec![after, state],
                (Some(false) | None, None) => vec![state],
                _ => Vec::new(),
            };
            let mut places = places.clone();
            places[writer] += 1;
            open.extend(states.into_iter().map(|it| (places.clone(), it)).filter(|it| seen.insert(it.clone())));
        }
    }
    false
}

fn holder(lease: &Value) -> State {
    lease["spec"]["holderIdentity"].as_str()?.parse().ok()
}

async fn call(api: &Api, number: usize, choice: u8, last: &Value) -> (Operation, Answer) {
    let name = number.to_string();
    match (choice, holder(last)) {
        (0, _) => (Operation::Create(number), api.post(LEASES, &lease("lock", &name)).await),
        (1, _) => (Operation::Patch(number), api.patch(LOCK, &json!({ "spec": { "holderIdentity": name } })).await),
        (2, _) if number.is_multiple_of(2) => (Operation::Delete, api.delete(LOCK).await),
        (3..7, Some(from)) => (Operation::Update(from, number), take(api, last, &name).await),
        _ => {
            let answer = api.get(LOCK).await;
            (Operation::Read((answer.code == 200).then(|| holder(&answer.json())).flatten()), answer)
        }
    }
}

async fn write(api: &Api, writer: usize, clock: &AtomicUsize) -> Vec<Call> {
    let (mut random, mut calls, mut last) = (fastrand::Rng::with_seed(writer as u64), Vec::new(), Value::Null);
    let tick = || clock.fetch_add(1, Ordering::SeqCst);
    while calls.len() < CALLS {
        let began = tick();
        let (operation, answer) = call(api, began, random.u8(..10), &last).await;
        let succeeded = match answer.code {
            0 => None,
            200 | 201 => Some(true),
            404 | 409 => Some(matches!(operation, Operation::Read(_))),
            _ => panic!("{answer:?}"),
        };
        calls.push(Call { operation, succeeded, began, ended: tick() });
        match succeeded {
            Some(true) => last = answer.json(),
            Some(false) => {}
            None => until("the edge is back", async || api.get("/healthz").await.code == 200).await,
        }
    }
    calls
}

#[tokio::test]
async fn the_histories_of_a_local_lease_are_linearizable() {
    let world = world(&[]).await;
    let mut edge = world.connect(setup(&world, "default/lock").await).await;
    edge.api.get(LOCK).await.expect(404);
    edge.cut().await;
    let (api, clock) = (edge.api.clone(), AtomicUsize::new(0));
    let kills = async {
        for part in 1..4 {
            until("the writers have gone on", async || clock.load(Ordering::SeqCst) > part * WRITERS * CALLS / 2).await;
            edge.restart().await;
        }
    };
    let (mut history, ()) = tokio::join!(join_all((0..WRITERS).map(|writer| write(&api, writer, &clock))), kills);
    assert!(is_linearizable(&history), "{history:?}");

    let updates = || history.iter().flatten().filter(|it| matches!(it.operation, Operation::Update(..)));
    for outcome in [true, false] {
        assert!(updates().any(|it| it.succeeded == Some(outcome)));
    }
    // The check can fail: here a second writer wins from the same holder.
    let won = *updates().find(|it| it.succeeded == Some(true)).unwrap();
    history.push(vec![won]);
    assert!(!is_linearizable(&history));
}
