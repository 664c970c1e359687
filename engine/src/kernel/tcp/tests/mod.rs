//! A stack under a virtual clock, whose peers are the other ends of Unix socket pairs.

mod garbage;
mod limits;
mod rig;
