//! The scheduler against a fake back end whose logits depend on all that it reads from the cache.
//!
//! `world` drives the two, checking `promises` and allocations at every step. Answers are held to
//! `naive` generation, which has no cache, and both are held to `recorded` ones from transformers.

mod backend;
mod draft_model;
mod encoder_tasks;
mod fairness;
mod model;
mod naive;
mod naive_beams;
mod policy;
mod promises;
mod random;
mod recorded;
mod reuse;
mod seeded;
mod speculation;
mod world;
