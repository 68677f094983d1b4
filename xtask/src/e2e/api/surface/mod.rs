//! All that a crate's users can rely on, read from rustdoc's JSON as a list of facts.
//!
//! A named type is known by the last part of its path, so moving it between private modules changes
//! nothing. Nor do the names of parameters and lifetimes, or writing `Self` for a type's name. The
//! comparison errs on the strict side: it also reports a parameter that has become generic, and an
//! item that is now re-exported from another crate.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::workspace::{items, text};

/// Traits that rustdoc lists, but that no stable program can name.
const UNSTABLE_TRAITS: [&str; 4] = ["Freeze", "StructuralPartialEq", "TrivialClone", "UnsafeUnpin"];

#[derive(Default)]
pub(super) struct Surface {
    /// Each public path, and each property of one, with its types. Null says only that it exists.
    facts: BTreeMap<String, Value>,
    /// Each trait's path, with the items that its implementations must write.
    required: BTreeMap<String, BTreeSet<String>>,
}

impl Surface {
    pub(super) fn of(krate: &Value) -> Result<Self> {
        let mut reader = Reader { krate, surface: Self::default() };
        let root = reader.item(&krate["root"]);
        reader.visit(root, text(&root["name"]), "");
        ensure!(reader.surface.len() > 1, "CANNOT RUN: rustdoc's JSON has an unknown format");
        Ok(reader.surface)
    }

    pub(super) fn len(&self) -> usize {
        self.facts.len()
    }

    /// How `later` would break a program that was written against this surface.
    pub(super) fn broken_by(&self, later: &Self) -> Vec<String> {
        let mut breaks = Vec::new();
        for (fact, types) in &self.facts {
            match later.facts.get(fact) {
                None => breaks.push(format!("gone: {fact}")),
                Some(now) if !types.is_null() && now != types => {
                    breaks.push(format!("changed: {fact}"));
                }
                Some(_) => {}
            }
        }
        for (path, before) in &self.required {
            for name in later.required.get(path).into_iter().flat_map(|now| now - before) {
                breaks.push(format!("newly required: {path}::{name}"));
            }
        }
        breaks
    }
}

/// Walks one crate's JSON, from which rustdoc has left out all that is private or hidden.
struct Reader<'a> {
    krate: &'a Value,
    surface: Surface,
}

