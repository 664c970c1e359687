//! Which of an engine's rows `weft stat` has yet to see.

use std::collections::VecDeque;

/// Indices of sessions, oldest change first. Each is here at most once, however many sessions have had it in turn.
#[derive(Debug, Default)]
pub(crate) struct Unpublished {
    queue: VecDeque<usize>,
    is_queued: Vec<bool>,
}

impl Unpublished {
    /// The data path calls this only for a session's first change since it was published.
    #[cold]
    pub fn push(&mut self, index: usize) {
        if index >= self.is_queued.len() {
            self.is_queued.resize(index + 1, false);
        }
        if !std::mem::replace(&mut self.is_queued[index], true) {
            self.queue.push_back(index);
        }
    }

    /// The next to publish. Its session may have gone.
    pub fn pop(&mut self) -> Option<usize> {
        let index = self.queue.pop_front()?;
        self.is_queued[index] = false;
        Some(index)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// For an engine that `weft stat` cannot see.
    pub fn clear(&mut self) {
        self.queue.clear();
        self.is_queued.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sessions_that_follow_each_other_at_an_index_share_its_entry() {
        let mut unpublished = Unpublished::default();
        [7, 2, 7, 7, 2].into_iter().for_each(|index| unpublished.push(index));
        assert_eq!(unpublished.pop(), Some(7));

        unpublished.push(7);
        assert_eq!([(); 3].map(|()| unpublished.pop()), [Some(2), Some(7), None]);
    }
}
