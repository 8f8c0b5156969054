//! Flags and variables as people write them.

use holdfast_tests::cloud::Cloud;
use holdfast_tests::edge::Setup;
use holdfast_tests::process::{Process, command, program, run};
use holdfast_tests::{World, repository, until};

use crate::programs::assert_one_line;

/// Every variable that the manual has, with a value that is blank.
fn blank_variables() -> Vec<(String, String)> {
    let manual = std::fs::read_to_string(repository().join("docs/reference/configuration.md")).unwrap();
    let names = manual.split('`').filter(|word| word.starts_with("HOLDFAST_"));
    names.zip(["", " ", "\r"].into_iter().cycle()).map(|(name, blank)| (name.into(), blank.into())).collect()
}

/// Gives the path of a file that has the token in its place.
fn move_token_to_file(setup: &mut Setup) -> String {
    std::fs::write(setup.home.join("token"), setup.token.take().unwrap()).unwrap();
    setup.home.join("token").display().to_string()
}

#[tokio::test]
async fn a_blank_variable_is_not_set_and_a_flag_wins() {
    let world = World::start().await;
    let mut cloud = world.cluster.command(program("holdfast-cloud"));
    cloud.envs(blank_variables());
    Cloud::spawn_as(cloud, &world.cluster, &world.admin.base, &[]).await.ready().await;
    let edge = world.connect(Setup { environment: blank_variables(), ..world.setup("blank").await }).await;
    let mut status = command(program("holdfast-edge"), &edge.setup.home);
    status.envs(blank_variables()).args(["status", "--listen", &format!("localhost:{}", edge.setup.listen.port())]);
    assert!(run(status).await.success().contains("up since"));

    let mut setup = world.setup("file").await;
    let file = move_token_to_file(&mut setup);
    setup.environment = vec![("HOLDFAST_TOKEN".into(), "an old one".into())];
    let edge = world.connect(setup.with_flags(&["--token-file", &file, "--pin", "; cm -A;; cm;"])).await;
    until("both pins are followed", async || edge.process.log().matches("a pin is followed").count() == 2).await;

    let mut setup = world.setup("text").await;
    setup.environment = vec![("HOLDFAST_TOKEN_FILE".into(), "missing".into())];
    let both = setup.clone().with_flags(&["--token-file", &file]);
    assert_one_line(&run(both.command(world.cloud.address)).await, "not both");
    world.connect(setup).await;
}

#[tokio::test]
async fn the_token_can_be_a_credential_of_the_unit() {
    let world = World::start().await;
    let mut setup = world.setup("a").await;
    move_token_to_file(&mut setup);
    setup.environment = vec![("CREDENTIALS_DIRECTORY".into(), setup.home.display().to_string())];
    world.connect(setup).await;
    // systemd has had that variable since 247, and the specifier only since 251.
    for path in ["docs/guides/by-hand.md", "deploy/systemd/holdfast-edge.service"] {
        assert!(!std::fs::read_to_string(repository().join(path)).unwrap().contains("%d"), "{path}");
    }
}

#[tokio::test]
async fn a_hub_without_a_port_is_dialled_at_443_and_the_error_says_so() {
    let home = tempfile::tempdir().unwrap();
    let token = holdfast_proto::token::JoinToken::generate(b"a CA").unwrap().reveal();
    let host = format!("127.{}.{}.1", fastrand::u8(1..255), fastrand::u8(..));
    let mut edge = command(program("holdfast-edge"), home.path());
    edge.args(["run", "--cloud", &format!("wss://{host}"), "--node-name=a", "--token", &token, "--listen=127.0.0.1:0"]);
    let edge = Process::spawn(edge.arg("--data-dir").arg(home.path().join("data")), home.path().join("holdfast.log"));
    until("it has tried", async || edge.log().contains(&format!("wss://{host}:443"))).await;
    assert!(edge.log().contains(&format!("the chart serves 10000: try wss://{host}:10000")), "{}", edge.log());
}
