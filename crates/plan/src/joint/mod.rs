//! One plan for several models that share a machine.
//!
//! Each model first gets its least plan. What is spare is then offered in equal parts, and a model
//! is planned again within what it has and what it is offered. No more is ever offered than is
//! spare, so the sum stays within the host and within each GPU.

mod display;
mod division;

use std::ops::RangeInclusive;

use ir::Quantization;
use serde::Serialize;

use crate::bytes::MIB;
use crate::{Bytes, Conflict, Fix, Gpu, Machine, Plan, PlanInputs, Quantize, size_flag};
use division::Division;

/// All that a joint plan depends on.
#[derive(Clone)]
pub struct JointInputs<'a> {
    pub models: Vec<Member<'a>>,
    pub machine: Machine,
    /// The memory for the connections and bodies of all models, from the least that will do to the
    /// most that is wanted.
    pub request_bytes: RangeInclusive<usize>,
    /// What Python holds, which no plan can lower.
    pub python_bytes: usize,
}

#[derive(Clone)]
pub struct Member<'a> {
    pub name: &'a str,
    /// Of its machine, only the threads count.
    pub inputs: PlanInputs<'a>,
    /// The indices of the machine's GPUs that it may use. With none, it runs on the CPU.
    pub gpus: Vec<usize>,
}

/// If the models do not fit, this has the least plan of each.
#[derive(Clone, Debug, Serialize)]
pub struct JointPlan {
    pub fits: bool,
    pub host: Total,
    pub devices: Vec<Total>,
    /// The host's memory for connections and bodies.
    pub request_bytes: usize,
    pub python_bytes: usize,
    pub models: Vec<Share>,
    pub notes: Vec<String>,
    pub fixes: Vec<Fix>,
}

/// What all models take of the host or of one GPU.
#[derive(Clone, Debug, Serialize)]
pub struct Total {
    pub name: String,
    pub capacity_bytes: usize,
    pub planned_bytes: usize,
}

/// One model's part of a joint plan.
#[derive(Clone, Debug, Serialize)]
pub struct Share {
    pub name: String,
    /// The index among the machine's GPUs of each of the plan's devices.
    pub gpus: Vec<usize>,
    pub plan: Plan,
    /// Those GPUs as the planner saw them. Their sizes decide how layers are split.
    #[serde(skip)]
    pub offered: Vec<Gpu>,
}

#[derive(Debug, thiserror::Error)]
#[error("the model `{name}`: {conflict}")]
pub struct MemberConflict {
    name: String,
    conflict: Conflict,
}

impl JointInputs<'_> {
    /// Makes the plan. If the models do not fit, it lists ways to make them fit.
    pub fn plan(&self) -> Result<JointPlan, MemberConflict> {
        let mut plan = self.plan_without_fixes()?;
        if !plan.fits {
            plan.fixes = self.quantizations().chain(more_memory(&plan)).collect();
        }
        Ok(plan)
    }

    pub fn plan_without_fixes(&self) -> Result<JointPlan, MemberConflict> {
        let mut division = Division::least(self)?;
        if division.fits() {
            division.share_out();
        }
        Ok(division.into_plan())
    }

    /// For each model, the finest quantization of it alone with which all fit.
    fn quantizations(&self) -> impl Iterator<Item = Fix> {
        self.models.iter().enumerate().filter_map(|(index, Member { name, .. })| {
            let fits = |&to: &Quantization| {
                let mut trial = self.clone();
                trial.models[index].inputs.requested.quantize = Quantize::To(to);
                Division::least(&trial).is_ok_and(|division| division.fits())
            };
            let to = [Quantization::Int8, Quantization::Int4].into_iter().find(fits)?;
            Some(Fix { summary: format!("set quantize = \"{to}\" for {name}"), flags: Vec::new() })
        })
    }
}

fn more_memory(failed: &JointPlan) -> Option<Fix> {
    let bytes = failed.host.planned_bytes.checked_next_multiple_of(MIB)?;
    failed.devices.iter().all(|device| device.shortfall() == 0).then(|| Fix {
        summary: format!("run where there is at least {} of memory", Bytes(bytes)),
        flags: vec!["--memory".into(), size_flag(bytes)],
    })
}

impl Total {
    pub fn shortfall(&self) -> usize {
        self.planned_bytes.saturating_sub(self.capacity_bytes)
    }
}
