//! Whatever bytes a map's table holds, each call ends, stays in its tensors and gives rows that exist.
#![no_main]

use arbitrary::Arbitrary;
use spatial_hash_fuzz::map::{Batch, Map, Operation, Shape};
use spatial_hash_fuzz::{Damage, Value, integers};
use tch::Tensor;

#[derive(Arbitrary, Debug)]
enum Step {
    Operation(Operation),
    Damage(Damage),
    RepeatKey { from: u8, to: u8 },
    FindNeighbors(Batch),
    Describe,
}

fn assert_are_rows(map: &Map, rows: &Tensor) {
    assert!(integers(rows).iter().all(|row| (-1..map.capacity()).contains(row)));
}

libfuzzer_sys::fuzz_target!(|input: (Shape, Vec<Step>)| {
    let mut map = Map::new(&input.0);
    for step in input.1.iter().take(40) {
        match step {
            Step::Operation(operation) => {
                if let [rows, _] = &map.apply(operation)[..] {
                    assert_are_rows(&map, rows);
                }
            }
            Step::Damage(damage) => damage.apply(&map.table),
            &Step::RepeatKey { from, to } if map.capacity() > 0 => {
                let key = |row: u8| map.key_buffer.get(i64::from(row) % map.capacity());
                key(to).copy_(&key(from));
            }
            Step::RepeatKey { .. } => {}
            Step::FindNeighbors(batch) => {
                let keys = ("keys", Value::Tensor(map.keys(&batch.numbers())));
                let offsets = ("offsets", Value::Tensor(map.keys(&[0, 1, i16::MIN])));
                let rows = map.call("hashmap_find_neighbors", vec![keys, offsets]).unwrap();
                assert_are_rows(&map, &rows[0]);
            }
            Step::Describe => {
                assert_are_rows(&map, &map.call("hashmap_active_indices", vec![]).unwrap()[0]);
                for name in ["size", "bucket_sizes", "slabs_per_superblock", "check"] {
                    map.call(&format!("hashmap_{name}"), vec![]);
                }
            }
        }
    }
});
