//! The first neighbours of each query, without reading its whole ball: a walk enters the most
//! promising box first, and none that cannot improve the row.

use anyhow::Result;
use tch::Device;

use super::Tree;
use super::node::FAN_OUT;
use super::packet::Packet;
use crate::cuda::{Program, kernel_struct};
use crate::points::with_real;
use crate::walk::cpu::{Coordinate, HostWalk};
use crate::walk::cuda::{KeptRows, MANY_WARPS, QueryKeys, program, sink};
use crate::walk::{Keeping, MAX_POINTS_PER_QUERY, Order, Space, Walk};

kernel_struct! {
    struct Descend {
        rows: KeptRows,
    }
}

sink!(Descend, "descend_tree" in "tree/descend.cu", splits: false, samples: &[
    &[32, 2, 0, 0, 0, 0, 0],
    &[32, 2, 1, 2, 0, 11, 0],
    &[64, 1, 1, 0, 0, 12, 1],
]);

kernel_struct! {
    struct Together {
        rows: KeptRows,
    }
}

sink!(Together, "descend_together" in "tree/together.cu", splits: false, samples: &[
    &[32, 2, 0, 0, 0, 8 * 16, 0],
    &[64, 1, 1, 2, 0, 8 + 3, 1],
]);

/// The places of all the rows of a packet on the CPU.
const PACKET_PLACES: usize = 1 << 13;

pub fn programs<P: Space>() -> [Program; 3] {
    [program::<Tree, P, QueryKeys>(), program::<Tree, P, Descend>(), program::<Tree, P, Together>()]
}

/// Fills all the rows that are open.
pub fn descend(walk: &Walk<Tree, impl Space>, keeping: &mut Keeping) -> Result<()> {
    let points = walk.points();
    if points.device == Device::Cpu {
        return with_real!(points, descend_on_cpu(walk, keeping));
    }
    let mut warps = MANY_WARPS;
    if let Some(places) = walk.own_places(keeping.k) {
        // By index, a query reads many leaves even alone.
        let is_last = keeping.order == Order::Index;
        walk.take_turn(keeping, is_last, |rows| Together { rows }, (places, 1))?;
        // The rows that packets leave open lie side by side.
        warps *= 8;
    }
    if !keeping.is_done() {
        let is_long = keeping.k > FAN_OUT;
        walk.take_turn(keeping, true, |rows| Descend { rows }, (is_long.into(), warps))?;
    }
    Ok(())
}

fn descend_on_cpu<T: Coordinate>(
    walk: &Walk<Tree, impl Space>,
    keeping: &mut Keeping,
) -> Result<()> {
    let host = HostWalk::<T>::new(walk)?;
    let (tree, order) = (walk.source().on_host(host.ball)?, keeping.order);
    // A packet's queries should span a few leaves, and its rows should stay in the cache.
    let sharing = MAX_POINTS_PER_QUERY * FAN_OUT * host.count / host.records.count.max(1);
    let width = sharing.min(PACKET_PLACES / keeping.k).clamp(1, FAN_OUT);
    let are_points = !walk.has_queries();
    host.take_turn(keeping, |mut rows, _| {
        let (mut packet, mut writers) =
            (Packet::new(&host, &tree, order), Vec::with_capacity(width));
        loop {
            while writers.len() < width
                && let Some((query, row)) = rows.next()
            {
                packet.add(query, row.length(), row.needed());
                writers.push(row);
            }
            if writers.is_empty() {
                return;
            }
            packet.descend(are_points);
            for (row, best) in writers.drain(..).zip(packet.finish()) {
                let found = best.found;
                row.write(best.in_order(), found);
            }
        }
    })
}
