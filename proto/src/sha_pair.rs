//! Two SHA-256 computations side by side.
//!
//! Each SHA instruction waits on the one before, so one hash leaves the unit half
//! idle, and a second one interleaved with it is nearly free.

use sha2::block_api::compress256;

type State = [u32; 8];
type Block = [u8; 64];

const INITIAL: State =
    [0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19];

/// One running SHA-256.
#[derive(Clone)]
pub struct Lane {
    state: State,
    pending: Block,
    length: u64,
}

impl Lane {
    pub fn new(prefix: &[u8]) -> Self {
        let mut lane = Self { state: INITIAL, pending: [0; 64], length: 0 };
        lane.update(prefix);
        lane
    }

    pub fn update(&mut self, data: &[u8]) {
        let blocks = self.take(data);
        compress256(&mut self.state, blocks);
    }

    pub fn update_both(first: &mut Self, first_data: &[u8], second: &mut Self, second_data: &[u8]) {
        let (left, right) = (first.take(first_data), second.take(second_data));
        let paired = compress_pair([&mut first.state, &mut second.state], [left, right]);
        compress256(&mut first.state, &left[paired..]);
        compress256(&mut second.state, &right[paired..]);
    }

    pub fn finish(mut self) -> [u8; 32] {
        let bits = self.length.wrapping_mul(8);
        let zeros = (119 - self.length % 64) % 64;
        self.update(&[0x80]);
        self.update(&[0; 64][..zeros as usize]);
        self.update(&bits.to_be_bytes());
        std::array::from_fn(|index| self.state[index / 4].to_be_bytes()[index % 4])
    }

    /// Buffers the ragged ends of `data`, and gives the whole blocks between them,
    /// which the caller must compress next.
    fn take<'a>(&mut self, mut data: &'a [u8]) -> &'a [Block] {
        let filled = (self.length % 64) as usize;
        self.length += data.len() as u64;
        if filled > 0 {
            let (head, rest) = data.split_at(data.len().min(64 - filled));
            self.pending[filled..filled + head.len()].copy_from_slice(head);
            if filled + head.len() < 64 {
                return &[];
            }
            compress256(&mut self.state, &[self.pending]);
            data = rest;
        }
        let (blocks, tail) = data.as_chunks();
        self.pending[..tail.len()].copy_from_slice(tail);
        blocks
    }
}

/// Compresses as many blocks of each lane as the processor can pair, and says how many.
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
fn compress_pair(states: [&mut State; 2], blocks: [&[Block]; 2]) -> usize {
    if !(is_x86_feature_detected!("sha") && is_x86_feature_detected!("sse4.1")) {
        return 0;
    }
    // SAFETY: the processor has the features that the function is compiled for.
    unsafe { sha_ni::compress_pair(states, blocks) }
}

#[cfg(not(target_arch = "x86_64"))]
fn compress_pair(_: [&mut State; 2], _: [&[Block]; 2]) -> usize {
    0
}

#[cfg(target_arch = "x86_64")]
mod sha_ni {
    use std::arch::x86_64::*;

    use super::{Block, State};

    /// The round constants of FIPS 180-4, section 4.2.2.
    #[rustfmt::skip]
    const K: [[u32; 4]; 16] = [
        [0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5], [0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5],
        [0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3], [0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174],
        [0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc], [0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da],
        [0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7], [0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967],
        [0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13], [0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85],
        [0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3], [0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070],
        [0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5], [0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3],
        [0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208], [0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2],
    ];

    #[target_feature(enable = "sha,sse4.1")]
    #[inline]
    fn pack([a, b, c, d]: [u32; 4]) -> __m128i {
        _mm_setr_epi32(a as i32, b as i32, c as i32, d as i32)
    }

