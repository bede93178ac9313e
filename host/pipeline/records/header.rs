//! Finds a table's header and delimiter in the first lines of its text.

const MAX_HEADER_LINES: usize = 30;

#[derive(Debug, Clone, Copy, Default)]
pub struct Header {
    /// The number of bytes before the header.
    pub offset: usize,
    /// The number of lines before the header.
    pub lines: u64,
    pub delimiter: u8,
    /// The number of cells that are not blank.
    pub cells: usize,
    pub has_used_column: bool,
    /// Whether there is text above the header, which is skipped.
    pub has_title: bool,
}

/// Finds the header in `start`, the beginning of a file. `is_used` tells whether the pipeline uses a column.
///
/// The header is the first line that is not blank. A later line takes its place if only that line names a used column
/// and the lines above it look like a title. The delimiter is the one in Excel's `sep=` line, or else the first that
/// yields a used column, or else the first that splits the header. `default_delimiter` is tried first.
pub fn find(start: &str, default_delimiter: u8, is_used: &dyn Fn(&str) -> bool) -> Header {
    let mut lines = lines(start).zip(0..).take(MAX_HEADER_LINES).peekable();
    let named = lines.peek().and_then(|((_, line), _)| match *line.trim_matches('"').as_bytes() {
        [b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', delimiter] => Some(delimiter),
        _ => None,
    });
    let lines = Vec::from_iter(lines.skip(usize::from(named.is_some())));
    let delimiters = named.map_or(vec![default_delimiter, b'\t', b';', b',', b'|'], |named| vec![named]);

    let read = |&((offset, line), lines): &((usize, &str), u64)| {
        let split_by = |&delimiter: &u8| {
            let cells = cells(line, delimiter);
            let has_used_column = cells.iter().any(|cell| is_used(cell));
            let (is_split, cells) = (cells.len() > 1, count_filled(&cells));
            (is_split, Header { offset, lines, delimiter, cells, has_used_column, has_title: false })
        };
        let splits = delimiters.iter().map(split_by);
        splits.rev().max_by_key(|(is_split, header)| (header.has_used_column, *is_split)).map(|(_, header)| header)
    };
    let mut candidates = lines.iter().filter_map(read).filter(|line| line.cells > 0);
    let Some(first) = candidates.next() else { return Header { delimiter: default_delimiter, ..Header::default() } };
    // A title such as "Prompt" differs from a one-column header by its trailing delimiters, or a blank line below it.
    let is_padded =
        start[first.offset..].lines().next().is_some_and(|line| line.as_bytes().last() == Some(&first.delimiter));
    let outranks = |line: &Header| first.cells == 1 && line.cells > 1 && (is_padded || line.lines > first.lines + 1);
    let later = if first.has_used_column {
        candidates.next().filter(|line| line.has_used_column && outranks(line))
    } else {
        candidates.find(|line| line.has_used_column)
    };
    let Some(later) = later else { return first };

    let above =
        lines.iter().take_while(|(_, number)| *number < later.lines).skip_while(|(_, number)| *number < first.lines);
    let widths = Vec::from_iter(above.map(|((_, line), _)| count_filled(&cells(line, later.delimiter))));
    let is_title = widths.last() == Some(&0) || widths == [1] || widths.iter().all(|&width| width < later.cells);
    if is_title { Header { has_title: true, ..later } } else { first }
}

/// Returns each line with its byte offset.
fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let lines = text.split_inclusive(if text.contains('\n') { '\n' } else { '\r' });
    lines.scan(0, |offset, line| {
        Some((std::mem::replace(offset, *offset + line.len()), line.trim_end_matches(['\r', '\n'])))
    })
}

fn cells(line: &str, delimiter: u8) -> Vec<String> {
    let mut reader = csv::ReaderBuilder::new().delimiter(delimiter).has_headers(false).from_reader(line.as_bytes());
    reader.records().next().and_then(Result::ok).iter().flatten().map(String::from).collect()
}

fn count_filled(cells: &[String]) -> usize {
    cells.iter().filter(|cell| !cell.trim().is_empty()).count()
}
