//! A run arrives. Whatever is wrong with a segment is left for [`QueuePair::receive`] to find.

use weft_wire::ddp::{Header, Target};
use weft_wire::digest::{self, Sum};
use weft_wire::fpdu;
use weft_wire::rdmap::Opcode;

use super::Front;
use crate::memory::Span;
use crate::queue_pair::Queues;
use crate::send_queue::Local;
use crate::stream::{NO_KEY, Stream};
use crate::{Access, Keys, Operation, QueuePair, Sge};

pub struct InboundRun<'keys> {
    front: Front,
    /// Where the data of the segments that are left belongs.
    room: Span<'keys>,
    has_crc: bool,
}

impl QueuePair {
    /// Lets `receive` place those of the `coming` TCP payloads that each hold one FPDU from the middle of a message.
    /// Nothing about them has been checked, not even that they are this stream's, so a look at them must leave no trace.
    #[inline]
    pub fn receive_run<'a>(
        &mut self,
        keys: &Keys,
        mut coming: impl Iterator<Item = &'a [u8]>,
        receive: impl FnOnce(&mut InboundRun),
    ) {
        let (Some(stream), None, Some(first)) = (&mut self.stream, &self.fault, coming.next()) else { return };
        let Some(ulpdu) = fpdu::ulpdu(first) else { return };
        let is_whole = fpdu::LENGTH_SIZE + ulpdu.len() + fpdu::CRC_SIZE == first.len() && first.len().is_multiple_of(4);
        if !is_whole || !stream.deframer.is_plain_boundary() || stream.start.is_some() || stream.parked.size() > 0 {
            return;
        }
        let Ok((header @ Header { last: false, .. }, data @ [_, ..])) = Header::parse(ulpdu) else { return };
        // An FPDU's first four bytes hold its length, its opcode, and whether it ends its message.
        let count = 1 + coming.take_while(|later| later.first_chunk::<4>() == first.first_chunk()).count();
        let Some(room) = stream.destination(&self.queues, keys, header, (count * data.len()) as u32) else { return };

        let mut run = InboundRun { front: Front::new(&header, ulpdu.len()), room, has_crc: stream.deframer.has_crc() };
        receive(&mut run);
        stream.has_carried_work |= run.front.passed > 0;
        match (header.opcode, run.front.passed) {
            (_, 0) => {}
            (Opcode::Write, len) => stream.count_written(len, false),
            (Opcode::ReadResponse, len) => stream.response_offset += len,
            (_, len) => stream.arriving.len += len,
        }
    }
}

impl Stream {
    /// Where up to `len` bytes belong that start with the data behind `header`.
    #[inline]
    fn destination<'k>(&self, queues: &Queues, keys: &'k Keys, header: Header, len: u32) -> Option<Span<'k>> {
        let (owner, list, offset, len) = match (header.opcode, header.target) {
            // A key notes which streams use it, so it must be one that this stream has used.
            (Opcode::Write, Target::Tagged { stag: key, offset: address }) if self.written_key == Some(key) => {
                return queues.remote(keys, Sge { address, len, key }, Access::REMOTE_WRITE).ok();
            }
            (Opcode::ReadResponse, Target::Tagged { stag: NO_KEY, offset })
                if offset == self.response_offset.into() =>
            {
                let request = queues.sends.get((*self.asked.front()?)?);
                let (Operation::Read { .. }, Local::Registered(list)) =
                    (request.operation, queues.sends.local(request))
                else {
                    return None;
                };
                (queues.owner, list, self.response_offset, len)
            }
            (Opcode::Send | Opcode::SendSolicited, _) if self.arriving.receive.is_some() => {
                self.check_untagged(header, self.arriving.len).ok()?;
                let offset = self.arriving.len;
                (queues.receive_owner(), &self.arriving.buffers[..], offset, len.min(u32::MAX - offset))
            }
            _ => return None,
        };
        keys.access(owner, Sge::slice(list, offset, len).next()?, Access::LOCAL_WRITE).ok()
    }
}

impl InboundRun<'_> {
    /// Places a TCP payload if it is the run's next, and intact. `rest` is the sum of all else that TCP's checksum
    /// covers, unless the link has checked that.
    #[inline]
    pub fn place(&mut self, payload: &[u8], rest: Option<Sum>) -> bool {
        let front = &mut self.front;
        let is_next = payload.len() == front.segment_size()
            && self.room.len() >= front.each
            && payload.first_chunk().is_some_and(|seen| front.matches(seen));
        let Some((covered, expected)) = fpdu::split_crc(payload).filter(|_| is_next) else { return false };
        let is_intact = match (self.has_crc, rest) {
            (true, Some(rest)) => {
                let (crc, sum) = digest::crc32c_and_sum(0, covered);
                crc == expected && (rest + sum + Sum::of(&expected.to_le_bytes())).is_valid()
            }
            (true, None) => digest::crc32c(0, covered) == expected,
            (false, rest) => rest.is_none_or(|rest| (rest + digest::sum(payload)).is_valid()),
        };
        if is_intact {
            self.room.take(front.each).write(&covered[front.size..]);
            front.advance();
        }
        is_intact
    }
}
