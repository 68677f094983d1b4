//! Charts as inline SVG. Their colours and fonts come from the page's style sheet.

use std::fmt::Write;

const WIDTH: f64 = 520.0;
const HEIGHT: f64 = 320.0;
/// The plot's edges.
const LEFT: f64 = 46.0;
const RIGHT: f64 = WIDTH - 22.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = HEIGHT - 44.0;

pub(super) fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// The class that gives the series at `index` its colour.
pub(super) fn series_class(index: usize) -> String {
    format!("s{}", index % 8)
}

/// A horizontal axis.
pub(super) struct Axis {
    title: &'static str,
    ends: (f64, f64),
    scale: fn(f64) -> f64,
    ticks: Vec<(f64, String)>,
}

impl Axis {
    /// From `low` to `high`, with ticks at round numbers.
    pub(super) fn linear(title: &'static str, low: f64, high: f64) -> Self {
        let rough = (high - low) / 7.0;
        let power = 10_f64.powf(rough.log10().floor());
        let step = [1.0, 2.0, 5.0].map(|n| n * power).into_iter().find(|step| *step >= rough);
        let step = step.unwrap_or(power * 10.0);
        let decimals = (-step.log10().floor()).max(0.0) as usize;
        let values = (0..10).map(|n| ((low / step).ceil() + f64::from(n)) * step);
        let ticks = values.filter(|at| *at <= high).map(|at| (at, format!("{at:.decimals$}")));
        Self { title, ends: (low, high), scale: |value| value, ticks: ticks.collect() }
    }

    /// The whole powers of ten of milliseconds that cover `low` to `high`.
    pub(super) fn of_time(title: &'static str, low: f64, high: f64) -> Self {
        let first = low.max(1.0).log10().floor() as i32;
        let last = (high.max(1.0).log10().ceil() as i32).max(first + 1);
        let tick = |power: i32| {
            let ms = 10_f64.powi(power);
            (ms, if power < 3 { format!("{ms} ms") } else { format!("{} s", ms / 1e3) })
        };
        let ends = (tick(first).0, tick(last).0);
        Self { title, ends, scale: f64::log10, ticks: (first..=last).map(tick).collect() }
    }

    fn x(&self, value: f64) -> f64 {
        let [low, high, value] =
            [self.ends.0, self.ends.1, value.clamp(self.ends.0, self.ends.1)].map(self.scale);
        LEFT + (value - low) / (high - low) * (RIGHT - LEFT)
    }
}

/// A named line through (value, share of 1) points.
pub(super) type Series<'a> = (&'a str, Vec<(f64, f64)>);

/// Shares against `axis`, with a dashed rule at the share `goal`.
pub(super) fn lines(label: &str, axis: &Axis, series: &[Series<'_>], goal: Option<f64>) -> String {
    let y = |share: f64| BOTTOM - share * (BOTTOM - TOP);
    let rule = |class: &str, (x1, y1): (f64, f64), (x2, y2): (f64, f64)| {
        format!(r#"<path class="{class}" d="M{x1:.1} {y1:.1}L{x2:.1} {y2:.1}"/>"#)
    };
    let mut body = String::new();
    for percent in [0, 25, 50, 75, 100] {
        let y = y(f64::from(percent) / 100.0);
        body += &rule("grid", (LEFT, y), (RIGHT, y));
        body += &text("end", LEFT - 8.0, y + 4.0, &format!("{percent}%"));
    }
    for (value, name) in &axis.ticks {
        let x = axis.x(*value);
        body += &rule("grid", (x, TOP), (x, BOTTOM));
        body += &text("middle", x, BOTTOM + 18.0, name);
    }
    body += &text("middle", LEFT.midpoint(RIGHT), HEIGHT - 5.0, axis.title);
    body.extend(goal.map(|goal| rule("goal", (LEFT, y(goal)), (RIGHT, y(goal)))));
    // The first series is drawn last, on top.
    for (index, (name, points)) in series.iter().enumerate().rev() {
        let _ = write!(body, r#"<polyline class="{}" points=""#, series_class(index));
        for (value, share) in points {
            let _ = write!(body, "{:.1},{:.1} ", axis.x(*value), y(*share));
        }
        let _ = write!(body, r#""><title>{}</title></polyline>"#, escape(name));
    }
    svg(label, HEIGHT, &body)
}

/// A bar for each (name, value, value as text).
pub(super) fn bars(label: &str, rows: &[(&str, f64, String)]) -> String {
    const ROW: f64 = 30.0;
    const START: f64 = 96.0;
    let most = rows.iter().map(|(_, value, _)| *value).fold(f64::MIN_POSITIVE, f64::max);
    let mut body = String::new();
    for (index, (name, value, shown)) in rows.iter().enumerate() {
        let (top, length) =
            (index as f64 * ROW + 6.0, (value / most * (WIDTH - START - 64.0)).max(1.0));
        let class = series_class(index);
        body += &text("end", START - 10.0, top + 13.0, name);
        let _ = write!(
            body,
            r#"<rect class="{class}" x="{START}" y="{top}" width="{length:.1}" height="18" rx="3"/>"#
        );
        body += &text("start", START + length + 8.0, top + 13.0, shown);
    }
    svg(label, rows.len() as f64 * ROW, &body)
}

fn text(anchor: &str, x: f64, y: f64, text: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{}</text>"#, escape(text))
}

fn svg(label: &str, height: f64, body: &str) -> String {
    format!(
        r#"<svg viewBox="0 0 {WIDTH} {height}" role="img" aria-label="{}">{body}</svg>"#,
        escape(label)
    )
}
