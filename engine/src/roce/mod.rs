//! The carriers of RoCE. All that lies above the ICRC is in [`weft_roce`].
//!
//! Every queue pair lives in its engine's `table` from its making. A turn takes packets from the link and has `deliver`
//! find their queue pairs, runs the `timers`, and then lets `transmit` serve each queue pair that has packets. `control`
//! is what `ibv_modify_qp` does. The first engine also runs the connection manager, whose datagrams `mad` carries.
//!
//! All of that is written once, on a `fabric`. Each fabric has a folder:
//!
//! | Folder | Packets travel |
//! |---|---|
//! | `ethernet` | In frames, over a DPDK port or a switch |
//! | `rings` | In the records of the local link |
//! | `udp` | In the kernel's UDP sockets |

mod capture;
mod carrier;
mod control;
mod deliver;
mod ends;
pub(crate) mod ethernet;
mod fabric;
mod group_uses;
mod groups;
mod mad;
mod port;
mod publish;
mod qp1;
pub(crate) mod rings;
mod stack;
mod table;
mod timers;
mod transmit;
pub(crate) mod udp;
