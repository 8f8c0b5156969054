//! The manual and `--help` say what the code does.

use std::collections::BTreeSet;
use std::process::Command;

use clap::CommandFactory;
use holdfast_tests::process::{program, run};
use holdfast_tests::repository;
use serde_json::Value;

fn read(path: &str) -> String {
    std::fs::read_to_string(repository().join(path)).unwrap()
}

/// The first `width` cells of each row under a heading of the configuration page.
fn rows(heading: &str, width: usize) -> BTreeSet<Vec<String>> {
    let page = read("docs/reference/configuration.md");
    let section = page.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    let cells = |line: &str| line.split('|').skip(1).take(width).map(|cell| cell.trim().replace('`', "")).collect();
    section.lines().filter(|line| line.starts_with("| `")).map(cells).collect()
}

fn flags(command: &clap::Command, found: &mut BTreeSet<Vec<String>>) {
    for flag in command.get_arguments().filter(|argument| !argument.is_positional()) {
        let variable = flag.get_env().unwrap_or_else(|| panic!("{flag} has no variable")).display();
        let default = flag.get_default_values().first().map(|value| value.display().to_string());
        found.insert(vec![
            format!("--{}", flag.get_long().unwrap()),
            variable.to_string(),
            default.unwrap_or_default(),
        ]);
    }
    command.get_subcommands().for_each(|command| flags(command, found));
}

#[test]
fn every_flag_is_documented_with_its_variable_and_default() {
    for command in [holdfast_edge::cli::Cli::command(), holdfast_cloud::cli::Cli::command()] {
        let mut found = BTreeSet::new();
        flags(&command, &mut found);
        assert_eq!(rows(command.get_name(), 3), found);
    }
}

#[test]
fn every_chart_value_is_documented_with_its_default() {
    let schema: Value = serde_json::from_str(&read("deploy/helm/holdfast/values.schema.json")).unwrap();
    let values: Value = serde_saphyr::from_str(&read("deploy/helm/holdfast/values.yaml")).unwrap();
    let mut found = BTreeSet::new();
    for (name, property) in schema["properties"].as_object().unwrap().iter().filter(|(name, _)| *name != "global") {
        let property = property["$ref"].as_str().map_or(property, |path| schema.pointer(&path[1..]).unwrap());
        let leaves = match property["properties"].as_object() {
            Some(members) => members.keys().map(|key| (format!("{name}.{key}"), &values[name][key])).collect(),
            None => vec![(name.clone(), &values[name])],
        };
        for (path, value) in leaves {
            assert!(!value.is_null(), "{path} is not in values.yaml");
            let text = value.as_str().map_or(value.to_string(), String::from);
            found.insert(vec![path, if text.len() > 30 { "see right".into() } else { text }]);
        }
    }
    assert_eq!(rows("The chart", 2), found);
}

#[tokio::test]
async fn each_program_has_examples_a_version_and_completions() {
    for name in ["holdfast-edge", "holdfast-cloud"] {
        let cases =
            [("--help", "Examples:"), ("--version", env!("CARGO_PKG_VERSION")), ("completions bash", "--log-format")];
        for (arguments, part) in cases {
            let mut command = Command::new(program(name));
            command.args(arguments.split(' '));
            assert!(run(command).await.success().contains(part));
        }
    }
}

/// The anchors of a page's headings, as GitHub makes them.
fn anchors(page: &str) -> BTreeSet<String> {
    let is_kept = |c: &char| c.is_alphanumeric() || " -_".contains(*c);
    let anchor = |heading: &str| heading.to_lowercase().chars().filter(is_kept).collect::<String>().replace(' ', "-");
    page.lines().filter(|line| line.starts_with('#')).map(|line| anchor(line.trim_start_matches(['#', ' ']))).collect()
}

#[test]
fn every_link_of_the_manual_leads_somewhere() {
    let folders = ["", "docs/guides", "docs/reference", "docs/design"].map(|folder| repository().join(folder));
    let files = folders.iter().flat_map(|folder| folder.read_dir().unwrap()).map(|entry| entry.unwrap().path());
    let mut broken = Vec::new();
    for page in files.filter(|path| path.extension().is_some_and(|it| it == "md")) {
        let text = std::fs::read_to_string(&page).unwrap();
        for link in text.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let is_found = |text: String| anchor.is_empty() || anchors(&text).contains(anchor);
            if !std::fs::read_to_string(target).is_ok_and(is_found) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}
