//! Gives libFuzzer the target that `HOLDFAST_FUZZ` names.
#![no_main]

mod targets;

use std::sync::LazyLock;

static TARGET: LazyLock<targets::Target> = LazyLock::new(|| {
    let name = std::env::var("HOLDFAST_FUZZ").expect("HOLDFAST_FUZZ names a target");
    targets::TARGETS.into_iter().find(|(it, _)| *it == name).expect("there is such a target").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    TARGET(input);
});
