//! Flags and variables as people write them.

use holdfast_tests::cloud::Cloud;
use holdfast_tests::edge::Setup;
use holdfast_tests::process::{command, program, run};
use holdfast_tests::{World, repository, until};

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
async fn a_blank_variable_is_not_set() {
    let world = World::start().await;
    let mut cloud = world.cluster.command(program("holdfast-cloud"));
    cloud.envs(blank_variables());
    Cloud::spawn_as(cloud, &world.cluster, &world.admin.base, &[]).await.ready().await;
    let edge = world.connect(Setup { environment: blank_variables(), ..world.setup("blank").await }).await;
    let mut status = command(program("holdfast-edge"), &edge.setup.home);
    status.envs(blank_variables()).args(["status", "--listen", &format!("localhost:{}", edge.setup.listen.port())]);
    assert!(run(status).await.success().contains("up since"));
}

#[tokio::test]
async fn either_flag_for_the_token_wins_over_the_others_variable() {
    let world = World::start().await;
    let mut setup = world.setup("file").await;
    let file = move_token_to_file(&mut setup);
    setup.environment = vec![("HOLDFAST_TOKEN".into(), "an old one".into())];
    let edge = world.connect(setup.with_flags(&["--token-file", &file, "--pin", "; cm -A;; cm;"])).await;
    until("both pins are followed", async || edge.process.log().matches("a pin is followed").count() == 2).await;

    let mut setup = world.setup("text").await;
    setup.environment = vec![("HOLDFAST_TOKEN_FILE".into(), "missing".into())];
    world.connect(setup).await;
}

#[tokio::test]
async fn the_token_can_be_a_credential_of_the_unit() {
    let world = World::start().await;
    let mut setup = world.setup("a").await;
    move_token_to_file(&mut setup);
    setup.environment = vec![("CREDENTIALS_DIRECTORY".into(), setup.home.display().to_string())];
    world.connect(setup).await;
}
