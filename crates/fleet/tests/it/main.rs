//! The rules of health, diagnosis, the catalog and a worker's description, on a paused clock.

mod catalog;
mod diagnosis;
mod ejection;
mod health;
mod spec;
mod support;
