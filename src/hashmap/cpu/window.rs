//! Dealing a window of keys to the parts of the table, and serving them there.
//!
//! A key whose work would leave its part is *deferred*, and one thread serves those afterwards. Its
//! later occurrences meet the same obstacle, so they stay behind it.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

use anyhow::Result;
use bytemuck::{Pod, cast_slice_mut};
use tch::{Device, Kind, Tensor};

use super::crew::Crew;
use super::key_loops::{KeyLoops, key_loops};
use super::owners::Owners;
use super::part::{Division, PartMut};
use super::slots::{Beyond, NO_ROW, Probe, ReadAhead, SlotsMut, with_slots};
use crate::cpu::{Workers, atomic_u32};
use crate::hashmap::key::Digest;
use crate::hashmap::layout::Layout;
use crate::torch::{TensorExt, empty};

/// The most keys of a stretch. Their slots stay in a core's cache from one pass to the next.
pub const STRETCH: usize = 8192;
/// The fewest keys that are worth a thread.
const KEYS_FOR_A_THREAD: usize = 2048;
const MAX_PARTS: usize = 64;
/// For each key of a window: a digest and an offset, both before and after they are sorted; an
/// answer, a place among the deferred, and a link.
const BYTES_FOR_A_KEY: usize = 2 * (size_of::<Digest>() + 2) + 8 + 4 + 2;
/// The deferred keys that are prefetched together.
const DEFERRED_RUN: usize = 128;

/// What became of a key.
#[derive(Clone, Copy)]
pub struct Answer {
    pub number: u32,
    /// The slot that it was given, or any for a key that was removed. Otherwise `UNCHANGED`.
    pub slot: u32,
}

impl Answer {
    pub const UNCHANGED: u32 = u32::MAX;
    pub const ABSENT: Self = Self { number: NO_ROW, slot: Self::UNCHANGED };

    #[inline(always)]
    pub fn changed(self) -> bool {
        self.slot != Self::UNCHANGED
    }
}

/// What to do with each key.
pub trait Action: Copy + Sync {
    /// For keys whose offsets count from the window's key `count`.
    fn skip(self, _count: usize) -> Self {
        self
    }

    fn apply(self, slots: &mut impl SlotsMut, probe: &Probe) -> Result<Answer, Beyond>;
}

/// How a batch is cut up, and the memory for one window of it.
pub struct Windows {
    pub division: Division,
    stretch_length: usize,
    memory: Tensor,
    count: usize,
}

impl Windows {
    /// With the threads for a crew that has a seat for each part. Fewer than `fewest_parts` are one.
    pub fn new(layout: &Layout, count: usize, fewest_parts: usize) -> Result<(Self, Workers)> {
        let workers = Workers::new(count >= 4 * KEYS_FOR_A_THREAD);
        let parts = workers.count().min(count / KEYS_FOR_A_THREAD).min(MAX_PARTS);
        let parts = if parts < fewest_parts { 1 } else { parts };
        let stretches = count.div_ceil(parts * STRETCH).max(1) * parts;
        // So that the stretches share no cache line, of any array.
        let stretch_length = count.div_ceil(stretches).max(1).next_multiple_of(64);
        let memory = empty(&[parts * stretch_length * BYTES_FOR_A_KEY], Kind::Uint8, Device::Cpu)?;
        Ok((
            Self { division: Division::new(layout, parts), stretch_length, memory, count },
            workers,
        ))
    }

    /// The most keys of a window.
    pub fn length(&self) -> usize {
        self.division.count * self.stretch_length
    }

