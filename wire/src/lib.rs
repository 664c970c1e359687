//! Byte formats from Ethernet to RDMAP, and the checksum and CRC32C kernels. Nothing here keeps state.

pub mod digest;
