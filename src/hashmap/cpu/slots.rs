//! What a backend provides, and the loop that keeps its memory accesses in flight.

use std::hint::select_unpredictable;
use std::ops::Range;

use super::owners::Owners;
use crate::hashmap::key::Digest;

/// The index -1.
pub const NO_ROW: u32 = u32::MAX;
/// Buckets are prefetched this many in a row. A prefetch that misses the TLB holds up the
/// instructions behind it, so only those that are close together overlap their misses.
pub const BURST: usize = 16;

/// A key's slot, counted from the table's start, and its owner's number.
#[derive(Clone, Copy)]
pub struct Found {
    pub slot: u32,
    pub number: u32,
}

/// The work would leave the part of the table. In a whole table: there is no room.
pub struct Beyond;

/// One key of a window.
#[derive(Clone, Copy)]
pub struct Probe<'a> {
    pub digest: &'a Digest,
    pub offset: usize,
    /// The owner of the first slot at home with the key's fingerprint, a little while ago, or
    /// `NO_ROW`. A backend that holds whole keys makes no guess.
    pub guess: u32,
    owners: &'a Owners<'a>,
}

impl Probe<'_> {
    #[inline(always)]
    pub fn is_key_of(&self, number: u32) -> bool {
        self.owners.has_key(number, self.offset)
    }
}

pub trait Slots {
    /// If not, a slot holds a fingerprint, and `Probe::is_key_of` decides.
    fn holds_whole_keys(&self) -> bool;
    fn prefetch_home(&self, digest: &Digest);
    /// Once the home has arrived: prefetches what a search will read next, and makes the guess.
    fn look_ahead(&self, digest: &Digest, writes: bool, guess: &mut u32);
    fn search(&self, probe: &Probe) -> Result<Option<Found>, Beyond>;
    /// The key's row, or `NO_ROW`, in a whole table that nothing changes.
    fn find(&self, probe: &Probe) -> u32;
}

pub enum Claim {
    Present { number: u32 },
    Added { slot: u32 },
}

pub trait SlotsMut: Slots {
    /// Gives a slot with `number` to the key, unless it has one.
    fn claim(&mut self, probe: &Probe, number: u32) -> Result<Claim, Beyond>;
    /// Gives a claimed slot its row, if this part has the slot.
    fn settle(&mut self, slot: u32, digest: &Digest, row: u32);
    /// Empties the key's slot, and returns its number.
    fn remove(&mut self, probe: &Probe) -> Result<Option<u32>, Beyond>;
}

/// Hands out keys a burst at a time, and meanwhile prefetches for the next two bursts.
pub struct ReadAhead<'a> {
    digests: &'a [Digest],
    /// Each key's place in the window of the owners.
    offsets: &'a [u16],
    writes: bool,
    /// The first key whose home is not yet asked for.
    next: usize,
    guesses: [u32; 2 * BURST],
}

impl<'a> ReadAhead<'a> {
    #[inline(always)]
    pub fn new(digests: &'a [Digest], offsets: &'a [u16], writes: bool) -> Self {
        let (offsets, guesses) = (&offsets[..digests.len()], [NO_ROW; _]);
        Self { digests, offsets, writes, next: 0, guesses }
    }

    /// The indices of the keys whose memory has arrived, which the first two times are none.
    #[inline(always)]
    pub fn burst(&mut self, slots: &impl Slots, owners: Owners) -> Option<Range<usize>> {
        let [done, arrived, asked, end] = [-2, -1, 0, 1]
            .map(|bursts| self.next.saturating_add_signed(bursts * BURST as isize))
            .map(|index| index.min(self.digests.len()));
        self.next += BURST;
        for digest in &self.digests[asked..end] {
            slots.prefetch_home(digest);
        }
        let guesses = &mut self.guesses[(arrived / BURST % 2) * BURST..][..BURST];
        for (digest, guess) in self.digests[arrived..asked].iter().zip(&mut *guesses) {
            slots.look_ahead(digest, self.writes, guess);
        }
        if !slots.holds_whole_keys() && !owners.are_cached() {
            for (&offset, &mut guess) in self.offsets[arrived..asked].iter().zip(guesses) {
                owners.prefetch(select_unpredictable(guess == NO_ROW, 0, guess), offset.into());
            }
        }
        (done < self.digests.len()).then_some(done..arrived)
    }

    #[inline(always)]
    pub fn probe<'b>(&self, index: usize, owners: &'b Owners<'b>) -> Probe<'b>
    where
        'a: 'b,
    {
        let (digest, offset) = (&self.digests[index], self.offsets[index].into());
        Probe { digest, offset, guess: self.guesses[index % (2 * BURST)], owners }
    }
}

/// Evaluates `$body` with `$slots` bound to the backend's view of a part, whose words are borrowed
/// by `&` or `&mut`. It is compiled as `with_compare` says.
macro_rules! with_slots {
    (& $($unique:ident)?, $part:expr, |$slots:pat_param| $body:expr) => {{
        use crate::hashmap::cpu::{bucket_scan::with_compare, flat::Flat, part::Part, slab::Slab};
        let part = Part {
            layout: $part.layout,
            homes: & $($unique)? *$part.homes,
            passes: & $($unique)? *$part.passes,
            pool: $part.pool,
            first_bucket: $part.first_bucket,
            is_whole: $part.is_whole,
            pending: $part.pending.clone(),
        };
        match part.layout.bucket_words() {
            8 => with_compare!(|compare| {
                let $slots = Flat::<_, _, 8>::new(part, compare);
                $body
            }),
            16 => with_compare!(|compare| {
                let $slots = Flat::<_, _, 16>::new(part, compare);
                $body
            }),
            _ => with_compare!(|compare| {
                let $slots = Slab::new(part, compare);
                $body
            }),
        }
    }};
}
pub(super) use with_slots;