    /// The positions of each window.
    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (count, length) = (self.count, self.length());
        (0..count).step_by(length).map(move |start| start..count.min(start + length))
    }

    /// `keys` are one window's. With `chosen`, only those count where it is not 0, and none is linked.
    pub fn deal<'a>(
        &'a mut self,
        crew: &'a Crew,
        layout: &Layout,
        keys: &'a [u8],
        chosen: Option<&[u8]>,
    ) -> Result<Window<'a>> {
        let (length, key_bytes) = (self.stretch_length, layout.format.bytes());
        let memory = self.memory.as_mut_slice::<u8>()?.chunks_mut(length * BYTES_FOR_A_KEY);
        let mut stretches: Vec<_> = (keys.chunks(length * key_bytes).zip(memory).enumerate())
            .map(|(i, (keys, memory))| Stretch::new(i * length, keys, key_bytes, memory))
            .collect();
        let (loops, division) = (key_loops(layout.format), self.division);
        crew.for_each(stretches.iter_mut(), |stretch| {
            let chosen = chosen.map(|chosen| &chosen[stretch.range.clone()]);
            stretch.deal(loops, layout.bucket_count, division, chosen);
        });
        Ok(Window { stretches, stretch_length: length, crew, division })
    }
}

/// Successive keys. Its *leads* are those that the table must see.
#[repr(align(64))]
pub struct Stretch<'a> {
    /// Within the window.
    pub range: Range<usize>,
    pub keys: &'a [u8],
    /// For each key, an earlier offset with the same key, or its own. Empty if all are their own.
    links: &'a mut [u16],
    /// For each lead, by part and then in order.
    pub digests: &'a mut [Digest],
    pub offsets: &'a mut [u16],
    /// Room for the same before they are sorted.
    spare: (&'a mut [Digest], &'a mut [u16]),
    /// Each has one writer, the thread of its part.
    answers: &'a [[AtomicU32; 2]],
    /// Where each part's leads start.
    starts: [u16; MAX_PARTS + 1],
    /// Indices of leads.
    deferred: &'a [AtomicU32],
    counts: Counts,
}

/// In a cache line of their own, since all parts write them.
#[derive(Default)]
#[repr(align(64))]
struct Counts {
    deferred: AtomicUsize,
    changes: AtomicU32,
}

