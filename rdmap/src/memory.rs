//! The only code that touches a program's registered memory. Other threads may use that memory at any time, so it is
//! reached through raw pointers alone.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use weft_wire::digest::{self, Sum};
use weft_wire::rdmap::Atomic;

/// A range of the program's address space.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    start: *mut u8,
    len: usize,
}

// SAFETY: the promise to `new` holds for every thread.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    /// # Safety
    ///
    /// While a region over it is registered, the range must stay readable, and writable too if that region has
    /// [`crate::Access::LOCAL_WRITE`].
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }

    pub(crate) fn len(self) -> u64 {
        self.len as u64
    }

    /// The `len` bytes at `offset`, if they all lie within.
    #[inline]
    pub(crate) fn part(self, offset: u64, len: u64) -> Option<Self> {
        (offset.checked_add(len)? <= self.len())
            .then(|| Self { start: self.start.wrapping_add(offset as usize), len: len as usize })
    }
}

/// Memory that the key table has granted for one access. It borrows the table, so deregistration has to wait.
pub(crate) struct Span<'keys> {
    memory: Memory,
    keys: PhantomData<&'keys ()>,
}

impl<'keys> Span<'keys> {
    #[inline]
    pub fn granted(memory: Memory) -> Self {
        Self { memory, keys: PhantomData }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.memory.len
    }

    /// Cuts off its first `len` bytes.
    #[inline]
    pub fn take(&mut self, len: usize) -> Self {
        let Memory { start, len: all } = self.memory;
        assert!(len <= all);
        self.memory = Memory { start: start.wrapping_add(len), len: all - len };
        Self::granted(Memory { start, len })
    }

    #[inline]
    fn source(&self, to: &[u8]) -> *const u8 {
        assert_eq!(to.len(), self.len());
        self.memory.start
    }

    #[inline]
    pub fn read(self, to: &mut [u8]) {
        // SAFETY: a granted span is readable, and as long as `to`, which is a frame and so lies elsewhere.
        unsafe { self.source(to).copy_to_nonoverlapping(to.as_mut_ptr(), to.len()) }
    }

    #[inline]
    pub fn read_with_sum(self, to: &mut [u8]) -> Sum {
        // SAFETY: as in `read`.
        unsafe { digest::copy_and_sum(self.source(to), to) }
    }

    #[inline]
    pub fn read_with_crc_and_sum(self, crc: u32, to: &mut [u8]) -> (u32, Sum) {
        // SAFETY: as in `read`.
        unsafe { digest::copy_crc32c_and_sum(crc, self.source(to), to) }
    }

    #[inline]
    pub fn write(self, from: &[u8]) {
        assert_eq!(from.len(), self.len());
        // SAFETY: the key table grants writes only in writable regions, and the lengths are equal.
        unsafe { self.memory.start.copy_from_nonoverlapping(from.as_ptr(), from.len()) }
    }

    /// Writes the end of a message. Programs spin on its last byte or word, so that lands last, and in one piece.
    #[inline]
    pub fn write_last(self, from: &[u8]) {
        match from.len() {
            8.. => self.write_ending::<8>(from),
            4.. => self.write_ending::<4>(from),
            _ => self.write_ending::<1>(from),
        }
    }

    #[inline]
    fn write_ending<const N: usize>(self, from: &[u8]) {
        assert_eq!(from.len(), self.len());
        let Some((body, ending)) = from.split_last_chunk::<N>() else { return };
        // SAFETY: as in `write`; the two parts make up `from`.
        unsafe {
            if !body.is_empty() {
                self.memory.start.copy_from_nonoverlapping(body.as_ptr(), body.len());
            }
            fence(Ordering::Release);
            self.memory.start.add(body.len()).cast::<[u8; N]>().write(*ending);
        }
    }

    /// The span as a word for atomics, if it is one.
    pub fn word(self) -> Option<Word<'keys>> {
        let pointer = self.memory.start.cast::<u64>();
        // SAFETY: granted for writing, and of the right size and alignment.
        (self.len() == 8 && pointer.is_aligned()).then(|| Word(unsafe { AtomicU64::from_ptr(pointer) }))
    }
}

pub(crate) struct Word<'keys>(&'keys AtomicU64);

impl Word<'_> {
    /// Returns the old value. This is atomic against other engines and the program's own atomic instructions too.
    pub fn apply(self, operation: Atomic) -> u64 {
        let (Ok(old) | Err(old)) =
            self.0.fetch_update(Ordering::AcqRel, Ordering::Acquire, |old| Some(operation.apply(old)));
        old
    }
}
