//! The folder of snapshots.

use std::collections::HashSet;
use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use tempfile::tempdir;
use warmlane_core::Target;
use warmlane_replica::{FormatError, StateDir, StateError};

use crate::formats::{FROM_THE_FUTURE, SNAPSHOT, snapshot};

#[test]
fn a_saved_snapshot_is_loaded_from_a_folder_that_was_made_for_it() {
    let root = tempdir().unwrap();
    let (state, mut snapshot) = (StateDir::new(root.path().join("a/b")), snapshot());
    assert!(state.load(&snapshot.target).unwrap().is_none());
    state.save(&snapshot).unwrap();
    assert!(
        root.path().join("a/b/gpu_0-1-ffa6e91bbe09656f.index").is_file(),
        "its name is part of the format"
    );

    fs::remove_dir_all(root.path().join("a")).unwrap();
    snapshot.seq += 1;
    state.save(&snapshot).unwrap();
    assert_eq!(state.load(&snapshot.target).unwrap(), Some(snapshot));
}

#[test]
fn any_worker_name_gets_its_own_file_inside_the_folder() {
    let root = tempdir().unwrap();
    let state = StateDir::new(root.path());
    let long = "é".repeat(400);
    let names = ["../x", "/x", "..", "", "a:1", "a_1", "A:1", "nul\0", &long, &format!("{long}2")];
    let mut files = HashSet::new();
    for (name, dp_rank) in names.into_iter().flat_map(|name| [(name, 0), (name, 1)]) {
        let mut snapshot = snapshot();
        snapshot.target = Target::new(name, dp_rank);
        state.save(&snapshot).unwrap();
        let file = state.file(&snapshot.target);
        assert_eq!(file.parent(), Some(root.path()));
        assert!(files.insert(file.to_str().unwrap().to_lowercase()));
        assert_eq!(state.load(&snapshot.target).unwrap(), Some(snapshot));
    }
}

#[test]
fn a_damaged_or_misplaced_file_is_named_with_its_fault() {
    let root = tempdir().unwrap();
    let (state, target) = (StateDir::new(root.path()), Target::new("other", 0));
    let file = state.file(&target);
    let complaint = || state.load(&target).unwrap_err().to_string();
    for (bytes, fault) in [
        (&SNAPSHOT[..100], "it is truncated, at 100 bytes"),
        (b"", "it is truncated, at 0 bytes"),
        (SNAPSHOT, r#"it is malformed: it is the index of "gpu-0", rank 1"#),
    ] {
        fs::write(&file, bytes).unwrap();
        assert_eq!(complaint(), format!("cannot use {}: {fault}", file.display()));
    }
    fs::remove_file(&file).unwrap();
    fs::create_dir(&file).unwrap();
    assert!(complaint().ends_with("it is not a regular file"));
}

#[test]
fn a_newer_file_is_set_aside_and_not_overwritten() {
    let root = tempdir().unwrap();
    let (state, snapshot) = (StateDir::new(root.path()), snapshot());
    let file = state.file(&snapshot.target);
    fs::write(&file, FROM_THE_FUTURE).unwrap();
    let error = state.load(&snapshot.target).unwrap_err();
    assert!(matches!(error, StateError::Format(_, FormatError::Newer(60_000))));

    state.save(&snapshot).unwrap();
    state.save(&snapshot).unwrap();
    assert_eq!(fs::read(file.with_extension("index.format-60000")).unwrap(), FROM_THE_FUTURE);
    assert_eq!(fs::read(file).unwrap(), SNAPSHOT);
}

#[test]
fn a_second_router_reads_the_folder_and_writes_once_the_first_is_gone() {
    let root = tempdir().unwrap();
    let ([first, second], snapshot) = ([(); 2].map(|()| StateDir::new(root.path())), snapshot());
    first.save(&snapshot).unwrap();
    assert!(matches!(second.save(&snapshot), Err(StateError::Taken(_))));
    assert!(second.load(&snapshot.target).unwrap().is_some());
    drop(first);
    second.save(&snapshot).unwrap();
}

#[test]
fn a_failed_write_says_where_and_leaves_the_old_file() {
    let root = tempdir().unwrap();
    let (state, mut snapshot) = (StateDir::new(root.path()), snapshot());
    state.save(&snapshot).unwrap();
    fs::create_dir(root.path().join("warmlane.partial")).unwrap();
    snapshot.seq += 1;
    assert!(matches!(state.save(&snapshot), Err(StateError::Write(..))));
    let file = state.file(&snapshot.target);
    assert_eq!(fs::read(&file).unwrap(), SNAPSHOT);

    let complaint = StateDir::new(&file).claim().unwrap_err().to_string();
    assert!(complaint.starts_with(&format!("cannot write {}", file.display())), "{complaint}");
}

#[test]
fn only_old_snapshots_of_absent_ranks_are_pruned() {
    let root = tempdir().unwrap();
    let (state, day) = (StateDir::new(root.path()), Duration::from_secs(86_400));
    let cases = [
        ("gone", SNAPSHOT, 2, false),
        ("lately-gone", SNAPSHOT, 0, true),
        ("idle", SNAPSHOT, 2, true),
        ("newer", FROM_THE_FUTURE, 2, true),
        ("not-ours", b"notes", 2, true),
    ];
    let file = |name: &str| state.file(&Target::new(name, 0));
    for (name, bytes, days, _) in cases {
        fs::write(file(name), bytes).unwrap();
        File::open(file(name)).unwrap().set_modified(SystemTime::now() - day * days).unwrap();
    }
    state.prune(&[Target::new("idle", 0)], day).unwrap();
    for (name, _, _, stays) in cases {
        assert_eq!(file(name).exists(), stays, "{name}");
    }
}
