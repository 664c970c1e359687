//! The middle of a long message: a run of full segments that differ only in their offset and data, so that the request
//! is looked up, and its key checked, once for them all.

use weft_wire::ddp::{self, Header, Target};
use weft_wire::digest::{self, Sum};
use weft_wire::fpdu;

use crate::memory::Span;
use crate::send_queue::Local;
use crate::stream::Response;
use crate::transmit::{Turn, send_header, write_header};
use crate::{Access, Keys, Operation, QueuePair, Sge};

/// An FPDU's length and header, padded to whole words.
const FRONT: usize = (fpdu::LENGTH_SIZE + ddp::UNTAGGED_SIZE).next_multiple_of(8);

pub struct Run<'keys> {
    /// The data of the segments that are left.
    data: Span<'keys>,
    front: [u8; FRONT],
    /// Both kinds of header end in their offset. This is the next segment's last eight bytes of header.
    ending: u64,
    is_tagged: bool,
    has_crc: bool,
    /// The data in each segment, and in those that were filled.
    each: usize,
    filled: u32,
}

impl QueuePair {
    /// Offers `send` the full segments, of up to `room` bytes each, that come next and do not end their message.
    /// Whatever is wrong with them is left for [`Self::transmit`] to find.
    #[inline]
    pub fn transmit_run(&mut self, keys: &Keys, room: usize, send: impl FnOnce(&mut Run)) {
        let (Some(stream), queues, None) = (&mut self.stream, &self.queues, &self.fault) else { return };
        if stream.request_offset.is_none() && stream.responses.is_empty() || stream.framing.markers.is_some() {
            return;
        }
        let turn = stream.turn(queues);
        let found = match (turn, stream.request_offset) {
            (Some(Turn::Request(ticket)), Some(offset)) => {
                let request = queues.sends.get(ticket);
                let header = match request.operation {
                    Operation::Write { key, address, .. } => write_header(key, address, offset, false),
                    Operation::Send(extra) => send_header(stream, extra, request.flags, offset, false),
                    _ => return,
                };
                let Local::Registered(list) = queues.sends.local(request) else { return };
                let piece = Sge::slice(list, offset, request.len - offset).next();
                piece.and_then(|piece| keys.access(queues.owner, piece, Access::empty()).ok()).zip(Some(header))
            }
            (Some(Turn::Response(Response::Read(request, _))), _) if request.len as usize > room => {
                let source = Sge { address: request.source_offset, len: request.len, key: request.source };
                queues.remote(keys, source, Access::REMOTE_READ).ok().zip(Some(request.response_header(false)))
            }
            _ => None,
        };
        let Some(((data, header), ulpdu)) = found.zip(stream.framing.fit(room)) else { return };
        let mut run = Run::new(data, &header, ulpdu, stream.framing.crc);
        send(&mut run);
        match (turn, &mut stream.request_offset) {
            _ if run.filled == 0 => {}
            (Some(Turn::Request(_)), Some(offset)) => *offset += run.filled,
            _ => {
                if let Some(Response::Read(request, _)) = stream.responses.front_mut() {
                    (*request, stream.responses_turn) = (request.after(run.filled), true);
                }
            }
        }
    }
}

impl<'keys> Run<'keys> {
    #[inline]
    fn new(data: Span<'keys>, header: &Header, ulpdu: usize, has_crc: bool) -> Self {
        let mut front = [0; FRONT];
        front[..fpdu::LENGTH_SIZE].copy_from_slice(&(ulpdu as u16).to_be_bytes());
        header.write(&mut front[fpdu::LENGTH_SIZE..]);
        let (is_tagged, ending) = match header.target {
            Target::Tagged { offset, .. } => (true, offset),
            Target::Untagged { msn, offset, .. } => (false, u64::from(msn.0) << 32 | u64::from(offset)),
        };
        Self { data, front, ending, is_tagged, has_crc, each: ulpdu - header.size(), filled: 0 }
    }

    /// How many segments are left.
    #[inline]
    pub fn count(&self) -> usize {
        self.data.len().saturating_sub(1) / self.each
    }

    /// The size of each. A full FPDU has no padding.
    #[inline]
    pub fn size(&self) -> usize {
        fpdu::size(self.each + if self.is_tagged { ddp::TAGGED_SIZE } else { ddp::UNTAGGED_SIZE })
    }

    /// Writes the next, and returns its sum if that is wanted.
    #[inline]
    pub fn fill(&mut self, segment: &mut [u8], wants_sum: bool) -> Sum {
        const TAGGED: usize = fpdu::LENGTH_SIZE + ddp::TAGGED_SIZE;
        const UNTAGGED: usize = fpdu::LENGTH_SIZE + ddp::UNTAGGED_SIZE;
        if self.is_tagged {
            self.fill_behind::<TAGGED>(segment, wants_sum)
        } else {
            self.fill_behind::<UNTAGGED>(segment, wants_sum)
        }
    }

    #[inline(always)]
    fn fill_behind<const N: usize>(&mut self, segment: &mut [u8], wants_sum: bool) -> Sum {
        let mut front = [0; N];
        front[..N - 8].copy_from_slice(&self.front[..N - 8]);
        front[N - 8..].copy_from_slice(&self.ending.to_be_bytes());
        let (start, rest) = segment.split_at_mut(N);
        let (body, field) = rest.split_at_mut(self.each);
        start.copy_from_slice(&front);
        let data = self.data.take(self.each);
        let (crc, sum) = match (self.has_crc, wants_sum) {
            (true, _) => data.read_with_crc_and_sum(digest::crc32c(0, &front), body),
            (false, true) => (0, data.read_with_sum(body)),
            (false, false) => {
                data.read(body);
                Default::default()
            }
        };
        field.copy_from_slice(&crc.to_le_bytes());
        (self.ending, self.filled) = (self.ending.wrapping_add(self.each as u64), self.filled + self.each as u32);
        Sum::of(&front) + sum + Sum::of(&crc.to_le_bytes())
    }
}
