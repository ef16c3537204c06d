//! The failed challenges of one copy, and who has said what about them.

use serde::{Deserialize, Serialize};
use surety_proto::{
    batch::Link,
    checkpoint::Checkpoint,
    confidence::{Failure, Failures},
    ids::FailureId,
    time::{Moment, WallTime},
};

use super::HolderIdx;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Word {
    Failed(Failure),
    ClearedByScrub(FailureId),
    ClearedByPass { id: FailureId, chunk: u64 },
}

/// The batch in which a holder said something.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Voice {
    pub by: HolderIdx,
    pub link: Link,
    pub signed_at: WallTime,
}

#[derive(PartialEq, Eq, Serialize, Deserialize)]
struct Said {
    word: Word,
    voice: Voice,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Doubt {
    said: Vec<Said>,
    pub open: Vec<Failure>,
    /// When this node heard of the latest. A read that began later came after them all.
    pub heard_at: Moment,
}

impl Doubt {
    /// What a holder has said that still matters, each with its batch's number.
    pub fn upheld_by(&self, holder: HolderIdx) -> impl Iterator<Item = (Word, u32)> {
        let is_listed =
            |id| self.said.iter().any(|said| matches!(said.word, Word::Failed(failure) if failure.id == id));
        let matters = move |word: Word| match word {
            Word::Failed(failure) => self.open.contains(&failure),
            Word::ClearedByScrub(id) | Word::ClearedByPass { id, .. } => is_listed(id),
        };
        self.said
            .iter()
            .filter(move |said| said.voice.by == holder && matters(said.word))
            .map(|said| (said.word, said.voice.link.number))
    }

    pub(super) fn hear(&mut self, word: Word, voice: Voice, now: Moment) {
        if matches!(word, Word::Failed(_)) && self.said.iter().all(|said| said.word != word) {
            self.heard_at = now;
        }
        let said = Said { word, voice };
        if !self.said.contains(&said) {
            self.said.push(said);
            self.weigh();
        }
    }

    /// Drops what a holder said in the batches that it has retired, and gives whether anything is left.
    /// A number will not do: a clone's checkpoint knows nothing of a failure on the other branch.
    pub(super) fn retire(&mut self, holder: HolderIdx, checkpoint: &Checkpoint) -> bool {
        self.said.retain(|Said { voice, .. }| {
            voice.by != holder || !checkpoint.retires(voice.link, voice.signed_at)
        });
        self.weigh();
        !self.said.is_empty()
    }

    fn weigh(&mut self) {
        let mut failures = Failures::default();
        for said in &self.said {
            match said.word {
                Word::Failed(failure) => failures.fail(failure),
                Word::ClearedByScrub(id) => failures.clear_by_scrub(id),
                Word::ClearedByPass { id, chunk } => failures.clear_by_pass(id, chunk),
            }
        }
        self.open = failures.open().copied().collect();
    }
}
