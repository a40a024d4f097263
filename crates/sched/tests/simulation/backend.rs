//! Runs the hash model through the page tables, so that any paging mistake changes the logits.

use ir::{Backend, Fault, PAGE_TOKENS, Picked, Pool, Span, Step, first_in_window};
use plimsoll_sched::{Bounds, Layers};

use crate::model::{Model, cell, digest, mix};

pub struct Fake {
    model: Model,
    encoder_ops: usize,
    cells: Vec<u64>,
    /// For each of the decoder's cells, the digest of those before it when it was written.
    contexts: Vec<u64>,
    /// For each of the decoder's cells, the token that it was made from.
    tokens: Vec<u32>,
    layers: Layers,
    /// For each cell of the pool for windows, the digest up to and including it.
    windowed: Vec<u64>,
    states: Vec<u64>,
    outcomes: Vec<plain::PickResult>,
}

fn slot(step: &Step, span: &Span, position: usize) -> usize {
    let page = step.pages[span.pages.clone()][position / PAGE_TOKENS];
    page as usize * PAGE_TOKENS + position % PAGE_TOKENS
}

impl Fake {
    pub fn new(model: Model, bounds: &Bounds) -> Self {
        let cells = vec![0; bounds.capacity.pages * PAGE_TOKENS];
        let contexts = cells.clone();
        let windowed = vec![0; bounds.capacity.window_pages * PAGE_TOKENS];
        let states = vec![0; bounds.capacity.sequences];
        let Bounds { encoder_ops, layers, .. } = *bounds;
        let tokens = vec![0; cells.len()];
        Self {
            model,
            encoder_ops,
            cells,
            contexts,
            tokens,
            layers,
            windowed,
            states,
            outcomes: Vec::new(),
        }
    }

    fn read(&self, step: &Step, span: &Span, length: usize) -> u64 {
        digest((0..length).map(|position| self.cells[slot(step, span, position)]))
    }

    /// Until its last operation has run, a pass leaves rubbish in its pages.
    fn encode(&mut self, step: &Step) {
        let left = (self.encoder_ops - step.encoder_ops.end) as u64;
        for span in &step.encoder.source {
            for (position, row) in span.rows.clone().enumerate() {
                self.cells[slot(step, span, position)] =
                    cell(left, position, step.encoder.tokens[row]);
            }
        }
    }

    fn decode(&mut self, step: &Step) {
        for (index, span) in step.decoder.own.iter().enumerate() {
            let source = step.decoder.source.iter().find(|s| s.rows.contains(&span.rows.start));
            let source = source.map_or(0, |source| self.read(step, source, source.length));
            let first = span.length - span.rows.len();
            let mut context = step.decoder.is_extended(span.rows.start).into();
            let state = &mut self.states[step.decoder.state(index)];
            for position in 0..span.length {
                let slot = slot(step, span, position);
                if position >= first {
                    let token = step.decoder.tokens[span.rows.start + position - first];
                    self.cells[slot] = cell(source, position, token);
                    self.contexts[slot] = context;
                    self.tokens[slot] = token;
                }
                let token = self.tokens[slot];
                assert_eq!(self.cells[slot], cell(source, position, token), "a cell is stale");
                // A real key depends on all the tokens before it.
                assert_eq!(self.contexts[slot], context, "a page follows the wrong prefix");
                if self.layers.is_recurrent && position == first && first > 0 {
                    assert_eq!(*state, context, "a recurrent state is not its sequence's");
                }
                context = mix(context, self.cells[slot]);
                let page = position / PAGE_TOKENS;
                if self.layers.window.is_some_and(|window| page >= first_in_window(first, window)) {
                    let twin = step.paging(Pool::Window).0[span.pages.start + page] as usize;
                    let cell = &mut self.windowed[twin * PAGE_TOKENS + position % PAGE_TOKENS];
                    if position >= first {
                        *cell = context;
                    }
                    assert_eq!(*cell, context, "a window has lost position {position}");
                }
            }
            *state = context;
        }
    }
}

impl Backend for Fake {
    fn run(&mut self, step: &Step) -> Result<(), Fault> {
        for copy in &step.copies {
            let from = copy.from as usize * PAGE_TOKENS;
            for slots in [&mut self.cells, &mut self.contexts] {
                slots.copy_within(from..from + PAGE_TOKENS, copy.to as usize * PAGE_TOKENS);
            }
            self.tokens.copy_within(from..from + PAGE_TOKENS, copy.to as usize * PAGE_TOKENS);
        }
        for copy in step.paging(Pool::Window).1.iter().filter(|_| self.layers.window.is_some()) {
            let from = copy.from as usize * PAGE_TOKENS;
            self.windowed.copy_within(from..from + PAGE_TOKENS, copy.to as usize * PAGE_TOKENS);
        }
        self.encode(step);
        self.decode(step);
        let outcome = |pick: &ir::Pick| {
            let span = step.decoder.own.iter().find(|span| span.rows.contains(&pick.row)).unwrap();
            let length = step.decoder.positions[pick.row] as usize + 1;
            let is_extended = self.layers.extends_after.is_some_and(|after| length > after);
            assert!(pick.scored.is_some() || step.decoder.is_extended(pick.row) == is_extended);
            let seen = self.read(step, span, length);
            let logits = self.model.logits(seen, step.decoder.tokens[pick.row]);
            plain::pick(&logits, pick, &step.edits, &step.masks)
        };
        self.outcomes = step.picks.iter().map(outcome).collect();
        Ok(())
    }

    fn picked(&self, index: usize) -> Picked<'_> {
        self.outcomes[index].as_picked()
    }
}
