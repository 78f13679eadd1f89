//! Taking in a map that was stored.

use anyhow::Result;
use tch::Tensor;

use crate::hashmap::diagnostics::check;
use crate::hashmap::layout::Backend;
use crate::hashmap::lifecycle::rebuilt;
use crate::hashmap::map::Map;
use crate::torch::{Call, Operator};

/// A copy with today's slots for `backend`, or an error that names the fault in the heap or keys.
/// One operator, because TorchScript drops a call that only checks.
pub const RESTORE: Operator = Operator {
    schema: "_hashmap_restore(Tensor table, Tensor key_buffer, str backend) \
             -> (Tensor table, Tensor key_buffer)",
    waits: true,
    run: hashmap_restore,
};

fn hashmap_restore(call: &Call) -> Result<Vec<Tensor>> {
    let stored = Map::of_call(call)?;
    let backend = Backend::parse(call.get("backend")?)?;
    let [table, key_buffer] = rebuilt(&stored, backend, stored.layout.capacity)?;
    check(&Map::new(&table, &key_buffer)?)?;
    Ok(vec![table, key_buffer])
}
