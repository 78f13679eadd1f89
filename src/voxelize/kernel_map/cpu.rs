//! Pairs are listed as they are found, and then placed.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use bytemuck::Pod;
use tch::{Device, Tensor};

use super::window::Window;
use super::{Fault, Pairs, empty_pairs, ensure_bits};
use crate::cpu::{Workers, atomic_u32, filled, make_room};
use crate::torch::TensorExt;
use crate::voxelize::input::Input;
use crate::voxelize::numbering::{BLOCK, Key, NONE, Numbering, VoxelRows, hash};

/// The lookups, or the pairs, of one task.
const TASK: usize = 1 << 14;

#[derive(Clone, Copy)]
struct Pair {
    tap: u32,
    input: u32,
    output: u32,
}

pub fn find_pairs<T: Pod + Into<i64>>(
    coords: &Input,
    window: &Window,
    is_submanifold: bool,
) -> Result<Result<Pairs, Fault>> {
    let (given, mut keys) = (coords.on_cpu::<T>()?, filled(coords.count, Key::default()));
    for (row, key) in keys.iter_mut().enumerate() {
        let mut wide = [0, 0, 0, given.item(row)];
        wide.iter_mut().zip(given.row(row)).for_each(|(part, &it)| *part = it.into());
        let Some(narrow) = narrowed(wide) else {
            return Ok(Err(Fault::InputBeyond(row)));
        };
        *key = narrow;
    }
    let (mut inputs, mut numbers) = (Numbering::default(), filled(keys.len(), 0));
    inputs.reserve(keys.len());
    inputs.enter(&keys, &mut numbers);
    let repeated = (0..).zip(numbers).position(|(row, number)| number != row);
    let (outputs, lists) = match ((!is_submanifold).then(|| find_readers(&keys, window)), repeated)
    {
        (Some(Err(fault)), _) => return Ok(Err(fault)),
        (_, Some(row)) => return Ok(Err(Fault::Repeated(row))),
        (Some(Ok(found)), None) => found,
        (None, None) => {
            let lists = find_neighbors(&inputs, window)?;
            (inputs, lists)
        }
    };
    ensure_bits(window, outputs.keys.len())?;
    let mut voxels = coords.empty_voxels(outputs.keys.len())?;
    VoxelRows::of(&mut voxels)?.write(&outputs.keys);
    let (counts, inputs_and_outputs) = place(&lists, window.taps(), outputs.keys.len())?;
    Ok(Ok(Pairs { voxels, inputs_and_outputs, counts }))
}

#[inline(always)]
fn narrowed(wide: [i64; 4]) -> Option<Key> {
    let fits = wide.iter().fold(true, |fits, &part| fits & (i64::from(part as i32) == part));
    fits.then_some(wide.map(|part| part as i32))
}

/// A key's word among those of a filter, and its bit.
#[inline(always)]
fn filter_place(&[x, y, z, item]: &Key, words: usize) -> (usize, i32) {
    let word = ((hash(&[x >> 2, y >> 2, z >> 2, item]) >> 32) * words as u64) >> 32;
    (word as usize, (x & 3) << 4 | (y & 3) << 2 | z & 3)
}

/// Looks up the taps before the centre. Each of their pairs, swapped, is one of the opposite tap.
fn find_neighbors(voxels: &Numbering, window: &Window) -> Result<Vec<Vec<Pair>>> {
    let (count, half) = (voxels.keys.len(), window.taps() / 2);
    let offsets: Vec<_> = (0..half).map(|tap| window.offset(tap)).collect();
    let mut filter = filled(count, 0u64);
    for key in &voxels.keys {
        let (word, bit) = filter_place(key, count);
        filter[word] |= 1 << bit;
    }
    let (share, centre) = (TASK.div_ceil(half + 1), half as u32);
    let mut lists = filled(count.div_ceil(share), Vec::new());
    let tasks = lists.iter_mut().zip(voxels.keys.chunks(share)).zip((0..).step_by(share));
    Workers::new(count > 2 * share).for_each(tasks, |((list, keys), first)| {
        let mut pairs = Vec::new();
        let mut look_up = |keys: &[Key], askers: &[[u32; 2]]| {
            make_room(&mut pairs, 2 * keys.len());
            let mut inputs = [NONE; BLOCK];
            voxels.find(keys, &mut inputs);
            for (&input, &[tap, output]) in inputs[..keys.len()].iter().zip(askers) {
                if input != NONE {
                    pairs.push(Pair { tap, input, output });
                    pairs.push(Pair { tap: 2 * centre - tap, input: output, output: input });
                }
            }
        };
        let (mut passed, mut askers, mut length) = ([Key::default(); BLOCK], [[0; 2]; BLOCK], 0);
        for (output, own) in (first..).zip(keys) {
            let [x, y, z, item] = own.map(i64::from);
            for (tap, offset) in (0..).zip(&offsets) {
                let Some(key) = narrowed([x + offset[0], y + offset[1], z + offset[2], item])
                else {
                    continue;
                };
                // Hits and misses come mixed, so they are told apart with no branch.
                let (word, bit) = filter_place(&key, count);
                (passed[length], askers[length]) = (key, [tap, output]);
                length += (filter[word] >> bit & 1) as usize;
                if length == BLOCK {
                    look_up(&passed[..std::mem::take(&mut length)], &askers);
                }
            }
        }
        look_up(&passed[..length], &askers);
        make_room(&mut pairs, keys.len());
        pairs.extend((first..).take(keys.len()).map(|row| Pair {
            tap: centre,
            input: row,
            output: row,
        }));
        *list = pairs;
    });
    Ok(lists)
}