impl<'a> Stretch<'a> {
    fn new(start: usize, keys: &'a [u8], key_bytes: usize, mut memory: &'a mut [u8]) -> Self {
        fn take<'a, T: Pod>(memory: &mut &'a mut [u8], count: usize) -> &'a mut [T] {
            cast_slice_mut(memory.split_off_mut(..count * size_of::<T>()).unwrap_or_default())
        }
        let count = keys.len() / key_bytes;
        let spare_digests = take(&mut memory, count);
        Self {
            range: start..start + count,
            keys,
            digests: take(&mut memory, count),
            answers: atomic_u32(take(&mut memory, 2 * count)).as_chunks().0,
            deferred: atomic_u32(take(&mut memory, count)),
            offsets: take(&mut memory, count),
            links: take(&mut memory, count),
            spare: (spare_digests, take(&mut memory, count)),
            starts: [0; _],
            counts: Counts::default(),
        }
    }

    fn deal(
        &mut self,
        loops: &'static dyn KeyLoops,
        bucket_count: usize,
        division: Division,
        chosen: Option<&[u8]>,
    ) {
        let (digests, offsets) = std::mem::take(&mut self.spare);
        let count = match chosen {
            Some(chosen) => list_offsets(chosen, offsets),
            None => loops.link_repeats(self.keys, self.links, offsets),
        };
        if chosen.is_some() || count == self.range.len() {
            self.links = &mut [];
        }
        let (digests, offsets) = (&mut digests[..count], &mut offsets[..count]);
        match count == self.range.len() {
            true => loops.digest(self.keys, bucket_count, digests),
            false => loops.digest_at(self.keys, offsets, bucket_count, digests),
        }
        self.starts[1..].fill(count as u16);
        if division.count == 1 {
            (self.digests, self.offsets) = (digests, offsets);
        } else {
            self.sort_by_part(digests, offsets, division);
        }
    }

    fn sort_by_part(&mut self, digests: &[Digest], offsets: &[u16], division: Division) {
        let part_of = |digest: &Digest| division.part_of(digest.home()) % MAX_PARTS;
        let mut places = [0u32; MAX_PARTS];
        digests.iter().for_each(|digest| places[part_of(digest)] += 1);
        places.iter_mut().zip(&mut self.starts).fold(0, |total, (place, start)| {
            *start = total as u16;
            total + std::mem::replace(place, total)
        });
        let sorted_digests = &mut std::mem::take(&mut self.digests)[..digests.len()];
        let sorted_offsets = &mut std::mem::take(&mut self.offsets)[..digests.len()];
        for (digest, &offset) in digests.iter().zip(offsets) {
            let place = &mut places[part_of(digest)];
            (sorted_digests[*place as usize], sorted_offsets[*place as usize]) = (*digest, offset);
            *place += 1;
        }
        (self.digests, self.offsets) = (sorted_digests, sorted_offsets);
    }

    fn leads_of(&self, part: usize) -> Range<usize> {
        self.starts[part].into()..self.starts[part + 1].into()
    }

    fn deferred(&self) -> &[AtomicU32] {
        &self.deferred[..self.counts.deferred.load(Relaxed)]
    }

    /// How many of its keys changed the table.
    pub fn changes(&self) -> u32 {
        self.counts.changes.load(Relaxed)
    }

    /// Each lead's offset in the stretch, and its answer.
    #[inline(always)]
    pub fn answers(&self) -> impl Iterator<Item = (usize, Answer)> {
        self.offsets.iter().zip(self.answers).map(|(&offset, answer)| (offset.into(), load(answer)))
    }

    /// Sets `flags` to whether each key changed the table.
    pub fn flag_changes(&self, flags: &mut [u8]) {
        flags.fill(u8::from(self.changes() as usize == flags.len()));
        if (1..flags.len()).contains(&(self.changes() as usize)) {
            self.answers().for_each(|(offset, answer)| flags[offset] = answer.changed().into());
        }
    }

    /// Gives the keys that repeat a lead its row.
    pub fn follow_links(&self, rows: &mut [u32]) {
        for (offset, &link) in self.links.iter().enumerate() {
            rows[offset] = rows[usize::from(link)];
        }
    }

    /// Answers some of its leads. For one that is beyond the part, `defer(index)` says whether to go
    /// on. Returns whether it always did.
    fn serve(
        &self,
        part: &mut PartMut,
        owners: Owners,
        action: impl Action,
        (digests, offsets, answers): (&[Digest], &[u16], &[[AtomicU32; 2]]),
        defer: &dyn Fn(usize) -> bool,
    ) -> bool {
        let (changes, is_done) = with_slots!(&mut, part, |mut slots| 'served: {
            let (owners, action) = (owners.skip(self.range.start), action.skip(self.range.start));
            let (mut ahead, mut changes) = (ReadAhead::new(digests, offsets, true), 0);
            while let Some(burst) = ahead.burst(&slots, owners) {
                for (index, place) in burst.clone().zip(&answers[burst]) {
                    let answer = match action.apply(&mut slots, &ahead.probe(index, &owners)) {
                        Ok(answer) => answer,
                        Err(Beyond) if defer(index) => Answer::ABSENT,
                        Err(Beyond) => break 'served (changes, false),
                    };
                    store(place, answer);
                    changes += u32::from(answer.changed());
                }
            }
            (changes, true)
        });
        self.counts.changes.fetch_add(changes, Relaxed);
        is_done
    }

    fn serve_part(&self, number: usize, part: &mut PartMut, owners: Owners, action: impl Action) {
        let at = self.leads_of(number);
        let leads =
            (&self.digests[at.clone()], &self.offsets[at.clone()], &self.answers[at.clone()]);
        self.serve(part, owners, action, leads, &|index| {
            let place = self.counts.deferred.fetch_add(1, Relaxed);
            self.deferred[place].store((at.start + index) as u32, Relaxed);
            true
        });
    }

    /// Returns whether the table has room for them.
    fn serve_deferred(
        &self,
        run: &[AtomicU32],
        table: &mut PartMut,
        owners: Owners,
        action: impl Action,
    ) -> bool {
        let leads = run.iter().map(|lead| lead.load(Relaxed) as usize).enumerate();
        let (mut digests, mut offsets) = ([Digest::default(); DEFERRED_RUN], [0; DEFERRED_RUN]);
        let answers = [(); DEFERRED_RUN].map(|()| [NO_ROW, Answer::UNCHANGED].map(AtomicU32::new));
        for (index, lead) in leads.clone() {
            (digests[index], offsets[index]) = (self.digests[lead], self.offsets[lead]);
        }
        let copies = (&digests[..run.len()], &offsets[..], &answers[..]);
        let has_room = self.serve(table, owners, action, copies, &|_| false);
        leads.for_each(|(index, lead)| store(&self.answers[lead], load(&answers[index])));
        has_room
    }
}

