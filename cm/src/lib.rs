//! The iWARP connection manager: what MPA's two startup frames settle, and an endpoint's life around them.
//!
//! An [`Endpoint`] is told of each [`Input`] and answers with [`Action`]s. It does no I/O and reads no clock.

#![forbid(unsafe_code)]

mod endpoint;
mod negotiation;
#[cfg(test)]
mod tests;

pub use endpoint::{Action, Endpoint, Event, Failure, Input, Refusal};
pub use negotiation::{Agreement, Depths, Greeting, MAX_PRIVATE_DATA, Policy};