/// Numbers the outputs that read the inputs, by input and then tap.
fn find_readers(keys: &[Key], window: &Window) -> Result<(Numbering, Vec<Vec<Pair>>), Fault> {
    let (share, [_, y, z]) = (TASK.div_ceil(window.fan_out()), window.axes);
    let (mut outputs, mut lists, mut readers) = (Numbering::default(), Vec::new(), Vec::new());
    for (keys, first) in keys.chunks(share).zip((0..).step_by(share)) {
        let mut pairs = Vec::new();
        readers.clear();
        for (input, key) in (first..).zip(keys) {
            make_room(&mut pairs, window.fan_out());
            make_room(&mut readers, window.fan_out());
            let [along_x, along_y, along_z] = [0, 1, 2].map(|i| window.axes[i].readers(key[i]));
            for a in along_x {
                for b in along_y.clone() {
                    for c in along_z.clone() {
                        let output = narrowed([a.1, b.1, c.1, key[3].into()]);
                        readers.push(output.ok_or(Fault::OutputBeyond(input as usize))?);
                        pairs.push(Pair {
                            tap: (a.0 * y.size + b.0) * z.size + c.0,
                            input,
                            output: 0,
                        });
                    }
                }
            }
        }
        let mut numbers = filled(pairs.len(), 0);
        outputs.enter(&readers, &mut numbers);
        pairs.iter_mut().zip(numbers).for_each(|(pair, number)| pair.output = number);
        lists.push(pairs);
    }
    Ok((outputs, lists))
}

/// Each tap's number of pairs, and `inputs` and `outputs`.
fn place(lists: &[Vec<Pair>], taps: usize, outputs: usize) -> Result<(Vec<u32>, [Tensor; 2])> {
    // For every 32 outputs and each tap: their bits, and the number of bits that come before them.
    let mut words = filled(outputs.div_ceil(32) * taps, [0u32; 2]);
    let word = |pair: &Pair| pair.output as usize / 32 * taps + pair.tap as usize;
    lists.iter().flatten().for_each(|pair| words[word(pair)][0] |= 1 << (pair.output % 32));
    let mut counts = vec![0; taps];
    for row in words.chunks_exact_mut(taps) {
        for ([bits, before], count) in row.iter_mut().zip(&mut counts) {
            *before = std::mem::replace(count, *count + bits.count_ones());
        }
    }
    let mut pairs = empty_pairs(&counts, Device::Cpu)?;
    let starts =
        counts.iter().scan(0, |total, count| Some(std::mem::replace(total, *total + count)));
    let (starts, [inputs, outputs]): (Vec<u32>, _) = (starts.collect(), &mut pairs);
    let (inputs, outputs) =
        (atomic_u32(inputs.as_mut_slice()?), atomic_u32(outputs.as_mut_slice()?));
    Workers::new(inputs.len() > 4 * TASK).for_each(lists.iter(), |list| {
        for pair in list {
            let [bits, before] = words[word(pair)];
            let below = (bits & !(!0 << (pair.output % 32))).count_ones();
            let place = (starts[pair.tap as usize] + before + below) as usize;
            inputs[place].store(pair.input, Relaxed);
            outputs[place].store(pair.output, Relaxed);
        }
    });
    Ok((counts, pairs))
}
