//! Data that has arrived beyond a gap, and the ranges that tell the sender so (RFC 2018).

use std::collections::BTreeMap;
use std::ops::Range;

/// What a piece costs beyond its bytes, so that tiny segments cannot inflate the memory.
const OVERHEAD: usize = 64;
const MAX_RANGES: usize = 256;

#[derive(Debug, Default)]
pub(crate) struct Reassembly {
    /// They do not overlap. Each is kept as it came, so FPDUs stay aligned with them.
    pieces: BTreeMap<u64, Box<[u8]>>,
    /// The most recently changed first.
    ranges: Vec<Range<u64>>,
    cost: usize,
}

impl Reassembly {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    pub fn ranges(&self) -> &[Range<u64>] {
        &self.ranges
    }

    pub fn holds(&self, wanted: &Range<u64>) -> bool {
        self.ranges.iter().any(|range| range.start <= wanted.start && wanted.end <= range.end)
    }

    /// Keeps what is new in `bytes`, unless that would exceed this connection's `limit` or the engine's `room`.
    pub fn insert(&mut self, start: u64, bytes: &[u8], limit: usize, room: &mut usize) -> bool {
        let end = start + bytes.len() as u64;
        let (mut gaps, mut from) = (Vec::new(), start);
        let before = self.pieces.range(..start).next_back();
        for (&at, piece) in before.into_iter().chain(self.pieces.range(start..end)) {
            gaps.extend((from < at).then_some(from..at));
            from = from.max(at + piece.len() as u64);
        }
        gaps.extend((from < end).then_some(from..end));

        let cost: usize = gaps.iter().map(|gap| (gap.end - gap.start) as usize + OVERHEAD).sum();
        let touches = |range: &Range<u64>| range.start <= end && start <= range.end;
        if cost > *room
            || self.cost + cost > limit
            || self.ranges.len() == MAX_RANGES && !self.ranges.iter().any(touches)
        {
            return false;
        }
        (self.cost, *room) = (self.cost + cost, *room - cost);
        for gap in gaps {
            self.pieces.insert(gap.start, bytes[(gap.start - start) as usize..(gap.end - start) as usize].into());
        }
        let joined = self.ranges.extract_if(.., |range| touches(range));
        let joined = joined.fold(start..end, |all, range| all.start.min(range.start)..all.end.max(range.end));
        self.ranges.insert(0, joined);
        true
    }

    /// Hands over what follows `next` without a gap, and returns the position after it.
    pub fn drain(&mut self, mut next: u64, room: &mut usize, mut deliver: impl FnMut(&[u8], u64)) -> u64 {
        while let Some(first) = self.pieces.first_entry().filter(|first| *first.key() <= next) {
            let (start, piece) = first.remove_entry();
            (self.cost, *room) = (self.cost - piece.len() - OVERHEAD, *room + piece.len() + OVERHEAD);
            if let Some(new @ [_, ..]) = piece.get((next - start) as usize..) {
                deliver(new, next);
                next += new.len() as u64;
            }
        }
        self.ranges.retain(|range| range.end > next);
        if self.is_empty() {
            self.clear(room);
        }
        next
    }

    pub fn clear(&mut self, room: &mut usize) {
        *room += std::mem::take(self).cost;
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn overlapping_pieces_come_out_once_and_in_order() {
        let stream: Vec<u8> = (0..=255).cycle().take(2000).collect();
        for seed in 0..200 {
            let (mut random, mut reassembly, mut room) = (StdRng::seed_from_u64(seed), Reassembly::default(), 1 << 20);
            let mut delivered = Vec::new();
            while delivered.len() < stream.len() {
                let start = random.random_range(delivered.len().saturating_sub(200)..stream.len());
                let bytes = &stream[start..stream.len().min(start + random.random_range(1..100))];
                assert!(reassembly.insert(start as u64, bytes, usize::MAX, &mut room));
                reassembly.drain(delivered.len() as u64, &mut room, |bytes, at| {
                    assert_eq!(at, delivered.len() as u64);
                    delivered.extend_from_slice(bytes);
                });
            }
            assert_eq!((delivered, room, reassembly.is_empty()), (stream.clone(), 1 << 20, true));
        }
    }

    #[test]
    fn endless_crumbs_stay_within_every_limit() {
        for (limit, mut room, step, fits) in [(650, 1 << 20, 1, 10), (1 << 20, 325, 1, 5), (1 << 20, 1 << 20, 2, 256)] {
            let mut reassembly = Reassembly::default();
            assert_eq!((1..9999).filter(|at| reassembly.insert(at * step, &[0], limit, &mut room)).count(), fits);
        }
    }
}
