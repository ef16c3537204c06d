//! The syntax of a search.

use crate::{Invalid, limits, scope::hash_prefix, text::fold};

/// Phones and word processors curl the quotes that people type.
const QUOTES: [char; 4] = ['"', '“', '”', '„'];

/// All text is folded. A file must have every word, and one value of each filter that is given.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Query {
    /// Words and phrases.
    pub words: Vec<String>,
    /// Lower-case hex digits, with which a SHA-256 begins.
    pub hashes: Vec<String>,
    pub orgs: Vec<String>,
    pub roots: Vec<String>,
    pub kinds: Vec<String>,
}

impl Query {
    pub fn parse(text: &str) -> Result<Self, Invalid> {
        if text.len() > limits::QUERY_BYTES {
            return Err(Invalid(format!("a query has at most {} bytes", limits::QUERY_BYTES)));
        }
        if text.contains('\0') {
            return Err(Invalid::new("a query cannot contain a zero byte"));
        }
        let (mut query, mut rest) = (Self::default(), text.trim());
        while !rest.is_empty() {
            let filter = ["sha:", "org:", "root:", "kind:"].into_iter().find(|filter| {
                rest.get(..filter.len()).is_some_and(|start| start.eq_ignore_ascii_case(filter))
            });
            rest = rest[filter.map_or(0, str::len)..].trim_start();
            let phrase = rest.strip_prefix(QUOTES);
            let (term, after) = match phrase {
                Some(phrase) => phrase.split_once(QUOTES).unwrap_or((phrase, "")),
                None => rest.split_once(char::is_whitespace).unwrap_or((rest, "")),
            };
            rest = after.trim_start();
            let is_hash =
                phrase.is_none() && term.len() == 64 && term.bytes().all(|byte| byte.is_ascii_hexdigit());
            match filter {
                None if term.is_empty() => {}
                None if !is_hash => query.words.push(fold(term)),
                None | Some("sha:") => query.hashes.push(hash_prefix(term.as_bytes())?),
                Some(filter) if term.is_empty() => return Err(Invalid(format!("{filter} needs a value"))),
                Some("org:") => query.orgs.push(fold(term)),
                Some("root:") => query.roots.push(fold(term)),
                Some(_) => query.kinds.push(fold(term)),
            }
        }
        query.words.sort();
        query.words.dedup();
        if query == Self::default() {
            return Err(Invalid::new("the query is empty; give a word, or a filter such as org:NAME"));
        }
        Ok(query)
    }

    /// The digits of a query for one SHA-256, in any root and of any kind.
    pub fn only_hash(&self) -> Option<&str> {
        let [digits] = &self.hashes[..] else { return None };
        (self.words.is_empty() && self.roots.is_empty() && self.kinds.is_empty()).then_some(digits)
    }

    /// Keeps to the roots with these names too, if any are given.
    pub fn within(mut self, roots: &[String]) -> Self {
        if !roots.is_empty() {
            let allowed =
                roots.iter().map(fold).filter(|root| self.roots.is_empty() || self.roots.contains(root));
            // No root has a slash in its name, and no filter at all would allow every root.
            self.roots = allowed.chain(["/".to_owned()]).collect();
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_phrases_and_filters_are_told_apart() {
        let query =
            Query::parse(" LEAD “V  Cafe\u{301}” 20241011 Root:\"My Root\" org: home kind:Song 12\" \"org:x")
                .unwrap();
        assert_eq!(query.words, ["12\"", "20241011", "lead", "org:x", "v  café"]);
        assert_eq!([query.orgs, query.roots, query.kinds], [["home"], ["my root"], ["song"]]);
    }

    #[test]
    fn only_a_whole_hash_needs_no_filter() {
        let (whole, short) = ("Ab".repeat(32), "ab".repeat(31));
        let query = Query::parse(&format!("{whole} {short} sha:0123ABCD")).unwrap();
        assert_eq!(query.hashes, [whole.to_lowercase(), "0123abcd".to_owned()]);
        assert_eq!(query.words, [short]);
    }

    #[test]
    fn a_bad_query_names_its_fault() {
        let fault = |text: &str| Query::parse(text).unwrap_err().0;
        assert!(fault("sha:0123abc").contains("8 to 64") && fault("sha:0123abcx").contains("hex"));
        assert!(fault(" \"\" ").contains("empty") && fault("a kind:").contains("needs a value"));
        assert!(Query::parse(&"a".repeat(1024)).is_ok() && fault(&"a".repeat(1025)).contains("1024"));
    }
}
