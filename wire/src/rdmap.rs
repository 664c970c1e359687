//! RDMAP's opcodes and fixed-size messages (RFC 5040 §4, RFC 7306 §5).

use crate::Stag;
use crate::cursor::{Reader, Writer};
use crate::terminate::Cause;

pub const SEND_QUEUE: u32 = 0;
pub const REQUEST_QUEUE: u32 = 1;
pub const TERMINATE_QUEUE: u32 = 2;
pub const ATOMIC_RESPONSE_QUEUE: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opcode {
    Write = 0,
    ReadRequest = 1,
    ReadResponse = 2,
    Send = 3,
    SendInvalidate = 4,
    SendSolicited = 5,
    SendSolicitedInvalidate = 6,
    Terminate = 7,
    Immediate = 8,
    ImmediateSolicited = 9,
    AtomicRequest = 10,
    AtomicResponse = 11,
    /// Between weft peers only.
    SendImmediate = 14,
    /// Between weft peers only.
    SendSolicitedImmediate = 15,
}

impl Opcode {
    #[inline]
    pub fn from_number(number: u8) -> Option<Self> {
        Some(match number {
            0 => Self::Write,
            1 => Self::ReadRequest,
            2 => Self::ReadResponse,
            3 => Self::Send,
            4 => Self::SendInvalidate,
            5 => Self::SendSolicited,
            6 => Self::SendSolicitedInvalidate,
            7 => Self::Terminate,
            8 => Self::Immediate,
            9 => Self::ImmediateSolicited,
            10 => Self::AtomicRequest,
            11 => Self::AtomicResponse,
            14 => Self::SendImmediate,
            15 => Self::SendSolicitedImmediate,
            _ => return None,
        })
    }

    /// The untagged queue that carries it, or `None` if it is tagged.
    #[inline]
    pub fn queue(self) -> Option<u32> {
        match self {
            Self::Write | Self::ReadResponse => None,
            Self::ReadRequest | Self::AtomicRequest => Some(REQUEST_QUEUE),
            Self::Terminate => Some(TERMINATE_QUEUE),
            Self::AtomicResponse => Some(ATOMIC_RESPONSE_QUEUE),
            _ => Some(SEND_QUEUE),
        }
    }

    #[inline]
    pub fn is_solicited(self) -> bool {
        use Opcode::*;
        matches!(self, SendSolicited | SendSolicitedInvalidate | ImmediateSolicited | SendSolicitedImmediate)
    }
}

/// Runs `read` on a body that must have exactly `size` bytes.
fn exactly<T>(size: usize, body: &[u8], read: impl FnOnce(Reader) -> Result<T, crate::Malformed>) -> Result<T, Cause> {
    (body.len() == size).then(|| read(Reader(body)).ok()).flatten().ok_or(Cause::BROKEN_STREAM)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadRequest {
    pub sink: Stag,
    pub sink_offset: u64,
    pub len: u32,
    pub source: Stag,
    pub source_offset: u64,
}

impl ReadRequest {
    /// What remains of it once `len` bytes are answered.
    #[inline]
    pub fn after(self, len: u32) -> Self {
        let (sink_offset, source_offset) =
            (self.sink_offset.wrapping_add(len.into()), self.source_offset.wrapping_add(len.into()));
        Self { sink_offset, source_offset, len: self.len - len, ..self }
    }

    /// The header of its response's next segment.
    #[inline]
    pub fn response_header(&self, last: bool) -> crate::ddp::Header {
        let target = crate::ddp::Target::Tagged { stag: self.sink, offset: self.sink_offset };
        crate::ddp::Header { opcode: Opcode::ReadResponse, last, target }
    }
    pub const SIZE: usize = 28;

    pub fn parse(body: &[u8]) -> Result<Self, Cause> {
        exactly(Self::SIZE, body, |mut reader| {
            Ok(Self {
                sink: Stag(reader.u32()?),
                sink_offset: reader.u64()?,
                len: reader.u32()?,
                source: Stag(reader.u32()?),
                source_offset: reader.u64()?,
            })
        })
    }

    pub fn to_bytes(&self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        let mut writer = Writer::new(&mut bytes);
        writer.u32(self.sink.0).u64(self.sink_offset).u32(self.len).u32(self.source.0).u64(self.source_offset);
        bytes
    }
}

/// An operation on a 64-bit word (RFC 7306 §5.1).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    /// No carry leaves a bit that is set in `boundaries`.
    FetchAdd {
        add: u64,
        boundaries: u64,
    },
    CompareSwap {
        compare: u64,
        compare_mask: u64,
        swap: u64,
        swap_mask: u64,
    },
}