    #[target_feature(enable = "sha,sse4.1")]
    #[inline]
    fn unpack(words: __m128i) -> [u32; 4] {
        [
            _mm_extract_epi32::<0>(words) as u32,
            _mm_extract_epi32::<1>(words) as u32,
            _mm_extract_epi32::<2>(words) as u32,
            _mm_extract_epi32::<3>(words) as u32,
        ]
    }

    #[target_feature(enable = "sha,sse4.1")]
    #[inline]
    fn load(bytes: &[u8; 16]) -> __m128i {
        let little = u128::from_le_bytes(*bytes);
        let big_endian = _mm_setr_epi8(3, 2, 1, 0, 7, 6, 5, 4, 11, 10, 9, 8, 15, 14, 13, 12);
        _mm_shuffle_epi8(_mm_set_epi64x((little >> 64) as i64, little as i64), big_endian)
    }

    #[target_feature(enable = "sha,sse4.1")]
    pub fn compress_pair(states: [&mut State; 2], blocks: [&[Block]; 2]) -> usize {
        let mut abef = [_mm_setzero_si128(); 2];
        let mut cdgh = abef;
        for lane in 0..2 {
            let [a, b, c, d, e, f, g, h] = *states[lane];
            (abef[lane], cdgh[lane]) = (pack([f, e, b, a]), pack([h, g, d, c]));
        }
        for pair in blocks[0].iter().zip(blocks[1]) {
            let input = [pair.0.as_chunks::<16>().0, pair.1.as_chunks::<16>().0];
            let (abef_before, cdgh_before) = (abef, cdgh);
            let mut schedule = [[_mm_setzero_si128(); 4]; 2];
            // Unrolled by hand, so that the schedule stays in registers.
            macro_rules! four_rounds {
                ($($step:literal)*) => {$(
                    for lane in 0..2 {
                        let w = &mut schedule[lane];
                        let at = |ahead: usize| ($step + ahead) % 4;
                        w[at(0)] = match input[lane].get($step) {
                            Some(bytes) => load(bytes),
                            None => {
                                let early = _mm_sha256msg1_epu32(w[at(0)], w[at(1)]);
                                let middle = _mm_alignr_epi8::<4>(w[at(3)], w[at(2)]);
                                _mm_sha256msg2_epu32(_mm_add_epi32(early, middle), w[at(3)])
                            }
                        };
                        let low = _mm_add_epi32(w[at(0)], pack(K[$step]));
                        let high = _mm_shuffle_epi32::<0x0e>(low);
                        cdgh[lane] = _mm_sha256rnds2_epu32(cdgh[lane], abef[lane], low);
                        abef[lane] = _mm_sha256rnds2_epu32(abef[lane], cdgh[lane], high);
                    }
                )*};
            }
            four_rounds!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
            for lane in 0..2 {
                abef[lane] = _mm_add_epi32(abef[lane], abef_before[lane]);
                cdgh[lane] = _mm_add_epi32(cdgh[lane], cdgh_before[lane]);
            }
        }
        for lane in 0..2 {
            let ([f, e, b, a], [h, g, d, c]) = (unpack(abef[lane]), unpack(cdgh[lane]));
            *states[lane] = [a, b, c, d, e, f, g, h];
        }
        blocks[0].len().min(blocks[1].len())
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};
    use sha2::{Digest, Sha256};

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn both_lanes_equal_sha2_however_the_input_is_cut(
            pieces in vec((vec(any::<u8>(), 0..300), vec(any::<u8>(), 0..300)), 0..5),
        ) {
            let (mut first, mut second) = (Lane::new(&[]), Lane::new(&[]));
            let (mut first_expected, mut second_expected) = (Sha256::new(), Sha256::new());
            for (left, right) in &pieces {
                Lane::update_both(&mut first, left, &mut second, right);
                first_expected.update(left);
                second_expected.update(right);
            }
            prop_assert_eq!(first.finish(), <[u8; 32]>::from(first_expected.finalize()));
            prop_assert_eq!(second.finish(), <[u8; 32]>::from(second_expected.finalize()));
        }
    }
}
