//! What other libraries' users need: Open3D's table, Warp's arrays, and the drop-ins' capped search.

pub mod first_within;
pub mod spatial_table;
pub mod warp_grid;
