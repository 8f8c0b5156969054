//! The programs as processes: flags, exits, files, and the demo.

use std::os::unix::fs::PermissionsExt;

use holdfast_tests::World;
use holdfast_tests::process::{free_address, program, run};

use crate::common::assert_one_line;

#[tokio::test]
async fn mistakes_beside_a_running_hub_end_the_process_with_one_clear_line() {
    let world = World::start().await;
    let (edge, taken) = (world.edge("a").await, world.cloud.address.to_string());
    let kubeconfig = world.cluster.kubeconfig.display();
    let start = format!("run --cloud wss://{taken} --data-dir new --listen {} --node-name", free_address());
    let token = edge.setup.token.as_ref().unwrap();
    let cases = [
        ("edge", format!("{start} b --token {token}"), "refused the join"),
        ("cloud", format!("run --kubeconfig {kubeconfig} --listen {taken}"), "in use"),
    ];
    for (name, arguments, part) in cases {
        let mut command = world.cluster.command(program(&format!("holdfast-{name}")));
        command.args(arguments.split(' '));
        let output = run(command).await;
        assert_one_line(&output, part);
        assert!(!output.stderr.contains(token));
    }
    assert!(token.starts_with(|c: char| c.is_ascii_alphabetic()) && !token.contains(char::is_whitespace));
    assert_eq!(edge.setup.data.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    assert!(edge.setup.data.join("edge.db").is_file());
}

#[tokio::test]
async fn the_demo_tells_its_story_and_cleans_up() {
    let scratch = tempfile::tempdir().unwrap();
    let listen = free_address();
    let mut demo = std::process::Command::new(env!("CARGO_BIN_EXE_demo"));
    demo.env("TMPDIR", scratch.path()).env("HOLDFAST_LISTEN", listen.to_string()).stdin(std::process::Stdio::null());
    // Whatever must be fetched or built first does not count towards the demo's time.
    program("holdfast-edge");
    for name in ["etcd", "kube-apiserver", "helm"] {
        holdfast_tests::tools::tool(name).await;
    }
    let story = run(demo).await.success();
    for line in
        ["200 menu, prices", "Warning", "503", "DELETED menu", "MODIFIED prices", "ADDED offers", "200 offers, prices"]
    {
        assert!(story.contains(line), "{line}: {story}");
    }
    assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
    assert!(std::net::TcpStream::connect(listen).is_err());
}
