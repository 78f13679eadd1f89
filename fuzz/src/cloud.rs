//! Small clouds of any floats, and their neighbours by brute force.

use arbitrary::Arbitrary;
use tch::Tensor;

use crate::{Value, integers};

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Number {
    /// Eighths, among which distances often equal the radius.
    Near(i8),
    Any(f32),
}

impl Number {
    pub fn get(self) -> f32 {
        match self {
            Self::Near(eighths) => f32::from(eighths) / 8.0,
            Self::Any(number) => number,
        }
    }
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Metric {
    L1,
    L2,
    Linf,
}

#[derive(Arbitrary, Debug)]
pub struct Scene {
    pub radius: Number,
    metric: Metric,
    /// The points before this one are the first batch item, and the rest the second.
    split: u8,
    points: Vec<[Number; 3]>,
}

impl Scene {
    pub fn points(&self) -> Tensor {
        let numbers: Vec<f32> = self.points.as_flattened().iter().map(|x| x.get()).collect();
        Tensor::from_slice(&numbers).view([-1, 3])
    }

    fn split(&self) -> usize {
        self.points.len().min(self.split.into())
    }

    pub fn row_splits(&self) -> Tensor {
        Tensor::from_slice(&[0, self.split() as i64, self.points.len() as i64])
    }

    pub fn batch(&self) -> Tensor {
        let items = (0..self.points.len()).map(|row| i64::from(row >= self.split()));
        Tensor::from_slice(&Vec::from_iter(items))
    }

    pub fn radius(&self) -> (&'static str, Value<'static>) {
        ("radius", Value::Float(self.radius.get().into()))
    }

    pub fn metric(&self) -> (&'static str, Value<'static>) {
        let name = ["L1", "L2", "Linf"][self.metric as usize];
        ("metric", Value::Str(name.as_bytes()))
    }

    pub fn neighbors_of(&self, query: usize) -> Vec<i64> {
        let radius = self.radius.get();
        let is_neighbor = |&row: &usize| {
            let (a, b) = (self.points[row].map(Number::get), self.points[query].map(Number::get));
            let [x, y, z] = [0, 1, 2].map(|axis| (a[axis] - b[axis]).abs());
            let within = match self.metric {
                Metric::L1 => x + (y + z) <= radius,
                Metric::L2 => x * x + (y * y + z * z) <= radius * radius,
                Metric::Linf => x.max(y).max(z) <= radius,
            };
            let finite = a.iter().chain(&b).all(|number| number.is_finite());
            finite && within && (row < self.split()) == (query < self.split())
        };
        (0..self.points.len()).filter(is_neighbor).map(|row| row as i64).collect()
    }

    /// Checks a search of the points among themselves. From damaged state it may list any of them.
    pub fn check(&self, index: &Tensor, row_splits: &Tensor, is_sound: bool) {
        let (index, row_splits) = (integers(index), integers(row_splits));
        assert!(index.iter().all(|&row| (0..self.points.len() as i64).contains(&row)));
        assert_eq!(row_splits.len(), self.points.len() + 1);
        for (query, bounds) in row_splits.windows(2).enumerate() {
            let mut found = index[bounds[0] as usize..bounds[1] as usize].to_vec();
            found.sort_unstable();
            if is_sound {
                assert_eq!(found, self.neighbors_of(query), "query {query}");
            }
        }
    }
}
