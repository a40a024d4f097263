//! A back end with no model in it, so that `plimsoll check` can run a start without reading a
//! tensor.

use ir::{Backend, Candidate, Capacity, Fault, Picked, Step};

use crate::Pipeline;

/// Picks token 0 every time. For an encoder task, every output is 1.
pub struct DummyBackend {
    head_output: Vec<f32>,
}

impl DummyBackend {
    pub fn new(capacity: &Capacity) -> Self {
        Self { head_output: vec![1.0; capacity.head_width.unwrap_or(0)] }
    }
}

impl Backend for DummyBackend {
    fn run(&mut self, _: &Step) -> Result<(), Fault> {
        Ok(())
    }

    fn picked(&self, _: usize) -> Picked<'_> {
        let candidates = &[Candidate { token: 0, logprob: 0.0, key: 0.0 }];
        Picked {
            broken: false,
            head_output: &self.head_output,
            candidates,
            alternatives: &[],
            scored: 0.0,
        }
    }
}

impl Pipeline for DummyBackend {
    fn run_draft(&mut self, step: &Step) -> Result<(), Fault> {
        self.run(step)
    }
}
