//! Streams of records that are cut anywhere, have any headers, and are damaged.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use weft_verbs::{Access, Data, Extra, Memory, Operation, Region, SendFlags, SendRequest, Stag};
use weft_wire::digest::crc32c;

use super::rig::{CM_PORT, PD, REQUEST, Rig};
use crate::kernel::tcp::record::Header;

/// The peer writes each block of the region once, in order.
const BLOCKS: usize = 12;
const BLOCK: usize = 40;
/// An FPDU's length, the tagged header, a block and the CRC.
const FPDU: usize = 2 + 14 + BLOCK + 4;
/// The region lies between two blocks that are not registered.
type Blocks = [[u8; BLOCK]; BLOCKS + 2];

fn write_fpdu(key: Stag, block: usize) -> Vec<u8> {
    let mut bytes = vec![0, (14 + BLOCK) as u8, 0xc1, 0x40];
    bytes.extend(key.0.to_be_bytes());
    bytes.extend(((block * BLOCK) as u64).to_be_bytes());
    bytes.extend([block as u8 + 1; BLOCK]);
    bytes.extend(crc32c(0, &bytes).to_le_bytes());
    bytes
}

/// The memory once so many of the Writes have been placed.
fn after_writes(count: usize) -> Blocks {
    std::array::from_fn(|index| [if index <= count { index as u8 } else { 0 }; BLOCK])
}

/// Wraps bytes in records of any length, whose other fields are nonsense, or near enough to the truth to be believed.
fn in_records(mut fpdus: &[u8], random: &mut StdRng) -> Vec<u8> {
    let mut stream = Vec::new();
    while !fpdus.is_empty() {
        let body = fpdus.split_off(..random.random_range(0..=fpdus.len().min(3 * FPDU))).unwrap();
        let header = Header {
            len: body.len() as u32,
            is_paused: random.random(),
            window: [0, 1, random.random(), u32::MAX][random.random_range(0..4)],
            delivered: [random.random_range(0..400), random.random(), u64::MAX][random.random_range(0..3)],
        };
        stream.extend(header.to_bytes());
        stream.extend(body);
    }
    stream
}

/// Feeds a stream in pieces, while the program posts Sends for the headers to acknowledge. Returns the memory.
fn run(seed: u64, make_stream: impl FnOnce(Vec<u8>, &mut StdRng) -> Vec<u8>) -> Blocks {
    let random = &mut StdRng::seed_from_u64(seed);
    let mut blocks = after_writes(0);
    let mut rig = Rig::new();

    // SAFETY: the blocks are not used again until the rig, which has the only key, has been dropped.
    let memory = unsafe { Memory::new(blocks.as_flattened_mut()[BLOCK..].as_mut_ptr(), BLOCKS * BLOCK) };
    let region = Region { pd: PD, memory, base: 0, rights: Access::all() };
    let key = rig.stack.cx.keys.register(region, || random.random()).unwrap();

    let mut peer = rig.peer(CM_PORT, REQUEST);
    let id = rig.take_request();
    let qp = rig.accept(id);

    let stream = make_stream((0..BLOCKS).flat_map(|block| write_fpdu(key, block)).collect(), random);
    let mut rest = &stream[..];
    while !rest.is_empty() {
        let data = Data::Registered(&[]);
        let send = SendRequest { id: 0, operation: Operation::Send(Extra::None), flags: SendFlags::empty(), data };
        if qp.pair.sends.lock().post(&send).is_ok() {
            rig.stack.note_work(id.index());
        }

        let piece = rest.split_off(..random.random_range(1..=rest.len().min(2 * FPDU))).unwrap();
        rig.feed(&mut peer, piece);
        if let Some(session) = rig.stack.find(id) {
            assert!(session.stream.delivered <= session.stream.sent, "seed {seed}");
        }
    }

    drop(rig);
    blocks
}

#[test]
fn no_acknowledgement_or_window_keeps_a_good_write_from_its_place() {
    for seed in 0..200 {
        assert_eq!(run(seed, |fpdus, random| in_records(&fpdus, random)), after_writes(BLOCKS), "seed {seed}");
    }
}

#[test]
fn nothing_is_placed_from_a_damaged_fpdu_on() {
    for seed in 0..FPDU * BLOCKS {
        let memory = run(seed as u64, |mut fpdus, random| {
            fpdus[seed] ^= random.random_range(1..=u8::MAX);
            in_records(&fpdus, random)
        });
        assert_eq!(memory, after_writes(seed / FPDU), "seed {seed}");
    }
}

#[test]
fn garbage_anywhere_in_the_records_leaves_only_whole_writes_in_memory() {
    for seed in 0..1000 {
        let memory = run(seed, |fpdus, random| {
            let mut stream = in_records(&fpdus, random);
            let start = random.random_range(0..stream.len());
            let end = stream.len().min(start + random.random_range(0..20));
            let garbage: Vec<u8> = (0..random.random_range(0..20)).map(|_| random.random()).collect();
            stream.splice(start..end, garbage);
            stream
        });
        assert!((0..=BLOCKS).any(|count| memory == after_writes(count)), "seed {seed}: {memory:?}");
    }
}
