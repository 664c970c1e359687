//! RoCE on the kernel's UDP sockets.
//!
//! RoCE has one UDP port, which processes cannot share. So a packet goes to the port that its receiver's slot or service
//! names, unless the process has asked for the standard one.
//!
//! | Module | Job |
//! |---|---|
//! | `dialect` | Which port a packet goes to, and which CRC it ends with |
//! | `sender`, `outbox` | Packets are written into batches, which the kernel cuts apart |
//! | `trailer` | An ACK shares a short packet's datagram |
//! | `detour` | A spare socket takes over from one that stays full |
//! | `input` | Packets are checked and delivered |
//! | `sockets` | The sockets of the process's ports and groups, which the first engine reads |
//! | `handover` | What that passes on to the other engines |
//! | `socket`, `message` | The system calls |

mod detour;
mod dialect;
mod fabric;
mod handover;
mod input;
mod message;
mod open;
mod outbox;
mod sender;
mod socket;
mod sockets;
mod state;
mod trailer;

pub(crate) use open::open;
