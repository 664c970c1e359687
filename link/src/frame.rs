//! The three views of a frame: a buffer to fill, one on its way out, and one that has arrived.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::slice;

/// A transmit buffer on loan from a link. Dropping it leaks it: give it back.
#[derive(Debug)]
#[must_use]
#[repr(C)]
pub struct Frame {
    data: NonNull<u8>,
    capacity: u32,
    token: usize,
}

// SAFETY: a frame is the only writer of its buffer, which is plain memory.
unsafe impl Send for Frame {}

impl Frame {
    /// Wraps a buffer. `token` is the link's own name for it, such as an mbuf's address.
    ///
    /// # Safety
    ///
    /// `capacity` initialised bytes at `data` must be this frame's alone to write, and stay valid until the link
    /// gets the frame back.
    #[inline]
    pub unsafe fn new(data: NonNull<u8>, capacity: u32, token: usize) -> Self {
        Self { data, capacity, token }
    }

    #[inline]
    pub fn token(&self) -> usize {
        self.token
    }

    /// Describes the first `len` bytes for [`crate::Link::transmit`].
    ///
    /// # Safety
    ///
    /// The frame must be neither written nor released while the result is in use.
    #[inline]
    pub unsafe fn outgoing(&self, len: usize, checksum: Checksum) -> Outgoing {
        assert!(len <= self.capacity as usize);
        Outgoing { data: self.data, len: len as u32, checksum, token: self.token }
    }
}

impl Deref for Frame {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: promised to `new`.
        unsafe { slice::from_raw_parts(self.data.as_ptr(), self.capacity as usize) }
    }
}

impl DerefMut for Frame {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: promised to `new`.
        unsafe { slice::from_raw_parts_mut(self.data.as_ptr(), self.capacity as usize) }
    }
}

/// Who computes a frame's TCP checksum. An IPv4 header's checksum is always filled in already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, u8)]
pub enum Checksum {
    /// The frame is finished.
    Complete,
    /// The checksum field holds the pseudo-header's sum, not inverted. The fields are the sizes of the headers.
    Device { ethernet: u8, ip: u8 },
}

/// A filled [`Frame`], offered for transmission.
#[derive(Debug)]
#[repr(C)]
pub struct Outgoing {
    data: NonNull<u8>,
    len: u32,
    checksum: Checksum,
    token: usize,
}

// SAFETY: a read-only view of plain memory.
unsafe impl Send for Outgoing {}

impl Outgoing {
    /// The frame, from the start of its buffer.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: promised to `Frame::outgoing`.
        unsafe { slice::from_raw_parts(self.data.as_ptr(), self.len as usize) }
    }

    #[inline]
    pub fn checksum(&self) -> Checksum {
        self.checksum
    }

    #[inline]
    pub fn token(&self) -> usize {
        self.token
    }
}

/// A received frame, in one piece.
#[derive(Debug)]
#[repr(C)]
pub struct Incoming {
    data: NonNull<u8>,
    len: u32,
    verified: bool,
}

// SAFETY: a read-only view of plain memory.
unsafe impl Send for Incoming {}

impl Incoming {
    /// Describes a frame. `verified` says that its TCP checksum needs no check.
    ///
    /// # Safety
    ///
    /// `len` bytes at `data` must stay readable for as long as the link lends the result.
    #[inline]
    pub unsafe fn new(data: NonNull<u8>, len: u32, verified: bool) -> Self {
        Self { data, len, verified }
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: promised to `new`.
        unsafe { slice::from_raw_parts(self.data.as_ptr(), self.len as usize) }
    }

    #[inline]
    pub fn verified(&self) -> bool {
        self.verified
    }
}