impl Atomic {
    pub fn fetch_add(add: u64) -> Self {
        Self::FetchAdd { add, boundaries: 0 }
    }

    pub fn compare_swap(compare: u64, swap: u64) -> Self {
        Self::CompareSwap { compare, compare_mask: u64::MAX, swap, swap_mask: u64::MAX }
    }

    /// The value that replaces `old`.
    pub fn apply(self, old: u64) -> u64 {
        match self {
            Self::FetchAdd { add, boundaries } => {
                (old & !boundaries).wrapping_add(add & !boundaries) ^ (old ^ add) & boundaries
            }
            Self::CompareSwap { compare, compare_mask, .. } if (old ^ compare) & compare_mask != 0 => old,
            Self::CompareSwap { swap, swap_mask, .. } => old & !swap_mask | swap & swap_mask,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AtomicRequest {
    pub id: u32,
    pub stag: Stag,
    pub offset: u64,
    pub operation: Atomic,
}

impl AtomicRequest {
    pub const SIZE: usize = 52;

    pub fn parse(body: &[u8]) -> Result<Self, Cause> {
        let request = exactly(Self::SIZE, body, |mut reader| {
            let (code, id, stag, offset) = (reader.u32()? & 0x0f, reader.u32()?, Stag(reader.u32()?), reader.u64()?);
            let (data, mask, compare, compare_mask) = (reader.u64()?, reader.u64()?, reader.u64()?, reader.u64()?);
            let operation = match code {
                0 => Atomic::FetchAdd { add: data, boundaries: mask },
                2 => Atomic::CompareSwap { compare, compare_mask, swap: data, swap_mask: mask },
                _ => return Ok(None),
            };
            Ok(Some(Self { id, stag, offset, operation }))
        });
        request?.ok_or(Cause::OPCODE)
    }

    pub fn to_bytes(&self) -> [u8; Self::SIZE] {
        let (code, [data, mask, compare, compare_mask]) = match self.operation {
            Atomic::FetchAdd { add, boundaries } => (0, [add, boundaries, 0, u64::MAX]),
            Atomic::CompareSwap { compare, compare_mask, swap, swap_mask } => {
                (2, [swap, swap_mask, compare, compare_mask])
            }
        };
        let mut bytes = [0; Self::SIZE];
        let mut writer = Writer::new(&mut bytes);
        writer.u32(code).u32(self.id).u32(self.stag.0).u64(self.offset);
        writer.u64(data).u64(mask).u64(compare).u64(compare_mask);
        bytes
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AtomicResponse {
    pub id: u32,
    pub old: u64,
}

impl AtomicResponse {
    pub const SIZE: usize = 12;

    pub fn parse(body: &[u8]) -> Result<Self, Cause> {
        exactly(Self::SIZE, body, |mut reader| Ok(Self { id: reader.u32()?, old: reader.u64()? }))
    }

    pub fn to_bytes(&self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        Writer::new(&mut bytes).u32(self.id).u64(self.old);
        bytes
    }
}

/// The four bytes of immediate data that verbs know, in the eight that RFC 7306 §6 carries.
///
/// Chelsio's driver seems to use the first four and Intel's the last, so weft fills both and accepts either.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Immediate(pub [u8; 4]);

impl Immediate {
    pub const SIZE: usize = 8;

    pub fn parse(body: &[u8]) -> Result<Self, Cause> {
        exactly(Self::SIZE, body, |mut reader| {
            let (first, last) = (reader.array()?, reader.array()?);
            Ok(Self(if first == [0; 4] { last } else { first }))
        })
    }

    pub fn to_bytes(self) -> [u8; Self::SIZE] {
        std::array::from_fn(|at| self.0[at % 4])
    }
}
