//! Holds the workspace to its architecture.

mod graph;
mod rules;

use std::fs;

use anyhow::Result;

use self::graph::{Graph, Package};
use self::rules::{KNOWS_NOTHING_OF, LAYERS, ONLY_IN, SAME_LAYER, TOP_LEVEL};
use crate::none_of;
use crate::workspace::Workspace;

pub(crate) fn check(workspace: &Workspace) -> Result<()> {
    let metadata = workspace.metadata(&["--all-features", "--filter-platform", "host-tuple"])?;
    let graph = Graph::new(&metadata);
    let mut problems = Vec::new();
    for member in graph.members() {
        problems.extend(misnamed(member));
        problems.extend(graph.direct(member).filter_map(|dependency| bad_edge(member, dependency)));
        problems.extend(forbidden_knowledge(&graph, member));
    }
    for entry in fs::read_dir(workspace.root())? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if !name.starts_with('.') && !TOP_LEVEL.contains(&name.as_str()) {
            problems.push(format!("{name} does not belong at the top level"));
        }
    }
    none_of("the rules in xtask/src/layers/rules.rs are broken", problems)
}

fn layer(name: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&name))
}

fn misnamed(member: &Package<'_>) -> Option<String> {
    let expected = match member.name {
        name if layer(name).is_none() => return Some(format!("{name} is in no layer")),
        "cli" => "warmlane".to_owned(),
        "xtask" => "xtask".to_owned(),
        name => format!("warmlane-{name}"),
    };
    (member.package_name != expected)
        .then(|| format!("the package in {} should be named {expected}", member.name))
}

fn bad_edge(member: &Package<'_>, dependency: &Package<'_>) -> Option<String> {
    let (from, to) = (member.name, dependency.name);
    if dependency.is_member {
        let allowed = layer(to)? < layer(from)? || SAME_LAYER.contains(&(from, to));
        return (!allowed)
            .then(|| format!("{from} depends on {to}, which is not in a lower layer"));
    }
    let (_, users) = ONLY_IN.iter().find(|(package, _)| *package == to)?;
    (!users.contains(&from))
        .then(|| format!("{from} depends on {to}, which is only for {}", users.join(", ")))
}

fn forbidden_knowledge<'a>(graph: &Graph<'a>, member: &Package<'a>) -> Vec<String> {
    let Some((name, topics)) = KNOWS_NOTHING_OF.iter().find(|(name, _)| *name == member.name)
    else {
        return Vec::new();
    };
    let problem = |(dependency, way): (&str, String)| {
        let (topic, _) = topics.iter().find(|(_, packages)| packages.contains(&dependency))?;
        Some(format!("{name} must know nothing of {topic}: {way}"))
    };
    graph.reach(member).into_iter().filter_map(problem).collect()
}
