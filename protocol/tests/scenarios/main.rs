//! Plays each `.txt` file of this folder on three replicas of one virtual host's machine.
//!
//! A line at the margin is a step, the indented lines under it are what has to come of it, and `#` begins a comment.
//! The steps are listed in `steps.rs`. With `REWRITE=1` the files are given the results that are found.

mod cluster;
mod steps;

use std::fs;
use std::path::Path;

/// Returns the scenario with the results that its steps really have.
fn play(scenario: &str) -> String {
    let (mut cluster, mut played) = (cluster::Cluster::new(), String::new());
    for line in scenario.lines().filter(|line| !line.starts_with(' ')) {
        played += &format!("{line}\n");
        if !line.is_empty() && !line.starts_with('#') {
            played.extend(steps::run(&mut cluster, line).iter().map(|result| format!("    {result}\n")));
        }
    }
    played
}

#[test]
fn every_scenario_has_the_results_that_it_states() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/scenarios");
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let (mut count, mut failures) = (0, String::new());
    for path in paths.filter(|path| path.extension().is_some_and(|it| it == "txt")) {
        println!("playing {}", path.display());
        let stated = fs::read_to_string(&path).unwrap();
        let found = play(&stated);
        let lines = |text: &str| Vec::from_iter(text.lines().chain(["(the end)"]).map(String::from));
        let difference = lines(&stated).into_iter().zip(lines(&found)).zip(1..).find(|((it, other), _)| it != other);
        if std::env::var_os("REWRITE").is_some() {
            fs::write(&path, found).unwrap();
        } else if let Some(((stated, found), line)) = difference {
            failures += &format!("{}:{line}\n  stated: {stated}\n  found:  {found}\n", path.display());
        }
        count += 1;
    }
    assert!(count >= 5 && failures.is_empty(), "of {count} scenarios, these differ:\n{failures}");
}
