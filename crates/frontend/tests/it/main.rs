//! The routes of both ports, over scripted engines.

mod access;
mod admin;
mod memory;
mod requests;
mod routes;
mod stored;
mod support;
