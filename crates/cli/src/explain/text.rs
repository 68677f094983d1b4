//! Figures, names and tables as terminal text.

/// `text` with escapes in place of what could drive a terminal or reorder its line.
pub(super) fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders = matches!(
            c,
            '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
        );
        if c.is_control() || reorders { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe
}

pub(super) fn width(cell: &str) -> usize {
    printable(cell).chars().count()
}

/// Indented lines, with the first column set to the left and the others to the right.
pub(super) fn table(rows: &[Vec<String>]) -> Vec<String> {
    let columns = rows.iter().map(Vec::len).max().unwrap_or(0);
    let widest =
        |column| rows.iter().filter_map(|row| row.get(column)).map(|c: &String| width(c)).max();
    let widths: Vec<usize> = (0..columns).map(|column| widest(column).unwrap_or(0)).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, full))| {
            let padding = " ".repeat(full - width(cell));
            if column == 0 { format!("  {cell}{padding}") } else { format!("   {padding}{cell}") }
        });
        cells.collect()
    };
    rows.iter().map(line).collect()
}

/// With four significant digits, or as a whole number, whatever the policy's unit.
pub(super) fn figure(value: f64) -> String {
    match value.abs() {
        size if size.is_nan() => "-".to_owned(),
        0.0 => "0".to_owned(),
        size if size.is_finite() && !(1e-6..1e12).contains(&size) => format!("{value:.3e}"),
        size => {
            let decimals = (3.0 - size.log10().floor()).max(2.0) as usize;
            let text = format!("{value:.decimals$}");
            text.trim_end_matches('0').trim_end_matches('.').to_owned()
        }
    }
}

pub(super) fn time(millis: f64) -> String {
    match millis {
        0.0 => "0 ms".to_owned(),
        ..9.995 => format!("{millis:.2} ms"),
        ..99.95 => format!("{millis:.1} ms"),
        ..999.5 => format!("{millis:.0} ms"),
        _ => format!("{:.2} s", millis / 1e3),
    }
}

pub(super) fn percent(part: u64, whole: u64) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}

/// "1 line", "2 lines".
pub(super) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_printable_drives_a_terminal() {
        let hostile = "a\x1b[2J\r\n\u{9b}\u{202e}é日";
        assert_eq!(printable(hostile), r"a\u{1b}[2J\r\n\u{9b}\u{202e}é日");
    }

    #[test]
    fn figures_suit_blocks_and_seconds() {
        let values = [0.0, 1200.0, 1234.5, 0.012_345_6, -0.5, 1e300, f64::INFINITY, f64::NAN];
        let expected = ["0", "1200", "1234.5", "0.01235", "-0.5", "1.000e300", "inf", "-"];
        assert_eq!(values.map(figure), expected);
    }
}
