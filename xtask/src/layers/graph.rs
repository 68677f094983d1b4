//! Who depends on whom, without dev-dependencies.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde_json::Value;

use crate::workspace::{folder_name, items, text};

pub(super) struct Package<'a> {
    /// A member's folder, or anyone else's package name.
    pub(super) name: &'a str,
    pub(super) package_name: &'a str,
    pub(super) is_member: bool,
    dependencies: Vec<&'a str>,
}

/// Packages by their id.
pub(super) struct Graph<'a>(BTreeMap<&'a str, Package<'a>>);

impl<'a> Graph<'a> {
    pub(super) fn new(metadata: &'a Value) -> Self {
        let mut packages = BTreeMap::new();
        for package in items(&metadata["packages"]) {
            let is_member = items(&metadata["workspace_members"]).contains(&package["id"]);
            let package_name = text(&package["name"]);
            let name = if is_member { folder_name(package) } else { package_name };
            let node = Package { name, package_name, is_member, dependencies: Vec::new() };
            packages.insert(text(&package["id"]), node);
        }
        for node in items(&metadata["resolve"]["nodes"]) {
            let ships =
                |edge: &&Value| items(&edge["dep_kinds"]).iter().any(|of| of["kind"] != "dev");
            if let Some(package) = packages.get_mut(text(&node["id"])) {
                let edges = items(&node["deps"]).iter().filter(ships);
                package.dependencies.extend(edges.map(|edge| text(&edge["pkg"])));
            }
        }
        Self(packages)
    }

    pub(super) fn members(&self) -> impl Iterator<Item = &Package<'a>> {
        self.0.values().filter(|package| package.is_member)
    }

    pub(super) fn direct(&self, of: &Package<'a>) -> impl Iterator<Item = &Package<'a>> {
        of.dependencies.iter().filter_map(|id| self.0.get(id))
    }

    /// Each package that `of` brings in, with the shortest way there. What another member brings
    /// in is that member's business.
    pub(super) fn reach(&self, of: &Package<'a>) -> Vec<(&'a str, String)> {
        let (mut seen, mut reached) = (BTreeSet::new(), Vec::new());
        let mut queue = VecDeque::from([(of, of.name.to_owned())]);
        while let Some((package, way)) = queue.pop_front() {
            let new = package.dependencies.iter().filter(|id| seen.insert(**id));
            for dependency in new.filter_map(|id| self.0.get(id)) {
                let way = format!("{way} -> {}", dependency.name);
                reached.push((dependency.name, way.clone()));
                if !dependency.is_member {
                    queue.push_back((dependency, way));
                }
            }
        }
        reached
    }
}
