//! Whether a range of this process's memory may be read or written. The time goes by the number of mappings, not bytes.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;

const READABLE: u64 = 1;
const WRITABLE: u64 = 2;

/// Linux's `struct procmap_query`.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: u64,
    flags: u64,
    address: u64,
    start: u64,
    end: u64,
    rights: u64,
    _rest: [u64; 7],
}

const PROCMAP_QUERY: libc::Ioctl = libc::_IOWR::<Query>(b'f' as u32, 17);

struct Mapping {
    range: Range<u64>,
    rights: u64,
}

pub fn is_accessible(range: Range<u64>, must_write: bool) -> bool {
    let needs = if must_write { READABLE | WRITABLE } else { READABLE };
    let is_mapped = match File::open("/proc/thread-self/maps") {
        _ if range.is_empty() => return true,
        Ok(maps) if query(&maps, range.start).is_some() => covers(&range, needs, |at| query(&maps, at)),
        // Before Linux 6.11 there is only the text.
        Ok(maps) => {
            let mut mappings = BufReader::new(maps).split(b'\n').map_while(|line| parse(&line.ok()?));
            covers(&range, needs, |at| mappings.find(|mapping| mapping.range.end > at))
        }
        // Without /proc, holes can be found but not protections.
        Err(_) => advise(&range, libc::MADV_NORMAL) != Some(libc::ENOMEM),
    };
    // A file's mapping may reach past its end.
    is_mapped && advise(&(range.end - 1..range.end), libc::MADV_POPULATE_READ) != Some(libc::EFAULT)
}

fn covers(range: &Range<u64>, needs: u64, mut find: impl FnMut(u64) -> Option<Mapping>) -> bool {
    let mut at = range.start;
    while at < range.end {
        match find(at) {
            Some(mapping) if mapping.range.contains(&at) && mapping.rights & needs == needs => at = mapping.range.end,
            _ => return false,
        }
    }
    true
}

fn query(maps: &File, address: u64) -> Option<Mapping> {
    let mut query = Query { size: size_of::<Query>() as u64, address, ..Query::default() };
    // SAFETY: the kernel writes only within the structure, which asks for no name.
    let status = unsafe { libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY, &raw mut query) };
    (status == 0).then_some(Mapping { range: query.start..query.end, rights: query.rights })
}

/// From a line that begins `START-END rw`.
fn parse(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.split(|byte| b"- ".contains(byte)).map(|field| str::from_utf8(field).ok());
    let mut number = || u64::from_str_radix(fields.next()??, 16).ok();
    let range = number()?..number()?;
    let rights = &line[line.iter().position(|&byte| byte == b' ')? + 1..];
    let has = |index, letter, right| if rights.get(index) == Some(letter) { right } else { 0 };
    Some(Mapping { range, rights: has(0, &b'r', READABLE) | has(1, &b'w', WRITABLE) })
}

/// Returns the errno.
fn advise(range: &Range<u64>, advice: i32) -> Option<i32> {
    let start = range.start & !(rustix::param::page_size() as u64 - 1);
    // SAFETY: neither kind of advice changes what the memory holds.
    let status = unsafe { libc::madvise(start as *mut _, (range.end - start) as usize, advice) };
    if status == 0 { None } else { std::io::Error::last_os_error().raw_os_error() }
}
