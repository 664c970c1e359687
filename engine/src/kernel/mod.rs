//! `--link kernel`: the host's own addresses and routes, and the kernel's sockets.

pub(crate) mod host;
mod kind;
pub(crate) mod neighbours;
mod tcp;

pub(crate) use kind::Kind;
