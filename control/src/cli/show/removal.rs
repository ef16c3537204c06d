//! What a removal did, or why it was refused.

use serde::Serialize;
use surety_proto::api;

use super::{Page, Show, words::*};
use crate::failure::Exit;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Evict,
    Drain,
    Prune,
    Archive,
    Release,
    Unpin,
    RemoveShards,
}

#[derive(Serialize)]
pub struct Removal {
    #[serde(skip)]
    pub verb: Verb,
    #[serde(flatten)]
    pub result: api::RemovalResult,
}

pub fn moves(page: &mut Page, heading: &str, moves: &[api::Move]) {
    let row = |one: &api::Move| [one.name.clone(), one.site.clone(), number(one.files), size(one.bytes)];
    page.table([heading, "SITE", ">FILES", ">SIZE"], moves.iter().map(row));
}

fn refusal(one: &api::Refusal) -> String {
    let name = match &*one.root {
        "" => format!("an earlier version in {}, sha:{}", one.org, one.sha256.get(..12).unwrap_or_default()),
        root => scope(&one.org, root, &one.path, &one.path_raw),
    };
    let lack = lack(one.verified, one.sites, one.min_verified, one.min_sites).map(|lack| {
        format!(
            "{} would be left, and it needs {lack}",
            counted(one.verified, "verified copy", "verified copies")
        )
    });
    format!(
        "{name}: {}",
        itertools::join(lack.iter().chain([&one.reason]).filter(|text| !text.is_empty()), "; ")
    )
}

impl Show for Removal {
    fn show(&self, page: &mut Page) {
        let api::RemovalResult { files, bytes, dry_run, refused_files, versions, .. } = self.result;
        let (copies, versions) = (
            format!("{} ({})", counted(files, "copy", "copies"), size(bytes)),
            counted(versions, "old version", "old versions"),
        );
        let (done, would) = match self.verb {
            Verb::Evict | Verb::Archive | Verb::Release | Verb::Unpin | Verb::RemoveShards
                if refused_files > 0 && files == 0 =>
            {
                ("Refused, and nothing was changed.".to_owned(), "This would be refused.".to_owned())
            }
            Verb::Evict | Verb::Drain if files + refused_files == 0 => {
                let none = "This node stores no copy of that. For held or mirrored files, see `surety archive` and `surety release`.";
                (none.to_owned(), none.to_owned())
            }
            Verb::Evict | Verb::Drain | Verb::RemoveShards => {
                (format!("Removed {copies}."), format!("Would remove {copies}."))
            }
            Verb::Prune if files + self.result.versions == 0 => {
                let none = "Nothing is past its keep_history; `surety policy show` lists those.";
                (none.to_owned(), none.to_owned())
            }
            Verb::Prune => (
                format!("Cleared {versions}, and removed {copies} from this node."),
                format!("Would clear {versions}, and remove {copies} from this node."),
            ),
            Verb::Archive => (
                format!(
                    "Archived {}. You may delete them; their names stay live.",
                    files_and_size(files, bytes)
                ),
                format!("Would archive {}.", files_and_size(files, bytes)),
            ),
            Verb::Unpin => (
                format!("Unpinned, and removed {} from the folder.", files_and_size(files, bytes)),
                format!("Would unpin, and remove {} from the folder.", files_and_size(files, bytes)),
            ),
            Verb::Release => (
                format!("Released the folder, and withdrew {copies}. No file was touched."),
                format!("Would release the folder, and withdraw {copies}."),
            ),
        };
        page.line(if dry_run { would } else { done });
        moves(page, "TO", &self.result.moves);
        if refused_files > 0 {
            page.line(format!("{} cannot be spared:", counted(refused_files, "copy", "copies")));
            page.list(refused_files, self.result.refused.iter().map(refusal));
            let lacks_copies = self.result.refused.iter().any(|one| one.min_verified > 0);
            page.line(match self.verb {
                Verb::Unpin if files > 0 => "They stay in the folder.",
                Verb::Unpin if self.result.refused.iter().all(|one| one.sha256.is_empty()) => {
                    "Move them out of the folder, or use `surety release`, which leaves all files."
                }
                _ if !lacks_copies => return,
                Verb::Evict => {
                    "`surety drain` has them copied elsewhere first. Or add a holder, or lower the policy."
                }
                Verb::Unpin => "Pass --keep-cached, add a holder with room, or lower the policy.",
                _ => "Add a holder with room, or lower the policy.",
            });
        }
    }

    fn exit(&self) -> Exit {
        if self.result.refused_files > 0 { Exit::Refused } else { Exit::Done }
    }
}

impl Show for api::ForgetResponse {
    fn show(&self, page: &mut Page) {
        page.line(format!(
            "Published the deletion of {}. No file was touched.",
            files_and_size(self.files, self.bytes)
        ));
        if self.still_mirrored {
            page.line("The folder stays as a mirror, since files in other roots need the copies in it.");
        }
    }
}
