//! Open3D's table finds what brute force does, and a damaged one is refused or stays in bounds.
#![no_main]

use spatial_hash_fuzz::cloud::Scene;
use spatial_hash_fuzz::{Damage, Value, call, tensor};

const INT32: i64 = 3;

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<(u8, Damage)>, Scene)| {
    let (size_factor, damages, scene) = input;
    let (points, row_splits) = (scene.points(), scene.row_splits());
    let cloud = || {
        [("points", tensor(&points)), ("points_row_splits", tensor(&row_splits)), scene.radius()]
    };
    let mut arguments = Vec::from(cloud());
    arguments.extend([
        ("hash_table_size_factor", Value::Float(f64::from(size_factor) / 64.0)),
        ("max_hash_table_size", Value::Int(1 << 25)),
    ]);
    let Some(table) = call("build_spatial_hash_table", arguments) else { return };
    for (array, damage) in &damages {
        damage.apply(&table[*array as usize % table.len()]);
    }

    let mut arguments = Vec::from(cloud());
    arguments.extend([
        ("queries", tensor(&points)),
        ("queries_row_splits", tensor(&row_splits)),
        ("hash_table_index", tensor(&table[0])),
        ("hash_table_cell_splits", tensor(&table[1])),
        ("hash_table_splits", tensor(&table[2])),
        ("index_dtype", Value::Int(INT32)),
        scene.metric(),
        ("ignore_query_point", Value::Bool(false)),
        ("return_distances", Value::Bool(true)),
    ]);
    match call("fixed_radius_search", arguments) {
        Some(found) => scene.check(&found[0], &found[1], damages.is_empty()),
        None => assert!(!damages.is_empty(), "a sound table was refused"),
    }
});