#[inline(always)]
fn store([number, slot]: &[AtomicU32; 2], answer: Answer) {
    number.store(answer.number, Relaxed);
    slot.store(answer.slot, Relaxed);
}

#[inline(always)]
fn load([number, slot]: &[AtomicU32; 2]) -> Answer {
    Answer { number: number.load(Relaxed), slot: slot.load(Relaxed) }
}

/// Lists the offsets of the flags that are set, and returns their number.
pub fn list_offsets(flags: &[u8], offsets: &mut [u16]) -> usize {
    flags.iter().enumerate().fold(0, |count, (offset, &flag)| {
        offsets[count] = offset as u16;
        count + usize::from(flag != 0)
    })
}

/// A window whose keys are dealt.
pub struct Window<'a> {
    pub stretches: Vec<Stretch<'a>>,
    pub stretch_length: usize,
    pub crew: &'a Crew,
    pub division: Division,
}

impl Window<'_> {
    /// Each stretch with its share of `flags`, and the rank of its first change, from `rank` on.
    pub fn ranked<'f>(
        &self,
        flags: &'f mut [u8],
        mut rank: u32,
    ) -> impl Iterator<Item = (&Stretch<'_>, &'f mut [u8], u32)> {
        self.stretches.iter().zip(flags.chunks_mut(self.stretch_length)).map(
            move |(stretch, flags)| {
                rank += stretch.changes();
                (stretch, flags, rank - stretch.changes())
            },
        )
    }

    /// How many keys have changed the table.
    pub fn changes(&self) -> u32 {
        self.stretches.iter().map(Stretch::changes).sum()
    }

    /// Applies `action` to each lead. Returns the number of changes, unless it exceeds `limit` or
    /// the table has no room: then some leads are left `ABSENT`.
    pub fn serve(
        &self,
        table: &mut PartMut,
        owners: Owners,
        action: impl Action,
        limit: u32,
    ) -> Option<u32> {
        self.crew.for_each(table.split(self.division).enumerate(), |(number, mut part)| {
            for stretch in &self.stretches {
                stretch.serve_part(number, &mut part, owners, action);
            }
        });
        for stretch in &self.stretches {
            for run in stretch.deferred().chunks(DEFERRED_RUN) {
                if self.changes() > limit || !stretch.serve_deferred(run, table, owners, action) {
                    return None;
                }
            }
        }
        Some(self.changes()).filter(|&changes| changes <= limit)
    }

    /// Gives `row_of(number)` to the slots that one part's leads claimed. With no `number`, `part` is
    /// the whole table, and the leads are the deferred ones.
    pub fn settle(
        &self,
        part: &mut PartMut,
        number: Option<usize>,
        row_of: impl Fn(u32) -> u32 + Copy,
    ) {
        with_slots!(&mut, part, |mut slots| {
            let row_of = { row_of };
            for stretch in self.stretches.iter().filter(|stretch| stretch.changes() > 0) {
                let (digests, answers) = (&*stretch.digests, stretch.answers);
                let own = number.map_or(0..0, |number| stretch.leads_of(number));
                for (digest, answer) in digests[own.clone()].iter().zip(&answers[own]) {
                    settle(&mut slots, digest, load(answer), row_of);
                }
                for lead in if number.is_none() { stretch.deferred() } else { &[] } {
                    let lead = lead.load(Relaxed) as usize;
                    settle(&mut slots, &digests[lead], load(&answers[lead]), row_of);
                }
            }
        });
    }
}

#[inline(always)]
fn settle(slots: &mut impl SlotsMut, digest: &Digest, answer: Answer, row_of: impl Fn(u32) -> u32) {
    if answer.changed() {
        slots.settle(answer.slot, digest, row_of(answer.number));
    }
}
