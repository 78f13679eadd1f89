//! Taking in a map that was stored.

use anyhow::Result;
use tch::Tensor;

use crate::hashmap::layout::Backend;
use crate::hashmap::lifecycle::restored;
use crate::hashmap::map::Map;
use crate::torch::{Call, Operator};

/// One operator, because TorchScript drops a call that only checks.
pub const RESTORE: Operator = Operator {
    schema: "_hashmap_restore(Tensor table, Tensor key_buffer, str backend) \
             -> (Tensor table, Tensor key_buffer)",
    waits: true,
    run: hashmap_restore,
};

fn hashmap_restore(call: &Call) -> Result<Vec<Tensor>> {
    Ok(restored(&Map::stored(call)?, Backend::parse(call.get("backend")?)?)?.into())
}
