//! The routers that are to be measured.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use warmlane_rig::Binary;

pub(crate) const WARMLANE: &str = "warmlane";
pub(crate) const NGINX: &str = "nginx";
pub(crate) const SMG: &str = "smg";

#[derive(Clone)]
pub(crate) enum Kind {
    Warmlane {
        binary: Binary,
        follows_events: bool,
    },
    Nginx(PathBuf),
    Smg(PathBuf),
    VllmRouter(PathBuf),
    Envoy(PathBuf),
    /// Envoy, with Warmlane as its endpoint picker. The two are measured together.
    Picker {
        envoy: PathBuf,
        binary: Binary,
    },
}

#[derive(Clone)]
pub(crate) struct Entry {
    pub(crate) name: String,
    pub(crate) kind: Kind,
}

pub(crate) struct Lineup {
    binary: Binary,
    pub(crate) entries: Vec<Entry>,
}

impl Lineup {
    pub(crate) fn new(binary: &Binary) -> Self {
        let mut lineup = Self { binary: binary.clone(), entries: Vec::new() };
        for (name, follows_events) in [(WARMLANE, true), ("no-events", false)] {
            lineup.push(name, Kind::Warmlane { binary: binary.clone(), follows_events });
        }
        lineup
    }

    /// A name that is no peer's is taken for a build of Warmlane.
    pub(crate) fn add(&mut self, name: &str, program: &str) {
        let kind = match name {
            NGINX => Kind::Nginx(program.into()),
            SMG => Kind::Smg(program.into()),
            "vllm-router" => Kind::VllmRouter(program.into()),
            "envoy" => Kind::Envoy(program.into()),
            _ => Kind::Warmlane { binary: Binary::at(program.into()), follows_events: true },
        };
        self.push(name, kind);
        if name == "envoy" {
            let binary = self.binary.clone();
            self.push("envoy+picker", Kind::Picker { envoy: program.into(), binary });
        }
    }

    /// Keeps the entries whose names are in a list with commas.
    pub(crate) fn keep_only(&mut self, names: &str) -> Result<()> {
        for name in names.split(',') {
            ensure!(self.entries.iter().any(|one| one.name == name), "no router is called {name}");
        }
        self.entries.retain(|one| names.split(',').any(|name| name == one.name));
        Ok(())
    }

    fn push(&mut self, name: &str, kind: Kind) {
        self.entries.push(Entry { name: name.to_owned(), kind });
    }
}
