//! Any sequence of calls on a sound map gives the rows that a plain model does.
#![no_main]

use std::collections::{BTreeMap, BTreeSet};

use spatial_hash_fuzz::integers;
use spatial_hash_fuzz::map::{Map, Operation, Shape};

#[derive(Default)]
struct Model {
    rows: BTreeMap<i16, i64>,
    freed: Vec<i64>,
}

impl Model {
    fn find(&self, keys: &[i16]) -> Vec<i64> {
        keys.iter().map(|key| *self.rows.get(key).unwrap_or(&-1)).collect()
    }

    fn insert(&mut self, keys: &[i16], capacity: i64) -> Vec<i64> {
        let all: BTreeSet<_> = keys.iter().chain(self.rows.keys()).collect();
        let fits = all.len() as i64 <= capacity;
        let insert = |&key: &i16| {
            let is_new = fits && !self.rows.contains_key(&key);
            if is_new {
                let row = self.freed.pop().unwrap_or(self.rows.len() as i64);
                self.rows.insert(key, row);
            }
            i64::from(is_new)
        };
        keys.iter().map(insert).collect()
    }

    fn erase(&mut self, keys: &[i16]) -> Vec<i64> {
        let erase = |key| self.rows.remove(key).inspect(|&row| self.freed.push(row)).is_some();
        keys.iter().map(erase).map(i64::from).collect()
    }
}

libfuzzer_sys::fuzz_target!(|input: (Shape, Vec<Operation>)| {
    let (mut map, mut model) = (Map::new(&input.0), Model::default());
    for operation in input.1.iter().take(40) {
        let results: Vec<_> = map.apply(operation).iter().map(integers).collect();
        match operation {
            Operation::Insert(batch) => {
                assert_eq!(results[1], model.insert(&batch.numbers(), map.capacity()));
                assert_eq!(results[0], model.find(&batch.numbers()));
            }
            Operation::Find(batch) => assert_eq!(results[0], model.find(&batch.numbers())),
            Operation::Erase(batch) => assert_eq!(results[0], model.erase(&batch.numbers())),
            Operation::Clear => model = Model::default(),
            Operation::Reserve(_) => {}
        }
    }
    map.call("hashmap_check", vec![]).expect("the map is sound");
    let rows: BTreeSet<i64> = model.rows.into_values().collect();
    let active = map.call("hashmap_active_indices", vec![]).unwrap();
    assert_eq!(integers(&active[0]), Vec::from_iter(rows));
});
