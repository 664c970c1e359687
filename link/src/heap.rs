//! Frame buffers in ordinary memory, for links that have no device to get them from.

use std::ptr::NonNull;

use crate::{FRAME_OVERHEAD, Frame};

#[derive(Clone)]
#[repr(C, align(64))]
struct Line([u8; 64]);

/// Grows on demand, up to a fixed number of buffers.
pub struct HeapPool {
    buffers: Vec<NonNull<[Line]>>,
    free: Vec<Frame>,
    size: usize,
    limit: usize,
}

// SAFETY: the pool owns the buffers that it points to.
unsafe impl Send for HeapPool {}

impl HeapPool {
    pub fn new(mtu: u16, limit: usize) -> Self {
        Self { buffers: Vec::new(), free: Vec::new(), size: usize::from(mtu) + FRAME_OVERHEAD, limit }
    }

    fn lent(&self) -> usize {
        self.buffers.len() - self.free.len()
    }

    pub fn allocate(&mut self, frames: &mut Vec<Frame>, count: usize) {
        while self.free.len() < count && self.buffers.len() < self.limit {
            let buffer = NonNull::from(Box::leak(vec![Line([0; 64]); self.size.div_ceil(64)].into_boxed_slice()));
            self.buffers.push(buffer);
            // SAFETY: the buffer is new, and is freed only once it has come back.
            self.free.push(unsafe { Frame::new(buffer.cast(), self.size as u32, 0) });
        }
        frames.extend(self.free.drain(self.free.len().saturating_sub(count)..));
    }

    pub fn release(&mut self, frames: &mut Vec<Frame>) {
        self.free.append(frames);
    }
}

impl Drop for HeapPool {
    fn drop(&mut self) {
        if self.lent() == 0 {
            // SAFETY: each came from a `Box`, and no frame outside the pool names it.
            self.buffers.iter().for_each(|buffer| drop(unsafe { Box::from_raw(buffer.as_ptr()) }));
        }
    }
}
