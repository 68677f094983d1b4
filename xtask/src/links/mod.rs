//! Checks the links of every Markdown file.

mod page;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use self::page::Page;
use crate::none_of;
use crate::workspace::Workspace;

pub(crate) fn check(workspace: &Workspace, online: bool) -> Result<()> {
    let root = workspace.root().canonicalize()?;
    let mut pages = BTreeMap::new();
    for path in workspace.files("md")? {
        let text = fs::read_to_string(&path).with_context(|| path.display().to_string())?;
        pages.insert(path.canonicalize()?, Page::parse(&text));
    }

    let (mut problems, mut checked, mut unchecked) = (Vec::new(), 0, 0);
    let mut visited = BTreeMap::new();
    for (path, page) in &pages {
        let file = path.strip_prefix(&root).unwrap_or(path).display();
        for (line, label) in &page.undefined {
            problems.push(format!("{file}:{line}: [{label}] is not defined"));
        }
        for (line, link) in &page.links {
            let problem = match scheme(link) {
                None => check_local(link, path, &root, &pages).err().map(|why| why.to_string()),
                Some("http" | "https") if online => visited
                    .entry(link.split('#').next())
                    .or_insert_with(|| check_web(link).err().map(|why| format!("{why:#}")))
                    .clone(),
                Some(_) => {
                    unchecked += 1;
                    continue;
                }
            };
            checked += 1;
            problems.extend(problem.map(|why| format!("{file}:{line}: {link}: {why}")));
        }
    }
    eprintln!(
        "links in {} files: {checked} checked, {unchecked} external not checked",
        pages.len()
    );
    none_of("broken links", problems)
}

fn scheme(link: &str) -> Option<&str> {
    let (scheme, _) = link.split_once(':')?;
    scheme.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '+').then_some(scheme)
}

fn check_local(
    link: &str,
    from: &Path,
    root: &Path,
    pages: &BTreeMap<PathBuf, Page>,
) -> Result<()> {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let file = percent_decode(file.split('?').next().unwrap_or(file));
    let target = match file.strip_prefix('/') {
        _ if file.is_empty() => from.to_owned(),
        Some(from_root) => root.join(from_root),
        None => from.with_file_name(&file),
    };
    let target = target.canonicalize().context("no such file")?;
    ensure!(target.starts_with(root), "outside the repository");
    if anchor.is_empty() {
        return Ok(());
    }
    let found = match pages.get(&target).or_else(|| pages.get(&target.join("README.md"))) {
        Some(page) => page.anchors.contains(&percent_decode(anchor)),
        None => names_lines(anchor, &fs::read_to_string(target).unwrap_or_default()),
    };
    ensure!(found, "no such anchor");
    Ok(())
}

/// Whether `anchor` is `L3` or `L3-L5`, and `text` is that long.
fn names_lines(anchor: &str, text: &str) -> bool {
    let lines = 1..=text.lines().count();
    let line = |part: &str| part.strip_prefix('L')?.parse().ok();
    anchor.split('-').all(|part| line(part).is_some_and(|line| lines.contains(&line)))
}

fn percent_decode(text: &str) -> String {
    let mut pieces = text.split('%');
    let mut bytes = Vec::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        match piece.get(..2).and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
            Some(byte) => bytes.extend([byte].into_iter().chain(piece[2..].bytes())),
            None => bytes.extend([b'%'].into_iter().chain(piece.bytes())),
        }
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// A link is good if the end of its redirects is. curl spares xtask a TLS stack.
fn check_web(url: &str) -> Result<()> {
    let output = Command::new("curl")
        .args(["--silent", "--show-error", "--globoff", "--proto", "=http,https"])
        .args(["--location", "--max-redirs", "10", "--max-time", "30", "--output", "/dev/null"])
        .args(["--write-out", "%{http_code} at %{url_effective}", "--url", url])
        .output()
        .context("cannot start curl")?;
    if !output.status.success() {
        bail!("{}", String::from_utf8_lossy(&output.stderr).trim());
    }
    ensure!(output.stdout.starts_with(b"2"), "status {}", String::from_utf8_lossy(&output.stdout));
    Ok(())
}