impl<'a> Reader<'a> {
    /// The item with this id, or null if it is private or another crate's.
    fn item(&self, id: &Value) -> &'a Value {
        &self.krate["index"][id.to_string()]
    }

    fn note(&mut self, fact: String, types: &Value, owner: &str) {
        self.surface.facts.insert(fact, self.canonical(types, owner));
    }

    /// Records `item` as `path`, and all that is within it. `owner` is what `Self` means there.
    fn visit(&mut self, item: &'a Value, path: &str, owner: &'a str) {
        let Some((kind, inner)) = item["inner"].as_object().and_then(|inner| inner.iter().next())
        else {
            return self.note(path.to_owned(), &Value::Null, owner);
        };
        let is_type = matches!(kind.as_str(), "struct" | "enum" | "trait");
        let owner = if is_type { text(&item["name"]) } else { owner };
        let types = match kind.as_str() {
            "function" => {
                let (signature, header) = (&inner["sig"], &inner["header"]);
                let inputs = Vec::from_iter(items(&signature["inputs"]).iter().map(|one| &one[1]));
                json!([inputs, signature["output"], header["is_async"], header["is_unsafe"]])
            }
            "struct_field" => inner.clone(),
            _ => json!([inner["type"], inner["bounds"], inner["is_unsafe"]]),
        };
        self.note(path.to_owned(), &json!([kind, inner["generics"], types]), owner);
        for (property, holds) in [
            ("const", &inner["header"]["is_const"]),
            ("usable as dyn", &inner["is_dyn_compatible"]),
        ] {
            if holds == true {
                self.note(format!("{path} is {property}"), &Value::Null, owner);
            }
        }

        let members = Vec::from_iter(member_ids(inner).map(|id| self.item(id)));
        if kind == "trait" {
            let required = members.iter().filter(|member| has_no_default(member));
            let names = required.map(|member| text(&member["name"]).to_owned()).collect();
            self.surface.required.insert(path.to_owned(), names);
        } else if matches!(kind.as_str(), "struct" | "enum" | "variant") && is_exhaustive(item) {
            let names = BTreeSet::from_iter(members.iter().map(|member| text(&member["name"])));
            self.note(format!("{path} is exhaustive"), &json!(names), owner);
        }
        for member in members {
            self.visit_member(member, path, owner);
        }
        for id in items(&inner["impls"]).iter().chain(items(&inner["implementations"])) {
            self.visit_impl(&self.item(id)["inner"]["impl"], path, owner);
        }
    }

    fn visit_member(&mut self, member: &'a Value, parent: &str, owner: &'a str) {
        let import = &member["inner"]["use"];
        if import["is_glob"] == true {
            for id in member_ids(&self.item(&import["id"])["inner"]["module"]) {
                self.visit_member(self.item(id), parent, owner);
            }
        } else if let Some(name) = import["name"].as_str() {
            self.visit(self.item(&import["id"]), &format!("{parent}::{name}"), owner);
        } else if let Some(name) = member["name"].as_str() {
            self.visit(member, &format!("{parent}::{name}"), owner);
        }
    }

    /// Records an `impl` block of the type or the trait at `path`.
    fn visit_impl(&mut self, block: &'a Value, path: &str, owner: &'a str) {
        let members = Vec::from_iter(member_ids(block).map(|id| self.item(id)));
        if block["trait"].is_null() {
            for member in members {
                self.visit_member(member, path, owner);
            }
        } else if block["blanket_impl"].is_null()
            && block["is_negative"] == false
            && !UNSTABLE_TRAITS.contains(&self.name_of(&block["trait"]))
        {
            let [implemented, by] = ["trait", "for"].map(|key| self.canonical(&block[key], owner));
            let fact = format!("{path}: impl {implemented} for {by}").replace('"', "");
            let mut associated = BTreeMap::new();
            for member in members {
                if let Some(inner) = member["inner"].get("assoc_type") {
                    associated.insert(text(&member["name"]), &inner["type"]);
                }
            }
            self.note(fact, &json!(associated), owner);
        }
    }

    /// The name that a type or a trait was defined with.
    fn name_of<'b>(&'b self, mention: &'b Value) -> &'b str {
        let defined = items(&self.krate["paths"][mention["id"].to_string()]["path"]).last();
        text(defined.unwrap_or(&mention["path"]))
    }

    /// `value` without all that may differ between two spellings of one type.
    fn canonical(&self, value: &Value, owner: &str) -> Value {
        match value {
            Value::Object(fields) if fields.contains_key("id") => match self.name_of(value) {
                name if value["args"].is_null() && name == owner => json!("Self"),
                name if value["args"].is_null() => json!(name),
                name => json!([name, self.canonical(&value["args"], owner)]),
            },
            Value::Object(fields) if fields.contains_key("resolved_path") => {
                self.canonical(&value["resolved_path"], owner)
            }
            Value::Object(_) if value["generic"] == "Self" => json!("Self"),
            Value::Object(fields) => {
                // The name of an `impl Trait` parameter spells out its bounds as the source does.
                let is_synthetic = value["kind"]["type"]["is_synthetic"] == true;
                let kept = fields.iter().filter(|(key, _)| !(is_synthetic && *key == "name"));
                kept.map(|(key, field)| (key.clone(), self.canonical(field, owner))).collect()
            }
            Value::Array(values) => values.iter().map(|one| self.canonical(one, owner)).collect(),
            Value::String(name) if name.starts_with('\'') && name != "'static" => Value::Null,
            _ => value.clone(),
        }
    }
}

/// The ids of an item's items, variants or fields. A private field of a tuple has a null one.
fn member_ids(inner: &Value) -> impl Iterator<Item = &Value> {
    let shape = &inner["kind"];
    let fields = [&shape["tuple"], &shape["plain"]["fields"], &shape["struct"]["fields"]];
    [&inner["items"], &inner["variants"]].into_iter().chain(fields).flat_map(items)
}

/// Whether users can build or match a struct, an enum or a variant by naming all of its members.
fn is_exhaustive(item: &Value) -> bool {
    let shape = &item["inner"]["struct"]["kind"];
    !items(&item["attrs"]).contains(&json!("non_exhaustive"))
        && shape["plain"]["has_stripped_fields"] != true
        && !items(&shape["tuple"]).contains(&Value::Null)
}

fn has_no_default(trait_item: &Value) -> bool {
    let inner = &trait_item["inner"];
    inner["function"]["has_body"] != true
        && inner["assoc_const"]["value"].is_null()
        && inner["assoc_type"]["type"].is_null()
}
