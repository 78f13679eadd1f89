//! What other libraries' users need: Open3D's table, Warp's arrays, and the drop-ins' searches.

pub mod first_within;
pub mod nearest_rows;
pub mod spatial_table;
pub mod warp_grid;
