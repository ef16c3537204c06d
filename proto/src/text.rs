//! Turns names, which are raw bytes, into text that is safe to show, or fit to compare.

use std::{fmt::Write, ops::Range, sync::LazyLock};

use bytes::Bytes;
use caseless::Caseless;
use unicode_normalization::UnicodeNormalization;

/// Characters that move the cursor, start an escape code or reorder a line.
pub fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The text with unprintable characters and stray bytes written as escapes.
pub fn printable(raw: impl AsRef<[u8]>) -> String {
    let mut shown = String::new();
    for chunk in raw.as_ref().utf8_chunks() {
        for c in chunk.valid().chars() {
            if is_unprintable(c) { shown.extend(c.escape_default()) } else { shown.push(c) }
        }
        let _ = write!(shown, "{}", chunk.invalid().escape_ascii());
    }
    shown
}

/// A local path as safe text.
pub fn shown(path: &std::path::Path) -> String {
    printable(path.as_os_str().as_encoded_bytes())
}

/// The first bytes of U+00C0 to U+023F in UTF-8.
const LATIN_LEADS: Range<u8> = 0xc3..0xc9;
static FOLDED_LATIN: LazyLock<Vec<String>> = LazyLock::new(|| {
    ('\u{c0}'..'\u{240}').map(|letter| fold_by_tables(&letter.to_string()).collect()).collect()
});

/// The text without its letter case and Unicode form, as in Unicode's compatibility
/// caseless match. It is composed again, so that "e" is not found in "é".
pub fn fold(raw: impl AsRef<[u8]>) -> String {
    let raw = raw.as_ref();
    if raw.is_ascii() {
        return String::from_utf8(raw.to_ascii_lowercase()).unwrap_or_default();
    }
    let mut folded = String::with_capacity(raw.len());
    // Nothing combines with an ASCII or Latin letter that follows it, so only the runs between those need
    // Unicode's tables.
    for run in raw.chunk_by(|_, next| !next.is_ascii() && !LATIN_LEADS.contains(next)) {
        match *run {
            [byte] if byte.is_ascii() => folded.push(byte.to_ascii_lowercase().into()),
            [lead, last @ 0x80..=0xbf] if LATIN_LEADS.contains(&lead) => folded.push_str(
                &FOLDED_LATIN[usize::from(lead - LATIN_LEADS.start) * 64 + usize::from(last - 0x80)],
            ),
            _ => folded.extend(fold_by_tables(&String::from_utf8_lossy(run))),
        }
    }
    folded
}

fn fold_by_tables(text: &str) -> impl Iterator<Item = char> {
    text.nfd().default_case_fold().nfkd().default_case_fold().nfkc()
}

/// The two API fields of a path: its text, and its bytes if the text loses any.
pub fn to_fields(raw: &[u8]) -> (String, Bytes) {
    match str::from_utf8(raw) {
        Ok(text) => (text.to_owned(), Bytes::new()),
        Err(_) => (String::from_utf8_lossy(raw).into_owned(), Bytes::copy_from_slice(raw)),
    }
}

/// The exact bytes of a path from its two API fields.
pub fn from_fields<'a>(text: &'a str, raw: &'a [u8]) -> &'a [u8] {
    if raw.is_empty() { text.as_bytes() } else { raw }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn escapes_are_readable() {
        assert_eq!(printable(b"caf\xc3\xa9\n\x1b[2J\xff"), "café\\n\\u{1b}[2J\\xff");
    }

    #[test]
    fn no_latin_letter_combines_with_what_is_before_it() {
        let letters = || '\u{80}'..'\u{370}';
        for text in letters()
            .chain(['a', 'ᄀ'])
            .flat_map(|first| letters().map(move |second| String::from_iter([first, second])))
        {
            assert_eq!(fold(&text), fold_by_tables(&text).collect::<String>());
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn folding_by_runs_equals_folding_the_whole(text in r"([AEIaK .]|[\u{300}-\u{345}]|[À-ſ]|\PC){0,12}", stray: Vec<u8>) {
            let raw = [text.as_bytes(), &stray].concat();
            prop_assert_eq!(fold(&raw), fold_by_tables(&String::from_utf8_lossy(&raw)).collect::<String>());
        }

        #[test]
        fn any_name_prints_safely_and_keeps_its_bytes(raw: Vec<u8>) {
            prop_assert!(!printable(&raw).chars().any(is_unprintable));
            let (text, bytes) = to_fields(&raw);
            prop_assert_eq!(from_fields(&text, &bytes), raw);
        }
    }
}
