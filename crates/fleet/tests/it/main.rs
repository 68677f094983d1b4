//! The rules of health and of a worker's description. Diagnosis is tested through the whole router.

mod health;
mod spec;
