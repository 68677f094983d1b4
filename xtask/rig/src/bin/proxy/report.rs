//! A part's figures, as a table and against their bounds.

use std::time::Duration;

use warmlane_rig::{Timings, Verdict};

use crate::lineup::WARMLANE;

/// One column for each router, with its name and what was measured of it.
pub(crate) struct Table<T>(pub(crate) Vec<(String, T)>);

impl<T> Table<T> {
    pub(crate) fn heading(&self, label: &str) {
        println!();
        print_row(label, self.0.iter().map(|(name, _)| name.clone()));
    }

    pub(crate) fn row(&self, label: &str, cell: impl Fn(&T) -> String) {
        print_row(label, self.0.iter().map(|(_, figures)| cell(figures)));
    }

    /// Expects Warmlane's `figure` to be at most so many times `peer`'s. A peer that did not run is a
    /// miss.
    pub(crate) fn bound(
        &self,
        verdict: &mut Verdict,
        what: &str,
        (most, peer): (f64, &str),
        figure: impl Fn(&T) -> f64,
    ) {
        let of = |wanted| self.0.iter().find(|(name, _)| name == wanted).map(|(_, it)| figure(it));
        match of(WARMLANE).zip(of(peer)).map(|(ours, theirs)| ours / theirs) {
            Some(ratio) => verdict.expect(
                ratio <= most,
                format!("{what}: {ratio:.2} of {peer}'s; the bound is {most:.2}"),
            ),
            None => verdict.expect(false, format!("{what}: NOT MEASURED beside {peer}")),
        }
    }
}

fn print_row(label: &str, cells: impl Iterator<Item = String>) {
    println!("{label:<34}{}", String::from_iter(cells.map(|cell| format!(" {cell:>17}"))));
}

pub(crate) fn micros(times: &[Duration], quantile: f64) -> f64 {
    Timings::from_iter(times.iter().copied()).quantile(quantile).as_secs_f64() * 1e6
}
