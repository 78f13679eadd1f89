//! Erasing keys.

use anyhow::Result;

use super::crew::Crew;
use super::heap::Heap;
use super::owners::Owners;
use super::part::PartMut;
use super::slots::{Beyond, Probe, SlotsMut};
use super::window::{Action, Answer, STRETCH, Windows};
use crate::hashmap::map::{Keys, Map};
use crate::torch::TensorExt;

#[derive(Clone, Copy)]
pub struct Remove;

impl Action for Remove {
    #[inline(always)]
    fn apply(self, slots: &mut impl SlotsMut, probe: &Probe) -> Result<Answer, Beyond> {
        Ok(slots.remove(probe)?.map_or(Answer::ABSENT, |number| Answer { number, slot: 0 }))
    }
}

pub fn erase(map: &Map, keys: &Keys, erased: &mut [u8]) -> Result<()> {
    let (layout, heap) = (&map.layout, Heap::new(map)?);
    let (mut windows, workers) = Windows::new(layout, keys.count, 2)?;
    // SAFETY: the call holds the map's lock to write, and this is its only view of the slots.
    let mut table = unsafe { PartMut::to_write(map) }?;
    let (keys, mut count) = (keys.tensor.as_slice::<u8>()?, 0);
    Crew::gather(&workers, windows.division.count, |crew| -> Result<()> {
        for range in windows.ranges() {
            let keys = layout.format.slice(keys, &range);
            let window = windows.deal(crew, layout, keys, None)?;
            window.serve(&mut table, Owners::of_map(map, keys)?, Remove, u32::MAX);

            let tasks = window.ranked(&mut erased[range], count);
            crew.for_each(tasks, |(stretch, flags, first_rank)| {
                stretch.flag_changes(flags);
                // The rows go on the stack in the batch's order, which the parts do not keep.
                let (mut rows, mut count) = ([0; STRETCH], 0);
                stretch.answers().for_each(|(offset, answer)| rows[offset] = answer.number);
                for (offset, &flag) in flags.iter().enumerate() {
                    rows[count] = rows[offset];
                    count += usize::from(flag);
                }
                heap.push(first_rank, &rows[..count]);
            });
            count += window.changes();
        }
        Ok(())
    })?;
    heap.give_back(count);
    Ok(())
}
