//! A grid of any cell width finds what brute force does, and damaged cells stay in bounds.
#![no_main]

use spatial_hash_fuzz::cloud::{Number, Scene};
use spatial_hash_fuzz::{Damage, Value, call, integers, tensor};

const INT32: i64 = 3;

libfuzzer_sys::fuzz_target!(|input: (Number, u8, Vec<Damage>, Scene)| {
    let (cell_width, k, damages, scene) = input;
    let (points, batch, k) = (scene.points(), scene.batch(), k as usize + 1);
    let grid = || {
        let cell_width = ("cell_width", Value::Float(cell_width.get().into()));
        vec![("points", tensor(&points)), ("batch", tensor(&batch)), cell_width]
    };
    let Some(built) = call("_hash_grid_build", grid()) else { return };
    damages.iter().for_each(|damage| damage.apply(&built[0]));

    let search = |operator, options: Vec<(&'static str, Value<'static>)>| {
        let mut arguments = grid();
        arguments.extend(options);
        arguments.extend([
            ("cells", tensor(&built[0])),
            scene.radius(),
            scene.metric(),
            ("queries", Value::None),
            ("query_batch", Value::None),
            ("inclusive", Value::Bool(true)),
            ("exclude_self", Value::Bool(false)),
            ("squared", Value::Bool(false)),
        ]);
        call(operator, arguments)
    };
    let options = vec![
        ("return_distances", Value::Bool(true)),
        (
            "sort",
            [Value::None, Value::Str(b"index"), Value::Str(b"distance")]
                .into_iter()
                .nth(k % 3)
                .unwrap(),
        ),
        ("index_dtype", Value::Int(INT32)),
    ];
    if let Some(found) = search("_radius_search", options) {
        scene.check(&found[0], &found[1], damages.is_empty());
    }

    let options = vec![("k", Value::Int(k as i64)), ("keep", Value::Str(b"first"))];
    let Some(found) = search("_radius_knn", options) else { return };
    for (query, row) in integers(&found[0]).chunks(k).enumerate() {
        assert!(row.iter().all(|index| (-1..points.size()[0]).contains(index)));
        if damages.is_empty() {
            let mut expected = scene.neighbors_of(query);
            expected.resize(k, -1);
            assert_eq!(row, expected, "query {query}");
        }
    }
});
