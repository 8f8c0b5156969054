//! What the programs do before they need a cluster: their flags, and what they print.

mod common;

use std::net::TcpListener;
use std::path::Path;

use holdfast_proto::token::JoinToken;
use holdfast_tests::edge::Setup;
use holdfast_tests::process::{Output, Process, command, free_address, program, run};
use holdfast_tests::{repository, until};
use serde_json::{Value, json};

use self::common::assert_one_line;

/// Well-formed, but of no hub.
fn any_token() -> String {
    JoinToken::generate(b"a CA").unwrap().reveal()
}

/// `name` is `edge` or `cloud`.
async fn run_in(home: &Path, name: &str, arguments: &str) -> Output {
    let mut command = command(program(&format!("holdfast-{name}")), home);
    command.current_dir(home).args(arguments.split(' '));
    run(command).await
}

#[tokio::test]
async fn mistakes_end_the_process_with_one_clear_line() {
    let (home, listener) = (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (token, taken) = (any_token(), listener.local_addr().unwrap());
    let start = format!("run --cloud wss://{taken} --data-dir new --listen {} --node-name", free_address());
    let cases = [
        ("edge", "run --frobnicate".into(), "--frobnicate"),
        ("edge", "run --node-name a".into(), "--cloud"),
        ("edge", "run --node-name a --cloud http://localhost".into(), "wss://HOST:PORT"),
        ("edge", format!("run --node-name a --cloud wss://{taken} --listen 0.0.0.0:1"), "loopback"),
        ("edge", format!("{start} Not_A_Name"), "lower-case"),
        ("edge", format!("{start} {}", "a".repeat(254)), "at most 253 characters"),
        ("edge", format!("{start} shop-"), "at each end"),
        ("edge", format!("{start} b"), "has not joined"),
        ("edge", format!("{start} b --token nonsense"), "bad --token"),
        ("edge", format!("{start} b --token-file missing"), "bad --token-file missing"),
        ("edge", format!("{start} b --pin=--all"), "--pin"),
        (
            "edge",
            format!("run --cloud wss://{taken} --data-dir new --node-name b --token {token} --listen {taken}"),
            "in use",
        ),
        ("cloud", "run --listen nowhere".into(), "--listen"),
        ("cloud", "run --kubeconfig missing".into(), "--kubeconfig missing"),
        ("cloud", "run".into(), "give --kubeconfig"),
        ("cloud", "token create".into(), "--node"),
        ("cloud", format!("token create --node {}", "a".repeat(254)), "at most 253 characters"),
    ];
    for (name, arguments, part) in cases {
        let output = run_in(home.path(), name, &arguments).await;
        assert_one_line(&output, part);
        assert!(!output.stderr.contains(&token));
    }
}

#[tokio::test]
async fn a_token_beside_a_token_file_is_refused() {
    let (home, token) = (tempfile::tempdir().unwrap(), any_token());
    let file = home.path().join("token");
    std::fs::write(&file, &token).unwrap();
    let mut both = Setup::new("a", &token, home.path().into()).with_flags(&["--token-file", file.to_str().unwrap()]);
    both.environment = vec![("HOLDFAST_TOKEN_FILE".into(), "missing".into())];
    assert_one_line(&run(both.command(free_address())).await, "not both");
}

#[tokio::test]
async fn a_typographic_dash_in_a_pin_is_named() {
    let home = tempfile::tempdir().unwrap();
    let pins = ["--pin", "cm one", "--pin", "pods \u{2013}A"];
    let mistyped = Setup::new("a", &any_token(), home.path().into()).with_flags(&pins);
    assert_one_line(&run(mistyped.command(free_address())).await, "typographic dash");
}

#[tokio::test]
async fn each_bad_flag_for_a_new_token_is_refused_with_its_reason() {
    let home = tempfile::tempdir().unwrap();
    for (flags, why) in [
        ("--cloud wss://a;b:1", "must look like"),
        ("--label a=b", "needs --kubelet"),
        ("--kubelet --label a=$b", "KEY=VALUE"),
        ("--kubelet --label node-role.kubernetes.io/edge=", "kubectl label"),
        ("--prefix a --uses 1", "cannot be used with"),
    ] {
        let arguments = format!("token create --node a --print-join-command {flags}");
        assert!(run_in(home.path(), "cloud", &arguments).await.stderr.contains(why), "{flags}");
    }
}

#[tokio::test]
async fn a_hub_without_a_port_is_dialled_at_443_and_the_error_says_so() {
    let home = tempfile::tempdir().unwrap();
    let token = any_token();
    let host = format!("127.{}.{}.1", fastrand::u8(1..255), fastrand::u8(..));
    let mut edge = command(program("holdfast-edge"), home.path());
    edge.args(["run", "--cloud", &format!("wss://{host}"), "--node-name=a", "--token", &token, "--listen=127.0.0.1:0"]);
    let edge = Process::spawn(edge.arg("--data-dir").arg(home.path().join("data")), home.path().join("holdfast.log"));
    until("it has tried", async || edge.log().contains(&format!("wss://{host}:443"))).await;
    assert!(edge.log().contains(&format!("the chart serves 10000: try wss://{host}:10000")), "{}", edge.log());
}

#[tokio::test]
async fn the_kubelets_configuration_has_the_taint_unless_a_flag_says_otherwise() {
    let home = tempfile::tempdir().unwrap();
    let config = async |flags: &[&str]| {
        let mut print = command(program("holdfast-edge"), home.path());
        print.args(["kubelet-config", "--tls-listen=169.254.20.1:10443", "--node-name=shop"]).args(flags);
        serde_json::from_str::<Value>(&run(print).await.success()).unwrap()
    };
    let usual = config(&[]).await;
    assert_eq!(usual["registerWithTaints"], json!([{ "key": "holdfast.io/edge", "effect": "NoSchedule" }]));
    assert_eq!(usual["providerID"], Value::Null, "AWS's controller stops at one that it does not know");
    assert_eq!(config(&["--no-taint"]).await["registerWithTaints"], json!([]));
}

#[test]
fn no_unit_names_its_credentials_by_the_specifier() {
    // systemd has had CREDENTIALS_DIRECTORY since 247, and the specifier only since 251.
    for path in ["docs/guides/by-hand.md", "deploy/systemd/holdfast-edge.service"] {
        assert!(!std::fs::read_to_string(repository().join(path)).unwrap().contains("%d"), "{path}");
    }
}
