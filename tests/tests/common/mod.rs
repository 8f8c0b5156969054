//! What the tests `e2e` and `programs` share.

use holdfast_tests::process::Output;

#[track_caller]
pub fn assert_one_line(output: &Output, part: &str) {
    assert!(matches!(output.code, Some(1 | 2)), "{output:?}");
    let lines: Vec<_> = output.stderr.lines().filter(|line| !line.contains(" INFO ")).collect();
    assert!(lines.len() == 1 && lines[0].starts_with("error: ") && lines[0].contains(part), "{part}: {output:?}");
}
