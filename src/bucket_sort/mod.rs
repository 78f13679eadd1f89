//! Groups items by bucket, each bucket's items ascending. Every table of points is built this way.
//!
//! Both sorts are stable and take linear time however the items are spread, so a table is the same
//! on every run and device, and a crowded cell is no slower to build than an empty one.

pub mod cpu;
pub mod cuda;
