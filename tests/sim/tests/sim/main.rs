//! The engine against its model, against scripted peers, and against the inputs that once broke it.

mod by_qpn;
mod cards;
mod congestion;
mod connections;
mod endings;
mod engines;
mod goodput;
mod held;
mod idle;
mod late_carrier;
mod lingering;
mod mpa;
mod network;
mod pacing;
mod port_mapper;
mod roce;
mod runs;
mod seeds;
mod tcp;
mod teardown;
mod terminates;
