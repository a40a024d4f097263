//! The watermark of Kirchenbauer et al., as TGI writes it and transformers detects it. Each token
//! selects a *green list* of tokens, which are favored to follow it.

use rand_mt::Mt;
use serde::{Deserialize, Serialize};

/// What both libraries multiply the previous token by, for the list's seed.
const HASHING_KEY: u32 = 15_485_863;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Watermark {
    /// The share of the vocabulary that is green.
    pub gamma: f64,
    /// What is added to a green token's logit.
    pub delta: f32,
}

impl Watermark {
    /// Sets the bit in `mask` of each token that is green after `previous`. `order` is scratch
    /// space, with a place for every token.
    ///
    /// The list is the start of `torch.randperm` on a CPU: a Fisher-Yates shuffle driven by
    /// MT19937, which takes only the low 32 bits of its seed.
    pub(crate) fn mark_green(self, previous: u32, order: &mut [u32], mask: &mut [u32]) {
        let mut generator = Mt::new(previous.wrapping_mul(HASHING_KEY));
        order.iter_mut().zip(0..).for_each(|(place, token)| *place = token);
        for place in 0..(self.gamma * order.len() as f64) as usize {
            let later = generator.next_u32() % (order.len() - place) as u32;
            order.swap(place, place + later as usize);
            mask[order[place] as usize / 32] |= 1 << (order[place] % 32);
        }
    }
}
