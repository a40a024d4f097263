//! Properties of every plan, on seeded random models, settings and machines.

mod exchanges;
mod joint;
mod layouts;
mod limits;
mod random;
mod shards;
mod workloads;
