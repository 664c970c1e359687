//! Storage for the variable parts of queued requests.

use crate::Refusal;

/// A row of equal slots. All are reserved at once, but memory is touched only as they come into use.
pub(crate) struct Slots<T> {
    items: Vec<T>,
    width: usize,
}

impl<T: Copy + Default> Slots<T> {
    pub fn new(count: u32, width: u32) -> Result<Self, Refusal> {
        let mut items = Vec::new();
        items.try_reserve_exact(count as usize * width as usize).map_err(|_| Refusal::Full)?;
        Ok(Self { items, width: width as usize })
    }

    #[inline]
    pub fn width(&self) -> usize {
        self.width
    }

    #[inline]
    pub fn get(&self, slot: u32, len: usize) -> &[T] {
        &self.items[slot as usize * self.width..][..len]
    }

    #[inline]
    pub fn get_mut(&mut self, slot: u32, len: usize) -> &mut [T] {
        let start = slot as usize * self.width;
        if self.items.len() < start + self.width {
            self.items.resize(start + self.width, T::default());
        }
        &mut self.items[start..][..len]
    }

    /// Copies a list, which is nearly always of one item.
    #[inline]
    pub fn set(&mut self, slot: u32, list: &[T]) {
        match (self.get_mut(slot, list.len()), list) {
            ([to], [from]) => *to = *from,
            (to, from) => to.copy_from_slice(from),
        }
    }
}

/// The slot for a new request, given that of the newest in a queue of `depth`. An empty queue starts over.
#[inline]
pub(crate) fn after(newest: Option<u32>, depth: u32) -> u32 {
    newest.map(|slot| slot + 1).filter(|&slot| slot < depth).unwrap_or(0)
}
