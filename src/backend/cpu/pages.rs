//! Memory in huge pages, where the system has them. Kernels then miss the address cache far less, and a buffer's lines
//! spread evenly over the second-level cache, which is indexed by physical address.

use super::kernel::Address;
use memmap2::{MmapMut, MmapRaw};
use parking_lot::Mutex;

const HUGE_PAGE: usize = 2 << 20;
/// Pieces smaller than a page share chunks, in units of this size.
const UNIT: usize = 32 << 10;
const UNITS: usize = u128::BITS as usize;
/// For less, rounding up to units would waste too much.
pub(super) const SMALLEST: usize = 4 * UNIT;
/// A piece starts up to this far into its memory, so that equal positions in several fall into different cache sets.
const MAX_SKEW: usize = 4096;

static CHUNKS: Mutex<Vec<Chunk>> = Mutex::new(Vec::new());

struct Mapping {
    _map: MmapRaw,
    start: Address,
}

struct Chunk {
    mapping: Mapping,
    /// One bit for each unit.
    taken: u128,
}

/// Memory that starts at a cache line.
pub(super) struct Piece {
    pub start: Address,
    source: Provenance,
}

enum Provenance {
    Own {
        _mapping: Mapping,
    },
    /// The start of a chunk, and these of its units.
    Shared(Address, u128),
}

impl Mapping {
    /// It starts at a huge page. What is left after the last whole one stays in small pages, as does all that `is_sparse`.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    fn new(bytes: usize, is_sparse: bool) -> Option<Self> {
        let map = MmapRaw::from(MmapMut::map_anon(bytes.checked_add(HUGE_PAGE)?).ok()?);
        let lead = map.as_ptr().align_offset(HUGE_PAGE);
        // It is only advice.
        #[cfg(target_os = "linux")]
        let _ = match is_sparse {
            true => map.advise(memmap2::Advice::NoHugePage),
            false => map.advise_range(memmap2::Advice::HugePage, lead, bytes / HUGE_PAGE * HUGE_PAGE),
        };
        Some(Self { start: Address(map.as_mut_ptr().wrapping_add(lead)), _map: map })
    }
}

impl Chunk {
    /// Takes the first run of so many free units, and gives their bits.
    fn take(&mut self, units: usize) -> Option<u128> {
        let run = u128::MAX >> (UNITS - units);
        let has_room = self.taken.count_zeros() as usize >= units;
        let bits = (0..=UNITS - units)
            .take_while(|_| has_room)
            .map(|first| run << first)
            .find(|bits| bits & self.taken == 0)?;
        self.taken |= bits;
        Some(bits)
    }
}

fn skewed(start: Address) -> Address {
    start.offset((start.0.addr() / UNIT % 61 * 17 * super::memory::ALIGN % MAX_SKEW) as isize)
}

impl Piece {
    /// One with pages of its own, which the system provides only when they are touched.
    /// They are small if it `is_sparse`: if only its start may ever be.
    pub fn alone(bytes: usize, is_sparse: bool) -> Option<Self> {
        let mapping = Mapping::new(bytes.checked_add(MAX_SKEW)?, is_sparse)?;
        Some(Self { start: skewed(mapping.start), source: Provenance::Own { _mapping: mapping } })
    }

    pub fn new(bytes: usize) -> Option<Self> {
        if bytes > HUGE_PAGE - MAX_SKEW {
            return Self::alone(bytes, false);
        }
        let (mut chunks, units) = (CHUNKS.lock(), (bytes + MAX_SKEW).div_ceil(UNIT));
        let take = |chunk: &mut Chunk| Some((chunk.mapping.start, chunk.take(units)?));
        let (chunk, bits) = chunks.iter_mut().find_map(take).or_else(|| {
            chunks.push(Chunk { mapping: Mapping::new(UNITS * UNIT, false)?, taken: 0 });
            chunks.last_mut().and_then(take)
        })?;
        let start = chunk.offset((bits.trailing_zeros() as usize * UNIT) as isize);
        Some(Self { start: skewed(start), source: Provenance::Shared(chunk, bits) })
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        if let Provenance::Shared(start, bits) = self.source {
            CHUNKS.lock().retain_mut(|chunk| {
                chunk.taken &= if chunk.mapping.start.0 == start.0 { !bits } else { u128::MAX };
                chunk.taken != 0
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_that_come_and_go_never_overlap() {
        let mut alive: Vec<(Piece, usize)> = Vec::new();
        for turn in 0..400usize {
            let bytes = SMALLEST + turn * turn * 7919 % (HUGE_PAGE + UNIT);
            let piece = Piece::new(bytes).unwrap();
            let start = piece.start.0.addr();
            assert_eq!(start % super::super::memory::ALIGN, 0);
            assert!(
                alive
                    .iter()
                    .all(|(piece, len)| piece.start.0.addr() + len <= start || start + bytes <= piece.start.0.addr())
            );
            // SAFETY: this is the piece's last byte.
            unsafe { piece.start.0.add(bytes - 1).write(1) };
            alive.push((piece, bytes));
            if alive.len() > 12 {
                alive.swap_remove(turn * 5 % 12);
            }
        }
    }
}
