use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use half::{bf16, f16};
use ir::{
    Backend, Batch, Capacity, PAGE_TOKENS, PageCopy, Pick, Program, ReadError, Span, Step, Tensor,
    TensorSource,
};
use plimsoll_plain::{Interpreter, RandomWeights};
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::assert_close;

const CAPACITY: Capacity = Capacity {
    vocabulary: 101,
    sequences: 1,
    source_length: 320,
    own_length: 320,
    encoder_rows: 320,
    decoder_rows: 320,
    logit_rows: 1,
    edits: 0,
    pages: 64,
    window_pages: 64,
    head_width: None,
    float_width: 0,
};

#[derive(Deserialize)]
struct Scored {
    source: Vec<u32>,
    prompt: Vec<u32>,
    logprobs: Vec<f32>,
    next: Vec<f32>,
}

struct Checkpoint<'a>(SafeTensors<'a>);

impl TensorSource for Checkpoint<'_> {
    fn contains(&self, tensor: &Tensor) -> bool {
        tensor.names.iter().any(|name| self.0.tensor(name).is_ok())
    }

    fn read(&self, tensor: &Tensor, start: usize, out: &mut [f32]) -> Result<(), ReadError> {
        let found = tensor.names.iter().find_map(|name| self.0.tensor(name).ok());
        let found = found.ok_or_else(|| ReadError(format!("{tensor:?} is missing")))?;
        assert_eq!(found.shape(), tensor.shape, "{tensor:?}");
        let size = found.data().len() / tensor.elements();
        for (out, bytes) in out.iter_mut().zip(found.data()[start * size..].chunks(size)) {
            *out = match found.dtype() {
                Dtype::F16 => f16::from_le_bytes(bytes.try_into().unwrap()).to_f32(),
                Dtype::BF16 => bf16::from_le_bytes(bytes.try_into().unwrap()).to_f32(),
                _ => f32::from_le_bytes(bytes.try_into().unwrap()),
            };
        }
        Ok(())
    }
}

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/tiny")
}

fn load(folder: &Path) -> (Program, Interpreter, Vec<Scored>) {
    let read = |name| fs::read(folder.join(name)).unwrap();
    let json = |name| serde_json::from_slice::<Value>(&read(name)).unwrap();
    let bytes = read("model.safetensors");
    let checkpoint = Checkpoint(SafeTensors::deserialize(&bytes).unwrap());
    let tensors = checkpoint.0.names().into_iter().map(String::from).collect();
    let saved = models::Saved {
        config: &json("config.json"),
        tensors: Some(&tensors),
        decoded: None,
        slots: None,
        image_size: None,
    };
    let program = models::describe_for(saved, None).unwrap().program;
    let interpreter = Interpreter::new(&program, &CAPACITY, &checkpoint).unwrap();
    (program, interpreter, Deserialize::deserialize(&json("expected.json")["scored"]).unwrap())
}

fn encoder_ops(program: &Program) -> usize {
    program.encoder.as_ref().map_or(0, |encoder| encoder.ops.len())
}

/// A step that feeds `slice` of the prompt and picks from each of its rows. The source is in
/// pages 0 to 19 and the prompt in pages 20 to 39, both backwards.
fn step(case: &Scored, encoder_ops: Range<usize>, slice: Range<usize>) -> Step {
    let span = |rows: usize, first: usize, length: usize| {
        let pages = first..first + length.div_ceil(PAGE_TOKENS);
        Vec::from_iter((rows > 0 && length > 0).then_some(Span { rows: 0..rows, pages, length }))
    };
    let batch = |tokens: &[u32], slice: Range<usize>| Batch {
        tokens: tokens[slice.clone()].to_vec(),
        positions: (slice.start as u32..slice.end as u32).collect(),
        source: span(slice.len(), 0, case.source.len()),
        ..Batch::default()
    };
    let pick = |row| {
        let scored = case.prompt.get(slice.start + row + 1).copied();
        Pick { row, scored, candidates: CAPACITY.vocabulary, ..Pick::default() }
    };
    let encoded = if encoder_ops.is_empty() { 0 } else { case.source.len() };
    let own = span(slice.len(), 20, slice.end);
    Step {
        encoder: batch(&case.source, 0..encoded),
        encoder_ops,
        decoder: Batch { own, ..batch(&case.prompt, slice.clone()) },
        pages: (0..20).rev().chain((20..40).rev()).collect(),
        picks: (0..slice.len()).map(pick).collect(),
        ..Step::default()
    }
}

