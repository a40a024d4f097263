//! A step as the kernels read it, and the picks' results as they write them.

use bytemuck::{Pod, Zeroable};

/// One row's way into a page table.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Reach {
    /// Where the table starts among the step's pages.
    pub pages: u32,
    /// The rows that share the table.
    pub first_row: u32,
    pub end_row: u32,
    pub length: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Row {
    pub token: u32,
    pub position: u32,
    pub own: Reach,
    pub source: Reach,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Pick {
    pub stream: u64,
    pub row: u32,
    pub beam: u32,
    pub first_edit: u32,
    pub end_edit: u32,
    pub mask: u32,
    pub forced: u32,
    pub scored: u32,
    pub candidates: u32,
    pub alternatives: u32,
    pub sampling: u32,
    pub temperature: f32,
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub typical_p: f32,
    pub epsilon_cutoff: f32,
    pub eta_cutoff: f32,
    pub keep: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Edit {
    pub kind: u32,
    pub token: u32,
    pub amount: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Candidate {
    pub token: u32,
    pub logprob: f32,
    pub key: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Outcome {
    pub broken: u32,
    pub scored: f32,
    pub candidate_count: u32,
    pub alternative_count: u32,
    pub candidates: [Candidate; ir::MAX_CANDIDATES],
    pub alternatives: [Candidate; ir::MAX_CANDIDATES],
}
