//! Changes to a sample crate, as the toolchain's own rustdoc describes them.

use std::fs;
use std::process::Command;

use super::super::RUSTDOC_FLAGS;
use super::Surface;
use crate::process;

const SAMPLE: &str = "
    pub use private::*;
    pub use std::time::Duration;
    mod private {
        #[derive(Clone)]
        pub struct Pool { pub size: u32, hidden: u8 }
        impl Pool {
            pub const fn new(size: u32) -> Self { todo!() }
            pub fn find(pool: &Pool, by: impl Fn(&Pool)) {}
            fn inner(size: u32) {}
        }
        impl Iterator for Pool { type Item = u32; fn next(&mut self) -> Option<u32> { None } }
        pub struct Point { pub x: u8 }
        pub enum Event { Stored { blocks: Vec<u32> }, Removed(u32) }
        #[non_exhaustive]
        pub enum State { Up }
        pub trait Policy { fn cost(&self, pool: &Pool) -> u32; fn name(&self) {} }
        pub const LIMIT: u32 = 1;
    }";

fn surface(source: &str) -> Surface {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("a.rs"), source).unwrap();
    let mut rustdoc = Command::new("rustdoc");
    rustdoc.args(RUSTDOC_FLAGS.split_whitespace()).args(["--edition=2024", "-o"]);
    rustdoc.arg(folder.path()).arg(folder.path().join("a.rs"));
    process::run(rustdoc.env("RUSTC_BOOTSTRAP", "1")).unwrap();
    let json = fs::read(folder.path().join("a.json")).unwrap();
    Surface::of(&serde_json::from_slice(&json).unwrap()).unwrap()
}

fn breaks_after(replacements: &[(&str, &str)]) -> Vec<String> {
    let mut source = SAMPLE.to_owned();
    for (old, new) in replacements {
        assert!(source.contains(old), "{old}");
        source = source.replace(old, new);
    }
    surface(SAMPLE).broken_by(&surface(&source))
}

#[test]
fn additions_and_other_spellings_break_nothing() {
    let breaks = breaks_after(&[
        ("private", "moved"),
        ("(size: u32) -> Self", "(count: u32) -> Pool"),
        ("&Pool", "&crate::Pool"),
        ("hidden: u8", "pub more: u8, hidden: u16"),
        ("fn inner(size: u32)", "pub fn added()"),
        ("Clone", "Clone, Debug"),
        ("{ Up }", "{ Up, Down }"),
        ("-> u32;", "-> u32 { 0 } fn added(&self) {}"),
    ]);
    assert_eq!(breaks, [""; 0]);
}

#[test]
fn each_public_item_whose_type_changes_is_named() {
    let expected = [
        "changed: a::Event::Removed::0",
        "changed: a::Event::Stored::blocks",
        "changed: a::LIMIT",
        "changed: a::Policy::cost",
        "changed: a::Pool: impl Iterator for Self",
        "changed: a::Pool::new",
        "changed: a::Pool::size",
    ];
    assert_eq!(breaks_after(&[("u32", "u64")]), expected);
}

#[test]
fn each_item_and_property_that_goes_is_named() {
    let breaks = breaks_after(&[
        ("pub use std::time::Duration;", ""),
        ("pub fn find", "fn find"),
        ("const fn", "fn"),
        ("#[derive(Clone)]", ""),
        ("hidden: u8", "hidden: *const u8"),
        ("pub x: u8", "pub x: u8, hidden: u8"),
        ("pub enum Event", "#[non_exhaustive] pub enum Event"),
        ("fn name(&self) {}", "fn name(&self) {} fn generic<T>(&self) {}"),
    ]);
    let expected = [
        "gone: a::Duration",
        "gone: a::Event is exhaustive",
        "gone: a::Point is exhaustive",
        "gone: a::Policy is usable as dyn",
        "gone: a::Pool: impl Clone for Self",
        "gone: a::Pool: impl Send for Self",
        "gone: a::Pool: impl Sync for Self",
        "gone: a::Pool::find",
        "gone: a::Pool::new is const",
    ];
    assert_eq!(breaks, expected);
}

#[test]
fn an_addition_that_users_would_have_to_follow_is_a_break() {
    let breaks = breaks_after(&[
        ("pub x: u8", "pub x: u8, pub y: u8"),
        ("Removed(u32)", "Removed(u32, u8), Cleared"),
        ("trait Policy", "trait Policy: Sync"),
        ("fn name(&self) {}", "fn name(&self); fn added(&self);"),
        ("impl Fn(&Pool)", "impl Fn(&Pool) + Send"),
    ]);
    let expected = [
        "changed: a::Event is exhaustive",
        "changed: a::Event::Removed is exhaustive",
        "changed: a::Point is exhaustive",
        "changed: a::Policy",
        "changed: a::Pool::find",
        "newly required: a::Policy::added",
        "newly required: a::Policy::name",
    ];
    assert_eq!(breaks, expected);
}
