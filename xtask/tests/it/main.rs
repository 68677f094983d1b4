//! Each check passes on a small sound project, and fails once that project has a fault.

mod layers;
mod links;
mod lint;
mod project;
mod tasks;
