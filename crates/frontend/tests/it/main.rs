//! The routes of both ports, over scripted engines.

mod access;
mod admin;
mod cold_start;
mod cores;
mod memory;
mod requests;
mod routes;
mod stored;
mod support;
