//! Replays the corpus of each fuzz target.

#[path = "../fuzz/targets.rs"]
mod targets;

use holdfast_tests::repository;

#[test]
fn each_parser_takes_some_of_its_corpus_and_refuses_the_rest_without_a_panic() {
    for (name, target) in targets::TARGETS {
        let corpus = std::fs::read_to_string(repository().join(format!("tests/fuzz/corpus/{name}.hex"))).unwrap();
        let are_taken: Vec<_> = corpus.lines().map(|line| target(&hex::decode(line).unwrap())).collect();
        assert!(are_taken.contains(&true) && are_taken.contains(&false), "{name}: {are_taken:?}");
    }
}