#[test]
fn every_layout_matches_transformers() {
    let sets = [fixtures(), fixtures().with_file_name("tiny-5")];
    let entries = sets.iter().flat_map(|set| fs::read_dir(set).unwrap());
    let folders: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    assert!(folders.len() >= 60);
    for folder in folders {
        let (program, mut interpreter, cases) = load(&folder);
        let name = folder.to_str().unwrap();
        // With recurrent layers, transformers' two algorithms are themselves 1.2e-4 apart.
        let tolerance = if program.is_recurrent() { 2e-4 } else { 5e-5 };
        for case in cases {
            let last = case.prompt.len() - 1;
            let mut whole = step(&case, 0..encoder_ops(&program), 0..last + 1);
            whole.decoder.extended =
                vec![program.extends_after().is_some_and(|after| last >= after); last + 1];
            interpreter.run(&whole).unwrap();
            let scores: Vec<_> = (0..last).map(|row| interpreter.picked(row).scored).collect();
            assert_close(&scores, &case.logprobs, tolerance, name);

            let mut next = interpreter.picked(last).candidates.to_vec();
            next.sort_by_key(|candidate| candidate.token);
            let next: Vec<_> = next.iter().map(|candidate| candidate.logprob).collect();
            assert_close(&next, &case.next, tolerance, name);
        }
    }
}

#[test]
fn slicing_the_work_and_copying_pages_change_nothing() {
    let (program, mut whole, cases) = load(&fixtures().join("t5-flan"));
    let case = &cases[1];
    let ops = encoder_ops(&program);
    let length = case.prompt.len();
    whole.run(&step(case, 0..ops, 0..length)).unwrap();

    let (_, mut sliced, _) = load(&fixtures().join("t5-flan"));
    sliced.run(&step(case, 0..5, 0..0)).unwrap();
    sliced.run(&step(case, 5..ops, 0..3)).unwrap();
    let mut rest = step(case, 0..0, 3..length);
    rest.copies.push(PageCopy { from: rest.pages[20], to: 50 });
    rest.pages[20] = 50;
    sliced.run(&rest).unwrap();
    for row in 3..length {
        assert_eq!(sliced.logits(row - 3), whole.logits(row));
    }
}

#[test]
fn reading_a_slot_that_was_never_written_is_a_fault() {
    let (_, mut interpreter, cases) = load(&fixtures().join("llama-2"));
    let fault = interpreter.run(&step(&cases[1], 0..0, 3..4)).unwrap_err();
    assert_eq!(fault.to_string(), "slot 0 of page 39 is empty in layer 0");
}

#[test]
fn random_weights_do_not_depend_on_how_they_are_read() {
    let read = |seed, name: &str, range: Range<usize>| {
        let tensor = Tensor { names: vec![name.to_owned()], shape: vec![5, 7] };
        let mut out = vec![0.0; range.len()];
        RandomWeights::new(seed).read(&tensor, range.start, &mut out).map(|()| out)
    };
    let whole = read(1, "a", 0..35).unwrap();
    assert_eq!(whole[9..20], read(1, "a", 9..20).unwrap());
    assert_ne!(whole, read(2, "a", 0..35).unwrap());
    assert_ne!(whole, read(1, "b", 0..35).unwrap());
    assert!(read(1, "a", 30..36).is_err());
}

#[test]
fn random_weights_give_moderate_logits_at_any_size() {
    for (width, layers) in [(8, 1), (32, 40), (512, 2)] {
        let config = json!({
            "model_type": "llama", "vocab_size": 101, "num_attention_heads": 4,
            "hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers,
        });
        let program = models::describe(&config).unwrap().program;
        let mut interpreter =
            Interpreter::new(&program, &CAPACITY, &RandomWeights::new(0)).unwrap();
        let case = Scored { source: vec![], prompt: vec![4, 9], logprobs: vec![], next: vec![] };
        interpreter.run(&step(&case, 0..0, 0..2)).unwrap();
        let variance = interpreter.logits(1).iter().map(|x| x * x).sum::<f32>() / 101.0;
        assert!((0.5..2.0).contains(&variance), "{variance} at width {width}");
    }
}
